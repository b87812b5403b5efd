//! Reads and edits a host's files. Edits are held in memory, so nothing is written unless all of them succeed.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, Permissions},
    io::{self, ErrorKind, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use toml_edit::DocumentMut;

use crate::node::{Doing, Error};

/// Where the DaemonSet and the user data install soci-proxy. It avoids `/usr`, which is read-only on some hosts.
pub const OWN_FOLDER: &str = "/opt/soci-proxy";
pub const OWN_PROGRAM: &str = "/opt/soci-proxy/soci-proxy";
/// Where the DaemonSet installs it on GKE, whose usual system lets a program be written and run nowhere else.
pub const GKE_FOLDER: &str = "/home/kubernetes/bin/soci-proxy";

const PROGRAM_FOLDERS: [&str; 5] = ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/bin"];

#[derive(Clone, Serialize, Deserialize)]
pub struct FileChange {
    pub original: Option<String>,
    pub written: String,
}

#[derive(Clone)]
pub struct Files {
    /// The host's root folder. `None` stands for a blank host, which has no files.
    root: Option<PathBuf>,
    /// The text of files after an earlier run's changes have been undone. `None` means that the file should not exist.
    restored: BTreeMap<String, Option<String>>,
    changes: BTreeMap<String, FileChange>,
}

impl Files {
    pub fn under(root: Option<&Path>) -> Self {
        Self { root: root.map(PathBuf::from), restored: BTreeMap::new(), changes: BTreeMap::new() }
    }

    /// The files of the host on which this runs.
    pub fn here() -> Self {
        Self::under(Some(Path::new("/")))
    }

    pub fn is_blank(&self) -> bool {
        self.root.is_none()
    }

    /// Whether these are the files that the running daemons read.
    pub fn is_this_host(&self) -> bool {
        self.root.as_deref() == Some(Path::new("/"))
    }

    pub fn exists(&self, path: &str) -> bool {
        self.path(path).is_some_and(|path| path.is_file())
    }

    pub fn path(&self, path: &str) -> Option<PathBuf> {
        Some(self.root.as_ref()?.join(path.trim_start_matches('/')))
    }

    pub fn wrong(&self, path: &str, line: Option<usize>, cause: impl std::fmt::Display) -> Error {
        let line = line.map(|line| format!(":{line}")).unwrap_or_default();
        format!("{}{line}: {cause}", self.path(path).unwrap_or(path.into()).display()).into()
    }

    pub fn on_disk(&self, path: &str) -> Result<Option<String>, Error> {
        match self.path(path).map(fs::read_to_string).transpose() {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
            read => read.doing(self.path(path).unwrap_or_default().display()),
        }
    }

    pub fn get(&self, path: &str) -> Result<Option<String>, Error> {
        let pending = self
            .changes
            .get(path)
            .map(|change| Some(change.written.clone()))
            .or_else(|| self.restored.get(path).cloned());
        pending.map_or_else(|| self.on_disk(path), Ok)
    }

    /// The paths in a folder, sorted.
    pub fn list(&self, folder: &str) -> Vec<String> {
        let entries = self.path(folder).and_then(|folder| fs::read_dir(folder).ok()).into_iter().flatten().flatten();
        let mut paths: Vec<_> = entries.map(|entry| format!("{folder}/{}", entry.file_name().display())).collect();
        paths.sort();
        paths
    }

    /// The paths in a folder once the edits have been written, sorted.
    pub fn list_with_edits(&self, folder: &str) -> Vec<String> {
        let added = self.touched().filter(|path| path.rsplit_once('/').is_some_and(|(own, _)| own == folder));
        let all = BTreeSet::from_iter(self.list(folder).into_iter().chain(added.cloned()));
        all.into_iter().filter(|path| !matches!(self.get(path), Ok(None))).collect()
    }

    /// Finds a program on the host. A copy that the DaemonSet installed takes precedence.
    pub fn program(&self, name: &str) -> Option<String> {
        let own = std::env::var("PATH").ok().filter(|_| self.is_this_host()).unwrap_or_default();
        let folders =
            [GKE_FOLDER, OWN_FOLDER].into_iter().chain(own.split(':').filter(|folder| folder.starts_with('/')));
        folders.chain(PROGRAM_FOLDERS).map(|folder| format!("{folder}/{name}")).find(|program| self.exists(program))
    }

    pub fn put(&mut self, path: &str, text: &str) -> Result<(), Error> {
        let original = self.get(path)?;
        if original.as_deref() != Some(text) {
            self.changes.entry(path.into()).or_insert(FileChange { original, written: String::new() }).written =
                text.into();
        }
        Ok(())
    }

    pub fn restore(&mut self, path: &str, text: Option<String>) {
        self.restored.insert(path.into(), text);
    }

    /// The error does not quote the line, which may hold a secret.
    pub fn parse_toml(&self, path: &str, text: &str) -> Result<DocumentMut, Error> {
        text.parse().map_err(|error: toml_edit::TomlError| {
            let line = error.span().map(|span| 1 + text.bytes().take(span.start).filter(|&byte| byte == b'\n').count());
            self.wrong(path, line, error.message())
        })
    }

    /// Parses a TOML file. A missing file gives an empty document.
    pub fn document(&self, path: &str) -> Result<DocumentMut, Error> {
        self.parse_toml(path, &self.get(path)?.unwrap_or_default())
    }

    pub fn parse_json(&self, path: &str, text: &str) -> Result<serde_json::Map<String, serde_json::Value>, Error> {
        serde_json::from_str(text).map_err(|error| self.wrong(path, Some(error.line()), "it is not a JSON object"))
    }

    pub fn edit_toml(
        &mut self,
        path: &str,
        edit: impl FnOnce(&mut DocumentMut) -> Result<(), String>,
    ) -> Result<(), Error> {
        let mut document = self.document(path)?;
        let before = document.to_string();
        edit(&mut document).map_err(|cause| self.wrong(path, None, cause))?;
        match document.to_string() {
            after if after == before => Ok(()),
            after => self.put(path, after.trim_start_matches('\n')),
        }
    }

    pub fn changes(&self) -> impl Iterator<Item = (&String, &FileChange)> {
        self.changes.iter()
    }

    /// The paths of the files whose text in memory may differ from the disk.
    pub fn touched(&self) -> impl Iterator<Item = &String> {
        self.changes.keys().chain(self.restored.keys().filter(|path| !self.changes.contains_key(*path)))
    }

    pub fn differ_from_disk(&self) -> bool {
        self.touched().any(|path| self.get(path).ok() != self.on_disk(path).ok())
    }

    /// Writes a file to disk now, unless it already has this text. `None` deletes it. Returns whether the file changed.
    pub fn replace(&self, path: &str, text: Option<&str>, new_mode: u32) -> Result<bool, Error> {
        let differs = self.on_disk(path)?.as_deref() != text;
        differs.then(|| self.write(path, text, new_mode)).transpose().map(|_| differs)
    }

    /// Writes or deletes a file atomically. It follows symbolic links, and keeps an existing file's mode.
    fn write(&self, path: &str, text: Option<&str>, new_mode: u32) -> Result<(), Error> {
        let (Some(root), Some(named)) = (&self.root, self.path(path)) else { return Ok(()) };
        let write = || {
            let (target, root) =
                (fs::canonicalize(&named).unwrap_or(named.clone()), fs::canonicalize(root).unwrap_or(root.clone()));
            let folder = target.parent().unwrap_or(&root);
            if named.exists() && !target.starts_with(&root) {
                return Err(io::Error::other("it links to a file outside --root"));
            }
            let Some(text) = text else { return fs::remove_file(&target).map(|()| drop(fs::remove_dir(folder))) };
            fs::create_dir_all(folder)?;
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(text.as_bytes())?;
            file.as_file().set_permissions(
                fs::metadata(&target).map_or(Permissions::from_mode(new_mode), |old| old.permissions()),
            )?;
            file.as_file().sync_all()?;
            file.persist(&target).map(drop).map_err(io::Error::from)
        };
        write().doing(named.display())
    }
}
