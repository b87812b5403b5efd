//! Decides which layers of an image are replaced by their pieces.

use std::{cmp::Reverse, collections::BTreeSet};

use serde::{Deserialize, Serialize};

use crate::oci::Digest;

/// Docker runs no image with more layers than this. overlayfs itself takes 500.
const MAX_LAYERS: usize = 125;

/// What a survey has found in a layer, wherever an image has that layer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LayerSurvey {
    /// The size of the archive.
    pub size: u64,
    /// The number of pieces, or 0 if the layer stays whole.
    pub pieces: usize,
    /// Why the layer stays whole, although it is larger than a piece.
    pub whole_because: Option<String>,
    /// The pieces' diff IDs, once they have been spliced.
    pub diff_ids: Vec<Digest>,
    /// Whether it would delete anything as an image's lowest layer.
    pub(super) deletes: bool,
    /// The hashes of the paths of its symbolic links.
    pub(super) symlinks: Vec<u64>,
    /// The hashes of the paths that lead to its folders without entries, or `None` if they are not known.
    pub(super) implied: Option<BTreeSet<u64>>,
}

/// `layers` has an image's surveys, lowest first. Returns for each layer whether it is cut, or why a large one is not.
pub fn choose(layers: &[Option<&LayerSurvey>]) -> Vec<Result<bool, String>> {
    let judge = |(at, layer): (usize, &Option<&LayerSurvey>)| {
        let Some(layer) = layer.filter(|layer| layer.pieces > 0) else {
            return layer.and_then(|layer| layer.whole_because.clone()).map_or(Ok(false), Err);
        };
        // containerd gives a folder without an entry the attributes that its path has in a lower layer. It follows the links
        // of that layer, but would not follow one into another piece.
        let follows_link = |above: &Option<&LayerSurvey>| {
            let implied = above.and_then(|above| above.implied.as_ref());
            layer.symlinks.iter().any(|link| implied.is_none_or(|implied| implied.contains(link)))
        };
        if at == 0 && layer.deletes {
            Err("it is the lowest layer and has whiteouts, which its pieces would leave behind as names".into())
        } else if let Some(above) = layers[at + 1..].iter().position(follows_link) {
            Err(format!(
                "layer {} may take a folder's owner and mode through one of its symbolic links",
                at + above + 2
            ))
        } else {
            Ok(true)
        }
    };
    let mut choices = Vec::from_iter(layers.iter().enumerate().map(judge));
    let mut cut = Vec::from_iter(layers.iter().zip(&mut choices).filter(|(_, choice)| **choice == Ok(true)));
    cut.sort_by_key(|(layer, _)| Reverse(layer.map(|layer| layer.size)));
    let mut room = MAX_LAYERS.saturating_sub(layers.len());
    for (layer, choice) in cut {
        match room.checked_sub(layer.map_or(0, |layer| layer.pieces - 1)) {
            Some(left) => room = left,
            None => *choice = Err(format!("the image would have over {MAX_LAYERS} layers: choose a larger size")),
        }
    }
    choices
}
