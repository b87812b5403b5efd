//! Finds the layers that earlier runs have pushed, from the copies that the target repository has.
//!
//! Whoever can push there can write such a copy, so it is believed only about which blob has which diff ID. Nodes check that.

use std::{cmp::Reverse, collections::HashMap};

use futures_util::{StreamExt, stream};

use super::passes::SourceLayer;
use crate::{
    config::PieceSize,
    oci::{Digest, Manifest, Platform, Reference, Tag},
    ops::push::Push,
    repack::{self, PackedLayer},
    upstream,
};

/// The search reads this many tags, and one more for each `WORTH_A_TAG` of layers that it has not found, up to `MOST_TAGS`.
/// A new build always has a new layer, and Docker Hub counts each manifest as a pull.
const FEWEST_TAGS: u64 = 8;
const WORTH_A_TAG: u64 = 32 << 20;
const MOST_TAGS: u64 = 40;
const TAGS_AT_ONCE: usize = 4;

/// `current` is what the copy's `tag` names now. Both maps are by diff ID. A failure only costs work.
pub async fn layers(
    push: &Push<'_>,
    (tag, current): (&Tag, Option<&Manifest>),
    platforms: &[Platform],
    wanted: &HashMap<Digest, &SourceLayer>,
    split: Option<PieceSize>,
) -> HashMap<Digest, PackedLayer> {
    let (remote, mut known, mut missing) = (push.to.remote(), HashMap::new(), wanted.clone());
    let images_in = async |copy: Option<Manifest>| {
        let mut images = Vec::from_iter(copy);
        for (digest, _) in images.first().map(|list| list.images_for(platforms)).unwrap_or_default() {
            images.extend(remote.manifest(&Reference::Digest(digest)).await.ok());
        }
        images
    };
    // Returns the bytes of the layers that are still missing.
    let mut note = |images: Vec<Manifest>| {
        for image in &images {
            let is_alike = repack::piece_size_of(image) == split.map(|size| size.0);
            for layer in PackedLayer::all_in(image) {
                if is_alike || (split.is_none() && layer.piece_of.is_none()) {
                    missing.remove(&layer.piece_of.unwrap_or(layer.diff_id));
                }
                known.entry(layer.diff_id).or_insert(layer);
            }
        }
        missing.values().map(|layer| layer.blob.size).reduce(u64::saturating_add)
    };
    if note(images_in(current.cloned()).await).is_none() {
        return known;
    }
    let others = remote.tags().await.unwrap_or_else(|error| {
        if !matches!(error, upstream::Error::NotFound) {
            (push.report)(format!("Cannot list the tags of {remote}, so their layers are not reused: {error}"));
        }
        Vec::new()
    });
    let read = async |other: Tag| images_in(push.current(&other).await.ok().flatten()).await;
    let mut found =
        stream::iter(nearest(tag, others)).map(read).buffered(TAGS_AT_ONCE).zip(stream::iter(1..MOST_TAGS + 1));
    while let Some((images, count)) = found.next().await
        && note(images).is_some_and(|bytes| count < FEWEST_TAGS + bytes / WORTH_A_TAG)
    {}
    known
}

/// Returns the tags that may name copies, with those first that are most likely to be of recent builds of the same image.
fn nearest(tag: &Tag, mut others: Vec<String>) -> Vec<Tag> {
    let own = tag.as_str();
    let ending = own.rfind('-').map_or("", |at| &own[at..]);
    others.retain(|other| other != own && (other.ends_with(PackedLayer::TAG_SUFFIX) || other.ends_with(ending)));
    others.sort_by_cached_key(|other| {
        let shared = other.bytes().zip(own.bytes()).take_while(|(one, two)| one == two).count();
        Reverse((other.ends_with(PackedLayer::TAG_SUFFIX), shared, other.len(), other.clone()))
    });
    others.iter().filter_map(|other| other.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_builds_of_the_same_line_are_read_first() {
        let tags = ["v1.9-zstd", "v2.9-zstd", "v2.10-zstd", "v2.10", "v2.10-soci", "v2.11-zstd", "v2.8-fast"];
        let order = |own: &str| {
            Vec::from_iter(nearest(&own.parse().unwrap(), tags.map(String::from).into()).iter().map(Tag::to_string))
        };
        assert_eq!(order("v2.11-zstd"), ["v2.10-zstd", "v2.9-zstd", "v1.9-zstd"]);
        assert_eq!(order("v2.20-fast"), ["v2.11-zstd", "v2.10-zstd", "v2.9-zstd", "v1.9-zstd", "v2.8-fast"]);
    }
}
