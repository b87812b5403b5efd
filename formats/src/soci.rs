//! SOCI's formats. This module builds a zTOC from a layer's bytes, and the index that lists an image's zTOCs. It has no
//! I/O and no async code. The output depends only on the layer and its [`Cuts`], never on how the input was split into
//! pieces or on the number of threads.
//!
//! When a file is read, the snapshotter parses its tar header again with Go's `archive/tar`. If the result differs from
//! the zTOC, the read fails, long after the pull succeeded. So anything that the snapshotter might interpret
//! differently from this module makes the layer [`Unindexable`], and the node downloads that layer whole.

mod agent;
mod archive;
mod audit;
mod buffers;
mod builder;
mod checkpoint;
mod copy;
mod cuts;
mod decoder;
mod fit;
mod guess;
mod gzip;
mod index;
mod inflate;
mod layout;
mod pack;
mod pages;
mod parallel;
mod plain;
mod pool;
mod prefetch;
mod refine;
mod span_map;
mod stage;
pub mod tar;
mod usage;
mod variant;
mod window;
mod windows;
mod ztoc;

use bytes::Bytes;

pub use agent::{
    BlobRef, DENIED_HEADER, INTENT_HEADER, Intent, LazyOffer, NODE_HEADER, NodeStatus, OBSTACLE_FIELD, Offer,
    OfferedLayer, PROGRAM_PATH, TICKET_HEADER,
};
pub(crate) use archive::archive_in;
pub use audit::{Audit, Replay};
pub use builder::Builder;
pub use copy::{Copier, GZIP_HEADER, GzipCopy, has_zstd_magic};
pub use cuts::Cuts;
pub use fit::{Cause, FIT_REVISION, FileTree, Fit, Misfit, TreeFile, Unpacked, has_whiteouts};
pub(crate) use gzip::{ANY_EXPANSION, MAX_EXPANSION};
pub use index::{
    EMPTY_CONFIG, INDEX_ANNOTATION, INDEX_V1, IndexedLayer, companions_of, covered_layers, index, index_named_by,
    indexed_layers, is_archive, is_index, is_indexable, is_ours, is_prefetch, is_zstd, layer_of, referrer,
    span_size_of, xattrs_are_disabled,
};
pub use layout::Layout;
pub use pack::{Frame, Pack, StoredFrame};
pub use pages::{FileParts, LayerPages, PageRun, Pages};
pub use prefetch::Prefetch;
pub use refine::Refinement;
pub use span_map::{DamagedSpan, MappedSpan, SpanMap};
pub use usage::{CpuUsage, thread_time};
pub use variant::{Converted, source_of, tag_behind, variant, variant_tag};
pub use windows::window_places;
pub use ztoc::{ArchiveTap, Encoded, MAX_ENTRIES, MAX_ZTOC, StoredZtoc, Ztoc};

/// This number is in the key of every stored verdict. Raise it when a change to the code would alter any layer's zTOC
/// or verdict.
pub const REVISION: u32 = 1;

/// The build tool name that is written into zTOCs and indexes. It has no version number, so that their digests stay the
/// same across releases.
const TOOL: &str = "soci-proxy";

/// Why a layer cannot be indexed. The reason lies in the layer's content, so a retry would give the same verdict.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Unindexable {
    #[error("it is compressed with zstd, which SOCI cannot load lazily")]
    Zstd,
    #[error("its zstd stream is damaged or cut short after byte {0}")]
    ZstdFrame(u64),
    #[error("its zstd stream needs a dictionary")]
    ZstdDictionary,
    #[error("its zstd stream needs a window of over 128 MiB")]
    ZstdWindow,
    #[error("its gzip copy would be over four times as large, so it is quicker to download as it is")]
    CopyTooLarge,
    #[error("its gzip stream is damaged near byte {0}")]
    Gzip(u64),
    #[error("it is not a valid tar archive: {cause}, near byte {offset} of the archive")]
    Tar { offset: u64, cause: &'static str },
    #[error("SOCI cannot describe the entry \"{}\": {cause}", tar::printable(name))]
    Entry { name: Vec<u8>, cause: &'static str },
    #[error("its last file ends the archive on the edge of a span, where the snapshotter cannot read it")]
    EndsOnSpanEdge,
    #[error("it is empty")]
    Empty,
    #[error("its zTOC would be larger than 1 GiB")]
    TooLarge,
    #[error("it expands over 200 times, so it is quicker to download than to index")]
    Expands,
    #[error("it has over three million entries")]
    TooManyEntries,
}

fn compress(bytes: &[u8]) -> Bytes {
    zstd::bulk::compress(bytes, 3).expect("any bytes can be compressed").into()
}

/// Returns `None` if the frame is damaged, or holds over `most` bytes.
fn decompress(frame: &[u8], most: usize) -> Option<Bytes> {
    let size = zstd::zstd_safe::get_frame_content_size(frame).ok()?.filter(|&size| size <= most as u64)?;
    zstd::bulk::decompress(frame, size as usize).ok().map(Bytes::from)
}

#[cfg(test)]
mod tests;
