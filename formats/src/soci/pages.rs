//! Names the parts of files that a start reads. Agents report them to the proxy.

use std::{collections::BTreeMap, ops::Range};

use serde::{Deserialize, Serialize};

use crate::oci::Digest;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileParts {
    /// The path from the layer's root, with no leading slash.
    pub path: String,
    pub size: u64,
    /// Each pair is the first offset of a part, and the offset after its end.
    pub parts: Vec<(u64, u64)>,
}

impl FileParts {
    /// The parts, clipped to the file's size. None of them is empty.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.parts.iter().map(|&(start, end)| start..end.min(self.size)).filter(|part| !part.is_empty())
    }

    pub fn bytes(&self) -> u64 {
        self.ranges().map(|part| part.end - part.start).fold(0, u64::saturating_add)
    }
}

/// An agent's report of the pages that its node has read from each layer.
#[derive(Default, Serialize, Deserialize)]
pub struct Pages {
    pub layers: BTreeMap<Digest, Vec<FileParts>>,
}

/// The layers whose pages the proxy would like to be told now.
#[derive(Default, Serialize, Deserialize)]
pub struct PagesWanted {
    pub layers: Vec<Digest>,
}

impl Pages {
    /// The path at which the pull listener answers a `GET` with [`PagesWanted`], and takes a report in a `PUT`.
    pub const PATH: &str = "/v2/_pages";
    /// The most files that a report lists for one layer. A large start reads a few thousand.
    pub const MAX_FILES: usize = 50_000;
    pub const MAX_BYTES: usize = 16 << 20;
}
