//! Reads a node's current setup: the configs and versions of containerd and the snapshotter.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use toml::{Table, Value};

use super::{
    CONTAINERD_CONFIG, CONTAINERD_SOCKET, Error, SNAPSHOTTER_CONFIG, SNAPSHOTTER_STATE,
    containerd::{Tables, config_files},
    files::Files,
    services::Service,
    snapshots::{OVERLAY, SOCI},
    state::State,
    units::{self, KEY_FILE},
    versions::{self, Version},
};

pub struct Host {
    pub files: Files,
    pub containerd: Settings,
    pub containerd_version: Version,
    pub snapshotter_version: Option<Version>,
    pub snapshotter: Settings,
    /// The snapshotter's environment variables, from its systemd unit and drop-ins.
    pub environment: HashMap<String, String>,
}

pub struct Settings(pub Table);

impl Settings {
    /// containerd's config with its imports, as containerd of that version merges them.
    pub fn of_containerd(files: &Files, version: Version) -> Result<Self, Error> {
        // Before 2.0, a plugin's whole section comes from the last file that has one.
        let (mut all, depth) = (Table::new(), if version < (2, 0) { 1 } else { usize::MAX });
        for path in config_files(files)? {
            merge(&mut all, table(files, &path)?, depth);
        }
        Ok(Self(all))
    }

    /// The path of containerd's socket. Version 4 of the config keeps this setting in a different table.
    pub fn grpc_address(&self) -> &str {
        let places = [&["plugins", "io.containerd.server.v1.grpc"][..], &["grpc"]];
        places.into_iter().find_map(|place| self.text(place, "address")).unwrap_or(CONTAINERD_SOCKET)
    }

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
        Self::of(Files::under(Some(root)))
    }

    pub fn of(files: Files) -> Result<Self, Error> {
        let is_old = table(&files, CONTAINERD_CONFIG)?.get("version") == Some(&2.into());
        let containerd_version =
            versions::installed(&files, "containerd").unwrap_or(if is_old { (1, 7) } else { (2, 2) });
        Ok(Self {
            containerd: Settings::of_containerd(&files, containerd_version)?,
            containerd_version,
            snapshotter_version: versions::installed(&files, versions::SNAPSHOTTER),
            snapshotter: Settings(table(&files, SNAPSHOTTER_CONFIG)?),
            environment: environment(&files, &units::files_of(&files, Service::Snapshotter))?,
            files,
        })
    }

    pub fn containerd_socket(&self) -> &str {
        self.containerd.grpc_address()
    }

    pub fn cri_tables(&self) -> Tables {
        Tables::of(self.containerd.number(&[], "version").unwrap_or(3))
    }

    /// The name of the snapshotter that CRI uses for pods.
    pub fn cri_snapshotter(&self) -> &str {
        self.containerd.text(self.cri_tables().snapshots, "snapshotter").unwrap_or(OVERLAY)
    }

    pub fn has_soci_plugin(&self) -> bool {
        self.containerd.text(&["proxy_plugins", SOCI], "address").is_some()
    }

    pub fn starts_lazily(&self) -> bool {
        self.snapshotter.flag(&["pull_modes", "parallel_pull_unpack"], "enable") != Some(true)
    }

    pub fn state(&self) -> State {
        State(self.containerd.text(&["proxy_plugins", SOCI, "exports"], "root").unwrap_or(SNAPSHOTTER_STATE).into())
    }

    /// The blob folders of the snapshotter's own content store, and of containerd's.
    pub fn content_stores(&self) -> [PathBuf; 2] {
        let root = Path::new(self.containerd.text(&[], "root").unwrap_or("/var/lib/containerd"));
        [self.state().content(), root.join("io.containerd.content.v1.content/blobs/sha256")]
    }

    /// Looks up one of the snapshotter's environment variables in upper and then lower case, as Go does for proxies.
    pub fn variable(&self, name: &str) -> Option<&str> {
        [name.to_owned(), name.to_lowercase()]
            .iter()
            .find_map(|name| self.environment.get(name).filter(|value| !value.is_empty()))
            .map(|value| &**value)
    }
}

fn table(files: &Files, path: &str) -> Result<Table, Error> {
    let text = files.get(path)?.unwrap_or_default();
    files.parse_toml(path, &text).map(|_| text.parse().unwrap_or_default())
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

fn environment(files: &Files, units: &[String]) -> Result<HashMap<String, String>, Error> {
    let (mut words, mut from_files) = (Vec::new(), Vec::new());
    for text in units.iter().map(|unit| files.get(unit)).collect::<Result<Vec<_>, _>>()?.iter().flatten() {
        for (key, value) in text.lines().filter_map(|line| line.split_once('=')) {
            match key.trim() {
                "Environment" => words.extend(value.split_whitespace().map(String::from)),
                // Skip this file. It names the same proxy, with a key that only the snapshotter should send.
                "EnvironmentFile" if value.ends_with(KEY_FILE) => {}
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
