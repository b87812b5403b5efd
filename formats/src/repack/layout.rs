//! Chooses where an archive is cut, and what each piece needs beside its own entries.

use std::{collections::HashSet, mem, ops::Range};

use bytes::Bytes;

use super::{
    reading::about,
    ties::{LooseLink, Tie, Ties},
};

/// A layer's pieces grow beyond the size that was asked for if there would be more than this.
const MAX_PIECES: usize = 32;
/// No piece is smaller than this fraction of that size.
pub const SMALLEST: u64 = 8;

/// A piece's archive consists of these parts, in this order.
#[derive(Default)]
pub struct PiecePlan {
    /// The entries of the folders that began in earlier pieces.
    pub(super) head: Vec<Bytes>,
    /// The piece's own entries, as ranges of the layer's archive.
    pub(super) ranges: Vec<Range<u64>>,
    /// The later hard links to its files, and the end of the archive.
    pub(super) tail: Vec<Bytes>,
}

/// An error is the reason that the archive has no place for a cut.
pub fn plan(mut ties: Ties, archive_size: u64, piece_size: u64) -> Result<Vec<PiecePlan>, String> {
    let is_fixed = |own: usize| ties.places[own].hides || ties.irregular.contains_key(&own);
    let (fixed, loose): (Vec<_>, Vec<_>) = mem::take(&mut ties.links)
        .into_iter()
        .partition(|link| ties.upwards(ties.entries[link.tie.to].1).chain([0]).any(is_fixed));
    let folders = ties.irregular.iter().map(|(&folder, name)| Tie {
        from: ties.places[folder].first,
        to: ties.places[folder].last,
        name: name.clone(),
        cause: "a folder changes after it has been made",
    });
    let mut all = Vec::from_iter(folders.chain(fixed.into_iter().map(|link| link.tie)));
    all.append(&mut ties.ties);
    all.sort_by_key(|tie| (tie.from, tie.to));

    let (mut tied_until, mut later) = (0, all.iter().peekable());
    let allowed = Vec::from_iter((1..ties.entries.len()).filter(|&at| {
        while let Some(tie) = later.next_if(|tie| tie.from < at) {
            tied_until = tied_until.max(tie.to);
        }
        tied_until < at
    }));
    let start = |at: usize| ties.entries.get(at).map_or(ties.end, |(start, _)| *start);
    let sizes = std::iter::successors(Some(piece_size), |size| Some(size + size.div_ceil(8)));
    let firsts = sizes.map(|size| cut(&allowed, start, size)).find(|firsts| firsts.len() <= MAX_PIECES);
    match firsts.filter(|firsts| firsts.len() > 1) {
        Some(firsts) => Ok(pieces(&ties, &firsts, loose, archive_size)),
        None => {
            let span = |tie: &&Tie| start(tie.to + 1) - start(tie.from);
            let widest = all.iter().filter(|tie| tie.from < tie.to && span(tie) > ties.end / 2).max_by_key(span);
            Err(widest.map_or("nearly all of it is one file".into(), |tie| about(&tie.name, tie.cause)))
        }
    }
}

/// Returns the first entry of each piece. A piece may begin with any of the `allowed` entries.
fn cut(allowed: &[usize], start: impl Fn(usize) -> u64, size: u64) -> Vec<usize> {
    let (mut firsts, mut from, end) = (vec![0], 0, start(usize::MAX));
    for (nth, &at) in allowed.iter().enumerate() {
        let (here, next) = (start(at), allowed.get(nth + 1).map_or(end, |&next| start(next)));
        if next - from > size && (here - from).min(end - here) >= size / SMALLEST {
            firsts.push(at);
            from = here;
        }
    }
    firsts
}

fn pieces(ties: &Ties, firsts: &[usize], links: Vec<LooseLink>, archive_size: u64) -> Vec<PiecePlan> {
    let piece_of = |entry: usize| firsts.partition_point(|&first| first <= entry) - 1;
    let moved = Vec::from_iter(links.into_iter().filter(|link| piece_of(link.tie.from) != piece_of(link.tie.to)));
    let left_out = HashSet::<usize>::from_iter(moved.iter().map(|link| link.tie.to));
    let piece = |(nth, &first): (usize, &usize)| {
        let (mut piece, mut present) = (PiecePlan::default(), HashSet::new());
        // Returns the entries, from the top, of those folders on the way to `folder` that began before the entry `before`.
        let mut way_to = |folder: usize, before: usize| {
            let missing = Vec::from_iter(ties.upwards(folder).take_while(|&own| present.insert(own)));
            let missing = missing.into_iter().rev().map(|own| &ties.places[own]).filter(move |own| own.first < before);
            missing.filter_map(|own| Some(own.entry.as_ref()?.0.clone()))
        };
        let next = firsts.get(nth + 1).copied().unwrap_or(ties.entries.len());
        for at in (first..next).filter(|at| !left_out.contains(at)) {
            let ((start, folder), end) = (ties.entries[at], ties.entries.get(at + 1).map_or(ties.end, |own| own.0));
            piece.head.extend(way_to(folder, first));
            let start = piece.ranges.pop_if(|last| last.end == start).map_or(start, |last| last.start);
            piece.ranges.push(start..end);
        }
        // An archive may end inside its last file's padding.
        if let Some(last) = piece.ranges.last_mut().filter(|last| last.end > archive_size) {
            piece.tail.push(vec![0; (mem::replace(&mut last.end, archive_size) - archive_size) as usize].into());
        }
        for link in moved.iter().filter(|link| piece_of(link.tie.from) == nth) {
            piece.tail.extend(way_to(ties.entries[link.tie.to].1, usize::MAX).chain([link.entry.clone()]));
        }
        piece.tail.push(Bytes::from_static(&[0; 1024]));
        piece
    };
    firsts.iter().enumerate().map(piece).collect()
}
