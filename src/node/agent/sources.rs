//! Fetches a range of a blob from whichever source has it: from the proxy, from the proxy again on another connection,
//! which may lead to another replica, and then from the registry.

use std::{
    collections::BTreeMap,
    iter,
    ops::Range,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use reqwest::Method;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Semaphore, watch},
    time::{sleep, timeout},
};
use tracing::{info, warn};

use super::{logins::PullLogins, metrics::AGENT_METRICS, settings::AgentSettings};
use crate::{
    base::{
        flight::{Flight, Flights},
        lru::Lru,
        tasks::unblock,
    },
    node::{
        Error,
        host::{Host, files::Files, way::Way},
    },
    oci::{Digest, RegistryName, Repository, RepositoryId},
    soci::{BlobRef, INTENT_HEADER, Intent, NODE_HEADER, NodeStatus, TICKET_HEADER},
    store,
    upstream::{self, Credential, Remote, Upstream, Urgency},
};

/// A source that sends nothing for this long is passed over. A dead proxy then costs a read twice this time.
const SILENCE: Duration = Duration::from_secs(3);
/// The wait is doubled this often, in later rounds and at once for downloads, so that a slow source still gets its turn.
const MOST_DOUBLINGS: u32 = 3;
/// A proxy that is thought to be down has this long to prove otherwise, before a pull turns to the registry.
const SECOND_CHANCE: Duration = Duration::from_millis(300);
const PROBE_EVERY: Duration = Duration::from_secs(1);
/// A registry's client is made again after this time without use, and so reads the host's settings again.
const CLIENT_IDLE: Duration = Duration::from_secs(60);
/// An outline and a list of windows are held in memory while they are read. For a layer of 100 GB, they take up to 300 MiB.
const LARGEST_GENERATED: u64 = 1 << 30;
/// An image of many layers would otherwise open a connection for each, and the handshakes would take longer than the blobs.
const GENERATED_AT_ONCE: usize = 8;
const NO_REDIRECTS_FOR: Duration = Duration::from_secs(600);

/// Where a layer comes from. It is stored with the layer, so it holds no credential.
#[derive(Clone, Serialize, Deserialize)]
pub struct Provenance {
    pub registry: RegistryName,
    pub repository: Repository,
    pub tickets: BTreeMap<Digest, String>,
    /// The bytes that this agent has fetched for the layer's mount and its readers.
    #[serde(skip)]
    pub fetched: Arc<AtomicU64>,
}

impl Provenance {
    pub fn id(&self) -> RepositoryId {
        RepositoryId::new(&self.registry, &self.repository)
    }
}

pub struct RangeWanted<'a> {
    pub from: &'a Provenance,
    pub blob: Digest,
    pub size: u64,
    pub range: Range<u64>,
    /// The digest of the range's bytes, if it is known.
    pub digest: Option<Digest>,
    pub intent: Option<Intent<'a>>,
    pub route: SourceOrder,
    /// How often this has been tried in vain.
    pub round: u32,
}

impl<'a> RangeWanted<'a> {
    /// All of a blob that the proxy has generated.
    pub fn whole(from: &'a Provenance, BlobRef { digest, size }: BlobRef) -> Self {
        let route = SourceOrder::ProxyOnly;
        Self { from, blob: digest, size, range: 0..size, digest: Some(digest), intent: None, route, round: 0 }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum SourceOrder {
    ProxyFirst,
    /// The proxy has generated the blob.
    ProxyOnly,
    /// A blob from the proxy has not matched its digest.
    RegistryFirst,
}

pub struct Sources {
    pub settings: Arc<AgentSettings>,
    pub logins: PullLogins,
    key: String,
    /// The clients for each registry at the proxy. Reads have their own, so that they never wait behind a download, and
    /// never follow a download's redirect.
    at_proxy: Lru<(RegistryName, bool), Arc<Upstream>>,
    direct: Lru<RegistryName, Vec<Arc<Upstream>>>,
    is_down: watch::Sender<bool>,
    probes: Flights<(), bool>,
    generated: Semaphore,
    /// The registries whose redirects this node has been unable to follow.
    no_redirects: Lru<RegistryName, ()>,
}

impl Sources {
    pub fn new(settings: Arc<AgentSettings>) -> Arc<Self> {
        Arc::new(Self {
            logins: PullLogins::new(&settings.run),
            settings,
            key: store::nonce(),
            at_proxy: Lru::new(1024),
            direct: Lru::new(1024).time_to_idle(CLIENT_IDLE),
            is_down: watch::Sender::new(false),
            probes: Flights::default(),
            generated: Semaphore::new(GENERATED_AT_ONCE),
            no_redirects: Lru::new(1024).time_to_live(NO_REDIRECTS_FOR),
        })
    }

    /// Returns a repository at the proxy. Its requests carry only this credential, or this ticket.
    pub async fn at_proxy(
        &self,
        id: &RepositoryId,
        login: Option<&Credential>,
        intent: Option<Intent<'_>>,
        ticket: Option<&String>,
    ) -> Result<Remote, Error> {
        let name = (id.registry.clone(), matches!(intent, Some(Intent::Read(_))));
        let upstream = match self.at_proxy.get(&name) {
            Some(upstream) => upstream,
            None => {
                let way = self.settings.way_to(&id.registry, &Files::here());
                let upstream = Box::pin(way.upstream(Way::without_login())).await?;
                self.at_proxy.get_with(name, || upstream)
            }
        };
        let said = [
            (NODE_HEADER, Some(self.key.clone())),
            (INTENT_HEADER, intent.map(|own| own.to_string())),
            (TICKET_HEADER, ticket.cloned()),
        ];
        let said = said.into_iter().filter_map(|(name, value)| Some((name, value?)));
        let remote = Remote::new(upstream, id.name.clone()).with_headers(said);
        Ok(login.map_or(remote.clone(), |login| remote.on_behalf_of(login)))
    }

    /// Returns the proxy, for a request that concerns no repository.
    pub async fn proxy(&self) -> Result<Remote, Error> {
        let any = RepositoryId::new(&self.settings.registries[0], &"any".parse().expect("a valid name"));
        self.at_proxy(&any, None, None, None).await
    }

    /// Returns the hosts that containerd would pull from if the proxy were not there.
    async fn registries(&self, registry: &RegistryName) -> Result<Vec<Arc<Upstream>>, Error> {
        if let Some(known) = self.direct.get(registry) {
            return Ok(known);
        }
        let (name, mut upstreams) = (registry.clone(), Vec::new());
        let ours = [self.settings.mirror_url(), self.settings.proxy.clone()];
        for (way, login) in unblock(move || Host::read(Path::new("/"))?.ways_to(&name, &ours)).await? {
            upstreams.push(Box::pin(way.upstream(login)).await?);
        }
        Ok(self.direct.get_with(registry.clone(), || upstreams))
    }

    /// Tries each source once. The error is an outage unless every source has refused.
    pub async fn fetch(self: &Arc<Self>, wanted: &RangeWanted<'_>) -> Result<Bytes, Error> {
        let is_proxy: &[bool] = match wanted.route {
            SourceOrder::ProxyOnly => &[true, true],
            SourceOrder::ProxyFirst if !*self.is_down.borrow() => &[true, true, false],
            _ => &[false, true],
        };
        let mut failure = None::<Error>;
        for (nth, &is_proxy) in is_proxy.iter().enumerate() {
            let (source, outcome) = match is_proxy {
                true => ("proxy", Box::pin(self.fetch_at_proxy(wanted, nth > 0)).await),
                false => ("registry", Box::pin(self.fetch_at_registry(wanted)).await),
            };
            match outcome {
                Ok(bytes) => {
                    AGENT_METRICS.fetched.with_label_values(&[source]).inc_by(bytes.len() as u64);
                    if !matches!(wanted.intent, Some(Intent::Background { .. })) {
                        wanted.from.fetched.fetch_add(bytes.len() as u64, Relaxed);
                    }
                    return Ok(bytes);
                }
                Err(error) if is_barred(&error) => return Err(error),
                Err(error) => {
                    if is_proxy && !is_refusal(&error) {
                        drop(self.probe());
                    }
                    failure = failure.filter(|earlier| !is_refusal(earlier)).or(Some(error));
                }
            }
        }
        Err(failure.expect("there is a source"))
    }

    pub async fn fetch_generated(self: &Arc<Self>, from: &Provenance, blob: BlobRef) -> Result<Bytes, Error> {
        if blob.size > LARGEST_GENERATED {
            return Err("a part of its index is over 1 GiB".into());
        }
        let _turn = self.generated.acquire().await;
        self.fetch(&RangeWanted::whole(from, blob)).await
    }

    async fn fetch_at_proxy(&self, wanted: &RangeWanted<'_>, is_again: bool) -> Result<Bytes, Error> {
        let id = wanted.from.id();
        let (mut intent, may_redirect) = (wanted.intent, !is_again && !self.no_redirects.contains_key(&id.registry));
        let has_a_say = intent.as_mut().and_then(Intent::may_redirect).map(|own| *own = may_redirect).is_some();
        let fetched = self.with_each_login(&id, |login| async move {
            let ticket = wanted.from.tickets.get(&wanted.blob).filter(|_| login.is_none());
            read(&self.at_proxy(&wanted.from.id(), login.as_ref(), intent, ticket).await?, wanted).await
        });
        let bytes = fetched.await?;
        if has_a_say && is_again {
            self.no_redirects.insert(id.registry, ());
        }
        Ok(bytes)
    }

    async fn fetch_at_registry(&self, wanted: &RangeWanted<'_>) -> Result<Bytes, Error> {
        let mut outcome = Err(upstream::Error::NotFound.into());
        for upstream in self.registries(&wanted.from.registry).await? {
            let (id, remote) = (wanted.from.id(), &Remote::new(upstream, wanted.from.repository.clone()));
            let fetched = self.with_each_login(&id, |login| async move {
                read(&login.map_or(remote.clone(), |login| remote.on_behalf_of(&login)), wanted).await
            });
            outcome = fetched.await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    /// Asks with each of the repository's credentials and then with none, for as long as the answer is a refusal.
    pub async fn with_each_login<T, F>(
        &self,
        id: &RepositoryId,
        ask: impl Fn(Option<Credential>) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let mut logins = self.logins.of(id).into_iter().map(Some).chain(iter::once(None)).enumerate().peekable();
        loop {
            let (nth, login) = logins.next().expect("the last one ends the loop");
            match Box::pin(ask(login.clone())).await {
                Err(error) if is_refusal(&error) && logins.peek().is_some() => {}
                outcome => {
                    login.filter(|_| nth > 0 && outcome.is_ok()).inspect(|login| self.logins.note(id, login));
                    return outcome;
                }
            }
        }
    }

    /// Waits for the proxy's `answer` however long it takes, but only while the proxy answers other requests.
    pub async fn while_proxy_lives<T>(
        self: &Arc<Self>,
        answer: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let was_down = *self.is_down.borrow();
        let dies = async {
            sleep(if was_down { SECOND_CHANCE } else { PROBE_EVERY }).await;
            while !was_down && self.probe().await {
                sleep(PROBE_EVERY).await;
            }
        };
        tokio::select! {
            answer = answer => answer,
            () = dies => Err(upstream::Error::Unavailable("the proxy does not answer".into()).into()),
        }
    }

    /// Finds out whether the proxy answers at all.
    fn probe(self: &Arc<Self>) -> Flight<bool> {
        let this = self.clone();
        self.probes.join((), async move {
            let ask = async { Ok::<_, Error>(this.proxy().await?.is_soci_proxy().await?) };
            let is_up = timeout(SILENCE, Box::pin(ask)).await.is_ok_and(|answer| answer.is_ok());
            match (this.is_down.send_replace(!is_up), is_up) {
                (false, false) => warn!("the proxy does not answer, so pulls and reads go to the registries"),
                (true, true) => info!("the proxy answers again"),
                _ => {}
            }
            is_up
        })
    }

    /// Notices when a proxy that was down is back. It never returns.
    pub async fn watch_proxy(self: &Arc<Self>) {
        while self.is_down.subscribe().wait_for(|&is_down| is_down).await.is_ok() {
            sleep(PROBE_EVERY).await;
            self.probe().await;
        }
    }

    pub async fn report(&self, status: &NodeStatus) -> Result<(), Error> {
        Ok(self.proxy().await?.exchange(Method::PUT, NodeStatus::PATH, store::json(status)).await.map(drop)?)
    }
}

/// Whether a source has answered, and would answer the same again.
pub fn is_refusal(error: &Error) -> bool {
    matches!(error, Error::Upstream(error) if !error.is_outage()) && !is_barred(error)
}

/// Whether the proxy's operator has denied what was asked for.
pub fn is_barred(error: &Error) -> bool {
    matches!(error, Error::Upstream(upstream::Error::Barred))
}

async fn read(remote: &Remote, wanted: &RangeWanted<'_>) -> Result<Bytes, Error> {
    let RangeWanted { blob, size, range, digest, intent, round, .. } = wanted;
    let doublings = if matches!(intent, Some(Intent::Read(_) | Intent::Ahead { .. })) { *round } else { round + 2 };
    let patience = SILENCE * (1 << doublings.min(MOST_DOUBLINGS));
    let (mut bytes, mut hasher) =
        (BytesMut::with_capacity((range.end - range.start) as usize), digest.map(|own| own.hasher()));
    let (mut at, urgency) = (range.start, Urgency::new(true));
    // A source may send less than it was asked for, or ignore the range and send the whole blob.
    while at < range.end {
        let mut body =
            Remote::within(patience, Box::pin(remote.blob(blob, at..range.end, Some(*size), &urgency))).await?;
        if body.size != *size || !body.range.contains(&at) {
            return Err(upstream::Error::Unusable("a blob has another size than its descriptor says".into()).into());
        }
        while at < range.end
            && let Some((offset, piece)) = Remote::within(patience, body.next()).await?
        {
            let [from, to] = [at, range.end].map(|edge| edge.saturating_sub(offset).min(piece.len() as u64) as usize);
            hasher.iter_mut().for_each(|hasher| hasher.update(&piece[from..to]));
            bytes.extend_from_slice(&piece[from..to]);
            at += (to - from) as u64;
        }
        // A connection is used again only if its answer has been read to the end.
        if body.range.is_empty() {
            let _ = timeout(SECOND_CHANCE, body.next()).await;
        }
    }
    match hasher.map(|hasher| hasher.finish()) == *digest {
        true => Ok(bytes.freeze()),
        false => Err(upstream::Error::Unusable("the bytes do not match their digest".into()).into()),
    }
}
