//! Removes what the journal cannot undo in containerd's config: settings that others have added to ours, or copied from
//! ours.

use toml_edit::{DocumentMut, Item, TableLike};

use super::{containerd::TRANSFER, edit};
use crate::node::{
    Error,
    host::{
        files::Files,
        layout::{CriTables, config_files},
    },
};

/// Call this for a host that will not use this snapshotter, after our own changes have been undone.
pub fn remove(files: &mut Files, snapshotter: &str) -> Result<(), Error> {
    let paths = config_files(files)?;
    let read = paths.iter().map(|path| files.document(path)).collect::<Result<Vec<_>, _>>()?;
    // containerd panics if a proxy plugin has some keys but lacks `type` or `address`.
    let is_whole = |config: &DocumentMut| {
        ["type", "address"].iter().all(|key| edit::get(config, &["proxy_plugins", snapshotter, key]).is_some())
    };
    let has_plugin = read.iter().any(is_whole);
    for (path, mut config) in paths.iter().zip(read) {
        let before = config.to_string();
        if !is_whole(&config) {
            table(&mut config, &["proxy_plugins"]).map(|plugins| plugins.remove(snapshotter));
        }
        if !has_plugin {
            stop_naming(&mut config, snapshotter);
        }
        if config.to_string() != before {
            files.restore(path, Some(config.to_string()));
        }
    }
    Ok(())
}

/// Removes references to the snapshotter. NVIDIA's toolkit copies all of CRI's settings, including ours, into a
/// file of its own.
fn stop_naming(config: &mut DocumentMut, snapshotter: &str) {
    let names_it = |settings: &dyn TableLike| settings.get("snapshotter").and_then(Item::as_str) == Some(snapshotter);
    for version in [2, 3] {
        table(config, CriTables::of(version).snapshots)
            .filter(|settings| names_it(*settings))
            .map(|settings| settings.remove("snapshotter"));
    }
    match table(config, &TRANSFER).and_then(|transfer| transfer.get_mut("unpack_config")) {
        Some(Item::ArrayOfTables(entries)) => entries.retain(|entry| !names_it(entry)),
        Some(Item::Value(toml_edit::Value::Array(entries))) => {
            entries.retain(|entry| entry.as_inline_table().is_none_or(|entry| !names_it(entry)))
        }
        _ => {}
    }
}

/// Like `edit::table`, but does not create a missing table.
fn table<'a>(config: &'a mut DocumentMut, path: &[&str]) -> Option<&'a mut dyn TableLike> {
    edit::get(config, path)?;
    edit::table(config, path).ok()
}
