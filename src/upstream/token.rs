//! Bearer tokens: one for each host and repository, shared by every request and fetched once.

use std::time::Duration;

use http_auth::ChallengeParser;
use reqwest::{
    Response,
    header::{HeaderValue, WWW_AUTHENTICATE},
};
use serde::Deserialize;
use tokio::time::Instant;
use url::{Origin, Url};

use super::{
    Error, Remote,
    transport::{DOCUMENT_TIMEOUT, Document, within},
};
use crate::{flight::Flights, oci::Repository};

/// What the token spec says to assume.
const DEFAULT_LIFETIME: u64 = 60;
const LONGEST_LIFETIME: u64 = 86_400;
/// Tokens are a few KiB each.
const MAX_TOKENS: u64 = 4096;

#[derive(Clone)]
pub struct Challenge {
    realm: Url,
    service: Option<String>,
    scope: Option<String>,
}

impl Challenge {
    pub fn find(response: &Response) -> Option<Self> {
        let headers = response.headers().get_all(WWW_AUTHENTICATE).iter().filter_map(|value| value.to_str().ok());
        let mut offered = headers.flat_map(ChallengeParser::new).flatten();
        let bearer = offered.find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"))?;
        let parameter = |wanted: &str| {
            bearer
                .params
                .iter()
                .find(|(name, _)| name.eq_ignore_ascii_case(wanted))
                .map(|(_, value)| value.to_unescaped())
        };
        let realm = response.url().join(&parameter("realm")?).ok()?;
        Some(Self { realm, service: parameter("service"), scope: parameter("scope") })
    }

    fn token_url(&self, repository: &Repository) -> Url {
        let ours = format!("repository:{repository}:pull");
        let theirs = self.scope.iter().flat_map(|scopes| scopes.split_whitespace()).filter(|&scope| scope != ours);
        let mut url = self.realm.clone();
        url.query_pairs_mut()
            .extend_pairs(self.service.iter().map(|service| ("service", service)))
            .extend_pairs(theirs.chain([&*ours]).map(|scope| ("scope", scope)));
        url
    }
}

#[derive(Clone)]
struct Grant {
    challenge: Challenge,
    authorization: HeaderValue,
    renew_at: Instant,
}

type Audience = (Origin, Repository);

pub struct Tokens {
    grants: moka::sync::Cache<Audience, Grant>,
    requests: Flights<Audience, Result<HeaderValue, Error>>,
}

impl Default for Tokens {
    fn default() -> Self {
        let grants = moka::sync::Cache::builder().eviction_policy(moka::policy::EvictionPolicy::lru());
        Self { grants: grants.max_capacity(MAX_TOKENS).build(), requests: Flights::default() }
    }
}

impl Remote {
    fn audience(&self, url: &Url) -> Audience {
        (url.origin(), self.repository.clone())
    }

    /// A live token, if this host has ever asked for one.
    pub(super) async fn token(&self, url: &Url) -> Result<Option<HeaderValue>, Error> {
        match self.upstream.tokens.grants.get(&self.audience(url)) {
            Some(grant) => self.answer(url, grant.challenge, None).await.map(Some),
            None => Ok(None),
        }
    }

    /// A live token other than `refused`. Another request may have fetched one already.
    pub(super) async fn answer(
        &self,
        url: &Url,
        challenge: Challenge,
        refused: Option<HeaderValue>,
    ) -> Result<HeaderValue, Error> {
        let (audience, tokens) = (self.audience(url), &self.upstream.tokens);
        if let Some(grant) = tokens.grants.get(&audience)
            && Instant::now() < grant.renew_at
            && Some(&grant.authorization) != refused.as_ref()
        {
            return Ok(grant.authorization);
        }
        let remote = self.clone();
        let request = tokens.requests.join(audience.clone(), async move {
            let grant = within(DOCUMENT_TIMEOUT, remote.request_token(challenge)).await?;
            remote.upstream.tokens.grants.insert(audience, grant.clone());
            Ok(grant.authorization)
        });
        request.await
    }

    async fn request_token(&self, challenge: Challenge) -> Result<Grant, Error> {
        #[derive(Deserialize)]
        struct Issued {
            token: Option<String>,
            access_token: Option<String>,
            expires_in: Option<u64>,
        }
        let response = self.upstream.client.get(challenge.token_url(&self.repository)).send().await?;
        let document = Document::read(response).await.map_err(|error| match error {
            Error::NotFound => Error::unusable("its token service gave status 404"),
            error => error,
        })?;
        let no_token = || Error::unusable("its token service gave no token");
        let issued: Issued = serde_json::from_slice(&document.body).map_err(|_| no_token())?;
        let token = issued.token.into_iter().chain(issued.access_token).find(|token| !token.is_empty());
        let authorization = token.and_then(|token| HeaderValue::try_from(format!("Bearer {token}")).ok());
        let mut authorization = authorization.ok_or_else(no_token)?;
        authorization.set_sensitive(true);
        let lifetime = issued.expires_in.filter(|&seconds| seconds > 0).unwrap_or(DEFAULT_LIFETIME);
        let renew_at = Instant::now() + Duration::from_secs(lifetime.min(LONGEST_LIFETIME)) * 9 / 10;
        Ok(Grant { challenge, authorization, renew_at })
    }
}
