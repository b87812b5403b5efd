//! Reads containerd's config with its imports, as containerd of a given version merges and migrates them.

use std::path::Path;

use globset::Glob;
use toml::{Table, Value};

use super::{
    files::Files,
    installation::Installation,
    layout::{CriTables, OLD_CRI},
    versions::ProgramVersion,
};
use crate::node::Error;

/// From this version on each file is migrated by itself. Before it, only the merged config is, by the last file's version.
pub const MIGRATES_EACH_FILE: ProgramVersion = (2, 3);

pub struct HostConfig(pub Table);

impl HostConfig {
    pub fn read(files: &Files, path: &str) -> Result<Self, Error> {
        let text = files.get(path)?.unwrap_or_default();
        files.parse_toml(path, &text).map(|_| Self(text.parse().unwrap_or_default()))
    }

    /// CRI's settings for images are then in the tables of version 3, wherever the files have them.
    pub fn of_containerd(files: &Files, version: ProgramVersion) -> Result<Self, Error> {
        // Before 2.0, a plugin's whole section comes from the last file that has one.
        let (mut all, depth) = (Self(Table::new()), if version < (2, 0) { 1 } else { usize::MAX });
        for path in config_files(files)? {
            let mut own = Self::read(files, &path)?;
            if let Some(Value::Table(plugins)) = own.0.get_mut("plugins") {
                plugins.remove("cri").map(|cri| plugins.insert(OLD_CRI.into(), cri));
            }
            if own.number(&[], "version") == Some(1) {
                own.0.remove("version");
            }
            if version >= MIGRATES_EACH_FILE && own.number(&[], "version").is_none_or(|own| own < 3) {
                own.migrate(version);
            }
            merge(&mut all.0, own.0, depth);
        }
        if version < (2, 0) || (version < MIGRATES_EACH_FILE && all.number(&[], "version") == Some(2)) {
            all.migrate(version);
        }
        Ok(all)
    }

    /// Reads this host's config without asking containerd for its version, which would start a program.
    pub fn of_this_containerd() -> Option<Self> {
        Self::of_containerd(&Files::here(), (2, 0)).ok()
    }

    fn migrate(&mut self, version: ProgramVersion) {
        let (old, new) = (CriTables::of(2), CriTables::of(3));
        let mut images = self.table(&new.cri).filter(|_| version >= (2, 0)).cloned().unwrap_or_default();
        let mut take = |path: &[&str], keys: &[&str]| {
            images.extend(keys.iter().filter_map(|&key| Some((key.into(), self.get(path, key)?.clone()))));
        };
        take(&old.cri, &["registry", "max_concurrent_downloads", "image_pull_with_sync_fs"]);
        // containerd 2 migrates these only from a file that lists a runtime.
        if version < (2, 0) || self.get(old.snapshots, "runtimes").is_some() {
            take(old.snapshots, &["snapshotter", "disable_snapshot_annotations", "discard_unpacked_layers"]);
        }
        if let Some(Value::Table(plugins)) = self.0.get_mut("plugins") {
            plugins.insert(new.cri[1].into(), images.into());
        }
    }

    /// The snapshotters that runtime classes name, each with the path of the table that names it.
    pub fn runtime_snapshotters(&self) -> Vec<(Vec<&str>, &str)> {
        let named = |list: &'static [&'static str]| {
            self.table(list).into_iter().flatten().filter_map(move |(runtime, settings)| {
                let snapshotter = settings.get("snapshotter")?.as_str().filter(|name| !name.is_empty())?;
                Some(([list, &[&**runtime]].concat(), snapshotter))
            })
        };
        CriTables::RUNTIME_LISTS.into_iter().flat_map(named).collect()
    }

    pub fn table(&self, path: &[&str]) -> Option<&Table> {
        path.iter().try_fold(&self.0, |table, key| table.get(*key)?.as_table())
    }

    pub fn get(&self, path: &[&str], key: &str) -> Option<&Value> {
        self.table(path)?.get(key)
    }

    pub fn flag(&self, path: &[&str], key: &str) -> Option<bool> {
        self.get(path, key)?.as_bool()
    }

    pub fn number(&self, path: &[&str], key: &str) -> Option<i64> {
        self.get(path, key)?.as_integer()
    }

    pub fn text(&self, path: &[&str], key: &str) -> Option<&str> {
        self.get(path, key)?.as_str().filter(|text| !text.is_empty())
    }

    /// The table at `key`, unless it is missing or empty.
    pub fn entries(&self, path: &[&str], key: &str) -> Option<&Table> {
        self.get(path, key)?.as_table().filter(|table| !table.is_empty())
    }
}

/// Merges `from` into `into`. Tables nested deeper than `depth` are replaced instead of merged.
fn merge(into: &mut Table, from: Table, depth: usize) {
    for (key, value) in from {
        match (into.get_mut(&key), value) {
            (Some(Value::Table(into)), Value::Table(from)) if depth > 0 => merge(into, from, depth - 1),
            (_, value) => drop(into.insert(key, value)),
        }
    }
}

/// The paths or patterns that a file imports. containerd's default config names `conf.d/*.toml`, but it reads only what a
/// file names.
pub fn imports_of(files: &Files, path: &str) -> Result<Vec<String>, Error> {
    let config = HostConfig::read(files, path)?;
    let listed = config.get(&[], "imports").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str);
    Ok(listed.map(|pattern| Path::new(path).with_file_name("").join(pattern).display().to_string()).collect())
}

pub fn is_imported(path: &str, pattern: &str) -> bool {
    Glob::new(pattern).is_ok_and(|glob| glob.compile_matcher().is_match(path))
}

/// The file that holds our settings on k3s and RKE2, which write the main config afresh at each start.
pub fn rancher_drop_in(files: &Files, config: &str) -> Result<String, Error> {
    let is_old = HostConfig::read(files, config)?.number(&[], "version") == Some(2);
    let usual = Path::new(config).with_file_name(if is_old { "config.toml.d" } else { "config-v3.toml.d" });
    let imported =
        imports_of(files, config)?.into_iter().rev().find_map(|own| Some(own.strip_suffix("/*.toml")?.into()));
    Ok(format!("{}/soci-proxy.toml", imported.unwrap_or(usual.display().to_string())))
}

/// containerd's config, and then the files that it imports, in the order in which containerd reads them.
pub fn config_files(files: &Files) -> Result<Vec<String>, Error> {
    let installation = Installation::of(files);
    let (mut paths, mut done) = (vec![installation.config.clone()], 0);
    while let Some(path) = paths.get(done).cloned() {
        let mut patterns = imports_of(files, &path)?;
        if done == 0 && installation.rancher.is_some() {
            patterns.push(rancher_drop_in(files, &path)?);
        }
        for pattern in patterns {
            let mut found = files.list_with_edits(pattern.rsplit_once('/').map_or("", |(folder, _)| folder));
            found.retain(|own| is_imported(own, &pattern) && !paths.contains(own));
            paths.extend(found);
        }
        done += 1;
    }
    Ok(paths)
}
