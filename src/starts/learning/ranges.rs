//! Arithmetic on ranges of a layer's uncompressed bytes.

use std::{collections::HashSet, ops::Range};

/// A set of bytes. A list of ranges is used in its place where their order matters.
pub type Ranges = rangemap::RangeSet<u64>;

pub fn length(bytes: &Range<u64>) -> u64 {
    bytes.end.saturating_sub(bytes.start)
}

pub fn total<'a>(ranges: impl IntoIterator<Item = &'a Range<u64>>) -> u64 {
    ranges.into_iter().map(length).fold(0, u64::saturating_add)
}

pub fn set_of<'a>(ranges: impl IntoIterator<Item = &'a Range<u64>>) -> Ranges {
    ranges.into_iter().filter(|range| !range.is_empty()).cloned().collect()
}

/// Returns the parts of `ranges` that are in `set`, in their order.
pub fn inside<'a>(ranges: impl IntoIterator<Item = &'a Range<u64>>, set: &Ranges) -> Vec<Range<u64>> {
    let parts = |range: &'a Range<u64>| {
        set.overlapping(range).map(|other| other.start.max(range.start)..other.end.min(range.end))
    };
    ranges.into_iter().filter(|range| !range.is_empty()).flat_map(parts).collect()
}

/// Returns the parts of `ranges` that are not in `set`, in their order.
pub fn outside<'a>(ranges: impl IntoIterator<Item = &'a Range<u64>>, set: &Ranges) -> Vec<Range<u64>> {
    let parts = |range: &'a Range<u64>| Vec::from_iter(set.gaps(range));
    ranges.into_iter().filter(|range| !range.is_empty()).flat_map(parts).collect()
}

/// Fills the gaps that are not worth a span's edge. The two checkpoints around a gap add 64 KiB to the zTOC, and the
/// deflate blocks at its ends are fetched anyway.
pub fn bridged(set: &Ranges, span_size: u64) -> Ranges {
    let pairs = set.iter().zip(set.iter().skip(1));
    let gaps = pairs.map(|(one, next)| one.end..next.start).filter(|gap| length(gap) <= span_size / 16);
    set.iter().cloned().chain(gaps).collect()
}

/// Returns what a node must fetch in order to read these bytes. The snapshotter also asks for the span that holds the
/// byte after a read's end.
pub fn needed_for(read: &[Range<u64>], span_size: u64) -> Ranges {
    bridged(&read.iter().map(|range| range.start..range.end + 1).collect(), span_size)
}

/// Returns the runs of `needed`, each in the place of the first of `read` that lies in it.
pub fn in_order_of(read: &[Range<u64>], needed: &Ranges) -> Vec<Range<u64>> {
    let mut listed = HashSet::new();
    read.iter().filter_map(|range| needed.get(&range.start)).filter(|run| listed.insert(run.start)).cloned().collect()
}
