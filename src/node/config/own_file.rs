//! Chooses the file of containerd's config that takes our settings, and makes it fit for them.

use std::path::Path;

use toml_edit::{DocumentMut, Item};

use super::edit;
use crate::node::{
    Error,
    host::{
        Host,
        configs::{HostConfig, MIGRATES_EACH_FILE, config_files, imports_of, is_imported, rancher_drop_in},
        files::Files,
        layout::OLD_CRI,
    },
};

/// The short names of version 1 of the config, and the full ones.
const PLUGIN_NAMES: [(&str, &str); 14] = [
    ("cri", OLD_CRI),
    ("cgroups", "io.containerd.monitor.v1.cgroups"),
    ("linux", "io.containerd.runtime.v1.linux"),
    ("task", "io.containerd.runtime.v2.task"),
    ("scheduler", "io.containerd.gc.v1.scheduler"),
    ("bolt", "io.containerd.metadata.v1.bolt"),
    ("opt", "io.containerd.internal.v1.opt"),
    ("restart", "io.containerd.internal.v1.restart"),
    ("diff-service", "io.containerd.service.v1.diff-service"),
    ("aufs", "io.containerd.snapshotter.v1.aufs"),
    ("btrfs", "io.containerd.snapshotter.v1.btrfs"),
    ("devmapper", "io.containerd.snapshotter.v1.devmapper"),
    ("overlayfs", "io.containerd.snapshotter.v1.overlayfs"),
    ("zfs", "io.containerd.snapshotter.v1.zfs"),
];

/// Returns the file's path. It then exists, has a version of 2 or later, and is read by containerd.
pub fn prepare(host: &Host, files: &mut Files) -> Result<String, Error> {
    let main = &host.installation.config;
    let mut versions = Vec::new();
    for path in config_files(files)? {
        let config = HostConfig::read(files, &path)?;
        if config.text(&[], "version").is_some() {
            return Err(files.wrong(&path, None, "its version is in quotes, and containerd takes only a number"));
        }
        versions.push(config.number(&[], "version").filter(|&version| version > 1));
    }
    if let Some(version @ 5..) = versions[0] {
        return Err(files.wrong(main, None, format!("it is of version {version}, and this program knows 2 to 4")));
    }
    // containerd refuses an imported file whose version is newer than the main config's.
    let newest = versions.iter().flatten().fold(if host.containerd_version < (2, 0) { 2 } else { 3 }, |a, &b| a.max(b));
    let path = if host.installation.rancher.is_some() { import_drop_in(host, files)? } else { main.clone() };
    files.edit_toml(&path, |config| {
        let has_old_tables = versions[0].is_none() && name_plugins_in_full(config)?;
        // Between these versions containerd ignores CRI's table in a file of version 1, and so it must go on doing.
        let is_read = !((2, 0)..MIGRATES_EACH_FILE).contains(&host.containerd_version);
        edit::set(config, &[], "version", versions[0].unwrap_or(if has_old_tables && is_read { 2 } else { newest }))
    })?;
    Ok(path)
}

/// Returns whether the file has a table for a plugin.
fn name_plugins_in_full(config: &mut DocumentMut) -> Result<bool, String> {
    let full = |short: &str| match PLUGIN_NAMES.iter().find(|(own, _)| *own == short) {
        Some((_, full)) => Ok((*full).to_owned()),
        None if short.contains('.') => Ok(short.into()),
        None => {
            Err(format!("it is of version 1, and has the unknown plugin {short:?}: run `containerd config migrate`"))
        }
    };
    for key in ["disabled_plugins", "required_plugins"] {
        for name in config.get_mut(key).and_then(Item::as_array_mut).into_iter().flat_map(|names| names.iter_mut()) {
            *name = full(name.as_str().unwrap_or_default())?.into();
        }
    }
    let Some(plugins) = edit::existing(config, &["plugins"]) else { return Ok(false) };
    for short in Vec::from_iter(plugins.iter().map(|(name, _)| name.to_owned())) {
        let (name, settings) = (full(&short)?, plugins.remove(&short).unwrap_or_default());
        plugins.insert(&name, settings);
    }
    Ok(!plugins.is_empty())
}

/// Has the config that k3s or RKE2 writes at each start import a file of ours, and returns that file's path.
fn import_drop_in(host: &Host, files: &mut Files) -> Result<String, Error> {
    let main = &host.installation.config;
    let (path, imports) = (rancher_drop_in(files, main)?, imports_of(files, main)?);
    let wrong = |cause| Err(host.files.wrong(main, None, cause));
    if !files.exists(main) {
        return wrong("it does not exist: start k3s or RKE2 once, and run this again");
    } else if host.containerd_version < (2, 0) {
        return wrong(
            "k3s or RKE2 writes it, and a containerd before 2.0 cannot merge our settings into it: upgrade them",
        );
    } else if imports.iter().any(|pattern| is_imported(&path, pattern)) {
        return Ok(path);
    } else if !imports.is_empty() {
        return wrong("its template imports only single files: add a pattern that ends in /*.toml to its imports");
    }
    let templates = ["config-v3.toml.tmpl", "config.toml.tmpl"]
        .map(|name| Path::new(main).with_file_name(name).display().to_string());
    let theirs = templates.iter().find_map(|own| Some((own, files.get(own).ok()??)));
    let (template, text) = theirs.unwrap_or((&templates[0], "{{ template \"base\" . }}\n".into()));
    // An upgrade may bring a base template that has `imports` itself, and TOML allows no key twice. But containerd takes
    // the key in capitals too. With a star, it does not mind if the file is missing.
    let pattern = serde_json::json!(format!("{}*.toml", path.trim_end_matches(".toml")));
    files.put(template, &format!("IMPORTS = [{pattern}] # soci-proxy\n{text}"))?;
    Ok(path)
}
