//! Copies this program from the pod's image to the host.

use std::{
    fs::{self, File, Permissions},
    io::{self, Read, Seek},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use crate::{
    node::{
        Doing, Error,
        host::{
            files::{GKE_FOLDER, OWN_FOLDER},
            versions,
        },
    },
    oci::{Digest, Hasher},
};

const NAME: &str = "soci-proxy";

/// The program is held as an open file, because the pod cannot reach its image once it has changed its root to the host's.
pub struct OwnProgram(File, Digest);

impl OwnProgram {
    pub fn open() -> Result<Self, Error> {
        open(Path::new("/proc/self/exe")).map(|(file, digest)| Self(file, digest)).doing("this program cannot be read")
    }

    /// The folder that it is installed in on this host. A node keeps the one that it has.
    pub fn folder() -> &'static str {
        let is_gke = Path::new(GKE_FOLDER).parent().is_some_and(Path::is_dir) && !Path::new(OWN_FOLDER).exists();
        if is_gke { GKE_FOLDER } else { OWN_FOLDER }
    }

    pub fn is_installed(&self) -> bool {
        open(&Path::new(Self::folder()).join(NAME)).is_ok_and(|(_, digest)| digest == self.1)
    }

    /// Installs the program, and returns its path.
    pub fn install(&self) -> Result<String, Error> {
        let (folder, path) = (Self::folder(), format!("{}/{NAME}", Self::folder()));
        let installed = stage(&self.0, folder).and_then(|copy| Ok(copy.persist(&path)?));
        installed.inspect_err(|_| drop(fs::remove_dir(folder))).doing(format_args!("cannot install {path}"))?;
        Ok(path)
    }
}

fn open(path: &Path) -> io::Result<(File, Digest)> {
    let (mut file, mut hasher, mut piece) = (File::open(path)?, Hasher::sha256(), vec![0; 1 << 16]);
    while let read @ 1.. = file.read(&mut piece)? {
        hasher.update(&piece[..read]);
    }
    Ok((file, hasher.finish()))
}

/// Copies a program to a temporary file in `folder`, and checks that the copy runs on this host.
fn stage(mut program: &File, folder: &str) -> io::Result<tempfile::TempPath> {
    fs::create_dir_all(folder)?;
    let mut copy = tempfile::NamedTempFile::new_in(folder)?;
    program.rewind()?;
    io::copy(&mut program, &mut copy)?;
    copy.as_file().set_permissions(Permissions::from_mode(0o755))?;
    copy.as_file().sync_all()?;
    let copy = copy.into_temp_path();
    versions::of(&copy)
        .map(|_| copy)
        .ok_or_else(|| io::Error::other("it does not run on this host, which needs glibc 2.34 or later"))
}
