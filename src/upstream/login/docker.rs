//! Reads credentials from a Docker `config.json`: from its own entries, or from the credential helpers that it names.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
    process::Stdio,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use serde::Deserialize;
use tokio::{io::AsyncWriteExt, process::Command, time::timeout};

use super::{
    Source,
    renewing::{Issue, Renewing},
};
use crate::{
    oci::RegistryName,
    upstream::{Credential, Error},
};

const PROGRAM_TIMEOUT: Duration = Duration::from_secs(10);
/// A credential helper does not say how long its credential lasts. Google's last an hour.
const ASSUMED_LIFE: Duration = Duration::from_secs(600);
const DOCKER_HUB: &str = "https://index.docker.io/v1/";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DockerConfig {
    auths: BTreeMap<String, Auth>,
    cred_helpers: BTreeMap<String, String>,
    creds_store: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Auth {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
}

/// Reads the file. A parse error gives only the line number, because serde's message could quote a secret.
pub async fn read(path: &Path) -> io::Result<DockerConfig> {
    let text = tokio::fs::read_to_string(path).await?;
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| io::Error::other(format!("not a Docker config.json, near line {}", error.line())))
}

pub struct DockerLogin {
    path: PathBuf,
    registry: RegistryName,
    /// The name of the credential helper in use, and its cached credential.
    program: Mutex<Option<(String, Arc<Renewing>)>>,
}

impl DockerLogin {
    pub fn new(path: PathBuf, registry: RegistryName) -> Self {
        Self { path, registry, program: Mutex::default() }
    }

    pub(super) async fn source(&self) -> Result<Option<Source>, Error> {
        let config = read(&self.path).await.map_err(|cause| Error::NoLogin(format!("its Docker config: {cause}")))?;
        // An `auths` entry takes precedence over `credsStore`. Kubernetes secrets and old logins have both, and the
        // store may not be installed on this machine.
        let (helper, given) = (entry(&config.cred_helpers, &self.registry), config.login_for(&self.registry));
        let name = match (helper, given) {
            (Some(helper), _) if !helper.is_empty() => helper,
            (_, Some(credential)) => return Ok(Some(Source::Given(credential))),
            (None, None) if !config.creds_store.is_empty() => &config.creds_store,
            _ => return Ok(None),
        };
        let mut program = self.program.lock();
        program.take_if(|(known, _)| known != name);
        let (_, issuer) = program.get_or_insert_with(|| {
            let server = if self.registry.is_docker_hub() { DOCKER_HUB.into() } else { self.registry.to_string() };
            let file = format!("docker-credential-{}", name.replace('/', "_"));
            (name.clone(), Renewing::new(move || ask(file.clone(), server.clone())))
        });
        Ok(Some(Source::Issued(issuer.clone())))
    }
}

impl DockerConfig {
    /// Returns the login that the file itself holds for a registry. No credential helper is run.
    pub fn login_for(&self, registry: &RegistryName) -> Option<Credential> {
        entry(&self.auths, registry)?.credential()
    }
}

/// Finds a registry's entry. Keys are hosts or URLs. A host with a repository path is podman's form, and is skipped
/// because it does not cover the whole registry.
fn entry<'a, T>(entries: &'a BTreeMap<String, T>, registry: &RegistryName) -> Option<&'a T> {
    let is_ours = |key: &str| {
        let host = key.split_once("://").map_or(key, |(_, rest)| rest.split('/').next().unwrap_or(rest));
        host.trim_end_matches('/').parse().is_ok_and(|name: RegistryName| name == *registry)
    };
    entries.iter().find(|(key, _)| is_ours(key)).map(|(_, entry)| entry)
}

impl Auth {
    fn credential(&self) -> Option<Credential> {
        if !self.identitytoken.is_empty() {
            return Some(Credential::identity_token(&self.identitytoken));
        }
        Credential::from_base64(&self.auth)
            .or_else(|| (!self.password.is_empty()).then(|| Credential::new(&self.username, &self.password)))
    }
}

/// Runs a credential helper. Its output never appears in an error, since it may hold the secret.
async fn ask(program: String, server: String) -> Issue {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Given {
        username: String,
        secret: String,
    }
    let failed = |cause: &dyn std::fmt::Display| Error::NoLogin(format!("{program:?} failed: {cause}"));
    let run = async {
        let mut command = Command::new(&program);
        command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true);
        let mut child = command.spawn()?;
        if let Some(mut input) = child.stdin.take() {
            let _ = input.write_all(server.as_bytes()).await;
        }
        child.wait_with_output().await
    };
    let output = timeout(PROGRAM_TIMEOUT, run)
        .await
        .map_err(|_| failed(&"no answer in 10 s"))?
        .map_err(|cause| failed(&cause))?;
    match serde_json::from_slice::<Given>(&output.stdout) {
        Ok(given) if output.status.success() => {
            Ok(((!given.secret.is_empty()).then(|| Credential::new(&given.username, &given.secret)), ASSUMED_LIFE))
        }
        _ if output.stdout.starts_with(b"credentials not found") => Ok((None, ASSUMED_LIFE)),
        _ => Err(failed(&format_args!("it gave no credential, and ended with {}", output.status))),
    }
}
