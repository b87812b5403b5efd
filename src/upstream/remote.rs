//! One repository of one upstream, together with the credentials to ask it with.

use std::{
    fmt,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use url::Url;

use super::{Credential, Error, Upstream, Urgency};
use crate::{
    config::UpstreamConfig,
    oci::{Object, Reference, RegistryName, Repository, RepositoryId},
};

/// Above a first request to a far registry, with its TLS handshakes and token; within the snapshotter's 3 s.
const PATIENCE: Duration = Duration::from_secs(2);
const PATIENCE_WHEN_AILING: Duration = Duration::from_millis(100);

/// It may carry a client's credential, so it implements neither `Eq` nor `Hash`, and cannot be the key of a cache.
/// Caches and flights use [`Remote::id`].
#[derive(Clone)]
pub struct Remote {
    pub(super) upstream: Arc<Upstream>,
    id: RepositoryId,
    pub(super) asker: Asker,
    /// Set for a push, which needs a wider token too.
    pub(super) uploader: Option<reqwest::Client>,
}

/// Whose credentials a request carries.
#[derive(Clone, PartialEq)]
pub(super) enum Asker {
    Proxy,
    /// A client's, and the proxy's own if those are refused.
    ClientThenProxy(Credential),
    /// A client's or none, to see what that client may do.
    Only(Option<Credential>),
}

impl Remote {
    pub fn new(upstream: Arc<Upstream>, repository: Repository) -> Self {
        let id = RepositoryId { registry: upstream.name.clone(), name: upstream.name.canonical(repository) };
        Self { id, upstream, asker: Asker::Proxy, uploader: None }
    }

    pub fn on_behalf_of(&self, client: &Credential) -> Self {
        Self { asker: Asker::ClientThenProxy(client.clone()), ..self.clone() }
    }

    /// The same repository with the proxy's own credentials, for work that no client has asked for.
    pub fn as_proxy(&self) -> Self {
        Self { asker: Asker::Proxy, uploader: None, ..self.clone() }
    }

    pub(super) fn for_pushing(&self, uploader: reqwest::Client) -> Self {
        Self { uploader: Some(uploader), ..self.as_proxy() }
    }

    pub fn id(&self) -> &RepositoryId {
        &self.id
    }

    /// Whether it carries a client's credential.
    pub fn is_lent(&self) -> bool {
        self.asker != Asker::Proxy
    }

    /// Whether a refusal of one would be a refusal of the other.
    pub fn asks_like(&self, other: &Self) -> bool {
        self.id == other.id && self.asker == other.asker
    }

    pub fn registry(&self) -> &RegistryName {
        &self.id.registry
    }

    pub fn repository(&self) -> &Repository {
        &self.id.name
    }

    /// Our own credential for the registry, from whichever source its config names.
    pub async fn own_credential(&self) -> Result<Option<Credential>, Error> {
        self.upstream.login.current().await
    }

    pub fn config(&self) -> &UpstreamConfig {
        &self.upstream.config
    }

    /// Waits for the upstream only as long as is worthwhile with an older answer in hand.
    pub async fn briefly<T, E: From<Error>>(&self, answer: impl Future<Output = Result<T, E>>) -> Result<T, E> {
        let ailing = &self.upstream.ailing;
        let patience = if ailing.load(Relaxed) { PATIENCE_WHEN_AILING } else { PATIENCE };
        tokio::time::timeout(patience, answer).await.unwrap_or_else(|_| {
            ailing.store(true, Relaxed);
            Err(Error::Unavailable("it has not answered yet".into()).into())
        })
    }

    /// Asks whether `credential`, or a stranger, may read this repository. Only a 200 says so: some
    /// registries hide a repository behind a 404. But `object` may be deleted, or be ours, so `related`
    /// manifests and the tags list can say it too.
    pub async fn admits(
        &self,
        credential: Option<Credential>,
        object: &Object,
        related: Vec<Reference>,
    ) -> Result<(), Error> {
        // Every request carries the proxy's certificate. Where that alone opens the repository, a yes says nothing.
        if self.config().client_cert.is_some() {
            match self.shows(None, object, related.clone()).await {
                Ok(()) => return Err(Error::Denied(reqwest::StatusCode::FORBIDDEN)),
                Err(error) if error.is_outage() || credential.is_none() => return Err(error),
                Err(_) => {}
            }
        }
        self.shows(credential, object, related).await
    }

    async fn shows(
        &self,
        credential: Option<Credential>,
        object: &Object,
        related: Vec<Reference>,
    ) -> Result<(), Error> {
        let remote = Self { asker: Asker::Only(credential), ..self.clone() };
        let shows = async |object: &Object| match object {
            Object::Manifest(reference) => remote.has_manifest(reference).await,
            Object::Referrers(digest) => remote.has_manifest(&Reference::Digest(*digest)).await,
            Object::Blob(digest) => remote.blob(digest, 0..1, None, &Urgency::new(true)).await.map(drop),
            Object::Tags => remote.has_tags().await,
        };
        let shown = shows(object).await;
        if matches!(shown, Err(Error::NotFound | Error::Rejected(_))) {
            let others = related.into_iter().map(Object::Manifest).chain([Object::Tags]);
            for other in others.filter(|other| other != object) {
                match shows(&other).await {
                    Err(error) if !error.is_outage() => {}
                    decided => return decided,
                }
            }
        }
        shown
    }

    pub(super) fn url(&self, kind: &str, last: impl fmt::Display) -> Url {
        let mut url = self.upstream.api.clone();
        url.set_path(&format!("{}{}/{kind}/{last}", url.path(), self.id.name));
        url
    }
}

impl fmt::Display for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.id.fmt(f)
    }
}
