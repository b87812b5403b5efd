//! Works out and stores each layer's fit: whether its zTOC gives the files of a full pull as it is, after a correction, or
//! not at all.
//!
//! A folder without an entry takes its owner and mode from the layers below. The fit for a layer therefore depends
//! on those, and they are read if they matter, even if they are too small to be indexed.

use std::sync::Arc;

use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use tracing::info;

use super::{Error, Indexer, Verdict, Zstd, corrected::DerivedZtoc, unindexed::UnindexedCode};
use crate::{
    base::tasks::unblock,
    oci::{Descriptor, Digest, RegistryName},
    soci::{self, Cause, Fit, MAX_ENTRIES, StoredZtoc, Unpacked},
    store::{self, Key},
    upstream::Remote,
};

const AT_ODDS: &str = "the image uses it twice, and its folders would need different owners or modes each time";
const SETTLED: &str = "another image of this repository has it over other folders, and a node would reuse that mount";
const WHITEOUTS: &str =
    "its lowest layer has whiteouts, which the snapshotter leaves behind when it unpacks that layer";
const LOWEST_UNKNOWN: &str =
    "its lowest layer cannot be read, and the snapshotter would leave behind any whiteouts that it has";

/// `table` stands for the layer's table of files, and is set only if that depends on the layers below.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LayerFit {
    Exact {
        #[serde(rename = "files")]
        table: Option<Digest>,
    },
    Corrected {
        ztoc: DerivedZtoc,
        #[serde(rename = "files")]
        table: Option<Digest>,
        /// The first entry that called for a correction.
        because: String,
    },
    Refused(String),
}

impl LayerFit {
    /// Combines the fits of one layer at each of its places in an image, because an index has one zTOC for it.
    pub fn for_all(fits: impl IntoIterator<Item = Self>) -> Option<Self> {
        fits.into_iter().reduce(|one, other| match (one, other) {
            (refused @ Self::Refused(_), _) | (_, refused @ Self::Refused(_)) => refused,
            (one, other) if one == other => one,
            _ => Self::Refused(AT_ODDS.into()),
        })
    }
}

#[derive(Serialize, Deserialize)]
struct FitRecord {
    /// The hash of the diff IDs that the image claimed for the lower layers. The fit holds only for those.
    claims: Digest,
    #[serde(rename = "outcome")]
    fit: LayerFit,
}

/// An image's layers, lowest first.
pub(super) struct Stack<'a> {
    pub remote: &'a Remote,
    pub image: Digest,
    pub layers: &'a [Descriptor],
    pub diff_ids: &'a [Digest],
    pub span_size: u64,
    pub zstd: Zstd,
}

impl Stack<'_> {
    fn key(&self, at: usize) -> Key {
        key(self.remote.registry(), self.layers, at, self.span_size, self.zstd)
    }

    fn claims(&self, at: usize) -> Digest {
        Digest::of(&store::json(&&self.diff_ids[..at]))
    }
}

fn key(registry: &RegistryName, layers: &[Descriptor], at: usize, span_size: u64, zstd: Zstd) -> Key {
    let lower = Vec::from_iter(layers[..at].iter().map(|layer| (layer.digest, zstd.admits(layer))));
    let name = format!("fit{}-{span_size}-{}", soci::FIT_REVISION, blake3::hash(&store::json(&lower)));
    Key::verdict(registry, layers[at].digest, soci::REVISION, &name)
}

/// Tools write an empty archive as up to one record of twenty zero blocks.
fn is_of_empty_archive(diff_id: Digest) -> bool {
    (0..=20).any(|blocks| diff_id.matches(&vec![0; blocks * 512]))
}

impl Indexer {
    /// Returns the fit for the layer at each of these `places`, which are in ascending order.
    pub(super) async fn fits(self: &Arc<Self>, stack: &Stack<'_>, places: &[usize]) -> Result<Vec<LayerFit>, Error> {
        let mut fits = try_join_all(places.iter().map(|&at| self.fit_alone(stack, at))).await?;
        let Some(last) = fits.iter().rposition(Option::is_none) else {
            return Ok(fits.into_iter().flatten().collect());
        };
        let known = self.which_are_known(stack, places[last]).await?;
        let _turn = self.decoded.acquire().await;
        let (mut lower, mut files) = (Vec::new(), 0);
        for (at, is_known) in known.into_iter().chain([true]).enumerate() {
            let pending = places.binary_search(&at).ok().filter(|&nth| fits[nth].is_none());
            if !is_known || (files > MAX_ENTRIES && pending.is_none()) {
                lower.push(None);
                continue;
            }
            let ztoc = self.read_ztoc(stack, at).await?;
            let (unpacked, encoding);
            (lower, unpacked, encoding) = unblock(move || {
                let unpacked = Unpacked::new(&ztoc.entries, &lower);
                let encoding = pending.map(|nth| (nth, encoding_of(&unpacked, ztoc)));
                (lower, unpacked.ok(), encoding)
            })
            .await;
            files += unpacked.as_ref().map_or(0, Unpacked::files);
            lower.push(unpacked.filter(|_| files <= MAX_ENTRIES));
            if let Some((nth, encoding)) = encoding {
                fits[nth] = Some(self.record(stack, at, encoding).await?);
            }
        }
        Ok(fits.into_iter().flatten().collect())
    }

    /// Returns the fit that is stored, or that the layer alone decides. `None` means that it needs the lower layers.
    async fn fit_alone(self: &Arc<Self>, stack: &Stack<'_>, at: usize) -> Result<Option<LayerFit>, Error> {
        let stored = self.store.get_json_or_miss::<FitRecord>(&stack.key(at)).await;
        match stored.filter(|record| record.claims == stack.claims(at)).map(|record| record.fit) {
            Some(LayerFit::Corrected { ztoc, .. }) if !self.holds(stack.remote.registry(), &ztoc).await? => {}
            Some(fit) => return Ok(Some(fit)),
            None => {}
        }
        let _turn = self.decoded.acquire().await;
        let ztoc = self.read_ztoc(stack, at).await?;
        let encoding = unblock(move || match Unpacked::new(&ztoc.entries, &[None][..at.min(1)]) {
            Err(misfit) if misfit.cause == Cause::LowerLayerUnknown => None,
            unpacked => Some(encoding_of(&unpacked, ztoc)),
        });
        let Some(encoding) = encoding.await else { return Ok(None) };
        self.record(stack, at, encoding).await.map(Some)
    }

    /// Indexes the layers below `top`, and says of each whether its files are known.
    ///
    /// A node that holds a layer with the claimed diff ID never downloads the blob that we read. An image could thus
    /// name another image's layers, and have us correct them by a forged layer below. So a false claim makes a layer
    /// unknown.
    async fn which_are_known(self: &Arc<Self>, stack: &Stack<'_>, top: usize) -> Result<Vec<bool>, Error> {
        let layers = &stack.layers[..top];
        let _listed = self.queue.list(stack.image, &Vec::from_iter(layers)).ok_or(Error::QueueFull)?;
        try_join_all(layers.iter().zip(stack.diff_ids).map(async |(layer, &diff_id)| {
            if !stack.zstd.admits(layer) {
                return Ok(false);
            }
            Ok(match self.verdict(stack.remote, layer.digest, stack.span_size.into()).await? {
                Verdict::Indexed(built) => {
                    built.diff_id == diff_id && (built.copy.is_none() || stack.zstd == Zstd::Copied)
                }
                Verdict::Refused(refused) => refused.code == UnindexedCode::Empty && is_of_empty_archive(diff_id),
            })
        }))
        .await
    }

    /// Says why the snapshotter must not unpack the lowest layer itself, as it would if other layers were lazy.
    pub(super) async fn objection_to_lowest(
        self: &Arc<Self>,
        stack: &Stack<'_>,
    ) -> Result<Option<&'static str>, Error> {
        // A zstd layer is read through its gzip copy, even if no node is going to mount that.
        let stack = &Stack { zstd: Zstd::Copied, ..*stack };
        let name = format!("fit{}-whiteouts", soci::FIT_REVISION);
        let key = Key::verdict(stack.remote.registry(), stack.layers[0].digest, soci::REVISION, &name);
        if let Some(has_whiteouts) = self.store.get_json_or_miss::<bool>(&key).await {
            return Ok(has_whiteouts.then_some(WHITEOUTS));
        }
        if !self.which_are_known(stack, 1).await?[0] {
            return Ok(Some(LOWEST_UNKNOWN));
        }
        let _turn = self.decoded.acquire().await;
        let ztoc = self.read_ztoc(stack, 0).await?;
        let has_whiteouts = unblock(move || soci::has_whiteouts(&ztoc.entries)).await;
        self.store.put_best_effort(&key, store::json(&has_whiteouts)).await;
        Ok(has_whiteouts.then_some(WHITEOUTS))
    }

    /// Returns whether nodes may mount the layer with this table of files. The first table in a repository is the only
    /// one, because the snapshotter remembers a layer by the image's name, and a tag can move to other lower layers.
    pub(super) async fn settle_table(
        &self,
        remote: &Remote,
        layer: Digest,
        table: Option<Digest>,
    ) -> Result<bool, Error> {
        if table.is_none() {
            return Ok(true);
        }
        let unless_settled = |settled: &mut Option<Digest>| *settled = settled.or(table);
        let is_own = self.store.update(&Key::FileTable(remote.id().clone(), layer), unless_settled).await? == table;
        if !is_own {
            info!(repository = %remote, %layer, "the layer is served without an index: {SETTLED}");
        }
        Ok(is_own)
    }

    /// Returns what is stored of the layer at `at`, for all its places in the image. It starts no work.
    pub(super) async fn stored_fit(
        &self,
        remote: &Remote,
        layers: &[Descriptor],
        at: usize,
        zstd: Zstd,
    ) -> Option<LayerFit> {
        let (rule, mut fits) = (self.rules.of(remote.id()), Vec::new());
        for place in (0..layers.len()).filter(|&place| layers[place].digest == layers[at].digest) {
            let record = self
                .store
                .get_json_or_miss::<FitRecord>(&key(remote.registry(), layers, place, rule.span_size, zstd))
                .await;
            fits.extend(record.map(|record| record.fit));
        }
        let fit = LayerFit::for_all(fits)?;
        let (LayerFit::Exact { table: Some(own) } | LayerFit::Corrected { table: Some(own), .. }) = fit else {
            return Some(fit);
        };
        let settled = self.store.get_json_or_miss(&Key::FileTable(remote.id().clone(), layers[at].digest)).await;
        Some(if settled.is_none_or(|settled: Digest| settled == own) { fit } else { LayerFit::Refused(SETTLED.into()) })
    }

    /// Reads the layer's uncorrected zTOC, which is built again if it is damaged. An empty layer has no entries.
    async fn read_ztoc(self: &Arc<Self>, stack: &Stack<'_>, at: usize) -> Result<StoredZtoc, Error> {
        let read = async || match self.verdict(stack.remote, stack.layers[at].digest, stack.span_size.into()).await? {
            Verdict::Indexed(built) => self.decode(stack.remote.registry(), built.ztoc, built.ztoc_size).await,
            Verdict::Refused(_) => Ok(StoredZtoc::default()),
        };
        match read().await {
            Err(Error::Store(store::Error::Damaged)) => read().await,
            read => read,
        }
    }

    async fn record(&self, stack: &Stack<'_>, at: usize, encoding: Encoding) -> Result<LayerFit, Error> {
        let (repository, layer) = (stack.remote, stack.layers[at].digest);
        let fit = match encoding {
            Ok((None, table)) => LayerFit::Exact { table },
            Ok((Some((ztoc, because)), table)) => {
                info!(%repository, %layer, entry = because, "corrected a layer's table of files");
                LayerFit::Corrected { ztoc: self.keep(repository.registry(), ztoc).await?, table, because }
            }
            Err(reason) => {
                info!(%repository, %layer, "the layer is served without an index: {reason}");
                LayerFit::Refused(reason)
            }
        };
        let record = FitRecord { claims: stack.claims(at), fit };
        self.store.put_best_effort(&stack.key(at), store::json(&record)).await;
        Ok(record.fit)
    }
}

/// The corrected zTOC and the entry that called for it, if the layer needs one, and a fit's `table`. The error is
/// the reason that the layer can have no zTOC.
type Encoding = Result<(Option<(soci::Encoded, String)>, Option<Digest>), String>;

fn encoding_of(unpacked: &Result<Unpacked, soci::Misfit>, mut ztoc: StoredZtoc) -> Encoding {
    let unpacked = unpacked.as_ref().map_err(ToString::to_string)?;
    let encode = |ztoc: StoredZtoc| ztoc.encode().map_err(|reason| reason.to_string());
    match unpacked.fit(&ztoc.entries).map_err(|misfit| misfit.to_string())? {
        Fit::Exact => Ok((None, unpacked.depends_on_lower.then(|| Digest::of(b"")))),
        Fit::Corrected { entries, because } => {
            // The table is hashed without any spans, since those change with the settings.
            let table = unpacked.depends_on_lower.then(|| {
                let mut table = StoredZtoc::default();
                table.entries.clone_from(&entries);
                encode(table)
            });
            let table = table.transpose()?.map(|table| table.digest);
            ztoc.entries = entries;
            Ok((Some((encode(ztoc)?, because)), table))
        }
    }
}
