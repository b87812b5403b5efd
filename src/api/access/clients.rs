//! Identifies the named clients of the `clients` mode, by certificate, token or password.

use std::{sync::Arc, time::Duration};

use tokio::sync::Semaphore;

use super::Peer;
use crate::{
    base::{lru::Lru, turns::Turns},
    config::ClientConfig,
    upstream::{Credential, Remote},
};

const MAX_REMEMBERED: u64 = 10_000;
/// How long a client's token is cached before its file is read again.
const READ_AGAIN_AFTER: Duration = Duration::from_secs(2);

pub struct NamedClient(ClientConfig);

impl NamedClient {
    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn may_read(&self, remote: &Remote) -> bool {
        self.0.repositories.iter().any(|pattern| pattern.matches(remote.registry(), remote.repository()))
    }
}

pub struct NamedClients {
    all: Vec<Arc<NamedClient>>,
    /// The hash of each client's token, by client name. Hashes are compared in constant time.
    tokens: Lru<String, Option<blake3::Hash>>,
    /// Caches whether each password was right. The configured hashes change only with a restart.
    passwords: Lru<blake3::Hash, bool>,
    turns: Turns,
    /// Allows one bcrypt check at a time. Each occupies a core for a quarter of a second, and password guessing must
    /// not occupy every core.
    hashing: Arc<Semaphore>,
}

impl NamedClients {
    pub fn new(configs: &[ClientConfig]) -> Self {
        Self {
            all: configs.iter().cloned().map(NamedClient).map(Arc::new).collect(),
            tokens: Lru::new(configs.len() as u64).time_to_live(READ_AGAIN_AFTER),
            passwords: Lru::new(MAX_REMEMBERED),
            turns: Turns::new(1),
            hashing: Arc::new(Semaphore::new(1)),
        }
    }

    pub fn by_certificate(&self, peer: &Peer) -> Option<Arc<NamedClient>> {
        let is_named = |name: &String| peer.certificate.contains(name);
        self.all.iter().find(|client| client.0.certificate.as_ref().is_some_and(is_named)).cloned()
    }

    pub async fn by_token(&self, token: &str) -> Option<Arc<NamedClient>> {
        let given = blake3::hash(token.as_bytes());
        for client in &self.all {
            let Some(secret) = &client.0.token else { continue };
            let own = match self.tokens.get(&client.0.name) {
                Some(own) => own,
                None => {
                    let own = secret.read().await.ok().map(|own| blake3::hash(own.as_bytes()));
                    self.tokens.get_with(client.0.name.clone(), || own)
                }
            };
            if own == Some(given) {
                return Some(client.clone());
            }
        }
        None
    }

    /// Finds the client for a user name and password. A client's token is accepted as the password of any user name,
    /// for clients that can send nothing else.
    pub async fn by_credential(&self, peer: &Peer, credential: &Credential) -> Option<Arc<NamedClient>> {
        if let Some(client) = self.by_token(credential.secret()).await {
            return Some(client);
        }
        let client = self.all.iter().find(|client| client.name() == credential.user())?;
        let (hash, id) = (client.0.password_hash.clone()?, blake3::hash(credential.pair().as_bytes()));
        if let Some(is_right) = self.passwords.get(&id) {
            return is_right.then(|| client.clone());
        }
        let turns = (self.turns.wait(peer.address).await, self.hashing.clone().acquire_owned().await);
        let (passwords, credential) = (self.passwords.clone(), credential.clone());
        let check = tokio::task::spawn_blocking(move || {
            let _turns = turns;
            // A fleet logs in with one password, so a request that was ahead in the queue has often checked it.
            passwords.get_with(id, || bcrypt::verify(credential.secret(), &hash).unwrap_or(false))
        });
        check.await.unwrap_or(false).then(|| client.clone())
    }
}
