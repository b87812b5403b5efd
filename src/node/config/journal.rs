//! The journal of what the last `node-config` run changed: each file's original text, and the text that was written.
//! Released versions have left journals on nodes, so the format must stay compatible.

use std::collections::BTreeMap;

use super::undo::undo;
use crate::node::{
    Error,
    host::files::{FileChange, Files},
};

const PATH: &str = "/etc/soci-proxy/node-config.json";

pub struct Journal(BTreeMap<String, FileChange>);

impl Journal {
    pub fn load(files: &Files) -> Result<Self, Error> {
        let changes = files.on_disk(PATH)?.map(|text| serde_json::from_str(&text)).transpose();
        Ok(Self(changes.map_err(|error| files.wrong(PATH, Some(error.line()), "it is damaged"))?.unwrap_or_default()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the current text of each file that `commit` would write, or `None` for a file that does not exist.
    pub fn originals(files: &Files) -> Result<Vec<(String, Option<String>)>, Error> {
        files.touched().map(String::as_str).chain([PATH]).map(|path| Ok((path.into(), files.on_disk(path)?))).collect()
    }

    /// Reverses a commit, given what `originals` returned before it.
    pub fn put_back(files: &Files, originals: &[(String, Option<String>)]) -> Result<(), Error> {
        let outcomes = originals.iter().map(|(path, text)| files.replace(path, text.as_deref(), mode_of(path)));
        // One file that cannot be written does not keep the others from it.
        Vec::from_iter(outcomes).into_iter().try_for_each(|outcome| outcome.map(drop))
    }

    pub fn undo(self, files: &mut Files) -> Result<(), Error> {
        for (path, change) in self.0 {
            let restored = files.on_disk(&path)?.map(|current| undo(files, &path, change, &current)).transpose()?;
            files.restore(&path, restored.flatten());
        }
        Ok(())
    }

    /// Writes the files that differ from the disk, and returns their paths.
    pub fn commit(files: &Files) -> Result<Vec<String>, Error> {
        let (journal, mut changed) = (files.changes().collect::<BTreeMap<_, _>>(), Vec::new());
        // Write the journal first, so that an interrupted run can still be undone.
        if !journal.is_empty() {
            files.replace(
                PATH,
                Some(&serde_json::to_string_pretty(&journal).expect("its keys are text")),
                mode_of(PATH),
            )?;
        }
        for path in files.touched() {
            if files.replace(path, files.get(path)?.as_deref(), mode_of(path))? {
                changed.push(path.clone());
            }
        }
        if journal.is_empty() {
            files.replace(PATH, None, 0)?;
        }
        Ok(changed)
    }
}

/// Only its owner may read the journal, because the original files in it may hold secrets.
fn mode_of(path: &str) -> u32 {
    if path == PATH { 0o600 } else { 0o644 }
}
