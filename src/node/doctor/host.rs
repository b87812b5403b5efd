//! What a node's files and programs say.

use std::{collections::HashMap, os::unix::net::UnixStream, path::Path, process::Command};

use globset::Glob;
use toml::{Table, Value};

use crate::node::{
    CONTAINERD_CONFIG, Error, SNAPSHOTTER_CONFIG, SNAPSHOTTER_SOCKET, SNAPSHOTTER_STATE, SNAPSHOTTER_UNIT, files::Files,
};

const UNIT_FOLDERS: [&str; 4] =
    ["/usr/lib/systemd/system", "/usr/local/lib/systemd/system", "/run/systemd/system", "/etc/systemd/system"];

pub struct Host {
    pub files: Files,
    pub containerd: Settings,
    /// Major and minor.
    pub containerd_version: (u32, u32),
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
        let containerd_version = containerd_version(&files, root)
            .unwrap_or(if containerd.get("version") == Some(&2.into()) { (1, 7) } else { (2, 2) });
        let default_imports = (containerd_version >= (2, 2)).then(|| vec!["conf.d/*.toml".into()]);
        for pattern in containerd
            .get("imports")
            .and_then(Value::as_array)
            .cloned()
            .or(default_imports)
            .iter()
            .flatten()
            .filter_map(Value::as_str)
        {
            let pattern = Path::new(CONTAINERD_CONFIG).with_file_name("").join(pattern).display().to_string();
            let (Ok(glob), Some((folder, _))) = (Glob::new(&pattern), pattern.rsplit_once('/')) else { continue };
            for path in files.list(folder).iter().filter(|path| glob.compile_matcher().is_match(path)) {
                merge(&mut containerd, table(&files, path)?);
            }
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

fn merge(into: &mut Table, from: Table) {
    for (key, value) in from {
        match (into.get_mut(&key), value) {
            (Some(Value::Table(into)), Value::Table(from)) => merge(into, from),
            (_, value) => drop(into.insert(key, value)),
        }
    }
}

fn containerd_version(files: &Files, root: &Path) -> Option<(u32, u32)> {
    let program = if root == Path::new("/") { "containerd".into() } else { files.path("/usr/bin/containerd")? };
    let printed = String::from_utf8(Command::new(program).arg("--version").output().ok()?.stdout).ok()?;
    printed.split_whitespace().find_map(|word| {
        let mut numbers = word.trim_start_matches('v').split('.').map(str::parse);
        Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
    })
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
