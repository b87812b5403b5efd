//! A user name and secret for a registry.

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_STANDARD};
use reqwest::header::HeaderValue;

/// Docker's user name for a secret that is an OAuth refresh token.
const IDENTITY_TOKEN: &str = "<token>";
/// Our user name for a secret that the registry itself takes as a bearer token.
const REGISTRY_TOKEN: &str = "<bearer>";

/// A `user:secret` pair. It has no `Debug` or `Display`, so it cannot be logged by accident.
#[derive(Clone)]
pub struct Credential {
    pair: Arc<str>,
    id: blake3::Hash,
}

impl Credential {
    pub fn new(user: &str, secret: &str) -> Self {
        Self::from_pair(&format!("{user}:{secret}"))
    }

    pub fn identity_token(token: &str) -> Self {
        Self::new(IDENTITY_TOKEN, token)
    }

    pub(super) fn registry_token(token: &str) -> Self {
        Self::new(REGISTRY_TOKEN, token)
    }

    pub(super) fn as_registry_token(&self) -> Option<&str> {
        (self.user() == REGISTRY_TOKEN).then(|| self.secret())
    }

    pub fn from_pair(pair: &str) -> Self {
        Self { pair: pair.into(), id: blake3::hash(pair.as_bytes()) }
    }

    /// Decodes a base64 `user:secret`, as found in a Basic header, a Docker config or an ECR token.
    pub fn from_base64(text: &str) -> Option<Self> {
        let pair = String::from_utf8(BASE64_STANDARD.decode(text.trim()).ok()?).ok()?;
        pair.contains(':').then(|| Self::from_pair(&pair))
    }

    pub fn pair(&self) -> &str {
        &self.pair
    }

    pub fn user(&self) -> &str {
        self.pair.split_once(':').unwrap_or_default().0
    }

    pub fn secret(&self) -> &str {
        self.pair.split_once(':').unwrap_or_default().1
    }

    pub fn is_identity_token(&self) -> bool {
        self.user() == IDENTITY_TOKEN
    }

    /// A hash of the credential. It is not salted, so use it only for keys in memory.
    pub(super) fn id(&self) -> blake3::Hash {
        self.id
    }

    pub fn basic(&self) -> HeaderValue {
        let basic = format!("Basic {}", BASE64_STANDARD.encode(self.pair.as_bytes()));
        let mut header = HeaderValue::try_from(basic).expect("base64 is ASCII");
        header.set_sensitive(true);
        header
    }
}

impl PartialEq for Credential {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}
