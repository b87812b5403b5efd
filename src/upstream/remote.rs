//! A handle to one repository of one upstream, together with the credentials that its requests carry.

use std::{fmt, sync::Arc, time::Duration};

use reqwest::header::{HeaderMap, HeaderName};
use url::Url;

use super::{Credential, Error, Upstream};
use crate::{
    config::{AccessMode, UpstreamConfig},
    oci::{Object, Reference, RegistryName, Repository, RepositoryId},
};

const PATIENCE_WHEN_AILING: Duration = Duration::from_millis(100);

/// A remote may carry a client's credential, so it implements neither `Eq` nor `Hash`, and cannot be the key of a
/// cache. Caches and flights use [`Remote::id`].
#[derive(Clone)]
pub struct Remote {
    pub(super) upstream: Arc<Upstream>,
    id: RepositoryId,
    pub(super) credentials: Credentials,
    /// Whether tokens are requested with push scope too.
    pub(super) pushes: bool,
    /// Further headers for the requests that go to the registry itself.
    pub(super) headers: Option<Arc<HeaderMap>>,
}

/// Whose credentials a request carries.
#[derive(Clone, PartialEq)]
pub(super) enum Credentials {
    Proxy,
    /// Requests carry a client's credential, and fall back to the proxy's own if that is refused.
    ClientThenProxy(Credential),
    /// Requests carry only a client's credential, or none, in order to find out what that client may read.
    Only(Option<Credential>),
}

impl Remote {
    /// This is longer than a first request to a distant registry takes, with its TLS handshakes and token, and shorter
    /// than the snapshotter's 3 s timeout.
    pub const PATIENCE: Duration = Duration::from_secs(2);
    /// The wait for callers whose fallback may be out of date. It outlasts the longest `Retry-After` that a request sits
    /// out, and a pull that waits twice, for its access and for its tag, is still well within containerd's 30 s.
    pub const LONG_PATIENCE: Duration = Duration::from_secs(6);

    pub fn new(upstream: Arc<Upstream>, repository: Repository) -> Self {
        let id = RepositoryId { registry: upstream.name.clone(), name: upstream.name.canonical(repository) };
        Self { id, upstream, credentials: Credentials::Proxy, pushes: false, headers: None }
    }

    pub fn on_behalf_of(&self, client: &Credential) -> Self {
        Self { credentials: Credentials::ClientThenProxy(client.clone()), ..self.clone() }
    }

    pub fn with_headers(self, said: impl IntoIterator<Item = (&'static str, String)>) -> Self {
        let header = |(name, value): (_, String)| Some((HeaderName::from_static(name), value.try_into().ok()?));
        Self { headers: Some(HeaderMap::from_iter(said.into_iter().filter_map(header)).into()), ..self }
    }

    /// Whether images may be fetched with somebody's login. In any other mode than `passthrough`, clients could then
    /// read from the cache what the upstream would refuse them.
    pub fn takes_logins(&self) -> bool {
        self.config().access == Some(AccessMode::Passthrough)
    }

    /// The same repository with the proxy's own credentials, for work that no client has asked for.
    pub fn as_proxy(&self) -> Self {
        Self { credentials: Credentials::Proxy, pushes: false, ..self.clone() }
    }

    pub(super) fn for_pushing(&self) -> Self {
        Self { pushes: true, ..self.as_proxy() }
    }

    pub fn id(&self) -> &RepositoryId {
        &self.id
    }

    /// Whether it carries a client's credential.
    pub fn is_lent(&self) -> bool {
        self.credentials != Credentials::Proxy
    }

    /// Whether its requests only find out what a client may read.
    pub(super) fn is_checking(&self) -> bool {
        matches!(self.credentials, Credentials::Only(_))
    }

    /// Whether both use the same repository and credentials, so that an upstream which refuses one would refuse both.
    pub fn asks_like(&self, other: &Self) -> bool {
        self.id == other.id && self.credentials == other.credentials
    }

    pub fn registry(&self) -> &RegistryName {
        &self.id.registry
    }

    pub fn repository(&self) -> &Repository {
        &self.id.name
    }

    pub fn config(&self) -> &UpstreamConfig {
        &self.upstream.config
    }

    /// Waits only a short time for `answer`, and less if this repository has been failing. This is for callers whose
    /// fallback is as right as the answer.
    pub async fn briefly<T, E: From<Error>>(&self, answer: impl Future<Output = Result<T, E>>) -> Result<T, E> {
        tokio::select! { biased; answer = answer => answer, () = self.grow_impatient() => Err(Error::overdue().into()) }
    }

    /// Returns when [`Remote::briefly`] would give up, and notes that the repository is slow.
    pub async fn grow_impatient(&self) {
        let is_ailing = self.upstream.ailing.contains_key(self.repository());
        tokio::time::sleep(if is_ailing { PATIENCE_WHEN_AILING } else { Self::PATIENCE }).await;
        self.note_ailing(true);
    }

    /// Waits this long for `answer`, whatever has failed before.
    pub async fn within<T, E: From<Error>>(
        patience: Duration,
        answer: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        tokio::time::timeout(patience, answer).await.unwrap_or_else(|_| Err(Error::overdue().into()))
    }

    pub(super) fn note_ailing(&self, is_ailing: bool) {
        match is_ailing {
            true => self.upstream.ailing.insert(self.repository().clone(), ()),
            false => drop(self.upstream.ailing.remove(self.repository())),
        }
    }

    /// Asks the upstream whether `credential`, or an anonymous client, may read this repository. Only a successful
    /// response counts as yes, because some registries hide a repository behind a 404. But `object` may have been
    /// deleted, or generated by the proxy, so success for a `related` manifest, or for that of any tag, counts too.
    pub async fn admits(
        &self,
        credential: Option<Credential>,
        object: &Object,
        related: Vec<Reference>,
    ) -> Result<(), Error> {
        // Every request carries the proxy's client certificate. If that alone opens the repository, success proves
        // nothing about the client.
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
        let remote = Self { credentials: Credentials::Only(credential), ..self.clone() };
        let shown = match object {
            Object::Manifest(reference) => remote.has_manifest(reference).await,
            Object::Referrers(digest) => remote.has_manifest(&Reference::Digest(*digest)).await,
            Object::Blob(digest) => remote.has_blob(digest).await,
            Object::Tags => return remote.any_tag().await.map(drop),
        };
        let is_absent = matches!(shown, Err(Error::NotFound | Error::Rejected(_)));
        if !is_absent && !shown.as_ref().is_err_and(Error::may_mean_absent) {
            return shown;
        }
        let is_decided = |answer: &Result<(), Error>| answer.as_ref().err().is_none_or(Error::is_outage);
        for other in related.iter().filter(|&other| Object::Manifest(other.clone()) != *object) {
            if let Some(answer) = Some(remote.has_manifest(other).await).filter(is_decided) {
                return answer;
            }
        }
        if !is_absent {
            return shown;
        }
        // The right to list tags is not the right to pull, so the list only supplies a manifest to ask for.
        let by_tag = async { remote.has_manifest(&Reference::Tag(remote.any_tag().await?)).await };
        Some(by_tag.await).filter(is_decided).unwrap_or(shown)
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
