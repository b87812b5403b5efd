//! Reads the versions of a host's programs, and knows which snapshotter versions are too old.

use std::{path::Path, process::Command};

use super::{files::Files, installation::Installation};
use crate::base::version::{Version, release_in};

/// Major and minor.
pub type ProgramVersion = (u32, u32);

pub const SNAPSHOTTER: &str = "soci-snapshotter-grpc";

/// The installed program's version, or `None` if the program is missing or prints no version.
pub fn installed(files: &Files, program: &str) -> Option<ProgramVersion> {
    of(&files.path(&files.program(program)?)?)
}

pub fn of_containerd(files: &Files) -> Option<ProgramVersion> {
    major_and_minor(release_of_containerd(files)?)
}

pub fn release_of_containerd(files: &Files) -> Option<Version> {
    let mut programs = Installation::of(files).program.into_iter().chain(files.program("containerd"));
    programs.find_map(|program| release_of(&files.path(&program)?))
}

pub fn of(program: &Path) -> Option<ProgramVersion> {
    major_and_minor(release_of(program)?)
}

/// Runs `program --version`. Returns `None` if the program does not run or prints no version.
fn release_of(program: &Path) -> Option<Version> {
    let printed = Command::new(program).arg("--version").output().ok()?.stdout;
    String::from_utf8(printed).ok()?.split_whitespace().find_map(release_in)
}

fn major_and_minor(release: Version) -> Option<ProgramVersion> {
    Some((release.major.try_into().ok()?, release.minor.try_into().ok()?))
}

/// Returns a reason if the snapshotter is too old for the forward way. Only from 0.15 does an insecure mirror make it
/// look for an index over plain HTTP, and so through `HTTP_PROXY`.
pub fn cannot_forward(snapshotter: Option<ProgramVersion>) -> Option<String> {
    let (major, minor) = snapshotter.filter(|&version| version < (0, 15))?;
    Some(format!("the snapshotter is {major}.{minor}, and before 0.15 it bypasses a forward proxy"))
}

/// Returns a reason if the snapshotter is too old to start containers lazily without read errors.
pub fn misreads(snapshotter: Option<ProgramVersion>) -> Option<String> {
    let (major, minor) = snapshotter.filter(|&version| version < (0, 14))?;
    Some(format!("the snapshotter is {major}.{minor}, and before 0.14 it misreads multi-member gzip layers"))
}
