//! Says which pages of which files a layer's start pack has, and how far its start has come. This module does no I/O.
//!
//! The pages that one frame holds of one file are a *piece*.

use std::{
    collections::HashSet,
    ops::Range,
    sync::{Arc, atomic::AtomicBool},
};

use parking_lot::Mutex;

use crate::soci::{FileTree, Frame, Pack};

pub struct PackMap {
    pub pack: Pack,
    /// Every run in the order of the archive, with its frame and its offset in that frame.
    runs: Vec<(Range<u64>, usize, usize)>,
    /// The files that each frame has pieces of, in the order of the archive.
    files: Vec<Vec<u32>>,
    /// The frames that have been pushed, and the pieces that the container has been seen to read.
    pub pushed: Vec<AtomicBool>,
    pub hit: Mutex<HashSet<(usize, u32)>>,
}

impl PackMap {
    /// Leaves out every frame that has bytes of no file, since those could not be compared with the verified layer.
    pub fn new(table: &[u8], tree: &FileTree) -> Option<Arc<Self>> {
        let (mut pack, data) = (Pack::decode(table)?, |file: &u32| tree.files()[*file as usize].data());
        let mut all = Vec::from_iter((0..tree.files().len() as u32).filter(|file| !data(file).is_empty()));
        all.sort_unstable_by_key(|file| data(file).start);
        let file_of = |run: Range<u64>| {
            let file = all.get(all.partition_point(|file| data(file).end <= run.start));
            file.copied().filter(|file| data(file).start <= run.start && run.end <= data(file).end)
        };
        let (mut files, mut runs) = (Vec::new(), Vec::new());
        pack.frames.retain(|frame| {
            let Some(mut own) = frame.ranges().map(file_of).collect::<Option<Vec<_>>>() else { return false };
            let mut offset = 0;
            for run in frame.ranges() {
                runs.push((run.clone(), files.len(), offset));
                offset += (run.end - run.start) as usize;
            }
            own.dedup();
            files.push(own);
            true
        });
        runs.sort_unstable_by_key(|(run, ..)| run.start);
        let pushed = files.iter().map(|_| false.into()).collect();
        Some(Arc::new(Self { pack, runs, files, pushed, hit: Mutex::default() }))
    }

    pub fn frame(&self, frame: usize) -> &Frame {
        &self.pack.frames[frame]
    }

    pub fn files_in(&self, frame: usize) -> &[u32] {
        &self.files[frame]
    }

    fn runs_from(&self, offset: u64) -> &[(Range<u64>, usize, usize)] {
        &self.runs[self.runs.partition_point(|(run, ..)| run.end <= offset)..]
    }

    /// The frame that lists this byte of the archive.
    pub fn frame_at(&self, offset: u64) -> Option<usize> {
        self.runs_from(offset).first().filter(|(run, ..)| run.contains(&offset)).map(|(_, frame, _)| *frame)
    }

    /// The frame's runs within a file's `data`.
    pub fn piece(&self, frame: usize, data: &Range<u64>) -> Vec<Range<u64>> {
        let runs = &self.frame(frame).runs;
        let own = runs[runs.partition_point(|run| run.1 <= data.start)..].iter().take_while(|run| run.0 < data.end);
        own.map(|run| run.0..run.1).collect()
    }

    /// Returns the frames that store these bytes of the archive, and the bytes' places in them, unless some are in none.
    pub fn locate(&self, bytes: &Range<u64>) -> Option<Vec<(usize, Range<usize>)>> {
        let (mut at, mut runs, mut places) = (bytes.start, self.runs_from(bytes.start).iter(), Vec::new());
        while at < bytes.end {
            let (run, frame, offset) = runs.next().filter(|(run, ..)| run.contains(&at))?;
            self.frame(*frame).stored.as_ref()?;
            let end = run.end.min(bytes.end);
            places.push((*frame, offset + (at - run.start) as usize..offset + (end - run.start) as usize));
            at = end;
        }
        Some(places)
    }
}
