//! What the agent tells other programs on its host, through its socket.

use std::{path::Path, time::Duration};

use reqwest::{Client, Method};
use serde::{Deserialize, Serialize};

use crate::{
    base::net::trust,
    node::{Doing, Error},
};

pub const STATUS_PATH: &str = "/status";
pub const FINISH_PATH: &str = "/finish";
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct AgentStatus {
    pub unfinished: Vec<UnfinishedLayer>,
    /// The containers that read through the agent's mounts, as their namespaces and their snapshots' keys.
    pub readers: Vec<(String, String)>,
    /// The containers whose mounts were lost, named in the same way.
    pub cut_off: Vec<(String, String)>,
    /// A sentence for each layer whose lazy files were not the verified ones.
    pub wrong: Vec<String>,
    /// How many reads have found no source, and are waiting for one.
    pub stalled_reads: u64,
}

#[derive(Serialize, Deserialize)]
pub struct UnfinishedLayer {
    pub image: String,
    /// Why the last attempt to finish it failed.
    pub trouble: Option<String>,
}

impl AgentStatus {
    pub async fn ask(socket: &Path) -> Result<Self, Error> {
        call(socket, Method::GET, STATUS_PATH).await
    }

    /// A sentence that names an image which cannot be finished just now, and the cause.
    pub fn trouble(&self) -> Option<String> {
        let describe =
            |own: &UnfinishedLayer| Some(format!("{} cannot be finished: {}.", own.image, own.trouble.as_ref()?));
        self.unfinished.iter().find_map(describe)
    }
}

async fn call(socket: &Path, method: Method, path: &str) -> Result<AgentStatus, Error> {
    let answer = async {
        let client = Client::builder().tls_backend_preconfigured(trust::client(Vec::new()).with_no_client_auth());
        let client = client.unix_socket(socket).timeout(PATIENCE).build()?;
        client.request(method, format!("http://localhost{path}")).send().await?.error_for_status()?.bytes().await
    };
    let answer = answer.await.map_err(reqwest::Error::without_url);
    serde_json::from_slice(&answer.doing(format_args!("the agent does not answer on {}", socket.display()))?)
        .doing("the agent's answer cannot be read")
}

/// Has the agent finish every pull at once. Returns when it has, or when an attempt that began after this call has failed.
pub async fn finish_now(socket: &Path) -> Result<AgentStatus, Error> {
    let mut status = call(socket, Method::POST, FINISH_PATH).await?;
    while !status.unfinished.is_empty() && status.trouble().is_none() {
        tokio::time::sleep(Duration::from_millis(100)).await;
        status = AgentStatus::ask(socket).await?;
    }
    Ok(status)
}
