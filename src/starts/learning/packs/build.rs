//! Builds a layer's pack from its profile, and stores it. The bytes are read from the layer, whatever a node has said.

use std::{mem, sync::Arc, time::Instant};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use tracing::info;

use super::{MadePack, frames::frames_of};
use crate::{
    base::tasks::{in_background, unblock},
    oci::{Digest, Hasher},
    soci::{BlobRef, Frame, Pack},
    starts::learning::{Error, Learning, profile::KnownReads, ranges::Ranges},
    store,
    upstream::Remote,
    ztoc,
};

/// A part is held in memory until it is stored, and ends once it has this size.
const PART: u64 = 32 << 20;
/// Unless `prefetch_size` is set, a pack lists up to this many bytes, which is room for a large model's weights.
const MOST_LISTED: u64 = 64 << 30;

impl Learning {
    pub(super) async fn build_pack(
        &self,
        remote: &Remote,
        layer: Digest,
        reads: &KnownReads,
    ) -> Result<MadePack, Error> {
        let (id, runs, most_stored, began) = (remote.id(), reads.packed(), self.room_for_pack(), Instant::now());
        let (span_size, uniform) = self.uniform(id, layer).await.ok_or(store::Error::Damaged)?;
        let (files, most) = (self.files(id, layer).await?, self.rules.of(id).prefetch_size.unwrap_or(MOST_LISTED));
        let frames = unblock(move || frames_of(&runs, &files, most, most_stored)).await;
        let wanted = Ranges::from_iter(frames.iter().filter(|own| own.stored.is_some()).flat_map(Frame::ranges));
        let (extract, inflated) = self.indexer.extract(remote, layer, (span_size, &uniform), &wanted).await?;

        let compressed = stream::iter(frames).map(|mut frame| {
            let extract = Arc::clone(&extract);
            let compress = move || {
                let (mut content, mut bytes) = (Vec::new(), Bytes::new());
                if frame.stored.is_some() {
                    frame.ranges().try_for_each(|run| extract.read(run, &mut content))?;
                    let (stored, place) = Frame::store(content);
                    (bytes, frame.stored) = (stored, Some(place));
                }
                Ok((frame, bytes))
            };
            async move { in_background(compress).await.unwrap_or(Err(ztoc::Error::Thread)) }
        });
        // With its owner's name in it, a part belongs to this profile alone, and can be deleted when it is replaced.
        let owner = Bytes::from(format!("{id}@{layer}\n"));
        let mut compressed = compressed.buffered(self.packs.cores + 1);
        let (mut pack, mut part, mut size) = (Pack::default(), vec![owner.clone()], owner.len() as u64);
        while let Some((mut frame, bytes)) = compressed.try_next().await? {
            if let Some(place) = &mut frame.stored {
                if size >= PART {
                    pack.parts.push(self.keep_blob(remote, layer, mem::replace(&mut part, vec![owner.clone()])).await?);
                    size = owner.len() as u64;
                }
                (place.part, place.bytes) = (pack.parts.len(), size..size + bytes.len() as u64);
                size = place.bytes.end;
                part.push(bytes);
            }
            pack.frames.push(frame);
        }
        pack.parts.push(self.keep_blob(remote, layer, part).await?);
        let table = self.keep_blob(remote, layer, vec![pack.encode()]).await?;
        let (bytes, seconds) = (pack.parts.iter().map(|part| part.size).sum::<u64>(), began.elapsed().as_secs_f32());
        info!(repository = %remote, %layer, bytes, inflated, seconds = %format_args!("{seconds:.1}"), "made a start pack");
        Ok(MadePack { recipe: reads.recipe, table, parts: pack.parts })
    }

    async fn keep_blob(&self, remote: &Remote, layer: Digest, pieces: Vec<Bytes>) -> Result<BlobRef, Error> {
        let hash = move || {
            let mut hasher = Hasher::sha256();
            pieces.iter().for_each(|piece| hasher.update(piece));
            (BlobRef { digest: hasher.finish(), size: pieces.iter().map(|piece| piece.len() as u64).sum() }, pieces)
        };
        let (blob, pieces) = in_background(hash).await.ok_or(ztoc::Error::Thread)?;
        self.cache.put_generated(remote, &blob.digest, pieces).await?;
        self.cache.link_made_from(remote, blob, layer).await?;
        Ok(blob)
    }
}
