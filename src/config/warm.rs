//! The settings that say which images the proxy warms by itself.

use serde::{Deserialize, Serialize};

use super::{Mistake, pattern::RepositoryPattern};
use crate::oci::RepositoryId;

/// The `[warm_pods]` table. The proxy watches the cluster's pending pods only if the file has it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct WarmPods {
    /// Left empty, it is every namespace.
    pub namespaces: Vec<String>,
    /// Left empty, it is every repository.
    repositories: Vec<RepositoryPattern>,
}

impl WarmPods {
    pub fn wants(&self, repository: &RepositoryId) -> bool {
        self.repositories.is_empty()
            || self.repositories.iter().any(|own| own.matches(&repository.registry, &repository.name))
    }

    pub(super) fn check(&self) -> Result<(), Mistake> {
        match self.namespaces.iter().position(|name| !is_kubernetes_name(name)) {
            Some(nth) => Err(Mistake::new(
                "warm_pods.namespaces",
                format!("{:?} is not a namespace's name: list each one, or none for all", self.namespaces[nth]),
            )),
            None => Ok(()),
        }
    }
}

/// Whether this can be the name of a namespace or a secret. Such a name becomes part of a URL's path.
pub fn is_kubernetes_name(name: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-.".contains(&byte);
    name.starts_with(|first: char| first.is_ascii_alphanumeric()) && name.len() <= 253 && name.bytes().all(is_allowed)
}
