//! Deletes what belongs to images that nobody uses, and renews what is pinned.
//!
//! An image is in use while it is asked for or pinned. It is also in use while nodes read one of its layers that no
//! such image has, since a container may run for longer than the retention period.
//!
//! An unused image's announcements are deleted first, which withdraws its index. The blobs and manifests that they name
//! are deleted a margin later. A node therefore finds either a whole index or none, and in that case it is built again.
//!
//! A pod may name a variant by its digest, which no registry has. So a variant's manifests are kept for good, and the
//! rest of it is made again when it is next asked for.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;
use tracing::{info, warn};

use super::Error;
use crate::{
    base::clock::Timestamp,
    cache::{Cache, Wanted},
    catalog::{Catalog, CatalogEntry},
    config::Config,
    index::Announcements,
    manifests::Manifests,
    oci::{Digest, RegistryName},
    policy::Policy,
    soci::{self, BlobRef},
    starts::learning::Learning,
    store::{Key, ListedPiece, Prefix, RecordKind, Store, Work},
    upstream::Upstreams,
};

const LONGEST_MARGIN: Duration = Duration::from_secs(86_400);
const FIRST_ROUND_AFTER: Duration = Duration::from_secs(600);
/// While a round deletes, it looks this often for images that have come back.
const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(1);

type Content = (RegistryName, Digest);

pub struct Retention {
    pub announcements: Arc<Announcements>,
    pub cache: Arc<Cache>,
    pub catalog: Arc<Catalog>,
    pub learning: Arc<Learning>,
    pub manifests: Arc<Manifests>,
    pub policy: Arc<Policy>,
    pub store: Arc<Store>,
    pub upstreams: Arc<Upstreams>,
    pub periods: Periods,
}

/// What a round has found to be unused.
pub(super) struct Garbage {
    /// These are in the order of their deletion.
    records: Vec<Key>,
    parts: Vec<ListedPiece>,
}

pub struct Periods {
    /// The time between two rounds. Use is recorded up to this much late.
    round: Duration,
    /// An image that was not used for this long loses its index.
    unused: Duration,
    /// Records that expire by age, such as tags and grants, are kept this long. Those have lifetimes of their own.
    expiry: Duration,
}

impl From<&Config> for Periods {
    fn from(config: &Config) -> Self {
        let (round, expiry) =
            (config.note_use_every(), config.retention.max(config.stale_ttl).max(config.access_grace));
        Self { round, unused: config.retention + round, expiry }
    }
}

impl Retention {
    pub async fn run(self: Arc<Self>) {
        let mut contender = self.store.contend(Work::Retention);
        tokio::time::sleep(self.periods.round.min(FIRST_ROUND_AFTER)).await;
        loop {
            let round = async {
                if let Some(_lease) = contender.try_to_hold().await {
                    self.renew_pins().await;
                    self.collect().await?;
                }
                Ok::<_, Error>(self.store.trim_copies(self.periods.unused).await?)
            };
            if let Err(error) = round.await {
                warn!(%error, "nothing more is collected until the next round");
            }
            tokio::time::sleep(self.periods.round).await;
        }
    }

    async fn renew_pins(&self) {
        for pin in &self.policy.decisions().pins {
            let Some(remote) = self.upstreams.remote(&pin.repository_id()) else { continue };
            for &(digest, _) in &pin.blobs {
                if let Err(error) = async { self.cache.find(&remote, digest, Wanted::Size).await?.warm().await }.await {
                    warn!(repository = %remote, blob = %digest, %error, "a pinned blob could not be renewed");
                }
            }
        }
    }

    pub(super) async fn collect(&self) -> Result<(), Error> {
        self.delete(self.find_garbage().await?).await
    }

    pub(super) async fn find_garbage(&self) -> Result<Garbage, Error> {
        let records = self.store.list(&Prefix::All).await?;
        // A link is written again when its blob is read, so its age says when that last happened.
        let mut read_at = HashMap::new();
        let links = records.iter().filter(|(key, _)| matches!(key, Key::Link(..)));
        for (blob, at) in links.filter_map(|(key, at)| Some((key.subject()?, *at))) {
            read_at.entry(blob).and_modify(|last: &mut Timestamp| *last = at.max(*last)).or_insert(at);
        }
        let objects = match self.store.parts() {
            Some(bucket) => bucket.list_all().await?,
            None => Vec::new(),
        };
        // The listings take long. The catalog is read after them, so that an image which has come back meanwhile is
        // seen. An image that comes back later leaves a new note of its arrival.
        for (arrival, _) in records.iter().filter(|(key, _)| matches!(key, Key::Arrival(..))) {
            self.store.delete(arrival).await?;
        }
        let entries = self.catalog.latest(usize::MAX).await?;
        let (unused_for, with_margin) =
            (self.periods.unused, self.periods.unused + self.periods.unused.min(LONGEST_MARGIN));
        let announced = self.in_use(&entries, &read_at, unused_for).await?;
        let mut kept = self.in_use(&entries, &read_at, with_margin).await?;
        self.add_what_records_name(&records, &mut kept).await?;
        let is_unused = |key: &Key, at: Timestamp| {
            let (live, period) = match key.kind() {
                RecordKind::Announcement => (&announced, unused_for),
                RecordKind::Fact | RecordKind::Image => (&kept, with_margin),
                kind => return kind == RecordKind::Expiring && at.age() > self.periods.expiry,
            };
            // This replica cannot judge the records of an upstream that only other replicas have in their config.
            let is_foreign = |upstream| {
                self.upstreams.named(upstream).is_none()
                    && entries.iter().any(|entry| entry.upstream == *upstream && entry.asked_at.age() < period)
            };
            at.age() > period
                && key.subject().as_ref().is_some_and(|subject| !live.contains(subject) && !is_foreign(&subject.0))
        };
        let mut unused: Vec<_> =
            records.iter().filter(|(key, at)| is_unused(key, *at)).map(|(key, _)| key.clone()).collect();
        let mut spared = HashSet::<_>::from_iter(records.iter().filter_map(|(key, _)| match key {
            Key::Kept(repository, digest) => Some(Key::Manifest(repository.clone(), *digest)),
            _ => None,
        }));
        for entry in entries.iter().filter(|entry| !kept.contains(&(entry.upstream.clone(), entry.digest))) {
            self.keep_variants(entry, &mut spared).await?;
        }
        unused.retain(|key| !spared.contains(key));
        unused.sort_by_key(|key| (key.kind() != RecordKind::Announcement, key.kind() == RecordKind::Image));
        let is_orphan = |object: &ListedPiece| {
            let blob = (object.blob.upstream.clone(), object.blob.digest);
            object.modified.age() > with_margin
                && !kept.contains(&blob)
                && read_at.get(&blob).is_none_or(|at| at.age() > with_margin)
        };
        let parts = objects.into_iter().filter(is_orphan).collect();
        Ok(Garbage { records: unused, parts })
    }

    /// Adds the blobs that no index names: the other forms of the zTOCs that are kept, and the start packs of the layers.
    async fn add_what_records_name(
        &self,
        records: &[(Key, Timestamp)],
        kept: &mut HashSet<Content>,
    ) -> Result<(), Error> {
        for (key, _) in records {
            let Some((registry, _)) = key.subject().filter(|subject| kept.contains(subject)) else { continue };
            let blobs = match key {
                Key::Form(..) => Vec::from_iter(self.store.get_json_unless_damaged::<BlobRef>(key).await?),
                Key::Profile(repository, layer) => self.learning.blobs_of(repository, *layer).await?,
                _ => continue,
            };
            kept.extend(blobs.into_iter().map(|blob| (registry.clone(), blob.digest)));
        }
        Ok(())
    }

    /// Marks the manifests of the entry's variants as kept for good, and adds them to `spared`.
    async fn keep_variants(&self, entry: &CatalogEntry, spared: &mut HashSet<Key>) -> Result<(), Error> {
        let (id, mut digests) = (entry.repository_id(), Vec::from_iter(entry.variants.iter().copied()));
        while let Some(digest) = digests.pop() {
            let Some(manifest) = self.manifests.stored(&id, digest).await? else { continue };
            let image = manifest.image();
            // A variant also lists the upstream's own images, for the platforms that it leaves as they are.
            if soci::source_of(&manifest).is_none() && !image.as_ref().is_some_and(soci::is_ours) {
                continue;
            }
            digests.extend(manifest.child_digests());
            digests.extend(image.as_ref().and_then(soci::index_named_by));
            if spared.insert(Key::Manifest(id.clone(), digest)) {
                self.store.put_json(&Key::Kept(id.clone(), digest), &()).await?;
            }
        }
        Ok(())
    }

    /// Finding the garbage and deleting it can both take long. The round ends early if some of it is in use again.
    pub(super) async fn delete(&self, Garbage { records, parts }: Garbage) -> Result<(), Error> {
        let blobs = parts.iter().map(|part| (part.blob.upstream.clone(), part.blob.digest));
        let doomed: HashSet<_> = records.iter().filter_map(Key::subject).chain(blobs).collect();
        let (bucket, mut looked_at, mut arrivals) = (self.store.parts(), None::<Instant>, HashSet::new());
        for nth in 0..records.len() + parts.len() {
            if looked_at.is_none_or(|at| at.elapsed() > LOOK_AGAIN_AFTER) {
                if self.has_come_back(&doomed, &mut arrivals).await? {
                    info!("an unused image is in use again, so nothing more is collected until the next round");
                    return Ok(());
                }
                looked_at = Some(Instant::now());
            }
            match (nth.checked_sub(records.len()), &bucket) {
                (None, _) => self.store.delete(&records[nth]).await?,
                (Some(nth), Some(bucket)) => bucket.delete(&parts[nth].blob, parts[nth].piece).await?,
                (Some(_), None) => {}
            }
        }
        if !records.is_empty() || !parts.is_empty() {
            info!(records = records.len(), parts = parts.len(), "collected what nobody uses");
        }
        Ok(())
    }

    /// Whether an image that needs any of `doomed` is pinned, or has arrived. `seen` holds the arrivals that need none.
    async fn has_come_back(&self, doomed: &HashSet<Content>, seen: &mut HashSet<Key>) -> Result<bool, Error> {
        let is_doomed = |upstream: &RegistryName, digest| {
            doomed.contains(&(upstream.clone(), digest)) && self.upstreams.named(upstream).is_some()
        };
        for (key, _) in self.store.list(&Prefix::Arrivals).await? {
            if seen.insert(key.clone())
                && let Key::Arrival(repository, image) = key
                && let Some(entry) =
                    self.store.get_json_unless_damaged::<CatalogEntry>(&Key::Image(repository, image)).await?
                && entry.layers.iter().chain([&entry.digest]).any(|&digest| is_doomed(&entry.upstream, digest))
            {
                return Ok(true);
            }
        }
        let pins = &self.policy.known_decisions()?.pins;
        Ok(pins.iter().any(|pin| pin.manifests.iter().any(|&digest| is_doomed(&pin.upstream, digest))))
    }

    /// Returns everything that belongs to an image which was in use within `period`.
    async fn in_use(
        &self,
        entries: &[CatalogEntry],
        read_at: &HashMap<Content, Timestamp>,
        period: Duration,
    ) -> Result<HashSet<Content>, Error> {
        let decisions = self.policy.known_decisions()?;
        let layers = |entry: &CatalogEntry| {
            entry.layers.iter().map(|&layer| (entry.upstream.clone(), layer)).collect::<Vec<_>>()
        };
        let is_asked_for = |entry: &&CatalogEntry| {
            entry.asked_at.age() < period || decisions.is_pinned(&entry.repository_id(), &entry.digest)
        };
        let explained: HashSet<_> = entries.iter().filter(is_asked_for).flat_map(layers).collect();
        let is_read = |layer: &_| !explained.contains(layer) && read_at.get(layer).is_some_and(|at| at.age() < period);
        let used = entries.iter().filter(|entry| is_asked_for(entry) || layers(entry).iter().any(is_read));
        let pinned = decisions.pins.iter().map(|pin| (pin.repository_id(), pin.manifests.clone()));
        let roots: Vec<_> = used.map(|entry| (entry.repository_id(), entry.roots())).chain(pinned).collect();

        let mut in_use = HashSet::new();
        for (repository, manifests) in roots {
            if self.upstreams.named(&repository.registry).is_none() {
                continue;
            }
            let mut digests = Vec::new();
            for &digest in &manifests {
                digests.extend(self.manifests.stored(&repository, digest).await?.as_ref().and_then(soci::source_of));
            }
            digests.extend(self.announcements.reachable(&repository, manifests).await.if_complete()?);
            in_use.extend(digests.into_iter().map(|digest| (repository.registry.clone(), digest)));
        }
        Ok(in_use)
    }
}
