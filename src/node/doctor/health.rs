//! Runs `doctor`'s checks of an agent's node, and shows the result in the metrics, the log, a label on the node and a report
//! to the proxy. The node's condition and that report also name its unfinished images.

use std::{collections::BTreeSet, path::Path, time::Duration};

use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use super::{Severity, check};
use crate::{
    node::{
        Error,
        agent::{AGENT_METRICS, Agent, Rounds},
        containerd::Runtime,
        host::kubernetes::{HEALTH, OwnNode},
    },
    soci::NodeStatus,
    telemetry::metrics::host_name,
};

/// A healthy node is checked less often, since each check sends requests to the proxy.
const CHECK_WELL_EVERY: Duration = Duration::from_secs(30);
const CHECK_ILL_EVERY: Duration = Duration::from_secs(5);
/// The label is set again after this long, in case the Node object was replaced by one without it.
const LABEL_AGAIN_AFTER: Duration = Duration::from_secs(3600);
const LOOK_EVERY: Duration = Duration::from_secs(1);
const FAREWELL_PATIENCE: Duration = Duration::from_secs(1);
/// At a boot the agent starts first, and containerd's config may not be ours again until containerd starts.
const CONTAINERD_PATIENCE: Duration = Duration::from_secs(30);
const WELL: &str = "ok";
const STOPPED: &str = "agent-stopped";
const LEAVING: &str = "leaving";

pub struct HealthWatch<'a> {
    agent: &'a Agent,
    status: Mutex<NodeStatus>,
}

impl<'a> HealthWatch<'a> {
    pub fn new(agent: &'a Agent) -> Self {
        let status =
            NodeStatus { name: host_name(), version: env!("CARGO_PKG_VERSION").into(), ..NodeStatus::default() };
        Self { agent, status: status.into() }
    }

    /// This never returns.
    pub async fn run(&self) {
        tokio::join!(Box::pin(self.check_node()), Box::pin(self.show_unfinished()));
    }

    /// Keeps the node's condition, and the proxy's list, up to date with the images that still need the proxy.
    async fn show_unfinished(&self) {
        let (mut rounds, mut shown) = (Rounds::new("set the node's condition", CHECK_ILL_EVERY), None::<(_, Instant)>);
        loop {
            let images = self.agent.unfinished();
            if !shown.as_ref().is_some_and(|(own, at)| *own == images && at.elapsed() < LABEL_AGAIN_AFTER) {
                let status = Some(self.status.lock().clone()).filter(|status| !status.health.is_empty());
                let set = async {
                    let Some(node) = OwnNode::as_kubelet().await? else { return Ok(()) };
                    node.set_needed(&images).await
                };
                // A report that fails is repeated with the next check.
                let (outcome, _) = tokio::join!(set, OptionFuture::from(status.map(|own| self.agent.report(own))));
                shown = rounds.is_done(outcome).await.then(|| (images, Instant::now()));
            }
            sleep(LOOK_EVERY).await;
        }
    }

    async fn check_node(&self) {
        let (mut labelled, settings) = (None::<(&str, Instant)>, &*self.agent.settings);
        let [mut labelling, mut reporting] =
            ["label the node", "report to the proxy"].map(|name| Rounds::new(name, Duration::ZERO));
        // The setup is being undone, so what a check would miss is gone on purpose.
        if settings.leaving {
            self.status.lock().health = LEAVING.into();
            labelling.is_done(label(LEAVING, None).await).await;
            return;
        }
        let containerd_starts = async {
            while Runtime::connect(&settings.containerd).await.is_err() {
                sleep(Duration::from_millis(100)).await;
            }
        };
        let _ = timeout(CONTAINERD_PATIENCE, Box::pin(containerd_starts)).await;
        loop {
            let findings = Box::pin(check(&settings.registries[0], None, Path::new("/"), Some(settings))).await;
            let worst = findings.first().filter(|finding| finding.severity != Severity::Warning);
            let (code, detail) =
                (worst.map_or(WELL, |worst| worst.code), worst.map(|worst| format!("{} {}", worst.message, worst.fix)));
            let codes = BTreeSet::from_iter(findings.iter().map(|finding| finding.code));
            AGENT_METRICS.show_health(worst.is_none(), codes.iter().copied());
            let findings = codes.into_iter().take(NodeStatus::MOST).map(String::from).collect();
            let status = NodeStatus { health: code.into(), findings, ..self.status.lock().clone() };
            if std::mem::replace(&mut *self.status.lock(), status.clone()).health != code {
                match &detail {
                    Some(detail) => warn!(code, "{detail}"),
                    None => info!("the node is ready to start images lazily"),
                }
            }
            let mut is_done = reporting.is_done(self.agent.report(status).await).await;
            if !labelled.is_some_and(|(own, at)| own == code && at.elapsed() < LABEL_AGAIN_AFTER) {
                labelled =
                    labelling.is_done(label(code, detail.as_deref()).await).await.then(|| (code, Instant::now()));
                is_done &= labelled.is_some();
            }
            sleep(if code == WELL && is_done { CHECK_WELL_EVERY } else { CHECK_ILL_EVERY }).await;
        }
    }

    pub async fn say_stopped(&self) {
        let status = NodeStatus { health: STOPPED.into(), ..self.status.lock().clone() };
        let _ =
            timeout(FAREWELL_PATIENCE, async { tokio::join!(self.agent.report(status), label(STOPPED, None)) }).await;
    }
}

async fn label(code: &str, detail: Option<&str>) -> Result<(), Error> {
    let Some(node) = OwnNode::as_kubelet().await? else { return Ok(()) };
    node.set(HEALTH, code, detail).await
}
