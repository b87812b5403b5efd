//! Finds which pages of a mounted layer are in the kernel's page cache, and reads pages into it. Every call here blocks.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::Path,
    ptr,
};

use rustix::{
    fs::{Advice, FileType, Mode, OFlags, ResolveFlags, fadvise, fstat, openat2},
    mm::{MapFlags, ProtFlags, mmap, munmap},
};

use crate::soci::{FileParts, Pages};

/// A file is looked at, and read, this many bytes at a time.
const LOOK: u64 = 1 << 30;
const READ: usize = 1 << 20;

/// Opens a regular file of a layer. The path may come from a registry, so it can lead neither out of the layer, nor
/// through a link, nor to a device.
fn open(root: &File, path: &str) -> io::Result<File> {
    let open = |flags| {
        let within = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        openat2(root, path, flags | OFlags::CLOEXEC, Mode::empty(), within)
    };
    match FileType::from_raw_mode(fstat(open(OFlags::PATH)?)?.st_mode) {
        FileType::RegularFile => Ok(open(OFlags::RDONLY)?.into()),
        _ => Err(io::ErrorKind::InvalidInput.into()),
    }
}

/// Reads these parts of a layer's files, until `budget` bytes have been read. It returns how many were.
pub fn read_ahead(root: &Path, files: &[FileParts], budget: u64) -> io::Result<u64> {
    let (root, mut buffer, mut done) = (File::open(root)?, vec![0; READ], 0);
    for (file, wanted) in files.iter().filter_map(|wanted| Some((open(&root, &wanted.path).ok()?, wanted))) {
        // The kernel's own read-ahead would add pages, which the next report would then list as read.
        fadvise(&file, 0, None, Advice::Random)?;
        for part in wanted.ranges() {
            for at in part.clone().step_by(READ) {
                let length = (part.end - at).min(READ as u64).min(budget - done);
                match file.read_at(&mut buffer[..length as usize], at)? {
                    0 if done == budget => return Ok(done),
                    0 => break,
                    read => done += read as u64,
                }
            }
        }
    }
    Ok(done)
}

/// Lists the parts of a layer's files that are in the page cache. No file's content is read.
pub fn cached(root: &Path) -> io::Result<Vec<FileParts>> {
    let (mut files, mut folders) = (Vec::new(), vec![root.to_owned()]);
    while let Some(folder) = folders.pop().filter(|_| files.len() < Pages::MAX_FILES) {
        for entry in fs::read_dir(folder)? {
            let (entry, path) = entry.map(|entry| (entry.file_type(), entry.path()))?;
            match (entry?, path.strip_prefix(root).ok().and_then(Path::to_str)) {
                (kind, _) if kind.is_dir() => folders.push(path),
                (kind, Some(name)) if kind.is_file() => files.extend(cached_parts(&File::open(&path)?, name)?),
                _ => {}
            }
        }
    }
    Ok(files)
}

fn cached_parts(file: &File, path: &str) -> io::Result<Option<FileParts>> {
    let (size, page, mut parts) = (file.metadata()?.len(), rustix::param::page_size(), Vec::<(u64, u64)>::new());
    for offset in (0..size).step_by(LOOK as usize) {
        let pages = residency(file, offset, (size - offset).min(LOOK) as usize, page)?;
        for (at, _) in (offset..).step_by(page).zip(pages).filter(|(_, state)| state & 1 == 1) {
            let start = parts.pop_if(|last| last.1 == at).map_or(at, |last| last.0);
            parts.push((start, size.min(at + page as u64)));
        }
    }
    Ok((!parts.is_empty()).then(|| FileParts { path: path.into(), size, parts }))
}

/// Returns a byte for each page in the range, whose lowest bit is set if the page is in memory.
#[expect(unsafe_code, reason = "mincore has no safe wrapper")]
fn residency(file: &File, offset: u64, length: usize, page: usize) -> io::Result<Vec<u8>> {
    let mut pages = vec![0; length.div_ceil(page)];
    // SAFETY: the kernel chooses the address, and the mapping allows no access, so no memory of ours is touched.
    let mapped = unsafe { mmap(ptr::null_mut(), length, ProtFlags::empty(), MapFlags::PRIVATE, file, offset) }?;
    // SAFETY: the mapping has this length, and `pages` has a byte for each of its pages.
    let outcome = if unsafe { libc::mincore(mapped, length, pages.as_mut_ptr()) } == 0 {
        Ok(pages)
    } else {
        Err(io::Error::last_os_error())
    };
    // SAFETY: nothing refers to the mapping.
    unsafe { munmap(mapped, length) }?;
    outcome
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn reading_ahead_stays_within_the_layer_and_its_budget() {
        let folder = rig::scratch();
        let root = folder.path().join("layer");
        fs::create_dir(&root).unwrap();
        for path in [root.join("file"), folder.path().join("secret")] {
            fs::write(path, [1; 9000]).unwrap();
        }
        symlink("../secret", root.join("link")).unwrap();
        rustix::fs::mknodat(rustix::fs::CWD, root.join("fifo"), FileType::Fifo, Mode::RWXU, 0).unwrap();
        let outside = folder.path().join("secret").display().to_string();
        let whole = |path: &str| FileParts { path: path.into(), size: u64::MAX, parts: vec![(0, u64::MAX)] };
        let files = ["../secret", &outside, "link", "fifo", "absent", "file"].map(whole);
        assert_eq!([u64::MAX, 100].map(|budget| read_ahead(&root, &files, budget).unwrap()), [9000, 100]);
        assert_eq!(cached(&root).unwrap(), [FileParts { path: "file".into(), size: 9000, parts: vec![(0, 9000)] }]);
    }
}
