//! Decides who may read what. Every request is checked here first, so a cache hit grants nothing that a miss would not.
//! Indexes and zTOCs live in their image's repository, so the same check covers them.

mod audit;
mod clients;
mod grant;
mod keys;
mod passthrough;
mod peer;
mod ticket;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures_util::FutureExt;
use tokio::time::Instant;

use self::{
    clients::{NamedClient, NamedClients},
    keys::{Fingerprint, Keys},
    passthrough::{Entitlement, Passthrough},
};
pub use self::{keys::random, peer::Peer};
use crate::{
    base::tasks::Supervisor,
    config::{AccessMode, Config, Network},
    index::Announcements,
    manifests::Manifests,
    oci::{Digest, Object},
    store::Store,
    upstream::{self, Credential, Remote},
};

/// How long a connection's `Authorization` header is trusted without a new check. A withdrawn token keeps working for
/// up to this long.
const HEADER_TRUSTED_FOR: Duration = Duration::from_secs(5);

/// How long startup waits for the region's secret, and also the pause between attempts to load it.
const KEYS_WAIT: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("credentials are needed")]
    Unidentified,
    #[error("the token is wrong or has expired")]
    BadToken,
    #[error("the credentials are not those of any client")]
    UnknownClient,
    #[error("this client may not read this repository")]
    NotListed,
    #[error("this address may not pull from this upstream")]
    Address,
    #[error(transparent)]
    Upstream(#[from] upstream::Error),
}

/// The identity that an `Authorization` header establishes.
#[derive(Clone)]
enum Identity {
    /// The client has answered a challenge, but has no credentials.
    Anonymous,
    Client(Arc<NamedClient>),
    /// The client holds a credential that only an upstream can verify.
    Holder(Credential, Fingerprint),
}

/// Permission to read one repository.
pub struct Pass {
    /// The repository, with the credentials to use for fetching on a cache miss.
    pub remote: Remote,
    who: Who,
    entitlement: Option<Arc<Entitlement>>,
}

/// Who made a request, as the audit log names them.
#[derive(Clone)]
enum Who {
    Anonymous,
    Client(Arc<NamedClient>),
    Holder(Fingerprint),
}

pub struct Access {
    /// The keys that all replicas in the region share. This is empty until the secret has been read from the store.
    region_keys: Arc<OnceLock<Keys>>,
    own_keys: Keys,
    store: Arc<Store>,
    clients: NamedClients,
    passthrough: Arc<Passthrough>,
    token_ttl: Duration,
    ticket_ttl: Duration,
    has_passthrough: bool,
    has_clients: bool,
    /// The networks that may pull from at least one upstream. `None` means that every address may.
    networks: Option<Vec<Network>>,
}

impl Access {
    pub fn new(
        config: &Config,
        announcements: Arc<Announcements>,
        manifests: Arc<Manifests>,
        store: Arc<Store>,
    ) -> Self {
        let [has_passthrough, has_clients] =
            [AccessMode::Passthrough, AccessMode::Clients].map(|mode| config.has_mode(mode));
        let networks: Option<Vec<_>> = config.upstreams.iter().map(|upstream| upstream.allow_from.clone()).collect();
        Self {
            region_keys: Arc::default(),
            own_keys: Keys::random(),
            clients: NamedClients::new(&config.clients),
            passthrough: Passthrough::new(config, announcements, manifests, store.clone()),
            store,
            token_ttl: config.token_ttl,
            ticket_ttl: config.access_grace,
            has_passthrough,
            has_clients,
            networks: networks.map(|networks| networks.concat()),
        }
    }

    /// Starts to load the region's secret. The returned future waits up to `KEYS_WAIT` for the load to finish.
    pub fn load_keys(&self, supervisor: &mut Supervisor) -> impl Future<Output = ()> + use<> {
        let shared = (self.store.clone(), self.region_keys.clone());
        let loading =
            supervisor.restarting("the loading of the secret", shared, |(store, keys)| load_keys(store, keys));
        tokio::time::timeout(KEYS_WAIT, loading).map(drop)
    }

    /// Whether any upstream asks clients who they are.
    pub fn takes_logins(&self) -> bool {
        self.has_passthrough || self.has_clients
    }

    /// Whether this address may pull from any upstream at all.
    pub fn admits_address(&self, peer: &Peer) -> bool {
        self.networks.as_ref().is_none_or(|allowed| Network::any_holds(allowed, peer.address))
    }

    /// Signs a message with a key that all replicas share.
    pub fn sign(&self, message: &[u8]) -> [u8; 32] {
        self.keys().sign(message)
    }

    fn keys(&self) -> &Keys {
        self.region_keys.get().unwrap_or(&self.own_keys)
    }

    /// Checks a request for the API's root, from which podman, skopeo and Docker learn whether they need to log in.
    pub async fn greet(&self, peer: &Peer, header: Option<&[u8]>) -> Result<(), Error> {
        if !self.takes_logins() {
            return Ok(());
        }
        match self.identify(peer, header).await? {
            None => Err(Error::Unidentified),
            Some(Identity::Holder(..)) if !self.has_passthrough => Err(Error::UnknownClient),
            Some(_) => Ok(()),
        }
    }

    /// Issues a token that stands for `credential`. The token grants nothing by itself.
    pub async fn token(&self, peer: &Peer, credential: Option<Credential>) -> Result<String, Error> {
        if let Some(credential) = credential.as_ref().filter(|_| self.has_clients && !self.has_passthrough)
            && self
                .clients
                .by_credential(peer, credential)
                .await
                .or_else(|| self.clients.by_certificate(peer))
                .is_none()
        {
            audit::login_refused(peer, &Who::Holder(self.keys().fingerprint(Some(credential))));
            return Err(Error::UnknownClient);
        }
        Ok(self.keys().seal(credential.as_ref(), self.token_ttl))
    }

    pub async fn admit(
        &self,
        peer: &Peer,
        header: Option<&[u8]>,
        remote: &Remote,
        object: &Object,
    ) -> Result<Pass, Error> {
        let mut pass = Pass { remote: remote.clone(), who: Who::Anonymous, entitlement: None };
        let verdict = match remote.config().access.unwrap_or_default() {
            _ if !may_pull_from(peer, remote) => Err(Error::Address),
            AccessMode::Open => Ok(()),
            AccessMode::Clients => self.admit_client(peer, header, &mut pass).await,
            // The future is large. It is boxed so that requests in the `open` mode do not carry it.
            AccessMode::Passthrough => Box::pin(self.admit_holder(peer, header, object, &mut pass)).await,
        };
        verdict.inspect_err(|error| audit::refused(peer, &pass, object, error)).map(|()| pass)
    }

    /// Records that the image or artifact `manifest` was served in answer to a request for `object`.
    pub async fn pulled(&self, peer: &Peer, pass: &Pass, object: &Object, manifest: Digest) {
        if let Some(entitlement) = &pass.entitlement {
            self.passthrough.record(entitlement, manifest).await;
        }
        if matches!(object, Object::Manifest(_)) {
            audit::allowed(peer, pass, object, manifest);
        }
    }

    async fn admit_client(&self, peer: &Peer, header: Option<&[u8]>, pass: &mut Pass) -> Result<(), Error> {
        // A node that is identified by its certificate also sends its pods' credentials, if it is challenged.
        let client = match (self.identify(peer, header).await, self.clients.by_certificate(peer)) {
            (Ok(Some(Identity::Client(client))), _) | (_, Some(client)) => client,
            (Ok(Some(Identity::Holder(_, fingerprint))), None) => {
                pass.who = Who::Holder(fingerprint);
                return Err(Error::UnknownClient);
            }
            (Ok(Some(Identity::Anonymous)), None) => return Err(Error::UnknownClient),
            (Ok(None), None) => return Err(Error::Unidentified),
            (Err(error), None) => return Err(error),
        };
        pass.who = Who::Client(client.clone());
        if client.may_read(&pass.remote) { Ok(()) } else { Err(Error::NotListed) }
    }

    async fn admit_holder(
        &self,
        peer: &Peer,
        header: Option<&[u8]>,
        object: &Object,
        pass: &mut Pass,
    ) -> Result<(), Error> {
        let (identity, mut refusal) = (self.identify(peer, header).await?, None);
        // A named client's password is meant for the proxy, and is never sent to an upstream.
        if let Some(Identity::Holder(credential, fingerprint)) = &identity {
            pass.who = Who::Holder(*fingerprint);
            match self.passthrough.admit(peer, pass, Some(credential), *fingerprint, object).await {
                Err(error) => refusal = Some(error),
                Ok(()) => return Ok(()),
            }
        }
        match self.passthrough.admit(peer, pass, None, self.keys().fingerprint(None), object).await {
            Ok(()) => Ok(()),
            // Whatever the upstream told an anonymous request, this client may have credentials that it has not sent
            // yet.
            Err(_) if identity.is_none() => Err(Error::Unidentified),
            Err(error) => Err(refusal.unwrap_or(error).into()),
        }
    }

    /// Identifies the client from its `Authorization` header. Returns `None` if there is no header.
    async fn identify(&self, peer: &Peer, header: Option<&[u8]>) -> Result<Option<Identity>, Error> {
        let Some(header) = header else { return Ok(None) };
        if let Some(identity) = peer.known_identity(header) {
            return Ok(Some(identity));
        }
        let (scheme, value) =
            str::from_utf8(header).ok().and_then(|text| text.split_once(' ')).ok_or(Error::BadToken)?;
        let (credential, lasts) = if scheme.eq_ignore_ascii_case("basic") {
            (Some(Credential::from_base64(value).ok_or(Error::BadToken)?), HEADER_TRUSTED_FOR)
        } else if let Some(opened) = self.keys().open(value.trim()) {
            opened
        } else {
            let client = self.clients.by_token(value.trim()).await.ok_or(Error::BadToken)?;
            return Ok(Some(peer.remember(header, Identity::Client(client), Instant::now() + HEADER_TRUSTED_FOR)));
        };
        let identity = match credential.filter(|credential| !credential.secret().is_empty()) {
            None => Identity::Anonymous,
            Some(credential) => match self.clients.by_credential(peer, &credential).await {
                Some(client) => Identity::Client(client),
                None => Identity::Holder(credential.clone(), self.keys().fingerprint(Some(&credential))),
            },
        };
        Ok(Some(peer.remember(header, identity, Instant::now() + lasts.min(HEADER_TRUSTED_FOR))))
    }
}

fn may_pull_from(peer: &Peer, remote: &Remote) -> bool {
    remote.config().allow_from.as_ref().is_none_or(|allowed| Network::any_holds(allowed, peer.address))
}

async fn load_keys(store: Arc<Store>, into: Arc<OnceLock<Keys>>) {
    let complaints = crate::telemetry::Throttle::default();
    loop {
        match Keys::load(&store).await {
            Ok(keys) => return drop(into.set(keys)),
            Err(error) if complaints.allows() => {
                tracing::warn!(%error, "until the secret can be read, tokens, grants and traces hold only in this process")
            }
            Err(_) => {}
        }
        tokio::time::sleep(KEYS_WAIT).await;
    }
}
