//! The `passthrough` mode, in which the upstream decides who may read, and its answer is cached briefly.
//!
//! A container outlives its pull credential. A credential that was once accepted can therefore keep reading the images
//! that it pulled, and their indexes, until its grant expires, even if the upstream now refuses it.

use std::{collections::HashSet, future::pending, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Pass, Peer, grant::Grant, keys::Fingerprint};
use crate::{
    clock::Timestamp,
    config::Config,
    flight::{Flight, Flights},
    indexes::Announcements,
    lru::{Lru, lru},
    manifests::Manifests,
    oci::{Digest, Object, Reference, RepositoryId},
    store::{self, Key, Store},
    turns::{Turn, Turns},
    upstream::{Credential, Error, Remote},
};

/// Each node has its own ECR password, so this is enough for 10,000 nodes with ten repositories each.
const MAX_STANDINGS: u64 = 100_000;
/// The shortest time between two counts of what a grant covers. Without it, every request for something that is not
/// covered would cause a new count.
const RECOUNT_AFTER: Duration = Duration::from_secs(1);
/// One address may have this many unknown credentials checked at once, which is half of what an upstream allows.
const CHECKS_AN_ADDRESS: usize = 8;

/// The access state of one credential, or of all anonymous clients, in one repository.
pub struct Standing {
    remote: Remote,
    fingerprint: Fingerprint,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    answer: Option<(Instant, Result<(), Error>)>,
    /// When the upstream last let the client list tags. That grants nothing else.
    listed_at: Option<Instant>,
    grant: Grant,
    stored: Grant,
    /// The digests that the grant's images consist of. `counted_at` is when they were last counted.
    cover: HashSet<Digest>,
    counted_at: Option<Instant>,
}

type Name = (RepositoryId, Fingerprint);

pub struct Passthrough {
    announcements: Arc<Announcements>,
    manifests: Arc<Manifests>,
    store: Arc<Store>,
    answer_ttl: Duration,
    grace: Duration,
    stale_ttl: Duration,
    standings: Lru<Name, Arc<Standing>>,
    /// The upstream checks in progress. Each yields the object that was asked about, and the answer.
    checks: Flights<Name, (Object, Result<(), Error>)>,
    turns: Turns,
    /// The counts in progress. Each yields its start time, and whether every read from the store succeeded.
    counts: Flights<Name, (Instant, bool)>,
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
            standings: lru(MAX_STANDINGS).build(),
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
        let standing = self.standing(&pass.remote, fingerprint).await;
        let verdict = match self.remembered(&standing) {
            Some(Ok(())) => Ok(true),
            _ if *object == Object::Tags => {
                Box::pin(self.ask_to_list(peer, &standing, credential)).await.map(|()| false)
            }
            Some(Err(error)) => self.covers(&standing, credential, object).await?.then_some(false).ok_or(error),
            None => Box::pin(self.ask(peer, &standing, credential, object)).await,
        };
        let is_live = verdict?;
        if let Some(credential) =
            credential.filter(|_| *object == Object::Tags || !standing.state.lock().grant.is_refused())
        {
            pass.remote = pass.remote.on_behalf_of(credential);
        }
        pass.standing = is_live.then_some(standing);
        Ok(())
    }

    fn remembered(&self, standing: &Standing) -> Option<Result<(), Error>> {
        standing.state.lock().answer.clone().filter(|(at, _)| at.elapsed() < self.answer_ttl).map(|(_, answer)| answer)
    }

    /// Asks the upstream whether the client may list tags. Neither answer says whether it may pull.
    async fn ask_to_list(
        &self,
        peer: &Peer,
        standing: &Standing,
        credential: Option<&Credential>,
    ) -> Result<(), Error> {
        let is_remembered = || standing.state.lock().listed_at.is_some_and(|at| at.elapsed() < self.answer_ttl);
        if !is_remembered() {
            let _turn = self.turns.wait(peer.address).await;
            standing.remote.admits(credential.cloned(), &Object::Tags, Vec::new()).await?;
            standing.state.lock().listed_at = Some(Instant::now());
        }
        Ok(())
    }

    /// Asks the upstream. Returns `true` if the client may read the whole repository, and `false` if it may read only
    /// the images that it has already pulled.
    async fn ask(
        self: &Arc<Self>,
        peer: &Peer,
        standing: &Arc<Standing>,
        credential: Option<&Credential>,
        object: &Object,
    ) -> Result<bool, Error> {
        // A client that the upstream has accepted before does not queue behind strangers, and its check always runs.
        let is_known = standing.state.lock().grant.confirmed_at.age() < self.grace;
        let flight = is_known.then(|| self.check(standing, credential, object, None));
        let is_covered = self.holds(standing, credential, object);
        if is_covered && credential.is_some() {
            return Ok(false);
        }
        let answer = async {
            let flight = match flight {
                Some(flight) => flight,
                None => {
                    let turn = self.turns.wait(peer.address).await;
                    if let Some(answer) = self.remembered(standing) {
                        return answer;
                    }
                    self.check(standing, credential, object, Some(turn))
                }
            };
            match flight.await {
                (asked, Err(Error::NotFound | Error::Rejected(_))) if asked != *object => {
                    self.put_question(standing, credential, object).await
                }
                (_, answer) => answer,
            }
        };
        let is_recent = || {
            let grant = &standing.state.lock().grant;
            !grant.is_refused() && grant.confirmed_at.age() < self.stale_ttl
        };
        let has_fallback = is_recent() || is_covered;
        let answer = async {
            match object {
                _ if !has_fallback => answer.await,
                Object::Manifest(Reference::Tag(_)) => Remote::patiently(answer).await,
                _ => Remote::within_a_read(answer).await,
            }
        };
        // Only what a client has pulled before is served without the full wait. An anonymous client waits a little even
        // for that, because a refusal would end its grant.
        let covered = async {
            if credential.is_none() {
                let _ = standing.remote.briefly(pending::<Result<(), Error>>()).await;
            }
            self.covers(standing, credential, object).await
        };
        let answer = tokio::select! {
            answer = answer => answer,
            Ok(true) = covered, if credential.is_some() || has_fallback => return Ok(false),
        };
        let Err(error) = answer else { return Ok(true) };
        if error.is_outage() && is_recent() {
            // Another replica may have been refused since.
            self.reload_unless_slow(standing).await;
            if is_recent() {
                return Ok(true);
            }
        }
        self.covers(standing, credential, object).await?.then_some(false).ok_or(error)
    }

    fn check(
        self: &Arc<Self>,
        standing: &Arc<Standing>,
        credential: Option<&Credential>,
        object: &Object,
        turn: Option<Turn>,
    ) -> Flight<(Object, Result<(), Error>)> {
        let (this, standing, credential, object) =
            (self.clone(), standing.clone(), credential.cloned(), object.clone());
        self.checks.join(standing.name(), async move {
            let answer = this.put_question(&standing, credential.as_ref(), &object).await;
            drop(turn);
            // Anonymous clients lose what they have pulled too, if another replica has been refused.
            if credential.is_none() && answer.as_ref().is_err_and(Error::is_outage) {
                this.reload_unless_slow(&standing).await;
            }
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
            related.push(self.manifests.source_of(standing.remote.id(), &reference).await.unwrap_or(reference));
        }
        let answer = standing.remote.admits(credential.cloned(), object, related).await;
        let is_due = {
            let State { answer: remembered, grant, stored, .. } = &mut *standing.state.lock();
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
            self.save(standing).await;
        }
        answer
    }

    /// Whether the grant covers `object`, according to the last count. Anonymous clients have no credential that could
    /// expire, so a repository that turns private is closed to them.
    fn holds(&self, standing: &Standing, credential: Option<&Credential>, object: &Object) -> bool {
        let State { grant, cover, .. } = &*standing.state.lock();
        object.digest().is_some_and(|digest| cover.contains(&digest))
            && grant.confirmed_at.age() < self.grace
            && (credential.is_some() || !grant.is_refused())
    }

    /// Whether the grant covers `object`, counting again if needed. Refusing a credential causes an I/O error in a
    /// container, so a refusal must rest on a complete count that began after this call.
    async fn covers(
        self: &Arc<Self>,
        standing: &Arc<Standing>,
        credential: Option<&Credential>,
        object: &Object,
    ) -> Result<bool, Error> {
        let (asked_at, mut is_whole) = (Instant::now(), None);
        while !self.holds(standing, credential, object) {
            let (is_fresh, can_wait) = {
                let State { grant, counted_at, .. } = &*standing.state.lock();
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
            let name = standing.name();
            let (began, was_whole) = self.counts.join(name, self.clone().count(standing.clone())).await;
            is_whole = (began >= asked_at).then_some(was_whole);
        }
        Ok(true)
    }

    async fn count(self: Arc<Self>, standing: Arc<Standing>) -> (Instant, bool) {
        let last = standing.state.lock().counted_at;
        tokio::time::sleep_until(last.map_or_else(Instant::now, |last| last + RECOUNT_AFTER)).await;
        let (began, grant) = (Instant::now(), self.reload(&standing).await);
        let images = standing.state.lock().grant.images.clone();
        let reachable = self.announcements.reachable_now(standing.remote.id(), images).await;
        let (state, is_whole) = (&mut *standing.state.lock(), grant.is_ok() && reachable.failure.is_none());
        if is_whole {
            state.cover.clear();
        }
        state.cover.extend(reachable.digests);
        state.counted_at = Some(began);
        (began, is_whole)
    }

    /// Adds `image` to the grant, and waits until that is stored. This process could die while the image is already
    /// running. But a slow bucket must not cost the answer, so it is waited for only briefly.
    pub async fn record(self: &Arc<Self>, standing: &Arc<Standing>, image: Digest) {
        let is_new = {
            let state = &mut *standing.state.lock();
            state.grant.add(image);
            !state.stored.images.contains(&image)
        };
        if is_new {
            let (this, standing) = (self.clone(), standing.clone());
            let save = async move {
                this.save(&standing).await;
                standing.state.lock().counted_at = None;
            };
            self.store.unless_slow("the saving of a grant", save).await;
        }
    }

    async fn standing(self: &Arc<Self>, remote: &Remote, fingerprint: Fingerprint) -> Arc<Standing> {
        let name = (remote.id().clone(), fingerprint);
        if let Some(standing) = self.standings.get(&name) {
            return standing;
        }
        let standing = Arc::new(Standing { remote: remote.as_proxy(), fingerprint, state: Mutex::default() });
        self.reload_unless_slow(&standing).await;
        self.standings.get_with(name, || standing)
    }

    async fn reload_unless_slow(self: &Arc<Self>, standing: &Arc<Standing>) {
        let (this, own) = (self.clone(), standing.clone());
        self.store.unless_slow("the reading of a grant", async move { drop(this.reload(&own).await) }).await;
    }

    async fn reload(&self, standing: &Standing) -> Result<(), store::Error> {
        standing.adopt(self.store.get_json_unless_damaged(&standing.key()).await?.unwrap_or_default());
        Ok(())
    }

    async fn save(&self, standing: &Standing) {
        let ours = standing.state.lock().grant.clone();
        if let Some(stored) =
            self.store.update_best_effort(&standing.key(), |stored: &mut Grant| stored.merge(&ours)).await
        {
            standing.adopt(stored);
        }
    }
}

impl Standing {
    fn name(&self) -> Name {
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
