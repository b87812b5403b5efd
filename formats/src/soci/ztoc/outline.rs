//! Splits a zTOC into the two blobs that an agent takes in its place. The outline is the zTOC without its checkpoints'
//! windows, compressed, and is all that a mount needs. The list of windows is needed only to inflate a span.

use bytes::Bytes;

use super::{MAX_ZTOC, StoredZtoc};
use crate::soci::{
    Unindexable,
    checkpoint::{Checkpoints, HEADER, PLACE},
    compress, decompress, windows,
};

impl StoredZtoc {
    pub fn into_outline(mut self) -> Result<Bytes, Unindexable> {
        if let Some(all) = Checkpoints::of(&self) {
            let header = self.spans.checkpoints[0].slice(..HEADER);
            self.spans.checkpoints =
                [header].into_iter().chain(all.list.iter().map(|own| own.0.slice(..PLACE))).collect();
        }
        Ok(compress(&self.encode()?.pieces.concat()))
    }

    pub fn from_outline(outline: &[u8]) -> Option<Self> {
        Self::decode(&decompress(outline, MAX_ZTOC)?)
    }

    /// The list of the zTOC's checkpoints as they are. Only a pass over the layer can thin them.
    pub fn windows(&self) -> Bytes {
        let mut list = Vec::new();
        Checkpoints::of(self).iter().flat_map(|all| &all.list).for_each(|own| windows::append(&mut list, own));
        list.into()
    }
}
