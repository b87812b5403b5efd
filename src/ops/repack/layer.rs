//! Decides what takes the place of each layer: what an earlier run has pushed, a new blob, or new pieces.

use std::{collections::HashMap, sync::Arc};

use futures_util::future::{OptionFuture, try_join_all};
use parking_lot::Mutex;

use super::passes::{Passes, SourceLayer};
use crate::{
    base::turns::Turns,
    cache::Wanted,
    config::PieceSize,
    oci::{Descriptor, Digest, media_type},
    ops::Error,
    repack::{self, LayerSurvey, PackedLayer, PiecePlan},
    soci,
    store::{self, Key, Store},
};

/// A layer's survey. It has the plan of the pieces unless it is one that was remembered.
struct Surveyed(LayerSurvey, Option<Arc<[PiecePlan]>>);

pub struct LayerWork<'a> {
    pub store: &'a Store,
    pub split: Option<PieceSize>,
    pub passes: Passes<'a>,
    /// What earlier runs and this one have pushed, by diff ID.
    pub known: Mutex<HashMap<Digest, PackedLayer>>,
    /// An image may have a layer twice. Its second use waits, and then finds the work done.
    pub turns: Turns<Digest>,
}

impl LayerWork<'_> {
    /// Returns what takes the place of each layer.
    pub async fn image(&self, layers: &[Option<SourceLayer>]) -> Result<Vec<Vec<PackedLayer>>, Error> {
        let survey = async |layer: &Option<SourceLayer>| {
            let work = layer.as_ref().zip(self.split).map(|(layer, size)| self.recall_or_survey(layer, size));
            OptionFuture::from(work).await.transpose()
        };
        let surveys = try_join_all(layers.iter().map(survey)).await?;
        let choices = repack::choose(&Vec::from_iter(surveys.iter().map(|own| own.as_ref().map(|own| &own.0))));
        let packed = layers.iter().zip(surveys).zip(choices).map(async |((layer, surveyed), choice)| {
            let Some(layer) = layer else { return Ok(Vec::new()) };
            if let Err(why) = &choice {
                (self.passes.push.report)(format!("Leaving {} whole: {why}", layer.name));
            }
            let (_turn, is_checked) = (self.turns.wait(layer.diff_id).await, surveyed.is_some());
            match surveyed.zip(self.split).filter(|_| choice == Ok(true)) {
                Some((surveyed, size)) => Box::pin(self.in_pieces(layer, surveyed, size)).await,
                None => Box::pin(self.whole(layer, is_checked)).await.map(|packed| vec![packed]),
            }
        });
        try_join_all(Vec::from_iter(packed)).await
    }

    fn key(&self, layer: &SourceLayer, size: PieceSize) -> Key {
        Key::survey(self.passes.push.from.registry(), layer.blob.digest, repack::REVISION, size.0)
    }

    async fn recall_or_survey(&self, layer: &SourceLayer, size: PieceSize) -> Result<Surveyed, Error> {
        // Even a remembered survey needs this check that the repository holds the layer.
        self.passes.push.cache.find(self.passes.push.from, layer.blob.digest, Wanted::Size).await?;
        let stored = self.store.get_json_or_miss::<(Digest, LayerSurvey)>(&self.key(layer, size)).await;
        if let Some((_, survey)) = stored.filter(|(diff_id, _)| *diff_id == layer.diff_id) {
            return Ok(Surveyed(survey, None));
        }
        let (survey, plan) = self.survey(layer, size).await?;
        self.remember(layer, size, &survey).await;
        Ok(Surveyed(survey, Some(plan)))
    }

    async fn survey(&self, layer: &SourceLayer, size: PieceSize) -> Result<(LayerSurvey, Arc<[PiecePlan]>), Error> {
        let (survey, plan) = self.passes.pass(layer, "Reading", move |stream| repack::survey(stream, size.0)).await?;
        Ok((survey, plan.into()))
    }

    async fn remember(&self, layer: &SourceLayer, size: PieceSize, survey: &LayerSurvey) {
        self.store.put_best_effort(&self.key(layer, size), store::json(&(layer.diff_id, survey))).await;
    }

    /// Returns the blob with this diff ID, if an earlier run has pushed one and the repository still has it.
    async fn pushed(&self, diff_id: Digest) -> Result<Option<Descriptor>, Error> {
        let Some(blob) = self.known.lock().get(&diff_id).map(|known| known.blob.clone()) else { return Ok(None) };
        Ok(self.passes.push.to.has_blob(&blob.digest).await?.then_some(blob))
    }

    /// A layer that is zstd already stays as it is, and is only checked, unless its survey has done that.
    async fn whole(&self, layer: &SourceLayer, is_checked: bool) -> Result<PackedLayer, Error> {
        let (diff_id, is_zstd) = (layer.diff_id, soci::is_zstd(&layer.blob.media_type));
        let blob = match self.pushed(diff_id).await? {
            Some(blob) if !is_zstd || blob.digest == layer.blob.digest => {
                (self.passes.push.report)(format!("Reusing the copy of {}", layer.name));
                Some(blob).filter(|_| !is_zstd)
            }
            _ if is_zstd && is_checked => None,
            _ => self.passes.pack(layer, Arc::new([]), &[!is_zstd]).await?.remove(0).1,
        };
        Ok(self.note(PackedLayer { blob: blob.unwrap_or_else(|| layer.blob.clone()), diff_id, piece_of: None }))
    }

    /// The pieces' diff IDs go into the copy's config, which nodes believe. So they are never taken from an earlier copy.
    async fn in_pieces(
        &self,
        layer: &SourceLayer,
        mut surveyed: Surveyed,
        size: PieceSize,
    ) -> Result<Vec<PackedLayer>, Error> {
        let mut blobs = vec![None; surveyed.0.pieces];
        // If the pieces may exist, a first pass only works out their diff IDs.
        let may_exist = self.known.lock().values().any(|known| known.piece_of == Some(layer.diff_id));
        if may_exist && surveyed.0.diff_ids.is_empty() {
            self.cut(layer, &mut surveyed, size, &vec![false; blobs.len()]).await?;
        }
        for (blob, &diff_id) in blobs.iter_mut().zip(&surveyed.0.diff_ids) {
            *blob = self.pushed(diff_id).await?;
        }
        let wanted = Vec::from_iter(blobs.iter().map(Option::is_none));
        let is_reused = !wanted.contains(&true);
        if !is_reused {
            let made = self.cut(layer, &mut surveyed, size, &wanted).await?;
            blobs.iter_mut().zip(made).for_each(|(blob, new)| *blob = new.or(blob.take()));
        }
        let done = if is_reused { "Reusing the" } else { "Cut into" };
        (self.passes.push.report)(format!("{done} {} pieces: {}", blobs.len(), layer.name));
        let piece = |(blob, diff_id)| self.note(PackedLayer { blob, diff_id, piece_of: Some(layer.diff_id) });
        Ok(blobs.into_iter().flatten().zip(surveyed.0.diff_ids).map(piece).collect())
    }

    /// Pushes the `wanted` pieces, and gives the survey the diff IDs of all.
    async fn cut(
        &self,
        layer: &SourceLayer,
        Surveyed(survey, plan): &mut Surveyed,
        size: PieceSize,
        wanted: &[bool],
    ) -> Result<Vec<Option<Descriptor>>, Error> {
        let pieces = match plan.take() {
            Some(pieces) => pieces,
            None => self.survey(layer, size).await?.1,
        };
        let blobs;
        (survey.diff_ids, blobs) =
            self.passes.pack(layer, plan.insert(pieces).clone(), wanted).await?.into_iter().unzip();
        self.remember(layer, size, survey).await;
        Ok(blobs)
    }

    fn note(&self, layer: PackedLayer) -> PackedLayer {
        let blob = Descriptor::new(media_type::OCI_ZSTD, layer.blob.digest, layer.blob.size);
        self.known.lock().insert(layer.diff_id, PackedLayer { blob, ..layer });
        layer
    }
}
