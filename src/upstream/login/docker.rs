//! Reads credentials from a Docker `config.json`: from its own entries, or from the credential helpers that it names.

use std::{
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
    LoginSource,
    docker_config::{DOCKER_HUB, DockerConfig},
    renewing::{Issue, Renewing},
};
use crate::{
    oci::RegistryName,
    upstream::{Credential, Error},
};

const PROGRAM_TIMEOUT: Duration = Duration::from_secs(10);
/// A credential helper does not say how long its credential lasts. Google's last an hour.
const ASSUMED_LIFE: Duration = Duration::from_secs(600);

pub async fn read(path: &Path) -> io::Result<DockerConfig> {
    DockerConfig::parse(&tokio::fs::read(path).await?).map_err(io::Error::other)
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

    pub(super) async fn source(&self) -> Result<Option<LoginSource>, Error> {
        let config = read(&self.path).await.map_err(|cause| Error::NoLogin(format!("its Docker config: {cause}")))?;
        let given = config.login_for(&self.registry);
        let Some(helper) = config.helper_for(&self.registry) else { return Ok(given.map(LoginSource::Given)) };
        let issuer = self.issuer(helper);
        // As in Docker, a helper comes first. But a file that was copied from another machine may name one that is not
        // installed here, or that holds nothing.
        Ok(Some(match given {
            Some(given) if !matches!(issuer.current().await, Ok(Some(_))) => LoginSource::Given(given),
            _ => LoginSource::Issued(issuer),
        }))
    }

    fn issuer(&self, name: &str) -> Arc<Renewing> {
        let mut program = self.program.lock();
        program.take_if(|(known, _)| known != name);
        let (_, issuer) = program.get_or_insert_with(|| {
            let server = if self.registry.is_docker_hub() { DOCKER_HUB.into() } else { self.registry.to_string() };
            let file = format!("docker-credential-{}", name.replace('/', "_"));
            (name.into(), Renewing::new(move || ask(file.clone(), server.clone())))
        });
        issuer.clone()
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
