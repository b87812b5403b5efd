//! Lists the files that a start reads, and the files and folders of which it reads nothing.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
};

use super::{
    files::LayerFiles,
    ranges::{Ranges, length},
};

const LISTED: usize = 20;

#[derive(Clone, Default)]
pub struct PathUsage {
    /// A folder's path ends with a slash.
    pub path: String,
    pub size: u64,
    pub read: u64,
    pub files: u64,
}

impl PathUsage {
    fn add(&mut self, other: &Self) {
        (self.size, self.read, self.files) = (self.size + other.size, self.read + other.read, self.files + other.files);
    }
}

/// Each list holds the largest, and each sum is of all. Sizes are uncompressed.
#[derive(Default)]
pub struct FileUsage {
    pub read: Vec<PathUsage>,
    pub all_read: PathUsage,
    pub unread: Vec<PathUsage>,
    pub all_unread: PathUsage,
}

/// The folders that hold a file, from the outermost, and then the file itself.
fn lineage(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('/').map(|(at, _)| &path[..=at]).chain([path])
}

impl FileUsage {
    pub(super) fn of(files: &LayerFiles, read: &Ranges) -> Self {
        let (mut usage, mut touched, mut unread) = (Self::default(), HashSet::new(), HashMap::<_, PathUsage>::new());
        for file in files.iter().filter(|file| read.overlaps(&file.data)) {
            let size = length(&file.data);
            let read = size - read.gaps(&file.data).map(|gap| length(&gap)).sum::<u64>();
            usage.read.push(PathUsage { path: file.path.to_string(), size, read, files: 1 });
            touched.extend(lineage(&file.path));
        }
        for file in files.iter() {
            if let Some(outermost) = lineage(&file.path).find(|path| !touched.contains(path)) {
                unread.entry(outermost).or_default().add(&PathUsage {
                    size: length(&file.data),
                    files: 1,
                    ..PathUsage::default()
                });
            }
        }
        usage.unread = unread.into_iter().map(|(path, share)| PathUsage { path: path.into(), ..share }).collect();
        usage.read.iter().for_each(|share| usage.all_read.add(share));
        usage.unread.iter().for_each(|share| usage.all_unread.add(share));
        usage.keep_largest();
        usage
    }

    pub fn add(&mut self, other: Self) {
        self.read.extend(other.read);
        self.unread.extend(other.unread);
        self.all_read.add(&other.all_read);
        self.all_unread.add(&other.all_unread);
        self.keep_largest();
    }

    fn keep_largest(&mut self) {
        for list in [&mut self.read, &mut self.unread] {
            list.sort_by(|one, other| {
                (Reverse((one.read, one.size)), &one.path).cmp(&(Reverse((other.read, other.size)), &other.path))
            });
            list.truncate(LISTED);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{super::files::tests::files, *};

    #[test]
    fn read_files_are_listed_by_their_bytes_and_the_others_by_their_outermost_unread_folder() {
        let files =
            files([("lib/a.so", 1024), ("lib/b.so", 512), ("lib/doc/x", 512), ("lib/doc/y/z", 512), ("lib/c", 9)]);
        let usage = FileUsage::of(&files, &[600..700, 2048..2560].into_iter().collect());
        let shown = |list: &[PathUsage]| {
            Vec::from_iter(list.iter().map(|own| format!("{} {} {}", own.path, own.read, own.size)))
        };
        assert_eq!(shown(&usage.read), ["lib/b.so 512 512", "lib/a.so 100 1024"]);
        assert_eq!(shown(&usage.unread), ["lib/doc/ 0 1024", "lib/c 0 9"]);
        assert_eq!((usage.all_read.read, usage.all_unread.files), (612, 3));
    }
}
