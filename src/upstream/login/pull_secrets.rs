//! Finds the logins for an image in a pod's pull secrets, as the kubelet does. Unlike Docker, it takes `*` in a host's
//! labels, and a path limits an entry to the repositories that start with it.

use std::{cmp::Reverse, collections::HashSet};

use super::docker_config::DockerConfig;
use crate::{
    oci::{RegistryName, RepositoryId},
    upstream::Credential,
};

/// Returns the logins in the order in which to try them. That is the reverse order of their keys, which puts a longer
/// path before a shorter one, and a name before a pattern.
pub fn logins_for(secrets: &[DockerConfig], repository: &RepositoryId) -> Vec<Credential> {
    let (name, mut seen) = (repository.name.to_string(), HashSet::new());
    let all = secrets.iter().flat_map(DockerConfig::logins).map(|(key, login)| (split(key), login));
    let mut found = Vec::from_iter(
        all.filter(|((host, path), _)| name.starts_with(path) && host_matches(host, &repository.registry)),
    );
    found.sort_by_key(|(key, _)| Reverse(*key));
    found.into_iter().map(|(_, login)| login).filter(|login| seen.insert(login.id())).collect()
}

/// Returns a key's host, and its path without the API's version.
fn split(key: &str) -> (&str, &str) {
    let place = key.strip_prefix("https://").or(key.strip_prefix("http://")).unwrap_or(key);
    let (host, path) = place.split_once('/').unwrap_or((place, ""));
    (host, path.strip_prefix("v1/").or(path.strip_prefix("v2/")).unwrap_or(path))
}

fn host_matches(pattern: &str, registry: &RegistryName) -> bool {
    fn parts(host: &str) -> (Vec<&str>, &str) {
        let (name, port) = host.rsplit_once(':').unwrap_or((host, ""));
        (name.split('.').collect(), port)
    }
    let ((patterns, wanted), (labels, port)) = (parts(pattern), parts(registry.as_str()));
    pattern.parse().is_ok_and(|name: RegistryName| name == *registry)
        || ((patterns.len(), wanted) == (labels.len(), port)
            && patterns.iter().zip(labels).all(|(pattern, label)| label_matches(pattern, label)))
}

fn label_matches(pattern: &str, label: &str) -> bool {
    let mut pieces = pattern.split('*');
    let Some(rest) = pieces.next().and_then(|first| label.strip_prefix(first)) else { return false };
    let Some(last) = pieces.next_back() else { return rest.is_empty() };
    pieces.try_fold(rest, |rest, piece| Some(rest.split_once(piece)?.1)).is_some_and(|rest| rest.ends_with(last))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The keys whose logins are found, in their order.
    fn found(keys: &[&str], registry: &str) -> Vec<String> {
        let secret = |key: &&str| json!({ "auths": { *key: { "username": "u", "password": key } } }).to_string();
        let secrets = Vec::from_iter(keys.iter().map(|key| DockerConfig::parse(secret(key).as_bytes()).unwrap()));
        let repository = RepositoryId { registry: registry.parse().unwrap(), name: "team/app".parse().unwrap() };
        logins_for(&secrets, &repository).iter().map(|login| login.secret().into()).collect()
    }

    #[test]
    fn keys_match_and_are_ordered_as_for_the_kubelet() {
        let matching = ["reg.test/team/app", "https://reg.test/v2/team", "http://reg.test/v1/", "r*g.*", "*.test"];
        let others = ["*", "*.reg.test", "reg.test:5000", "*.test:5000", "reg.test/other", "x*.test", "re.test"];
        let keys = Vec::from_iter(others.into_iter().chain(matching.into_iter().rev()));
        assert_eq!(found(&keys, "reg.test"), matching);
        assert_eq!(found(&keys, "reg.test:5000"), ["reg.test:5000", "*.test:5000"]);
        assert_eq!(found(&keys, "a.reg.test"), ["*.reg.test"]);
        assert_eq!(found(&["https://index.docker.io/v1/"], "docker.io").len(), 1);
    }
}
