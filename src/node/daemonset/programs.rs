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
            files::{OWN_FOLDER, OWN_PROGRAM},
            versions,
        },
    },
    oci::{Digest, Hasher},
};

/// The program is held as an open file, because the pod cannot reach its image once it has changed its root to the host's.
pub struct OwnProgram(File, Digest);

impl OwnProgram {
    pub fn open() -> Result<Self, Error> {
        open(Path::new("/proc/self/exe")).map(|(file, digest)| Self(file, digest)).doing("this program cannot be read")
    }

    /// Installs the program if the host's is missing or different, and then returns its path.
    pub fn install(&self) -> Result<Option<&'static str>, Error> {
        if open(Path::new(OWN_PROGRAM)).is_ok_and(|(_, digest)| digest == self.1) {
            return Ok(None);
        }
        let installed = stage(&self.0).and_then(|copy| Ok(copy.persist(OWN_PROGRAM)?));
        installed
            .inspect_err(|_| drop(fs::remove_dir(OWN_FOLDER)))
            .doing(format_args!("cannot install {OWN_PROGRAM}"))?;
        Ok(Some(OWN_PROGRAM))
    }
}

fn open(path: &Path) -> io::Result<(File, Digest)> {
    let (mut file, mut hasher, mut piece) = (File::open(path)?, Hasher::sha256(), vec![0; 1 << 16]);
    while let read @ 1.. = file.read(&mut piece)? {
        hasher.update(&piece[..read]);
    }
    Ok((file, hasher.finish()))
}

/// Copies a program to a temporary file in `OWN_FOLDER`, and checks that the copy runs on this host.
fn stage(mut program: &File) -> io::Result<tempfile::TempPath> {
    fs::create_dir_all(OWN_FOLDER)?;
    let mut copy = tempfile::NamedTempFile::new_in(OWN_FOLDER)?;
    program.rewind()?;
    io::copy(&mut program, &mut copy)?;
    copy.as_file().set_permissions(Permissions::from_mode(0o755))?;
    copy.as_file().sync_all()?;
    let copy = copy.into_temp_path();
    versions::of(&copy)
        .map(|_| copy)
        .ok_or_else(|| io::Error::other("it does not run on this host, which needs glibc 2.34 or later"))
}
