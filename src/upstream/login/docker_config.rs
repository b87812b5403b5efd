//! Reads the text of a Docker `config.json`, and finds a registry's entry in it, as Docker does.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use serde::{
    Deserialize,
    de::{DeserializeOwned, Error},
};
use serde_json::{Map, Value};

use crate::{oci::RegistryName, upstream::Credential};

pub const DOCKER_HUB: &str = "https://index.docker.io/v1/";

pub struct DockerConfig(AuthFields);

#[derive(Default, Deserialize)]
#[serde(default)]
struct AuthFields {
    auths: BTreeMap<String, AsGo<Auth>>,
    credhelpers: BTreeMap<String, Option<String>>,
    credsstore: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Auth {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
    registrytoken: String,
}

/// A struct that is read as Go reads one: the case of a field's name does not matter, and `null` counts as absent.
struct AsGo<T>(T);

impl<'de, T: DeserializeOwned> Deserialize<'de> for AsGo<T> {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let fields = Option::<Map<String, Value>>::deserialize(from)?.into_iter().flatten();
        let fields = fields.filter(|(_, value)| !value.is_null()).map(|(name, value)| (name.to_lowercase(), value));
        T::deserialize(Value::Object(fields.collect())).map(Self).map_err(D::Error::custom)
    }
}

impl DockerConfig {
    /// The text may be empty, and what follows its first value is ignored. An error gives at most a line number,
    /// because serde's message could quote a secret.
    pub fn parse(text: &[u8]) -> Result<Self, String> {
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        match serde_json::Deserializer::from_slice(text).into_iter().next().unwrap_or(Ok(AsGo(AuthFields::default()))) {
            Ok(AsGo(fields)) => Ok(Self(fields)),
            Err(error) if error.line() == 0 => Err("not a Docker config.json: a value has the wrong type".into()),
            Err(error) => Err(format!("not a Docker config.json, near line {}", error.line())),
        }
    }

    /// The credential helper for a registry. An empty name in `credHelpers` keeps `credsStore` from being asked.
    pub(super) fn helper_for(&self, registry: &RegistryName) -> Option<&str> {
        let name = entry(&self.0.credhelpers, registry).map_or(Some(&*self.0.credsstore), Option::as_deref);
        name.filter(|name| !name.is_empty())
    }

    /// The login that the file itself holds for a registry.
    pub(super) fn login_for(&self, registry: &RegistryName) -> Option<Credential> {
        entry(&self.0.auths, registry)?.0.credential()
    }

    /// Every login that the file itself holds, with its key.
    pub(super) fn logins(&self) -> impl Iterator<Item = (&str, Credential)> {
        self.0.auths.iter().filter_map(|(key, auth)| Some((&**key, auth.0.credential()?)))
    }
}

/// Finds the entry that `docker login` would write, or else another with the registry's host. Docker takes any of those
/// others. We take one that names a repository last, because it may not cover the whole registry.
fn entry<'a, T>(entries: &'a BTreeMap<String, T>, registry: &RegistryName) -> Option<&'a T> {
    let others = entries.iter().filter_map(|(key, entry)| {
        let place = key.split_once("://").map_or(&**key, |(_, rest)| rest);
        let (host, path) = place.split_once('/').unwrap_or((place, ""));
        let names_repository = !matches!(path.trim_end_matches('/'), "" | "v1" | "v2");
        host.parse().is_ok_and(|name: RegistryName| name == *registry).then_some((names_repository, entry))
    });
    let exact = entries.get(if registry.is_docker_hub() { DOCKER_HUB } else { registry.as_str() });
    exact.or_else(|| others.min_by_key(|(names_repository, _)| *names_repository).map(|(_, entry)| entry))
}

impl Auth {
    fn credential(&self) -> Option<Credential> {
        if !self.registrytoken.is_empty() {
            return Some(Credential::registry_token(&self.registrytoken));
        }
        if !self.identitytoken.is_empty() {
            return Some(Credential::identity_token(&self.identitytoken));
        }
        // Go skips the line breaks that `base64` writes, the kubelet needs no padding, and Docker drops trailing NULs.
        let pair = BASE64_STANDARD_NO_PAD.decode(self.auth.replace(['\r', '\n', ' ', '='], "")).ok();
        match pair.and_then(|pair| String::from_utf8(pair).ok()).filter(|pair| pair.contains(':')) {
            Some(pair) => Some(Credential::from_pair(pair.trim_end_matches('\0'))),
            None => (!self.password.is_empty()).then(|| Credential::new(&self.username, &self.password)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_gives_the_login_that_docker_would_use() {
        let (right, stale) = (r#"{"auth":"dTpyaWdodA=="}"#, r#"{"username":"u","password":"stale"}"#);
        for (registry, text, has_login) in [
            ("reg.test", r#"{"auths":{"https://reg.test":STALE,"reg.test":RIGHT}}"#, true),
            ("reg.test", r#"{"auths":{"https://reg.test/team":STALE,"https://reg.test/v2/":RIGHT}}"#, true),
            ("reg.test", r#"{"auths":{"reg.test/team":RIGHT,"reg.test:5000":STALE}}"#, true),
            ("docker.io", r#"{"auths":{"docker.io":STALE,"https://index.docker.io/v1/":RIGHT}}"#, true),
            ("reg.test", r#"{"Auths":{"reg.test":{"Username":"u","PASSWORD":"right","auth":null}}} rest"#, true),
            ("reg.test", r#"{"auths":{"reg.test":{"auth":"dTpy\naWdodA"},"other.test":null}}"#, true),
            ("reg.test", r#"{"auths":{"https://reg.test":STALE,"reg.test":{}}}"#, false),
            ("reg.test", r#"{"auths":{"*.test":STALE}}"#, false),
            ("reg.test", r#"{"auths":null,"credHelpers":null,"credsStore":null}"#, false),
            ("reg.test", "null", false),
            ("reg.test", "\n", false),
        ] {
            let config = DockerConfig::parse(text.replace("RIGHT", right).replace("STALE", stale).as_bytes()).unwrap();
            let login = config.login_for(&registry.parse().unwrap());
            assert_eq!(login.as_ref().map(Credential::pair), has_login.then_some("u:right"), "{text}");
        }
    }

    #[test]
    fn an_error_quotes_nothing() {
        for text in [r#"{"auths":{"reg.test":"hunter2"}}"#, r#"{"auths":hunter2"#, r#""hunter2""#] {
            assert!(DockerConfig::parse(text.as_bytes()).is_err_and(|cause| !cause.contains("hunter2")), "{text}");
        }
    }
}
