//! Builds prefetch artifacts. Each lists the spans of one layer that a node fetches, using all its cores, before it
//! mounts the layer.

use bytes::Bytes;
use serde_json::json;

use super::Layout;

#[derive(Clone)]
pub struct Prefetch {
    pub artifact: Bytes,
    /// The number of compressed bytes that the artifact makes a node download.
    pub compressed: u64,
}

impl Prefetch {
    /// Returns `None` if `spans` is empty.
    pub fn of(mut spans: Vec<usize>, layout: &Layout) -> Option<Self> {
        spans.sort_unstable();
        let runs = spans.chunk_by(|one, next| one + 1 == *next);
        let runs: Vec<_> = runs.map(|run| json!({ "start_span": run[0], "end_span": run[run.len() - 1] })).collect();
        (!runs.is_empty()).then(|| Self {
            artifact: json!({ "version": "1.0", "prefetch_spans": runs }).to_string().into(),
            compressed: spans.iter().map(|&span| layout.compressed(span)).map(|bytes| bytes.end - bytes.start).sum(),
        })
    }
}
