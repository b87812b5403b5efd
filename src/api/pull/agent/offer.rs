//! Tells an agent all that it needs in order to mount an image's layers, to start quickly on them, and to finish them.

use futures_util::future::try_join_all;

use super::Agents;
use crate::{
    api::{
        pull::{Pull, PullApi, label},
        refusal::Refusal,
    },
    index,
    manifests::config_of,
    oci::{Descriptor, Digest},
    pull,
    soci::{self, IndexedLayer, LazyOffer, Offer, OfferedLayer},
    store, ztoc,
};

impl Agents {
    /// `index` is the image's plain index.
    pub async fn offer(&self, api: &PullApi, pull: &Pull, image: Digest, index: Digest) -> Result<Offer, Refusal> {
        self.make_offer(api, pull, image, index).await.map_err(|error| Refusal::failed(&error, &pull.route.object))
    }

    async fn make_offer(&self, api: &PullApi, pull: &Pull, image: Digest, index: Digest) -> Result<Offer, pull::Error> {
        let remote = &pull.pass.remote;
        let manifests = tokio::try_join!(self.manifests.get(remote, image), self.manifests.get(remote, index))?;
        let Some((described, indexed)) = manifests.0.image().zip(manifests.1.image()) else {
            return Ok(Offer { index, layers: Vec::new(), wants_pages: false });
        };
        let diff_ids = config_of(&self.cache, remote, &described).await?.map(|config| config.diff_ids);
        let indexed = soci::indexed_layers(&indexed);
        let offered = described.layers.into_iter().zip(diff_ids.unwrap_or_default()).map(async |(layer, diff_id)| {
            let blob = Descriptor { media_type: layer.media_type, ..Descriptor::new("", layer.digest, layer.size) };
            let (lazy, blobs) = match indexed.iter().find(|own| own.layer.digest == layer.digest) {
                Some(own) => Box::pin(self.lazily(api, pull, own)).await.map(|(lazy, blobs)| (Some(lazy), blobs))?,
                None => Default::default(),
            };
            let tickets = blobs.into_iter().filter_map(|blob| Some((blob, api.access.ticket(&pull.pass, blob)?)));
            Ok::<_, pull::Error>(OfferedLayer { blob, diff_id, lazy, tickets: tickets.collect() })
        });
        let (layers, address) = (try_join_all(offered).await?, label::address_number(&api.access, &pull.peer));
        let lazy = Vec::from_iter(indexed.iter().map(|own| own.layer.digest));
        Ok(Offer { index, layers, wants_pages: self.learning.wants_pages(remote.id(), image, &lazy, address).await })
    }

    /// Also returns the blobs that the agent will ask for.
    async fn lazily(
        &self,
        api: &PullApi,
        pull: &Pull,
        layer: &IndexedLayer,
    ) -> Result<(LazyOffer, Vec<Digest>), pull::Error> {
        let (remote, digest) = (&pull.pass.remote, layer.layer.digest);
        let guide = async {
            let mut guide = self.indexer.guide(remote, layer).await;
            if matches!(guide, Err(ztoc::Error::Store(store::Error::Damaged)))
                && Box::pin(api.pulls.repair(remote, layer.ztoc)).await?
            {
                guide = self.indexer.guide(remote, layer).await;
            }
            Ok::<_, pull::Error>(guide.map_err(index::Error::from)?)
        };
        let (guide, pack) = tokio::join!(guide, Box::pin(self.learning.pack_for_node(remote, digest)));
        let ((outline, windows), table) =
            (guide.map(|own| (own.outline, own.windows))?, pack.as_ref().map(|own| own.table));
        let generated =
            pack.iter().flat_map(|pack| pack.blobs()).chain(windows).chain([outline]).map(|blob| blob.digest);
        let (label, &IndexedLayer { span_size, copy, .. }) = (label::of_new_mount(&api.access, pull, digest), layer);
        let blobs = generated.chain([digest, layer.name(true)]).collect();
        Ok((LazyOffer { label, span_size, outline, windows, pack: table, copy }, blobs))
    }
}
