//! Copies this program and the snapshotter from the pod's image to the host.

use std::{
    fs::{self, File, Permissions},
    io::{self, Read, Seek},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use crate::{
    node::{
        Error,
        files::Files,
        units::{OWN_AGENT, OWN_FOLDER, OWN_SNAPSHOTTER},
        versions,
    },
    oci::{Digest, Hasher},
};

/// The programs to install. They are held as open files, because the pod cannot reach its image once it has changed its
/// root to the host's.
pub struct Programs {
    agent: (File, Digest),
    /// An error here is reported only on a node that needs this snapshotter.
    snapshotter: Result<(File, Digest), String>,
}

impl Programs {
    pub fn open(snapshotter: &Path, sums: &[String]) -> Result<Self, Error> {
        let read =
            |path: &Path| open(path).map_err(|cause| format!("the image's {} cannot be read: {cause}", path.display()));
        let snapshotter = read(snapshotter).and_then(|(file, digest)| {
            let is_listed =
                sums.iter().any(|sum| digest.to_string().eq_ignore_ascii_case(&format!("sha256:{}", sum.trim())));
            (is_listed || sums.is_empty())
                .then_some((file, digest))
                .ok_or(format!("the image's snapshotter has {digest}, which is not among the sums given"))
        });
        Ok(Self { agent: read(Path::new("/proc/self/exe"))?, snapshotter })
    }

    /// Installs the programs that are missing or different, and returns their paths. Nothing is installed unless all of
    /// them run on this host.
    pub fn install(&self) -> Result<Vec<&'static str>, Error> {
        let installed = versions::installed(&Files::under(Some(Path::new("/"))), versions::SNAPSHOTTER);
        let is_too_old = installed.is_none() || versions::cannot_forward(installed).is_some();
        let mut wanted = vec![(OWN_AGENT, &self.agent)];
        if is_too_old || Path::new(OWN_SNAPSHOTTER).exists() {
            wanted.push((OWN_SNAPSHOTTER, self.snapshotter.as_ref().map_err(String::clone)?));
        }
        wanted.retain(|(path, (_, digest))| !open(Path::new(path)).is_ok_and(|(_, own)| own == *digest));
        let staged = wanted
            .iter()
            .map(|(path, (file, _))| stage(file).map_err(|cause| format!("cannot install {path}: {cause}")));
        let staged = staged.collect::<Result<Vec<_>, _>>().inspect_err(|_| drop(fs::remove_dir(OWN_FOLDER)))?;
        for (copy, (path, _)) in staged.into_iter().zip(&wanted) {
            copy.persist(path).map_err(|cause| format!("cannot install {path}: {cause}"))?;
        }
        Ok(wanted.into_iter().map(|(path, _)| path).collect())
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
