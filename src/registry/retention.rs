//! Collects what belongs to images that nobody uses, and renews what is pinned.
//!
//! An image is in use while it is asked for or pinned, or while one of its layers is read that no such
//! image has. Its announcements go first, and what they name a margin later: so a node that asks in
//! between finds either all of an index or none, and then has it made again.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use tracing::{info, warn};

use super::{Registry, catalog::Entry};
use crate::{
    cache::{Error, Wanted},
    clock::Timestamp,
    config::Config,
    oci::{Digest, RegistryName},
    soci,
    store::{Key, Kind},
    upstream::{Remote, Upstreams},
};

const LONGEST_MARGIN: Duration = Duration::from_secs(86_400);
const FIRST_ROUND_AFTER: Duration = Duration::from_secs(600);

type Parts = HashSet<(RegistryName, Digest)>;

pub struct Retention {
    registry: Arc<Registry>,
    upstreams: Arc<Upstreams>,
    /// Use is recorded late by up to `every`, which is added.
    unused_for: Duration,
    /// Tags and grants have lifetimes of their own.
    passing_for: Duration,
    every: Duration,
}

impl Retention {
    pub fn new(config: &Config, registry: Arc<Registry>, upstreams: Arc<Upstreams>) -> Self {
        let (every, passing_for) =
            (config.note_use_every(), config.retention.max(config.stale_ttl).max(config.access_grace));
        Self { registry, upstreams, unused_for: config.retention + every, passing_for, every }
    }

    pub async fn run(self) {
        let store = &self.registry.store;
        let mut contender = store.contend("_retention");
        tokio::time::sleep(self.every.min(FIRST_ROUND_AFTER)).await;
        loop {
            let round = async {
                if let Some(_lease) = contender.try_to_hold().await {
                    self.renew_pins().await;
                    self.collect().await?;
                }
                Ok::<_, Error>(store.trim_copies(self.unused_for).await?)
            };
            if let Err(error) = round.await {
                warn!(%error, "nothing more is collected until the next round");
            }
            tokio::time::sleep(self.every).await;
        }
    }

    async fn renew_pins(&self) {
        for pin in &self.registry.policy().pins {
            let Some(upstream) = self.upstreams.named(&pin.upstream) else { continue };
            let remote = Remote::new(upstream, pin.repository.clone());
            for &(digest, _) in &pin.blobs {
                if let Err(error) =
                    async { self.registry.cache.find(&remote, digest, Wanted::Size).await?.warm().await }.await
                {
                    warn!(repository = %remote, blob = %digest, %error, "a pinned blob could not be renewed");
                }
            }
        }
    }

    async fn collect(&self) -> Result<(), Error> {
        let store = &self.registry.store;
        let records = store.list(&Key::root()).await?;
        let mut read_at = HashMap::new();
        for (blob, at) in
            records.iter().filter(|(key, _)| key.is_link()).filter_map(|(key, at)| Some((key.subject()?, *at)))
        {
            read_at.entry(blob).and_modify(|last: &mut Timestamp| *last = at.max(*last)).or_insert(at);
        }
        let parts = match &store.bucket {
            Some(bucket) => bucket.list("chunks/v1/").await?,
            None => Vec::new(),
        };
        // After the lists, which take long, so that an image which has come back meanwhile is seen.
        let (entries, with_margin) =
            (self.registry.entries(usize::MAX).await?, self.unused_for + self.unused_for.min(LONGEST_MARGIN));
        let (announced, kept) = (
            self.in_use(&entries, &read_at, self.unused_for).await?,
            self.in_use(&entries, &read_at, with_margin).await?,
        );
        let is_unused = |key: &Key, at: Timestamp| {
            let (live, period) = match key.kind() {
                Kind::Announcement => (&announced, self.unused_for),
                Kind::Fact | Kind::Image => (&kept, with_margin),
                kind => return kind == Kind::Passing && at.age() > self.passing_for,
            };
            // Nothing can be told about an upstream that only other replicas have.
            let is_foreign = |upstream| {
                self.upstreams.named(upstream).is_none()
                    && entries.iter().any(|entry| entry.upstream == *upstream && entry.asked_at.age() < period)
            };
            at.age() > period
                && key.subject().as_ref().is_some_and(|subject| !live.contains(subject) && !is_foreign(&subject.0))
        };
        let mut unused: Vec<_> = records.iter().filter(|(key, at)| is_unused(key, *at)).map(|(key, _)| key).collect();
        unused.sort_by_key(|key| (key.kind() != Kind::Announcement, key.kind() == Kind::Image));
        for key in &unused {
            store.delete(key).await?;
        }
        let is_left = |part: &&crate::store::Entry| {
            let blob = Key::from_path(part.path.trim_start_matches("chunks/v1/")).and_then(|key| key.subject());
            part.modified.age() > with_margin
                && blob.is_some_and(|blob| {
                    !kept.contains(&blob) && read_at.get(&blob).is_none_or(|at| at.age() > with_margin)
                })
        };
        let left: Vec<_> = parts.iter().filter(is_left).collect();
        for (bucket, part) in store.bucket.iter().cycle().zip(&left) {
            bucket.delete(&part.path).await?;
        }
        if !unused.is_empty() || !left.is_empty() {
            info!(records = unused.len(), parts = left.len(), "collected what nobody uses");
        }
        Ok(())
    }

    /// Everything that belongs to an image which was in use within `period`.
    async fn in_use(
        &self,
        entries: &[Entry],
        read_at: &HashMap<(RegistryName, Digest), Timestamp>,
        period: Duration,
    ) -> Result<Parts, Error> {
        let policy = self.registry.policy();
        let layers =
            |entry: &Entry| entry.layers.iter().map(|&layer| (entry.upstream.clone(), layer)).collect::<Vec<_>>();
        let is_asked_for = |entry: &&Entry| {
            entry.asked_at.age() < period || policy.is_pinned(&entry.upstream, &entry.repository, &entry.digest)
        };
        let explained: Parts = entries.iter().filter(is_asked_for).flat_map(layers).collect();
        let is_read = |layer: &_| !explained.contains(layer) && read_at.get(layer).is_some_and(|at| at.age() < period);
        let used = entries.iter().filter(|entry| is_asked_for(entry) || layers(entry).iter().any(is_read));
        let used = used.map(|entry| {
            (
                &entry.upstream,
                &entry.repository,
                entry.variants.iter().copied().chain([entry.digest]).collect::<Vec<_>>(),
            )
        });
        let roots: Vec<_> =
            used.chain(policy.pins.iter().map(|pin| (&pin.upstream, &pin.repository, pin.manifests.clone()))).collect();

        let mut parts = Parts::new();
        for (name, repository, manifests) in roots {
            let Some(upstream) = self.upstreams.named(name) else { continue };
            let remote = Remote::new(upstream, repository.clone());
            for &digest in &manifests {
                let source = self.registry.stored_manifest(&remote, digest).await?.as_ref().and_then(soci::source_of);
                parts.extend(source.map(|source| (name.clone(), source)));
            }
            parts.extend(
                self.registry.parts_of(&remote, manifests).await?.into_iter().map(|digest| (name.clone(), digest)),
            );
        }
        Ok(parts)
    }
}
