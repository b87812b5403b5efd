//! What the last run changed: each file as it was, and as it was written. Its format is a released one.

use std::collections::BTreeMap;

use super::{
    Error,
    files::{Change, Files},
    undo::undo,
};

const PATH: &str = "/etc/soci-proxy/node-config.json";

pub struct Journal(BTreeMap<String, Change>);

impl Journal {
    pub fn load(files: &Files) -> Result<Self, Error> {
        let changes = files.on_disk(PATH)?.map(|text| serde_json::from_str(&text)).transpose();
        Ok(Self(changes.map_err(|error| files.wrong(PATH, Some(error.line()), "it is damaged"))?.unwrap_or_default()))
    }

    pub fn undo(self, files: &mut Files) -> Result<(), Error> {
        for (path, change) in self.0 {
            let restored = files.on_disk(&path)?.map(|current| undo(files, &path, change, &current)).transpose()?;
            files.restore(&path, restored.flatten());
        }
        Ok(())
    }

    /// Writes the files that differ, and gives their paths.
    pub fn commit(files: &Files) -> Result<Vec<String>, Error> {
        let (journal, mut changed) = (files.changes().collect::<BTreeMap<_, _>>(), Vec::new());
        // First, so that a run which is cut short can still be undone. The originals may hold secrets.
        if !journal.is_empty() {
            files.write(PATH, Some(&serde_json::to_string_pretty(&journal).expect("its keys are text")), 0o600)?;
        }
        for path in files.touched() {
            let text = files.get(path)?;
            if text != files.on_disk(path)? {
                files.write(path, text.as_deref(), 0o644)?;
                changed.push(path.clone());
            }
        }
        if journal.is_empty() && files.on_disk(PATH)?.is_some() {
            files.write(PATH, None, 0)?;
        }
        Ok(changed)
    }
}
