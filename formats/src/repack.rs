//! Makes the copy of an image that is quickest to pull in full. Its layers are zstd, and large ones may be cut into pieces
//! that a node unpacks at the same time.
//!
//! A layer is cut in two passes, so that nothing has to be stored. [`survey`] reads its entries and plans the pieces, and
//! [`pack`] then splices and compresses them. The pieces depend only on the layer's archive and on the size that was asked for.

mod choice;
mod documents;
mod layout;
mod packer;
mod reading;
mod ties;

pub use self::{
    choice::{LayerSurvey, choose},
    documents::{PackedLayer, config_with, copy_of_image, copy_of_list, copy_tag, piece_size_of, source_of},
    layout::PiecePlan,
    packer::{Packing, pack},
    reading::{Damage, LayerStream, survey},
};

/// This number is in the key of every stored survey. Raise it when a change would alter any layer's pieces.
pub const REVISION: u32 = 1;

#[cfg(test)]
mod tests;
