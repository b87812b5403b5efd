//! The `passthrough` mode, in which the upstream decides who may read, and its answer is cached briefly.
//!
//! A container outlives its pull credential. A credential that was once accepted can therefore keep reading the images
//! that it pulled, and their indexes, until its grant expires, even if the upstream now refuses it.

use std::{collections::HashSet, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Pass, Peer, grant::Grant, keys::Fingerprint};
use crate::{
    base::{
        clock::Timestamp,
        flight::{Flight, Flights},
        lru::Lru,
        turns::{Turn, Turns},
    },
    config::Config,
    index::Announcements,
    manifests::Manifests,
    oci::{Digest, Object, Reference, RepositoryId},
    store::{self, Key, Store},
    upstream::{Credential, Error, Remote},
};

/// Each node has its own ECR password, so this is enough for 10,000 nodes with ten repositories each.
const MAX_ENTITLEMENTS: u64 = 100_000;
/// The shortest time between two counts of what a grant covers. Without it, every request for something that is not
/// covered would cause a new count.
const RECOUNT_AFTER: Duration = Duration::from_secs(1);
/// One address may have this many unknown credentials checked at once, which is half of what an upstream allows.
const CHECKS_AN_ADDRESS: usize = 8;

/// The access state of one credential, or of all anonymous clients, in one repository.
pub struct Entitlement {
    remote: Remote,
    fingerprint: Fingerprint,
    state: Mutex<EntitlementState>,
}

#[derive(Default)]
struct EntitlementState {
    answer: Option<(Instant, Result<(), Error>)>,
    /// When the upstream last let the client list tags. That grants nothing else.
    listed_at: Option<Instant>,
    grant: Grant,
    stored: Grant,
    /// The digests that the grant's images consist of. `counted_at` is when they were last counted.
    cover: HashSet<Digest>,
    counted_at: Option<Instant>,
}

type EntitlementKey = (RepositoryId, Fingerprint);

pub struct Passthrough {
    announcements: Arc<Announcements>,
    manifests: Arc<Manifests>,
    store: Arc<Store>,
    answer_ttl: Duration,
    grace: Duration,
    stale_ttl: Duration,
    entitlements: Lru<EntitlementKey, Arc<Entitlement>>,
    /// The upstream checks in progress. Each yields the object that was asked about, and the answer.
    checks: Flights<EntitlementKey, (Object, Result<(), Error>)>,
    turns: Turns,
    /// The counts in progress. Each yields its start time, and whether every read from the store succeeded.
    counts: Flights<EntitlementKey, (Instant, bool)>,
}

impl Passthrough {
    pub fn new(
        config: &Config,
        announcements: Arc<Announcements>,
        manifests: Arc<Manifests>,
        store: Arc<Store>,
    ) -> Arc<Self> {
        Arc::new(Self {
            announcements,
            manifests,
            store,
            answer_ttl: config.access_ttl,
            grace: config.access_grace,
            stale_ttl: config.stale_ttl,
            entitlements: Lru::new(MAX_ENTITLEMENTS),
            checks: Flights::default(),
            turns: Turns::new(CHECKS_AN_ADDRESS),
            counts: Flights::default(),
        })
    }

    pub async fn admit(
        self: &Arc<Self>,
        peer: &Peer,
        pass: &mut Pass,
        credential: Option<&Credential>,
        fingerprint: Fingerprint,
        object: &Object,
    ) -> Result<(), Error> {
        let entitlement = self.entitlement(&pass.remote, fingerprint).await;
        let verdict = match self.remembered(&entitlement) {
            Some(Ok(())) => Ok(true),
            _ if *object == Object::Tags => {
                Box::pin(self.ask_to_list(peer, &entitlement, credential)).await.map(|()| false)
            }
            Some(Err(error)) => self.covers(&entitlement, credential, object).await?.then_some(false).ok_or(error),
            None => Box::pin(self.ask(peer, &entitlement, credential, object)).await,
        };
        let is_live = verdict?;
        if let Some(credential) =
            credential.filter(|_| *object == Object::Tags || !entitlement.state.lock().grant.is_refused())
        {
            pass.remote = pass.remote.on_behalf_of(credential);
        }
        pass.entitlement = is_live.then_some(entitlement);
        Ok(())
    }

    fn remembered(&self, entitlement: &Entitlement) -> Option<Result<(), Error>> {
        entitlement
            .state
            .lock()
            .answer
            .clone()
            .filter(|(at, _)| at.elapsed() < self.answer_ttl)
            .map(|(_, answer)| answer)
    }

    /// Asks the upstream whether the client may list tags. Neither answer says whether it may pull.
    async fn ask_to_list(
        &self,
        peer: &Peer,
        entitlement: &Entitlement,
        credential: Option<&Credential>,
    ) -> Result<(), Error> {
        let is_remembered = || entitlement.state.lock().listed_at.is_some_and(|at| at.elapsed() < self.answer_ttl);
        if !is_remembered() {
            let _turn = self.turns.wait(peer.address).await;
            entitlement.remote.admits(credential.cloned(), &Object::Tags, Vec::new()).await?;
            entitlement.state.lock().listed_at = Some(Instant::now());
        }
        Ok(())
    }

    /// Asks the upstream. Returns `true` if the client may read the whole repository, and `false` if it may read only
    /// the images that it has already pulled.
    async fn ask(
        self: &Arc<Self>,
        peer: &Peer,
        entitlement: &Arc<Entitlement>,
        credential: Option<&Credential>,
        object: &Object,
    ) -> Result<bool, Error> {
        // A client that the upstream has accepted before does not queue behind strangers, and its check always runs.
        let is_known = entitlement.state.lock().grant.confirmed_at.age() < self.grace;
        let flight = is_known.then(|| self.check(entitlement, credential, object, None));
        let is_covered = self.holds(entitlement, credential, object);
        if is_covered && credential.is_some() {
            return Ok(false);
        }
        let answer = async {
            let flight = match flight {
                Some(flight) => flight,
                None => {
                    let turn = self.turns.wait(peer.address).await;
                    if let Some(answer) = self.remembered(entitlement) {
                        return answer;
                    }
                    self.check(entitlement, credential, object, Some(turn))
                }
            };
            match flight.await {
                (asked, Err(Error::NotFound | Error::Rejected(_))) if asked != *object => {
                    self.put_question(entitlement, credential, object).await
                }
                (_, answer) => answer,
            }
        };
        let is_recent = || {
            let grant = &entitlement.state.lock().grant;
            !grant.is_refused() && grant.confirmed_at.age() < self.stale_ttl
        };
        let has_fallback = is_recent() || is_covered;
        let answer = async {
            match object {
                _ if !has_fallback => answer.await,
                Object::Manifest(Reference::Tag(_)) => Remote::within(Remote::LONG_PATIENCE, answer).await,
                _ => Remote::within(Remote::PATIENCE, answer).await,
            }
        };
        // Only what a client has pulled before is served without the full wait. An anonymous client waits a little even
        // for that, because a refusal would end its grant.
        let covered = async {
            if credential.is_none() {
                entitlement.remote.grow_impatient().await;
            }
            self.covers(entitlement, credential, object).await
        };
        let answer = tokio::select! {
            answer = answer => answer,
            Ok(true) = covered, if credential.is_some() || has_fallback => return Ok(false),
        };
        let Err(error) = answer else { return Ok(true) };
        if error.is_outage() && is_recent() {
            // Another replica may have been refused since.
            self.reload_unless_slow(entitlement).await;
            if is_recent() {
                return Ok(true);
            }
        }
        self.covers(entitlement, credential, object).await?.then_some(false).ok_or(error)
    }

    fn check(
        self: &Arc<Self>,
        entitlement: &Arc<Entitlement>,
        credential: Option<&Credential>,
        object: &Object,
        turn: Option<Turn>,
    ) -> Flight<(Object, Result<(), Error>)> {
        let (this, entitlement, credential, object) =
            (self.clone(), entitlement.clone(), credential.cloned(), object.clone());
        self.checks.join(entitlement.name(), async move {
            let answer = this.put_question(&entitlement, credential.as_ref(), &object).await;
            drop(turn);
            // Anonymous clients lose what they have pulled too, if another replica has been refused.
            if credential.is_none() && answer.as_ref().is_err_and(Error::is_outage) {
                this.reload_unless_slow(&entitlement).await;
            }
            (object, answer)
        })
    }

    async fn put_question(
        &self,
        entitlement: &Entitlement,
        credential: Option<&Credential>,
        object: &Object,
    ) -> Result<(), Error> {
        let pulled = entitlement.state.lock().grant.images.last().copied();
        let mut related = Vec::new();
        for object in [Some(object.clone()), pulled.map(|digest| Object::Manifest(Reference::Digest(digest)))] {
            let Some(Object::Manifest(reference)) = object else { continue };
            related.push(self.manifests.source_of(entitlement.remote.id(), &reference).await.unwrap_or(reference));
        }
        let answer = entitlement.remote.admits(credential.cloned(), object, related).await;
        let is_due = {
            let EntitlementState { answer: remembered, grant, stored, .. } = &mut *entitlement.state.lock();
            // Some registries hide a repository that has turned private behind a 404.
            let is_hidden = credential.is_none() && pulled.is_some();
            let refused_now = Timestamp::now().max(Timestamp(grant.confirmed_at.0 + 1));
            match answer {
                Ok(()) => (grant.confirmed_at, grant.refused_at) = (Timestamp::now(), Timestamp::default()),
                Err(Error::Denied(_)) => grant.refused_at = refused_now,
                Err(Error::NotFound) if is_hidden => grant.refused_at = refused_now,
                Err(_) => return answer,
            }
            *remembered = Some((Instant::now(), answer.clone())).filter(|_| !matches!(answer, Err(Error::NotFound)));
            // The stored time is refreshed only when it is older than a twentieth of the grant's life, so after a
            // restart a grant may expire that much early. Nothing is stored for a guessed password. For a credential
            // that has pulled no image here, only its revocation is.
            let lags = answer.is_ok() && stored.confirmed_at.age() > self.grace.min(self.stale_ttl) / 20;
            let is_revoked = grant.is_refused() && grant.confirmed_at != Timestamp::default();
            (!grant.images.is_empty() || is_revoked) && (lags || grant.is_refused() != stored.is_refused())
        };
        if is_due {
            self.save(entitlement).await;
        }
        answer
    }

    /// Whether the grant covers `object`, according to the last count. Anonymous clients have no credential that could
    /// expire, so a repository that turns private is closed to them.
    fn holds(&self, entitlement: &Entitlement, credential: Option<&Credential>, object: &Object) -> bool {
        let EntitlementState { grant, cover, .. } = &*entitlement.state.lock();
        object.digest().is_some_and(|digest| cover.contains(&digest))
            && grant.confirmed_at.age() < self.grace
            && (credential.is_some() || !grant.is_refused())
    }

    /// Whether the grant covers `object`, counting again if needed. Refusing a credential causes an I/O error in a
    /// container, so a refusal must rest on a complete count that began after this call.
    async fn covers(
        self: &Arc<Self>,
        entitlement: &Arc<Entitlement>,
        credential: Option<&Credential>,
        object: &Object,
    ) -> Result<bool, Error> {
        let (asked_at, mut is_whole) = (Instant::now(), None);
        while !self.holds(entitlement, credential, object) {
            let (is_fresh, can_wait) = {
                let EntitlementState { grant, counted_at, .. } = &*entitlement.state.lock();
                (
                    counted_at.is_some_and(|at| at.elapsed() < RECOUNT_AFTER),
                    credential.is_some() && !grant.images.is_empty(),
                )
            };
            match is_whole {
                Some(false) if credential.is_some() => {
                    return Err(Error::Unavailable("the store cannot tell what this credential has pulled".into()));
                }
                None if object.digest().is_some() && (can_wait || !is_fresh) => {}
                _ => return Ok(false),
            }
            let name = entitlement.name();
            let (began, was_whole) = self.counts.join(name, self.clone().count(entitlement.clone())).await;
            is_whole = (began >= asked_at).then_some(was_whole);
        }
        Ok(true)
    }

    async fn count(self: Arc<Self>, entitlement: Arc<Entitlement>) -> (Instant, bool) {
        let last = entitlement.state.lock().counted_at;
        tokio::time::sleep_until(last.map_or_else(Instant::now, |last| last + RECOUNT_AFTER)).await;
        let (began, grant) = (Instant::now(), self.reload(&entitlement).await);
        let images = entitlement.state.lock().grant.images.clone();
        let reachable = self.announcements.reachable_now(entitlement.remote.id(), images).await;
        let (state, is_whole) = (&mut *entitlement.state.lock(), grant.is_ok() && reachable.failure.is_none());
        if is_whole {
            state.cover.clear();
        }
        state.cover.extend(reachable.digests);
        state.counted_at = Some(began);
        (began, is_whole)
    }

    /// Adds `image` to the grant, and waits until that is stored. This process could die while the image is already
    /// running. But a slow bucket must not cost the answer, so it is waited for only briefly.
    pub async fn record(self: &Arc<Self>, entitlement: &Arc<Entitlement>, image: Digest) {
        let is_new = {
            let state = &mut *entitlement.state.lock();
            state.grant.add(image);
            !state.stored.images.contains(&image)
        };
        if is_new {
            let (this, entitlement) = (self.clone(), entitlement.clone());
            let save = async move {
                this.save(&entitlement).await;
                entitlement.state.lock().counted_at = None;
            };
            self.store.unless_slow("the saving of a grant", save).await;
        }
    }

    async fn entitlement(self: &Arc<Self>, remote: &Remote, fingerprint: Fingerprint) -> Arc<Entitlement> {
        let name = (remote.id().clone(), fingerprint);
        if let Some(entitlement) = self.entitlements.get(&name) {
            return entitlement;
        }
        let entitlement = Arc::new(Entitlement { remote: remote.as_proxy(), fingerprint, state: Mutex::default() });
        self.reload_unless_slow(&entitlement).await;
        self.entitlements.get_with(name, || entitlement)
    }

    async fn reload_unless_slow(self: &Arc<Self>, entitlement: &Arc<Entitlement>) {
        let (this, own) = (self.clone(), entitlement.clone());
        self.store.unless_slow("the reading of a grant", async move { drop(this.reload(&own).await) }).await;
    }

    async fn reload(&self, entitlement: &Entitlement) -> Result<(), store::Error> {
        entitlement.adopt(self.store.get_json_unless_damaged(&entitlement.key()).await?.unwrap_or_default());
        Ok(())
    }

    async fn save(&self, entitlement: &Entitlement) {
        let ours = entitlement.state.lock().grant.clone();
        if let Some(stored) =
            self.store.update_best_effort(&entitlement.key(), |stored: &mut Grant| stored.merge(&ours)).await
        {
            entitlement.adopt(stored);
        }
    }
}

impl Entitlement {
    fn name(&self) -> EntitlementKey {
        (self.remote.id().clone(), self.fingerprint)
    }

    fn key(&self) -> Key {
        Key::Grant(self.remote.id().clone(), self.fingerprint)
    }

    fn adopt(&self, stored: Grant) {
        let state = &mut *self.state.lock();
        state.grant.merge(&stored);
        state.stored = stored;
    }
}
