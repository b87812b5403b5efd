//! Fetches and caches bearer tokens. There is one for each host, repository and credential, which is fetched once and
//! shared by all requests.

use std::time::Duration;

use reqwest::header::{AUTHORIZATION, HeaderValue};
use serde::Deserialize;
use tokio::time::Instant;
use tracing::warn;
use url::{Origin, Url};

use super::{
    Credential, Error, Remote,
    challenge::{Challenge, Realm},
    document::{Document, in_time},
};
use crate::{
    flight::Flights,
    lru::{Lru, lru},
    oci::Repository,
    telemetry::Throttle,
};

/// The lifetime in seconds that the token spec says to assume when a response gives none.
const DEFAULT_LIFETIME: u64 = 60;
const LONGEST_LIFETIME: u64 = 86_400;
/// Tokens are a few KiB each.
const MAX_TOKENS: u64 = 4096;

#[derive(Clone)]
struct Token {
    authorization: HeaderValue,
    renew_at: Instant,
}

type Audience = (Origin, Repository, Option<blake3::Hash>, bool);

pub struct Tokens {
    /// The last challenge that was answered successfully for each host and repository. Later requests skip the 401.
    pub challenges: Lru<(Origin, Repository), Challenge>,
    held: Lru<Audience, Token>,
    requests: Flights<Audience, Result<HeaderValue, Error>>,
    complaints: Throttle,
}

impl Default for Tokens {
    fn default() -> Self {
        Self {
            challenges: lru(MAX_TOKENS).build(),
            held: lru(MAX_TOKENS).build(),
            requests: Flights::default(),
            complaints: Throttle::default(),
        }
    }
}

impl Remote {
    /// Returns the `Authorization` header that answers a challenge. A cached token, which another request may have
    /// fetched, is reused unless it is about to expire or is the `refused` one.
    pub(super) async fn authorization(
        &self,
        url: &Url,
        challenge: Option<&Challenge>,
        credential: Option<&Credential>,
        refused: Option<&HeaderValue>,
    ) -> Result<Option<HeaderValue>, Error> {
        let Some(Challenge::Bearer(realm)) = challenge else {
            return Ok(challenge.and(credential).map(Credential::basic));
        };
        let (audience, tokens) = (
            (url.origin(), self.repository().clone(), credential.map(Credential::id), self.uploader.is_some()),
            &self.upstream.tokens,
        );
        if let Some(token) = tokens.held.get(&audience)
            && Instant::now() < token.renew_at
            && Some(&token.authorization) != refused
        {
            return Ok(Some(token.authorization));
        }
        let (remote, realm, credential) = (self.clone(), realm.clone(), credential.cloned());
        let request = tokens.requests.join(audience.clone(), async move {
            let token = in_time(remote.request_token(&realm, credential.as_ref())).await?;
            remote.upstream.tokens.held.insert(audience, token.clone());
            Ok(token.authorization)
        });
        request.await.map(Some)
    }

    async fn request_token(&self, realm: &Realm, credential: Option<&Credential>) -> Result<Token, Error> {
        let (upstream, mut parameters) = (&self.upstream, realm.parameters(self.repository(), self.uploader.is_some()));
        let is_trusted = upstream.guard.trusts_realm(&realm.url, &upstream.config.token_hosts);
        if credential.is_some() && !is_trusted && upstream.tokens.complaints.allows() {
            let host = realm.url.host_str();
            warn!(upstream = %upstream.name, host, "asking for a token without credentials: its host is not in token_hosts");
        }
        let credential = credential.filter(|_| is_trusted);
        // Token services vary in their support for POST, so it is used only for refresh tokens, which require it.
        let request = match credential.filter(|credential| credential.is_identity_token()) {
            Some(token) => {
                let grant =
                    [("grant_type", "refresh_token"), ("client_id", "soci-proxy"), ("refresh_token", token.secret())];
                parameters.extend(grant.map(|(key, value)| (key, value.to_owned())));
                upstream.client.post(realm.url.clone()).form(&parameters)
            }
            None => {
                let mut url = realm.url.clone();
                url.query_pairs_mut().extend_pairs(parameters);
                upstream.client.get(url).headers(credential.iter().map(|own| (AUTHORIZATION, own.basic())).collect())
            }
        };
        match Document::read(self.dispatch(request, credential).await?).await {
            Ok(document) => parse(&document.body).ok_or_else(|| Error::unusable("its token service gave no token")),
            // OAuth answers an invalid grant with a 400.
            Err(Error::Rejected(status)) if status == 400 => Err(Error::Denied(status)),
            Err(Error::Rejected(status)) => Err(Error::unusable(format!("its token service gave status {status}"))),
            Err(Error::NotFound) => Err(Error::unusable("its token service gave status 404")),
            Err(error) => Err(error),
        }
    }
}

fn parse(body: &[u8]) -> Option<Token> {
    #[derive(Deserialize)]
    struct Issued {
        token: Option<String>,
        access_token: Option<String>,
        expires_in: Option<u64>,
    }
    let issued: Issued = serde_json::from_slice(body).ok()?;
    let token = issued.token.into_iter().chain(issued.access_token).find(|token| !token.is_empty())?;
    let mut authorization = HeaderValue::try_from(format!("Bearer {token}")).ok()?;
    authorization.set_sensitive(true);
    let lifetime = issued.expires_in.filter(|&seconds| seconds > 0).unwrap_or(DEFAULT_LIFETIME).min(LONGEST_LIFETIME);
    Some(Token { authorization, renew_at: Instant::now() + Duration::from_secs(lifetime) * 9 / 10 })
}
