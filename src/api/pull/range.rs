//! Parses the `Range` header. A bad one is refused rather than ignored, because a 200 makes the snapshotter read a
//! whole layer, and corrupts one of containerd's parallel fetches.

use std::{
    num::NonZero,
    ops::{Range, RangeInclusive},
};

use axum::http::HeaderValue;
use http_range_header::{ParsedRanges, SyntacticallyCorrectRange as Spec, parse_range_header_with_max_ranges};

/// This is the most ranges that podman requests at once from a zstd:chunked layer.
const MAX_RANGES: NonZero<usize> = NonZero::new(1024).expect("it is not zero");

pub enum RangeHeader {
    Whole,
    Some(ParsedRanges),
    Malformed,
    TooMany,
}

/// How much of a blob an answer has.
pub enum Extent {
    Headers,
    Whole(Range<u64>),
    /// A range is never empty.
    One(Range<u64>),
    Several(Vec<Range<u64>>),
}

impl Extent {
    /// The bytes of the answer, if they are one run.
    pub fn only(&self) -> Option<&Range<u64>> {
        if let Self::Whole(range) | Self::One(range) = self { Some(range) } else { None }
    }

    pub fn first(&self) -> Option<&Range<u64>> {
        if let Self::Several(ranges) = self { ranges.first() } else { self.only() }
    }
}

impl RangeHeader {
    pub fn parse(header: Option<&HeaderValue>) -> Self {
        let Some(header) = header else { return Self::Whole };
        let text = header.to_str().unwrap_or_default();
        match (parse_range_header_with_max_ranges(text, MAX_RANGES), text.split_once('=')) {
            (Ok(ranges), _) => Self::Some(ranges),
            // RFC 9110, 14.2: a unit that the server does not know is ignored.
            (_, Some((unit, _)))
                if !unit.eq_ignore_ascii_case("bytes") && unit.bytes().all(|byte| byte.is_ascii_alphabetic()) =>
            {
                Self::Whole
            }
            _ if text.split(',').count() > MAX_RANGES.get() => Self::TooMany,
            _ => Self::Malformed,
        }
    }

    /// The first byte wanted, if that can be known without the blob's size.
    pub fn start(&self) -> Option<u64> {
        match self {
            Self::Whole => Some(0),
            Self::Some(ranges) => match ranges.clone().into_ranges().first()? {
                Spec::FromStart(start) | Spec::Indexed(start, _) => Some(*start),
                Spec::FromLast(_) => None,
            },
            Self::Malformed | Self::TooMany => None,
        }
    }

    /// The range, if there is only one and both its ends are given.
    pub fn only(&self) -> Option<Range<u64>> {
        let Self::Some(ranges) = self else { return None };
        match ranges.clone().into_ranges()[..] {
            [Spec::Indexed(first, last)] if first <= last => Some(first..last.checked_add(1)?),
            _ => None,
        }
    }

    /// Resolves the ranges against the blob's size.
    pub fn within(&self, size: u64) -> Result<Extent, &'static str> {
        let half_open = |range: &RangeInclusive<u64>| *range.start()..range.end() + 1;
        match self {
            Self::Whole => Ok(Extent::Whole(0..size)),
            Self::Some(ranges) => match ranges.validate(size).as_deref() {
                Ok([only]) => Ok(Extent::One(half_open(only))),
                Ok(ranges) => Ok(Extent::Several(ranges.iter().map(half_open).collect())),
                Err(_) => Err("the ranges overlap, or lie outside the blob"),
            },
            Self::Malformed | Self::TooMany => Err("the Range header is malformed"),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn within(header: &str, size: u64) -> Option<Vec<(u64, u64)>> {
        let ranges = match RangeHeader::parse(Some(&header.parse().unwrap())).within(size).ok()? {
            Extent::One(range) => vec![range],
            Extent::Several(ranges) => ranges,
            Extent::Whole(_) | Extent::Headers => Vec::new(),
        };
        Some(ranges.into_iter().map(|range| (range.start, range.end)).collect())
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 4096, ..Default::default() })]

        #[test]
        fn each_form_selects_what_rfc_9110_says(size in 1..40_u64, a in 0..50_u64, b in 0..50_u64) {
            let select = |keep: &dyn Fn(u64) -> bool| {
                let kept: Vec<_> = (0..size).filter(|&at| keep(at)).collect();
                Some(vec![(*kept.first()?, kept.last()? + 1)])
            };
            prop_assert_eq!(within(&format!("bytes={a}-{b}"), size), select(&|at| a <= at && at <= b));
            prop_assert_eq!(within(&format!("bytes={a}-"), size), select(&|at| a <= at));
            prop_assert_eq!(within(&format!("bytes=-{a}"), size), select(&|at| at + a >= size));
        }

        #[test]
        fn no_header_gives_a_range_outside_the_blob(header in "bytes=[-0-9, ]{0,24}", size in 0..1000_u64) {
            for (start, end) in within(header.trim_end(), size).unwrap_or_default() {
                prop_assert!(start < end && end <= size);
            }
        }
    }

    #[test]
    fn extremes_do_not_overflow() {
        assert_eq!(within(&format!("bytes=0-{}", u64::MAX), 10), Some(vec![(0, 10)]));
        assert_eq!(within(&format!("Bytes=-{}", u64::MAX), 10), Some(vec![(0, 10)]));
        assert_eq!(within("bytes=0-99999999999999999999999", 10), Some(vec![(0, 10)]));
        assert_eq!(within("pages=1-2", 10), Some(vec![]));
    }
}
