//! Challenges and tokens. A token names its login, and is worth nothing once that is withdrawn.

use axum::{
    http::StatusCode,
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;

use super::{
    Quirk,
    answer::{Exchange, refuse},
};

impl Exchange {
    pub(super) fn realm(&self) -> &str {
        let named = self
            .behaviour
            .quirks
            .iter()
            .find_map(|quirk| if let Quirk::Realm(realm) = quirk { Some(*realm) } else { None });
        named.unwrap_or("/token")
    }

    fn basic(&self) -> Option<String> {
        String::from_utf8(BASE64_STANDARD.decode(self.seen.header("authorization")?.strip_prefix("Basic ")?).ok()?).ok()
    }

    fn is_login(&self, login: &str) -> bool {
        self.behaviour.logins.iter().flatten().any(|known| known == login)
    }

    /// A secret of this generation, with its expiry.
    pub(super) fn issue(&self, kind: &str, life: Option<u64>) -> String {
        format!(
            "secret-{kind}-{}~{}",
            self.behaviour.generation,
            life.map_or(u64::MAX, |life| self.behaviour.clock + life)
        )
    }

    pub(super) fn is_live(&self, kind: &str, secret: &str) -> bool {
        let expiry = secret.strip_prefix(&format!("secret-{kind}-{}~", self.behaviour.generation));
        expiry.and_then(|expiry| expiry.parse().ok()).is_some_and(|expiry: u64| self.behaviour.clock < expiry)
    }

    /// Unless a quirk says otherwise, the only POST that works is that of a refresh token, which is the login `<token>:…`.
    pub(super) fn token(&self) -> Response {
        let Self { behaviour, seen, .. } = self;
        let login = match (&*seen.method, seen.parameter("refresh_token")) {
            ("POST", Some(token)) => Some(format!("<token>:{token}")),
            ("POST", None) if behaviour.has(Quirk::TokenByPost) => seen
                .parameter("username")
                .zip(seen.parameter("password"))
                .map(|(user, password)| format!("{user}:{password}")),
            ("GET", _) if behaviour.has(Quirk::TokenByPost) => return refuse(405, "UNSUPPORTED"),
            ("POST", None) => return refuse(400, "UNSUPPORTED"),
            _ => self.basic(),
        };
        if login.as_ref().is_some_and(|login| !self.is_login(login)) {
            return refuse(401, "UNAUTHORIZED");
        }
        if seen.parameter("service").is_some() == behaviour.has(Quirk::NoService) {
            return refuse(400, "UNSUPPORTED");
        }
        let (scope, login) = (seen.parameter("scope").unwrap_or_default(), hex::encode(login.unwrap_or_default()));
        let token = format!("{}|{scope}|{login}", self.issue("token", behaviour.token_life));
        if behaviour.has(Quirk::SloppyToken) {
            return format!("{}\nok", json!({ "Token": token, "expires_in": -1 })).into_response();
        }
        let is_oauth = behaviour.has(Quirk::AccessTokenOnly) || behaviour.has(Quirk::TokenByPost);
        let mut body = json!({ if is_oauth { "access_token" } else { "token" }: token });
        if let Some(life) = behaviour.token_life.filter(|_| !behaviour.has(Quirk::NoExpiresIn)) {
            body["expires_in"] = life.into();
        }
        body.to_string().into_response()
    }

    /// The refusal, unless the request may read `repository`. The API's root has an empty one.
    pub(super) fn guard(&self, repository: &str, bearer: bool) -> Option<Response> {
        let Self { behaviour, seen, .. } = self;
        let scope =
            if behaviour.has(Quirk::ScopeIsAws) { "aws".into() } else { format!("repository:{repository}:pull") };
        let token = seen.header("authorization").and_then(|header| header.strip_prefix("Bearer "));
        let login = match token.map(|token| token.split('|').collect::<Vec<_>>()).as_deref() {
            Some(&[secret, given, login]) if given == scope && self.is_live("token", secret) => {
                hex::decode(login).ok().and_then(|login| String::from_utf8(login).ok())
            }
            _ if bearer => None,
            _ => Some(self.basic().unwrap_or_default()),
        };
        let is_public = behaviour.logins.is_none() || repository.starts_with("public/");
        let lists_only =
            |login: &str| behaviour.quirks.iter().any(|quirk| matches!(quirk, Quirk::ListsOnly(own) if *own == login));
        match login {
            Some(login) if lists_only(&login) && !seen.path.ends_with("/tags/list") => {
                return Some(refuse(403, "DENIED"));
            }
            Some(login) if is_public || self.is_login(&login) => return None,
            Some(_) if behaviour.has(Quirk::HidesRepositories) && !repository.is_empty() => {
                return Some(refuse(404, "NAME_UNKNOWN"));
            }
            _ => {}
        }
        let was_authorized = seen.headers.contains_key("authorization");
        if was_authorized && behaviour.has(Quirk::BareForbidden) {
            return Some(refuse(403, "DENIED"));
        }
        if behaviour.has(Quirk::ChallengesOnlyAtRoot) && !repository.is_empty() {
            return Some(refuse(401, "UNAUTHORIZED"));
        }
        let challenge = match bearer && !(was_authorized && behaviour.has(Quirk::BasicAfterAnyAuthorization)) {
            true => self.bearer_challenge(Some(scope).filter(|_| !repository.is_empty())),
            false if behaviour.has(Quirk::UnquotedRealm) => "Basic realm=/".into(),
            false => r#"Basic realm="origin""#.into(),
        };
        let page = || (StatusCode::UNAUTHORIZED, [("content-type", "text/html")], "<h1>401</h1>").into_response();
        let body = if behaviour.has(Quirk::HtmlRefusals) { page() } else { refuse(401, "UNAUTHORIZED") };
        Some(([("www-authenticate", challenge)], body).into_response())
    }

    fn bearer_challenge(&self, scope: Option<String>) -> String {
        let unless = |quirk, text: String| if self.behaviour.has(quirk) { String::new() } else { text };
        let host = if self.realm().starts_with('/') {
            format!("http://{}", self.seen.header("host").unwrap_or_default())
        } else {
            String::new()
        };
        format!(
            r#"{}Bearer realm="{host}{}"{}{}"#,
            if self.behaviour.has(Quirk::NegotiateFirst) { r#"Negotiate, Other note="a, b", "# } else { "" },
            self.realm(),
            unless(Quirk::NoService, r#",service="origin""#.into()),
            unless(Quirk::NoScope, scope.map(|scope| format!(r#",scope="{scope}""#)).unwrap_or_default()),
        )
    }
}
