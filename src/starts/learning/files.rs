//! Translates between offsets in one layer and parts of files, which is how a profile moves to another layer.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
};

use super::ranges::{Ranges, length};
use crate::soci::{
    FileParts, PageRun,
    tar::{Entry, Kind, components},
};

/// A layer with more files than this is learnt by its spans alone.
pub const MAX_FILES: usize = 500_000;
/// The most files that are named for one layer. A large start reads a few thousand.
const MAX_NAMED: usize = 50_000;
const TAR_BLOCK: u64 = 512;

pub struct File {
    pub path: Box<str>,
    /// Where its tar header begins. The snapshotter reads the header before the file's first byte.
    header: u64,
    pub data: Range<u64>,
}

/// A layer's regular files that have content, in the order of the archive.
#[derive(Default)]
pub struct LayerFiles(Vec<File>);

/// The last two components of a path. They stay the same when a library moves to another prefix.
pub fn tail(path: &str) -> &str {
    path.rmatch_indices('/').nth(1).map_or(path, |(at, _)| &path[at + 1..])
}

/// Whether so much of the file is read that another version of it will probably be read whole.
pub fn is_read_whole(file: &FileParts) -> bool {
    file.bytes() >= file.size - file.size / 10
}

pub fn path_of(entry: &Entry) -> Option<String> {
    String::from_utf8(components(&entry.name).join(&b'/')).ok()
}

/// Returns the bytes of an archive that stand for the parts of `file`, if the file at `path` is taken to be the same.
///
/// A file that is read whole matches at any size under its own path, as a changed module or new weights do. Any other
/// file of a new size has moved its content, and does not match.
pub fn parts_in(file: &FileParts, path: &str, data: &Range<u64>) -> Vec<Range<u64>> {
    match length(data) == file.size {
        true => file.ranges().map(|part| data.start + part.start..data.start + part.end).collect(),
        false => Vec::from_iter((path == file.path && is_read_whole(file)).then(|| data.clone())),
    }
}

impl LayerFiles {
    pub fn of(entries: &[Entry]) -> Self {
        let ends = entries.iter().map(|entry| (entry.offset + entry.size).next_multiple_of(TAR_BLOCK));
        let file = |(entry, header): (&Entry, u64)| {
            let path = path_of(entry)?.into();
            let data = entry.offset..entry.offset + entry.size;
            (entry.kind == Kind::File && header < data.start && !data.is_empty()).then_some(File { path, header, data })
        };
        let files: Vec<_> =
            entries.iter().zip([0].into_iter().chain(ends)).filter_map(file).take(MAX_FILES + 1).collect();
        Self(if files.len() > MAX_FILES { Vec::new() } else { files })
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &File> {
        self.0.iter()
    }

    /// The places in the table of the files that have data in this range.
    pub fn overlapping(&self, bytes: &Range<u64>) -> Range<usize> {
        let first = self.0.partition_point(|file| file.data.end <= bytes.start);
        first..self.0.partition_point(|file| file.data.start < bytes.end).max(first)
    }

    /// Names the files in these ranges, in the order in which the ranges first reach them.
    pub fn parts_of<'a>(&self, ranges: impl IntoIterator<Item = &'a Range<u64>>) -> Vec<FileParts> {
        let (mut order, mut parts) = (Vec::new(), HashMap::<usize, Ranges>::new());
        for range in ranges.into_iter().filter(|range| !range.is_empty()) {
            for nth in self.overlapping(range) {
                let (data, own) = (&self.0[nth].data, parts.entry(nth).or_default());
                order.extend(own.is_empty().then_some(nth));
                own.insert(range.start.max(data.start) - data.start..range.end.min(data.end) - data.start);
            }
        }
        let named = |nth: usize| FileParts {
            path: self.0[nth].path.to_string(),
            size: length(&self.0[nth].data),
            parts: parts[&nth].iter().map(|part| (part.start, part.end)).collect(),
        };
        order.into_iter().take(MAX_NAMED).map(named).collect()
    }

    /// Finds each of these files in this layer: by its path, or else by its [`tail`] and size.
    fn find<'a>(&'a self, wanted: &'a [FileParts]) -> impl Iterator<Item = (&'a FileParts, &'a File)> {
        let tails = HashSet::<_>::from_iter(wanted.iter().map(|file| tail(&file.path)));
        let alike = Vec::from_iter(self.0.iter().filter(|own| tails.contains(tail(&own.path))));
        let by_path = HashMap::<_, _>::from_iter(alike.iter().map(|&own| (&*own.path, own)));
        let by_size = HashMap::<_, _>::from_iter(alike.iter().map(|&own| ((tail(&own.path), length(&own.data)), own)));
        wanted.iter().filter_map(move |file| {
            Some((file, *by_path.get(&*file.path).or_else(|| by_size.get(&(tail(&file.path), file.size)))?))
        })
    }

    /// Divides runs among the files, and leaves out their bytes that are in none.
    pub fn divide<'a>(&'a self, runs: &'a [PageRun]) -> impl Iterator<Item = (&'a File, PageRun)> {
        runs.iter().flat_map(|run| {
            self.0[self.overlapping(&run.bytes())].iter().map(|file| {
                let part = run.0.max(file.data.start)..run.bytes().end.min(file.data.end);
                (file, PageRun(part.start, length(&part), run.2))
            })
        })
    }

    /// Finds parts of files in this layer, and returns their ranges with the files' headers, in their order.
    pub fn place(&self, wanted: &[FileParts]) -> Vec<Range<u64>> {
        let placed = self.find(wanted).flat_map(|(file, own)| {
            let parts = parts_in(file, &own.path, &own.data);
            (!parts.is_empty()).then_some(own.header..own.data.start).into_iter().chain(parts)
        });
        placed.collect()
    }

    /// Moves the runs of another layer, which has the files `theirs`, to the same files in this one.
    pub fn carry(&self, theirs: &Self, runs: &[PageRun]) -> Vec<PageRun> {
        let read = theirs.parts_of(&Vec::from_iter(runs.iter().map(PageRun::bytes)));
        let matching = self.find(&read).filter(|(file, own)| !parts_in(file, &own.path, &own.data).is_empty());
        let places = HashMap::<_, _>::from_iter(matching.map(|(file, own)| (&*file.path, &own.data)));
        let carried = theirs.divide(runs).filter_map(|(File { path, data, .. }, PageRun(start, size, at))| {
            let own = places.get(&**path)?;
            Some(match length(own) == length(data) {
                true => PageRun(own.start + (start - data.start), size, at),
                false => PageRun(own.start, length(own), at),
            })
        });
        carried.collect()
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// Lays the files out as an archive does.
    pub fn files(sizes: impl IntoIterator<Item = (impl Into<Box<str>>, u64)>) -> LayerFiles {
        let mut end = 0;
        let file = |(path, size): (_, u64)| {
            let header = end;
            end = (header + TAR_BLOCK + size).next_multiple_of(TAR_BLOCK);
            File { path: Into::into(path), header, data: header + TAR_BLOCK..header + TAR_BLOCK + size }
        };
        LayerFiles(sizes.into_iter().map(file).collect())
    }

    #[test]
    fn parts_follow_their_files_as_far_as_those_still_match() {
        let old =
            files([("a/lib/same.so", 9000), ("a/lib/new.so", 9000), ("a/lib/x.py", 100), ("old/p/moved.so", 5000)]);
        let new = files([
            ("extra", 700),
            ("new/p/moved.so", 5000),
            ("a/lib/x.py", 120),
            ("a/lib/new.so", 9100),
            ("a/lib/same.so", 9000),
        ]);
        let read = old.parts_of(&[1512..2512, 10_300..10_400, 19_000..21_000]);
        let named =
            |parts: &[FileParts]| Vec::from_iter(parts.iter().map(|file| format!("{} {:?}", file.path, file.parts)));
        assert_eq!(read.len(), 4);
        assert_eq!(
            named(&new.parts_of(&new.place(&read))),
            ["a/lib/same.so [(1000, 2000)]", "a/lib/x.py [(0, 120)]", "new/p/moved.so [(0, 8)]"]
        );
        let carried = new.carry(&old, &[PageRun(19_968, 100, 1), PageRun(10_300, 100, 2), PageRun(1512, 1000, 3)]);
        assert_eq!(carried, [PageRun(7680, 120, 1), PageRun(19_432, 1000, 3)]);
        let forged = FileParts { path: "extra".into(), size: 700, parts: vec![(600, u64::MAX), (9, 3)] };
        assert_eq!(new.place(&[forged]), [0..512, 1112..1212]);
    }
}
