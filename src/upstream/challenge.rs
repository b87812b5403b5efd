//! Parses the `WWW-Authenticate` challenges that registries send.

use http_auth::ChallengeParser;
use reqwest::{Response, header::WWW_AUTHENTICATE};
use url::Url;

use crate::oci::Repository;

#[derive(Clone)]
pub enum Challenge {
    Basic,
    Bearer(Box<Realm>),
}

#[derive(Clone)]
pub struct Realm {
    pub url: Url,
    service: Option<String>,
    scope: Option<String>,
}

impl Challenge {
    /// Picks the Bearer challenge if there is one, and otherwise Basic. Other schemes may be listed before either.
    pub fn find(response: &Response) -> Option<Self> {
        let headers = response.headers().get_all(WWW_AUTHENTICATE).iter().filter_map(|value| value.to_str().ok());
        let offered: Vec<_> = headers.flat_map(ChallengeParser::new).flatten().collect();
        let scheme = |name| offered.iter().find(|challenge| challenge.scheme.eq_ignore_ascii_case(name));
        let bearer = scheme("bearer").and_then(|bearer| {
            let parameter = |wanted: &str| {
                let (_, value) = bearer.params.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted))?;
                Some(value.to_unescaped())
            };
            let url = response.url().join(&parameter("realm")?).ok()?;
            Some(Self::Bearer(Box::new(Realm { url, service: parameter("service"), scope: parameter("scope") })))
        });
        bearer.or(scheme("basic").map(|_| Self::Basic))
    }
}

impl Realm {
    /// Returns the parameters of a token request. The scope that we need is always added, because some challenges name
    /// none.
    pub fn parameters(&self, repository: &Repository, pushes: bool) -> Vec<(&'static str, String)> {
        let ours = format!("repository:{repository}:pull{}", if pushes { ",push" } else { "" });
        let theirs = self.scope.iter().flat_map(|scopes| scopes.split_whitespace()).filter(|&scope| scope != ours);
        let scopes = theirs.chain([&*ours]).map(|scope| ("scope", scope.to_owned()));
        self.service.iter().map(|service| ("service", service.clone())).chain(scopes).collect()
    }
}
