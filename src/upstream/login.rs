//! Finds the proxy's own credentials for an upstream. It looks in the upstream's config entry first, then in a Docker
//! config, and then asks AWS.

mod docker;
pub(super) mod docker_config;
mod ecr;
pub(super) mod pull_secrets;
mod renewing;

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

use self::{docker::DockerLogin, renewing::Renewing};
use super::{Credential, Error};
use crate::{
    config::{EcrHost, Secret, UpstreamConfig},
    oci::RegistryName,
};

/// The ECR passwords that are shared by all registries that match one config entry.
pub struct Logins(Mutex<HashMap<EcrHost, Arc<Renewing>>>);

impl Logins {
    /// Fails if a configured secret or Docker config cannot be read.
    pub async fn new(config: &UpstreamConfig) -> Result<Self, String> {
        for (key, secret) in [("password", &config.password), ("identity_token", &config.identity_token)] {
            if let Some(secret) = secret {
                secret.read().await.map_err(|cause| format!("{key}: {cause}"))?;
            }
        }
        if let Some(path) = &config.docker_config {
            docker::read(path).await.map_err(|cause| format!("{}: {cause}", path.display()))?;
        }
        Ok(Self(Mutex::default()))
    }

    pub fn for_registry(&self, config: &Arc<UpstreamConfig>, name: &RegistryName) -> Login {
        let ecr = config.ecr(name).map(|host| {
            let mut regions = self.0.lock();
            regions.retain(|_, region| Arc::strong_count(region) > 1);
            regions.entry(host.clone()).or_insert_with(|| ecr::passwords(name, host, config.clone())).clone()
        });
        let docker = config.docker_config.clone().map(|path| DockerLogin::new(path, name.clone()));
        Login { config: config.clone(), docker, ecr }
    }
}

pub struct Login {
    config: Arc<UpstreamConfig>,
    docker: Option<DockerLogin>,
    ecr: Option<Arc<Renewing>>,
}

/// Either a credential that was read from the configuration, or an issuer that must be asked for one.
enum LoginSource {
    Given(Credential),
    Issued(Arc<Renewing>),
}

impl Login {
    pub async fn current(&self) -> Result<Option<Credential>, Error> {
        for source in self.sources().await? {
            let credential = match source {
                LoginSource::Given(credential) => Some(credential),
                LoginSource::Issued(issuer) => issuer.current().await?,
            };
            if credential.is_some() {
                return Ok(credential);
            }
        }
        Ok(None)
    }

    /// Returns a newer credential than the `refused` one, if one is available.
    pub async fn other_than(&self, refused: Option<Credential>) -> Option<Credential> {
        for source in self.sources().await.ok()? {
            if let LoginSource::Issued(issuer) = source {
                issuer.refused(refused.as_ref()).await;
            }
        }
        self.current().await.ok()?.filter(|current| Some(current) != refused.as_ref())
    }

    async fn sources(&self) -> Result<Vec<LoginSource>, Error> {
        let read = async |secret: &Secret| {
            secret.read().await.map_err(|cause| Error::NoLogin(format!("its secret's file cannot be read: {cause}")))
        };
        let UpstreamConfig { username, password, identity_token, .. } = &*self.config;
        let first = match (username.as_ref().zip(password.as_ref()), identity_token, &self.docker) {
            (Some((user, password)), ..) => Some(LoginSource::Given(Credential::new(user, &read(password).await?))),
            (_, Some(token), _) => Some(LoginSource::Given(Credential::identity_token(&read(token).await?))),
            (.., Some(docker)) => docker.source().await?,
            _ => None,
        };
        Ok(first.into_iter().chain(self.ecr.clone().map(LoginSource::Issued)).collect())
    }
}
