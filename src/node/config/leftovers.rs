//! Removes what the journal cannot undo in containerd's config: settings that others have added to ours, or copied from
//! ours. NVIDIA's toolkit copies all of CRI's settings into a file of its own.

use toml_edit::{DocumentMut, Item, TableLike};

use super::{edit, mirrors};
use crate::node::{
    Error,
    host::{
        Host,
        configs::config_files,
        files::Files,
        layout::{CriTables, TRANSFER},
    },
};

/// Call this after our own changes have been undone. `unused` are the snapshotters that the host will not use.
pub fn remove(files: &mut Files, unused: &[&str]) -> Result<(), Error> {
    let (host, paths) = (Host::of(files.clone())?, config_files(files)?);
    let read = paths.iter().map(|path| files.document(path)).collect::<Result<Vec<_>, _>>()?;
    // containerd panics if a proxy plugin has some keys but lacks `type` or `address`.
    let is_whole = |config: &DocumentMut, name| {
        ["type", "address"].iter().all(|key| edit::get(config, &["proxy_plugins", name, key]).is_some())
    };
    let unknown = Vec::from_iter(unused.iter().copied().filter(|name| !read.iter().any(|own| is_whole(own, name))));
    // The node's mirrors are back, and containerd would start without CRI if a copy of our `config_path` stood beside them.
    let has_mirrors = !mirrors::named_in(&host).is_empty();
    let editable = paths.iter().zip(read).skip(host.installation.rancher.iter().count());
    for (path, mut config) in editable {
        let before = config.to_string();
        for name in unused {
            if !is_whole(&config, name) {
                edit::existing(&mut config, &["proxy_plugins"]).map(|plugins| plugins.remove(name));
            }
        }
        unknown.iter().for_each(|name| stop_naming(&host, &mut config, name));
        for version in [2, 3].into_iter().filter(|_| has_mirrors && *path != host.installation.config) {
            let registry = edit::existing(&mut config, &CriTables::of(version).registry);
            let has_path = |own: &&mut dyn TableLike| own.get("config_path").and_then(Item::as_str) != Some("");
            registry.filter(has_path).map(|own| own.remove("config_path"));
        }
        if config.to_string() != before {
            files.restore(path, Some(config.to_string()));
        }
    }
    Ok(())
}

fn stop_naming(host: &Host, config: &mut DocumentMut, snapshotter: &str) {
    let names_it = |settings: &dyn TableLike| settings.get("snapshotter").and_then(Item::as_str) == Some(snapshotter);
    let runtimes = host.containerd.runtime_snapshotters().into_iter().map(|(table, _)| table);
    for table in runtimes.chain([2, 3].map(|version| CriTables::of(version).snapshots.into())) {
        edit::existing(config, &table)
            .filter(|settings| names_it(*settings))
            .map(|settings| settings.remove("snapshotter"));
    }
    match edit::existing(config, &TRANSFER).and_then(|transfer| transfer.get_mut("unpack_config")) {
        Some(Item::ArrayOfTables(entries)) => entries.retain(|entry| !names_it(entry)),
        Some(Item::Value(toml_edit::Value::Array(entries))) => {
            entries.retain(|entry| entry.as_inline_table().is_none_or(|entry| !names_it(entry)))
        }
        _ => {}
    }
}
