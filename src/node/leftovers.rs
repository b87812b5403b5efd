//! Takes out of containerd's config what others have added to our settings, or copied from them.

use toml_edit::{DocumentMut, Item, TableLike};

use super::{
    Error,
    containerd::{TRANSFER, Tables, config_files},
    edit,
    files::Files,
    snapshots::SOCI,
};

/// For a host that is to do without the snapshotter, once our own changes are undone.
pub fn remove(files: &mut Files) -> Result<(), Error> {
    let paths = config_files(files)?;
    let read = paths.iter().map(|path| files.document(path)).collect::<Result<Vec<_>, _>>()?;
    // containerd panics on a proxy plugin that has some keys but lacks these.
    let is_whole = |config: &DocumentMut| {
        ["type", "address"].iter().all(|key| edit::get(config, &["proxy_plugins", SOCI, key]).is_some())
    };
    let has_plugin = read.iter().any(is_whole);
    for (path, mut config) in paths.iter().zip(read) {
        let before = config.to_string();
        if !is_whole(&config) {
            table(&mut config, &["proxy_plugins"]).map(|plugins| plugins.remove(SOCI));
        }
        if !has_plugin {
            stop_naming_it(&mut config);
        }
        if config.to_string() != before {
            files.restore(path, Some(config.to_string()));
        }
    }
    Ok(())
}

/// NVIDIA's toolkit copies all of CRI's settings, ours too, into a file of its own.
fn stop_naming_it(config: &mut DocumentMut) {
    let names_it = |settings: &dyn TableLike| settings.get("snapshotter").and_then(Item::as_str) == Some(SOCI);
    for version in [2, 3] {
        table(config, Tables::of(version).snapshots)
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

/// Unlike `edit::table`, it makes none that is missing.
fn table<'a>(config: &'a mut DocumentMut, path: &[&str]) -> Option<&'a mut dyn TableLike> {
    edit::get(config, path)?;
    edit::table(config, path).ok()
}
