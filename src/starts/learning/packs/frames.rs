//! Deals the pages of a profile out to the frames of a pack. This module does no I/O.

use std::collections::{HashMap, HashSet};

use crate::{
    soci::{Frame, PageRun, StoredFrame},
    starts::learning::{files::LayerFiles, ranges::Ranges},
};

/// The first frames are smaller, since a container may already be waiting for them.
const FIRST_FRAME: u64 = 256 << 10;
/// A run is divided only between two of its pages.
const PAGE: u64 = 4096;

/// Returns the frames for the first `most` bytes of `runs`. Up to `most_stored` bytes are in frames that are to be stored.
/// The files of which the least is read get that room first, so a large model leaves it to the libraries.
pub fn frames_of(runs: &[PageRun], files: &LayerFiles, most: u64, most_stored: u64) -> Vec<Frame> {
    // An agent takes no frame with bytes that are in no file. Where the files are not known, each run counts as one.
    let runs = if files.count() == 0 { runs } else { &Vec::from_iter(files.divide(runs).map(|(_, run)| run)) };
    let file_of = |run: &PageRun| files.overlapping(&run.bytes()).next().ok_or(run.0);
    let mut read = HashMap::<_, u64>::new();
    runs.iter().for_each(|run| *read.entry(file_of(run)).or_default() += run.1);
    let (mut by_size, mut room) = (Vec::from_iter(read.into_iter().map(|(file, bytes)| (bytes, file))), most_stored);
    by_size.sort_unstable();
    let fitting =
        by_size.into_iter().map_while(|(bytes, file)| room.checked_sub(bytes).map(|left| (room = left, file).1));
    let stored = HashSet::<_>::from_iter(fitting);

    // The frames that are stored and those that are not are filled side by side.
    let (mut frames, mut open, mut left) = (Vec::<(u32, bool, Ranges)>::new(), [None::<(usize, u64)>; 2], most);
    for run in runs {
        let (is_stored, mut bytes) = (stored.contains(&file_of(run)), run.0..run.0 + run.1.min(left));
        left -= bytes.end - bytes.start;
        while !bytes.is_empty() {
            // Pages that come last must not share a frame with any that do not.
            let fits = |&(nth, room): &(usize, u64)| room > 0 && (frames[nth].0 == u32::MAX) == (run.2 == u32::MAX);
            let (nth, room) = open[usize::from(is_stored)].filter(fits).unwrap_or_else(|| {
                frames.push((run.2, is_stored, Ranges::new()));
                (frames.len() - 1, (Frame::LARGEST - PAGE).min(FIRST_FRAME << (frames.len() - 1).min(8)))
            });
            let taken = room.next_multiple_of(PAGE).min(bytes.end - bytes.start);
            frames[nth].2.insert(bytes.start..bytes.start + taken);
            (bytes.start, open[usize::from(is_stored)]) =
                (bytes.start + taken, Some((nth, room.saturating_sub(taken))));
        }
    }
    let frame = |(at, is_stored, runs): (u32, bool, Ranges)| Frame {
        at,
        runs: runs.into_iter().map(|run| (run.start, run.end)).collect(),
        stored: is_stored.then(StoredFrame::default),
    };
    frames.into_iter().map(frame).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::starts::learning::files::tests::files;

    #[test]
    fn a_model_of_30_gb_leaves_the_room_to_the_libraries_and_is_listed_in_its_place() {
        let files = files([("lib", 1 << 20), ("model", 30 << 30)]);
        let runs = [PageRun(8704, 4096, 0), PageRun(2 << 20, 29 << 30, 5), PageRun(0, 4608, 9)];
        let frames = frames_of(&runs, &files, u64::MAX, 1 << 30);
        assert!(frames[0].runs == [(512, 4608), (8704, 12_800)] && frames[0].stored.is_some());
        assert!(frames[1..].iter().all(|own| own.stored.is_none() && own.at == 5 && own.size() <= Frame::LARGEST));
        assert_eq!(frames.iter().map(Frame::size).sum::<u64>(), 8192 + (29 << 30));
        assert_eq!(frames_of(&runs, &files, 5000, 1 << 30).iter().map(Frame::size).sum::<u64>(), 5000);
    }
}
