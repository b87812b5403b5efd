//! Writes prefetch artifacts. Each lists the spans of one layer that a node fetches before they are read.

use bytes::Bytes;
use serde::Serialize;

use super::Layout;

#[derive(Clone)]
pub struct Prefetch {
    pub artifact: Bytes,
    /// The number of compressed bytes that the artifact makes a node download.
    pub compressed: u64,
}

/// The order of the fields, here and in `SpanRun`, decides the digests that have been announced.
#[derive(Serialize)]
struct Artifact {
    prefetch_spans: Vec<SpanRun>,
    version: String,
}

/// Both ends are included.
#[derive(Serialize)]
struct SpanRun {
    end_span: usize,
    start_span: usize,
}

impl Prefetch {
    /// Returns `None` if `spans` is empty.
    pub fn of(mut spans: Vec<usize>, layout: &Layout) -> Option<Self> {
        spans.sort_unstable();
        let runs = spans.chunk_by(|one, next| one + 1 == *next);
        let runs = runs.map(|run| SpanRun { start_span: run[0], end_span: run[run.len() - 1] });
        let artifact = Artifact { prefetch_spans: runs.collect(), version: "1.0".into() };
        (!spans.is_empty()).then(|| Self {
            artifact: serde_json::to_vec(&artifact).expect("it has only text as keys").into(),
            compressed: spans.iter().map(|&span| layout.compressed(span)).map(|bytes| bytes.end - bytes.start).sum(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_artifact_has_its_released_bytes() {
        let mut layout = Layout::default();
        (0..4).for_each(|span| layout.push(span, span));
        let artifact = Prefetch::of(vec![2, 1], &layout).unwrap().artifact;
        assert_eq!(artifact, r#"{"prefetch_spans":[{"end_span":2,"start_span":1}],"version":"1.0"}"#);
    }
}
