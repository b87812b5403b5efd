//! The `passthrough` mode: the upstream decides, and its answer is remembered briefly.
//!
//! A container outlives its pull credential. So a credential that was once accepted goes on reading the
//! images that it pulled, and their indexes, until its grant lapses, whatever the upstream says of it now.

use std::{collections::HashSet, sync::Arc, time::Duration};

use moka::{policy::EvictionPolicy, sync::Cache};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Pass, grant::Grant, keys::Fingerprint};
use crate::{
    clock::Timestamp,
    config::Config,
    flight::{Flight, Flights},
    oci::{Digest, Object, Reference},
    registry::Registry,
    store::{Key, Store},
    upstream::{Credential, Error, Remote},
};

/// Each node has its own ECR password: this is 10,000 nodes with ten repositories each.
const MAX_STANDINGS: u64 = 100_000;
/// Requests for what a grant does not cover must not have it worked out again and again.
const RECOUNT_AFTER: Duration = Duration::from_secs(1);

/// One credential, or strangers, in one repository.
pub struct Standing {
    remote: Remote,
    fingerprint: Fingerprint,
    state: Mutex<State>,
    /// What its images consist of, and when that was worked out.
    cover: tokio::sync::Mutex<(HashSet<Digest>, Option<Instant>)>,
}

#[derive(Default)]
struct State {
    answer: Option<(Instant, Result<(), Error>)>,
    grant: Grant,
    stored: Grant,
}

type Name = (Remote, Fingerprint);

pub struct Passthrough {
    registry: Arc<Registry>,
    store: Arc<Store>,
    answer_ttl: Duration,
    grace: Duration,
    stale_ttl: Duration,
    standings: Cache<Name, Arc<Standing>>,
    /// With the object that was asked about.
    checks: Flights<Name, (Object, Result<(), Error>)>,
}

impl Passthrough {
    pub fn new(config: &Config, registry: Arc<Registry>, store: Arc<Store>) -> Arc<Self> {
        Arc::new(Self {
            registry,
            store,
            answer_ttl: config.access_ttl,
            grace: config.access_grace,
            stale_ttl: config.stale_ttl,
            standings: Cache::builder().max_capacity(MAX_STANDINGS).eviction_policy(EvictionPolicy::lru()).build(),
            checks: Flights::default(),
        })
    }

    pub async fn admit(
        self: &Arc<Self>,
        pass: &mut Pass,
        credential: Option<&Credential>,
        fingerprint: Fingerprint,
        object: &Object,
    ) -> Result<(), Error> {
        let standing = self.standing(&pass.remote, fingerprint).await;
        let remembered = standing.state.lock().answer.clone().filter(|(at, _)| at.elapsed() < self.answer_ttl);
        let verdict = match remembered {
            Some((_, Ok(()))) => Ok(true),
            Some((_, Err(error))) => self.covers(&standing, credential, object).await.then_some(false).ok_or(error),
            None => self.ask(&standing, credential, object).await,
        };
        let is_live = verdict?;
        if let Some(credential) = credential.filter(|_| !standing.state.lock().grant.is_refused()) {
            pass.remote = pass.remote.on_behalf_of(credential);
        }
        pass.standing = is_live.then_some(standing);
        Ok(())
    }

    /// Whether it is admitted to the repository, rather than only to what it has pulled.
    async fn ask(
        self: &Arc<Self>,
        standing: &Arc<Standing>,
        credential: Option<&Credential>,
        object: &Object,
    ) -> Result<bool, Error> {
        let flight = self.check(standing, credential, object);
        let is_covered = self.covers(standing, credential, object).await;
        if is_covered && credential.is_some() {
            return Ok(false);
        }
        let answer = async {
            match flight.await {
                (asked, Err(Error::NotFound | Error::Rejected(_))) if asked != *object => {
                    self.put_question(standing, credential, object).await
                }
                (_, answer) => answer,
            }
        };
        let is_recent = {
            let grant = &standing.state.lock().grant;
            !grant.is_refused() && grant.confirmed_at.age() < self.stale_ttl
        };
        match if is_recent || is_covered { standing.remote.briefly(answer).await } else { answer.await } {
            Ok(()) => Ok(true),
            Err(error) if error.is_outage() && is_recent => Ok(true),
            Err(error) => self.covers(standing, credential, object).await.then_some(false).ok_or(error),
        }
    }

    fn check(
        self: &Arc<Self>,
        standing: &Arc<Standing>,
        credential: Option<&Credential>,
        object: &Object,
    ) -> Flight<(Object, Result<(), Error>)> {
        let (this, standing, credential, object) =
            (self.clone(), standing.clone(), credential.cloned(), object.clone());
        self.checks.join((standing.remote.clone(), standing.fingerprint), async move {
            let answer = this.put_question(&standing, credential.as_ref(), &object).await;
            (object, answer)
        })
    }

    async fn put_question(
        &self,
        standing: &Standing,
        credential: Option<&Credential>,
        object: &Object,
    ) -> Result<(), Error> {
        let pulled = standing.state.lock().grant.images.last().copied();
        let mut related = Vec::new();
        for object in [Some(object.clone()), pulled.map(|digest| Object::Manifest(Reference::Digest(digest)))] {
            let Some(Object::Manifest(reference)) = object else { continue };
            related.push(self.registry.source_of(&standing.remote, &reference).await.unwrap_or(reference));
        }
        let answer = standing.remote.admits(credential.cloned(), object, related).await;
        let is_due = {
            let State { answer: remembered, grant, stored } = &mut *standing.state.lock();
            match answer {
                Ok(()) => (grant.confirmed_at, grant.refused_at) = (Timestamp::now(), Timestamp::default()),
                Err(Error::Denied(_)) => grant.refused_at = Timestamp::now().max(Timestamp(grant.confirmed_at.0 + 1)),
                Err(_) => return answer,
            }
            *remembered = Some((Instant::now(), answer.clone()));
            // A grant may so lapse a twentieth early after a restart. Nothing is stored for a mere guess.
            let lags = answer.is_ok() && stored.confirmed_at.age() > self.grace.min(self.stale_ttl) / 20;
            !grant.images.is_empty() && (lags || grant.is_refused() != stored.is_refused())
        };
        if is_due {
            self.save(standing).await;
        }
        answer
    }

    /// Strangers have no credential to outlive: a repository that turns private is closed to them.
    async fn covers(&self, standing: &Standing, credential: Option<&Credential>, object: &Object) -> bool {
        let Some(digest) = object.digest() else { return false };
        let (parts, counted_at) = &mut *standing.cover.lock().await;
        let holds = |parts: &HashSet<Digest>| {
            let grant = &standing.state.lock().grant;
            parts.contains(&digest)
                && grant.confirmed_at.age() < self.grace
                && (credential.is_some() || !grant.is_refused())
        };
        if !holds(parts) && counted_at.is_none_or(|at| at.elapsed() > RECOUNT_AFTER) {
            let images = self.reload(standing).await.images;
            (*parts, *counted_at) =
                (self.registry.parts_of(&standing.remote, images).await.unwrap_or_default(), Some(Instant::now()));
        }
        holds(parts)
    }

    /// Returns once the grant is stored, since the image may be running before this process's next moment.
    pub async fn record(&self, standing: &Standing, image: Digest) {
        let is_new = {
            let state = &mut *standing.state.lock();
            state.grant.add(image);
            !state.stored.images.contains(&image)
        };
        if is_new {
            self.save(standing).await;
            standing.cover.lock().await.1 = None;
        }
    }

    async fn standing(&self, remote: &Remote, fingerprint: Fingerprint) -> Arc<Standing> {
        let name = (remote.key(), fingerprint);
        if let Some(standing) = self.standings.get(&name) {
            return standing;
        }
        let standing =
            Standing { remote: remote.key(), fingerprint, state: Mutex::default(), cover: Default::default() };
        self.reload(&standing).await;
        self.standings.get_with(name, || Arc::new(standing))
    }

    async fn reload(&self, standing: &Standing) -> Grant {
        let stored: Grant = self.store.recall_json(&standing.key()).await.unwrap_or_default();
        standing.adopt(stored)
    }

    async fn save(&self, standing: &Standing) {
        let ours = standing.state.lock().grant.clone();
        if let Some(stored) = self.store.amend(&standing.key(), |stored: &mut Grant| stored.merge(&ours)).await {
            standing.adopt(stored);
        }
    }
}

impl Standing {
    fn key(&self) -> Key {
        Key::grant(self.remote.registry(), self.remote.repository(), &self.fingerprint)
    }

    fn adopt(&self, stored: Grant) -> Grant {
        let state = &mut *self.state.lock();
        state.grant.merge(&stored);
        state.stored = stored;
        state.grant.clone()
    }
}
