//! Builds prefetch artifacts. Each lists the spans of one layer that a node fetches, using all its cores, before it
//! mounts the layer. It may also list the pages that a start reads, for the node's agent. The snapshotter ignores those.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{FileParts, Layout};
use crate::oci::Digest;

#[derive(Clone)]
pub struct Prefetch {
    pub artifact: Bytes,
    /// The number of compressed bytes that the artifact makes a node download.
    pub compressed: u64,
}

/// What an artifact has for the agent. These keys come first in it.
#[derive(Serialize, Deserialize)]
pub struct ReadAhead {
    #[serde(rename = "soci-proxy.layer")]
    pub layer: Digest,
    #[serde(rename = "soci-proxy.pages")]
    pub pages: Vec<FileParts>,
}

impl ReadAhead {
    /// The bytes with which every artifact begins that lists pages of this layer.
    pub fn prefix(layer: Digest) -> String {
        format!(r#"{{"soci-proxy.layer":"{layer}""#)
    }
}

#[derive(Serialize)]
struct Artifact {
    #[serde(flatten)]
    read_ahead: Option<ReadAhead>,
    #[serde(flatten)]
    spans: serde_json::Value,
}

impl Prefetch {
    /// Returns `None` if `spans` is empty.
    pub fn of(mut spans: Vec<usize>, layout: &Layout, read_ahead: Option<ReadAhead>) -> Option<Self> {
        spans.sort_unstable();
        let runs = spans.chunk_by(|one, next| one + 1 == *next);
        let runs: Vec<_> = runs.map(|run| json!({ "start_span": run[0], "end_span": run[run.len() - 1] })).collect();
        let artifact = Artifact { read_ahead, spans: json!({ "version": "1.0", "prefetch_spans": runs }) };
        (!runs.is_empty()).then(|| Self {
            artifact: serde_json::to_vec(&artifact).expect("it has only text as keys").into(),
            compressed: spans.iter().map(|&span| layout.compressed(span)).map(|bytes| bytes.end - bytes.start).sum(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_artifact_without_pages_has_its_released_bytes_and_one_with_pages_begins_with_its_layer() {
        let (mut layout, layer) = (Layout::default(), Digest::of(b""));
        (0..4).for_each(|span| layout.push(span, span));
        let artifact = |pages| Prefetch::of(vec![2, 1], &layout, pages).unwrap().artifact;
        assert_eq!(artifact(None), r#"{"prefetch_spans":[{"end_span":2,"start_span":1}],"version":"1.0"}"#);
        let listed = artifact(Some(ReadAhead { layer, pages: Vec::new() }));
        assert!(listed.starts_with(ReadAhead::prefix(layer).as_bytes()) && listed.ends_with(&artifact(None)[1..]));
    }
}
