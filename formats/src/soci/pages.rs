//! Names what a start reads: as an agent reports it to the proxy, and as parts of files.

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

/// An agent's report of all that one start has read so far.
#[derive(Default, Serialize, Deserialize)]
pub struct Pages {
    pub layers: BTreeMap<Digest, LayerPages>,
    /// Whether the start has ended, so that it has no need of what it has not read.
    pub has_ended: bool,
}

#[derive(Serialize, Deserialize)]
pub struct LayerPages {
    /// The label that the layer was offered with. It shows that the node may read the layer.
    pub label: String,
    pub reads: Vec<PageRun>,
}

/// An offset in the layer's archive, a length, and the milliseconds since the start's first read.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PageRun(pub u64, pub u64, pub u32);

impl PageRun {
    pub fn bytes(&self) -> Range<u64> {
        self.0..self.0.saturating_add(self.1)
    }
}

impl Pages {
    /// The path at which the pull listener takes a report, in a `PUT`.
    pub const PATH: &str = "/v2/_pages";
    /// The most runs that are learnt of one layer. PyTorch's start has about 15,000.
    pub const MAX_RUNS: usize = 200_000;
    pub const MAX_BYTES: usize = 16 << 20;
}
