//! What a node's files and programs say.

use std::{collections::HashMap, os::unix::net::UnixStream, path::Path};

use toml::{Table, Value};

use crate::node::{
    CONTAINERD_CONFIG, Error, SNAPSHOTTER_CONFIG, SNAPSHOTTER_SOCKET, SNAPSHOTTER_STATE, SNAPSHOTTER_UNIT,
    containerd::imported,
    files::Files,
    versions::{self, Version},
};

const UNIT_FOLDERS: [&str; 4] =
    ["/usr/lib/systemd/system", "/usr/local/lib/systemd/system", "/run/systemd/system", "/etc/systemd/system"];

pub struct Host {
    pub files: Files,
    pub containerd: Settings,
    pub containerd_version: Version,
    pub snapshotter_version: Option<Version>,
    pub snapshotter: Settings,
    /// The snapshotter's.
    pub environment: HashMap<String, String>,
    /// `None` for a folder of files, where nothing runs.
    pub snapshotter_runs: Option<bool>,
    /// Whether it started before its settings last changed.
    pub snapshotter_is_stale: bool,
}

pub struct Settings(pub Table);

impl Settings {
    pub fn get(&self, path: &[&str], key: &str) -> Option<&Value> {
        path.iter().try_fold(&self.0, |table, key| table.get(*key)?.as_table())?.get(key)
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
}

impl Host {
    pub fn read(root: &Path) -> Result<Self, Error> {
        let files = Files::under(Some(root));
        let mut containerd = table(&files, CONTAINERD_CONFIG)?;
        let containerd_version = versions::installed(&files, "containerd")
            .unwrap_or(if containerd.get("version") == Some(&2.into()) { (1, 7) } else { (2, 2) });
        let default_imports = (containerd_version >= (2, 2)).then(|| vec!["conf.d/*.toml".into()]);
        let imports = containerd.get("imports").and_then(Value::as_array).cloned().or(default_imports);
        // Before 2.0, a plugin's whole section comes from the last file that has one.
        let depth = if containerd_version < (2, 0) { 1 } else { usize::MAX };
        for path in imported(&files, imports.iter().flatten().filter_map(Value::as_str)) {
            merge(&mut containerd, table(&files, &path)?, depth);
        }
        let units = UNIT_FOLDERS.map(|folder| format!("{folder}/{SNAPSHOTTER_UNIT}"));
        let units: Vec<_> =
            units.iter().cloned().chain(units.iter().flat_map(|unit| files.list(&format!("{unit}.d")))).collect();
        let changed_at = |path: &str| files.path(path)?.metadata().ok()?.modified().ok();
        let started_at = files
            .path(&format!("{SNAPSHOTTER_STATE}/metadata.db"))
            .and_then(|made_at_each_start| made_at_each_start.metadata().ok()?.created().ok());
        Ok(Self {
            containerd: Settings(containerd),
            containerd_version,
            snapshotter_version: versions::installed(&files, versions::SNAPSHOTTER),
            snapshotter: Settings(table(&files, SNAPSHOTTER_CONFIG)?),
            environment: environment(&files, &units)?,
            snapshotter_runs: (root == Path::new("/")).then(|| UnixStream::connect(SNAPSHOTTER_SOCKET).is_ok()),
            snapshotter_is_stale: started_at.is_some()
                && units
                    .iter()
                    .map(|unit| &**unit)
                    .chain([SNAPSHOTTER_CONFIG])
                    .any(|path| changed_at(path) > started_at),
            files,
        })
    }

    /// In either case, as Go reads it.
    pub fn variable(&self, name: &str) -> Option<&str> {
        [name.to_owned(), name.to_lowercase()]
            .iter()
            .find_map(|name| self.environment.get(name).filter(|value| !value.is_empty()))
            .map(|value| &**value)
    }
}

pub fn table(files: &Files, path: &str) -> Result<Table, Error> {
    let text = files.get(path)?.unwrap_or_default();
    files.parse_toml(path, &text).map(|_| text.parse().unwrap_or_default())
}

/// Tables below `depth` are replaced whole.
fn merge(into: &mut Table, from: Table, depth: usize) {
    for (key, value) in from {
        match (into.get_mut(&key), value) {
            (Some(Value::Table(into)), Value::Table(from)) if depth > 0 => merge(into, from, depth - 1),
            (_, value) => drop(into.insert(key, value)),
        }
    }
}

fn environment(files: &Files, units: &[String]) -> Result<HashMap<String, String>, Error> {
    let (mut words, mut from_files) = (Vec::new(), Vec::new());
    for text in units.iter().map(|unit| files.get(unit)).collect::<Result<Vec<_>, _>>()?.iter().flatten() {
        for (key, value) in text.lines().filter_map(|line| line.split_once('=')) {
            match key.trim() {
                "Environment" => words.extend(value.split_whitespace().map(String::from)),
                "EnvironmentFile" => from_files.extend(
                    files
                        .get(value.trim().trim_start_matches('-'))?
                        .iter()
                        .flat_map(|text| text.lines().map(String::from)),
                ),
                _ => {}
            }
        }
    }
    let pair = |word: &String| {
        word.replace(['"', '\''], "").split_once('=').map(|(name, value)| (name.trim().into(), value.trim().into()))
    };
    Ok(words.iter().chain(&from_files).filter_map(pair).collect())
}
