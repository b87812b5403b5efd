//! Fetches and caches bearer tokens. There is one for each host, repository and credential, which is fetched once and
//! shared by all requests.

use std::{collections::HashMap, time::Duration};

use reqwest::{
    Response,
    header::{AUTHORIZATION, HeaderValue, LOCATION},
};
use serde_json::Value;
use tokio::time::Instant;
use tracing::warn;
use url::{Origin, Url};

use super::{
    Credential, Error, Remote,
    challenge::{Challenge, Realm},
    document::{Document, header, in_time},
    transport::{MAX_REDIRECTS, SILENCE},
};
use crate::{
    base::{flight::Flights, lru::Lru},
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

type TokenKey = (Origin, Repository, Option<blake3::Hash>, bool);

pub struct Tokens {
    /// The last challenge that was answered successfully for each host and repository. Later requests skip the 401.
    pub challenges: Lru<(Origin, Repository), Challenge>,
    held: Lru<TokenKey, Token>,
    requests: Flights<TokenKey, Result<HeaderValue, Error>>,
    complaints: Throttle,
}

impl Default for Tokens {
    fn default() -> Self {
        Self {
            challenges: Lru::new(MAX_TOKENS),
            held: Lru::new(MAX_TOKENS),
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
        if let Some(token) = credential.and_then(Credential::as_registry_token) {
            return Ok(bearer(token));
        }
        let (key, tokens) = (
            (url.origin(), self.repository().clone(), credential.map(Credential::id), self.pushes),
            &self.upstream.tokens,
        );
        if let Some(token) = tokens.held.get(&key)
            && Instant::now() < token.renew_at
            && Some(&token.authorization) != refused
        {
            return Ok(Some(token.authorization));
        }
        let (remote, realm, credential) = (self.clone(), realm.clone(), credential.cloned());
        let request = tokens.requests.join(key.clone(), async move {
            let token = in_time(remote.request_token(&realm, credential.as_ref())).await?;
            remote.upstream.tokens.held.insert(key, token.clone());
            Ok(token.authorization)
        });
        request.await.map(Some)
    }

    async fn request_token(&self, realm: &Realm, credential: Option<&Credential>) -> Result<Token, Error> {
        let repository = format!("{}{}", self.upstream.root_and_prefix().1, self.repository());
        let parameters = realm.parameters(&repository, self.pushes);
        // Token services vary in their support for POST, so it is tried first only for refresh tokens, which need it.
        let posts = credential.is_some_and(Credential::is_identity_token);
        let mut response = self.ask_token_service(&realm.url, &parameters, credential, posts).await?;
        if !posts && credential.is_some() && matches!(response.status().as_u16(), 404 | 405) {
            response = self.ask_token_service(&realm.url, &parameters, credential, true).await?;
        }
        match Document::read(response).await {
            Ok(document) => parse(&document.body).ok_or_else(|| Error::unusable("its token service gave no token")),
            // OAuth answers an invalid grant with a 400.
            Err(Error::Rejected(status)) if status == 400 => Err(Error::Denied(status)),
            Err(Error::Rejected(status)) => Err(Error::unusable(format!("its token service gave status {status}"))),
            Err(Error::NotFound) => Err(Error::unusable("its token service gave status 404")),
            Err(error) => Err(error),
        }
    }

    /// Follows the token service's redirects. Each host gets the credential only if it is trusted.
    async fn ask_token_service(
        &self,
        realm: &Url,
        parameters: &[(&str, String)],
        credential: Option<&Credential>,
        posts: bool,
    ) -> Result<Response, Error> {
        let (upstream, mut url) = (&self.upstream, realm.clone());
        for hop in 0..=MAX_REDIRECTS {
            let is_trusted = upstream.guard.trusts_realm(&url, &upstream.config.token_hosts);
            if credential.is_some() && !is_trusted && upstream.tokens.complaints.allows() {
                let host = url.host_str();
                warn!(upstream = %upstream.name, host, "asking for a token without credentials: its host is not in token_hosts");
            }
            let credential = credential.filter(|_| is_trusted);
            let request = match credential.filter(|_| posts) {
                Some(credential) => upstream.client.post(url.clone()).form(&grant(parameters, credential)),
                None => {
                    if hop == 0 {
                        url.query_pairs_mut().extend_pairs(parameters);
                    }
                    upstream
                        .client
                        .get(url.clone())
                        .headers(credential.iter().map(|own| (AUTHORIZATION, own.basic())).collect())
                }
            };
            let response = self.dispatch(request, credential, SILENCE).await?;
            match header(response.headers(), LOCATION).and_then(|location| url.join(location).ok()) {
                Some(target) if response.status().is_redirection() => url = target,
                _ => return Ok(response),
            }
        }
        Err(Error::unusable(format!("its token service redirects more than {MAX_REDIRECTS} times")))
    }
}

/// Returns the form of an OAuth request.
fn grant<'a>(parameters: &'a [(&str, String)], credential: &'a Credential) -> Vec<(&'a str, &'a str)> {
    let login = match credential.is_identity_token() {
        true => vec![("grant_type", "refresh_token"), ("refresh_token", credential.secret())],
        false => vec![("grant_type", "password"), ("username", credential.user()), ("password", credential.secret())],
    };
    parameters.iter().map(|(key, value)| (*key, &**value)).chain([("client_id", "soci-proxy")]).chain(login).collect()
}

fn bearer(token: &str) -> Option<HeaderValue> {
    let mut authorization = HeaderValue::try_from(format!("Bearer {token}")).ok()?;
    authorization.set_sensitive(true);
    Some(authorization)
}

/// Reads a token response as Go does, which ignores the case of keys and anything after the first value.
fn parse(body: &[u8]) -> Option<Token> {
    let fields: HashMap<String, Value> = serde_json::Deserializer::from_slice(body).into_iter().next()?.ok()?;
    let field = |name| fields.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value);
    let token =
        ["token", "access_token"].into_iter().find_map(|name| field(name)?.as_str().filter(|own| !own.is_empty()))?;
    let authorization = bearer(token)?;
    let lifetime = field("expires_in").and_then(Value::as_u64).filter(|&seconds| seconds > 0);
    let lifetime = lifetime.unwrap_or(DEFAULT_LIFETIME).min(LONGEST_LIFETIME);
    Some(Token { authorization, renew_at: Instant::now() + Duration::from_secs(lifetime) * 9 / 10 })
}
