//! Asks whether the proxy is there, as the node's agent would ask once the node has been set up.

use std::time::Duration;

use tokio::{
    net::TcpStream,
    time::{sleep, timeout},
};
use url::Url;

use super::GLANCE_EVERY;
use crate::node::{
    Doing, Error,
    agent::{AGENT_CONFIG, AgentSettings},
    host::{files::Files, way::Way},
};

/// A cluster IP without a pod behind it may refuse a connection, or may let it time out.
const PATIENCE: Duration = Duration::from_secs(3);

pub struct Presence {
    pub way: Way,
    settings: AgentSettings,
}

impl Presence {
    /// `planned` are the node's files with the plan's edits.
    pub fn of(planned: &Files) -> Option<Self> {
        let settings = AgentSettings::read(planned, AGENT_CONFIG).ok()??;
        Some(Self { way: settings.way_to(&settings.registries[0], planned), settings })
    }

    pub async fn check(&self) -> Result<(), Error> {
        let ask = async {
            // The registries' names may lead to the proxy only once the node has been changed.
            if self.settings.by_dns {
                let places = Url::parse(&self.settings.proxy).doing("--proxy")?.socket_addrs(|| None);
                return TcpStream::connect(&*places.doing("its name is unknown")?)
                    .await
                    .map(drop)
                    .doing("cannot connect");
            }
            self.way.leads_to_proxy().await?.then_some(()).ok_or("another program answers there".into())
        };
        let outcome = timeout(PATIENCE, Box::pin(ask)).await.unwrap_or_else(|_| Err("it is silent".into()));
        outcome.doing(format_args!("the proxy does not answer at {}", self.settings.proxy))
    }

    pub async fn wait(&self) {
        while self.check().await.is_err() {
            sleep(GLANCE_EVERY).await;
        }
    }
}
