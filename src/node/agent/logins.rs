//! Keeps the credentials that containerd has pulled with, for as long as a layer of their repository is unfinished.
//!
//! They lie in files, so that the next agent has them too, but only on a file system that is in memory.

use std::{
    collections::HashSet,
    fs::{self, DirBuilder},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::Duration,
};

use parking_lot::Mutex;
use tracing::warn;

use crate::{node::host::state::entries, oci::RepositoryId, upstream::Credential};

/// The most credentials that are kept for one repository. Pods of several tenants may pull from it, each with its own.
const MOST: usize = 8;
/// A pull may wait this long for its index before it has a layer that keeps its credential.
pub const LONGEST_WAIT: Duration = Duration::from_secs(30 * 60);

pub struct PullLogins {
    folder: PathBuf,
    /// This is held while a file is changed.
    turn: Mutex<()>,
}

impl PullLogins {
    pub fn new(run: &Path) -> Self {
        Self { folder: run.join("logins"), turn: Mutex::default() }
    }

    fn path(&self, repository: &RepositoryId) -> PathBuf {
        self.folder.join(blake3::hash(repository.to_string().as_bytes()).to_string())
    }

    /// The repository's credentials, with the one that has last worked first.
    pub fn of(&self, repository: &RepositoryId) -> Vec<Credential> {
        let pairs =
            fs::read(self.path(repository)).ok().and_then(|bytes| serde_json::from_slice::<Vec<String>>(&bytes).ok());
        pairs.iter().flatten().map(|pair| Credential::from_pair(pair)).collect()
    }

    pub fn note(&self, repository: &RepositoryId, credential: &Credential) {
        let (_turn, mut all) = (self.turn.lock(), self.of(repository));
        all.retain(|other| other != credential);
        // The oldest stays, so that wrong credentials which an open proxy never checks cannot displace every right one.
        if all.len() == MOST {
            all.remove(MOST - 2);
        }
        all.insert(0, credential.clone());
        let write = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
            if rustix::fs::statfs(&self.folder)?.f_type != libc::TMPFS_MAGIC {
                return Err(io::Error::other("its folder is not on a tmpfs"));
            }
            let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
            file.write_all(&crate::store::json(&Vec::from_iter(all.iter().map(Credential::pair))))?;
            Ok(file.persist(self.path(repository))?)
        };
        if let Err(error) = write() {
            warn!(%repository, %error, "a pull's credential cannot be kept, so its image is pulled in full");
        }
    }

    /// Deletes the credentials that no pull and none of the `unfinished` repositories can need any more.
    pub fn sweep(&self, unfinished: &HashSet<RepositoryId>) {
        let (_turn, needed) = (self.turn.lock(), HashSet::<_>::from_iter(unfinished.iter().map(|own| self.path(own))));
        for entry in entries(&self.folder).filter(|entry| !needed.contains(&entry.path())) {
            let noted_at = entry.metadata().and_then(|file| file.modified());
            if noted_at.is_ok_and(|at| at.elapsed().is_ok_and(|age| age > LONGEST_WAIT)) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}
