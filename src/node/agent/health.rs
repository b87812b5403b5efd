//! Runs `doctor`'s checks of the node, and shows the result in the metrics, the log and a label on the node.

use std::{collections::BTreeSet, path::Path, time::Duration};

use tokio::time::Instant;
use tracing::{info, warn};

use super::{Agent, Duty};
use crate::node::{
    Error,
    doctor::{self, Severity},
    kubernetes::{HEALTH, OwnNode},
};

/// A healthy node is checked less often, since each check sends requests to the proxy.
const CHECK_WELL_EVERY: Duration = Duration::from_secs(30);
/// The label is set again after this long, in case the Node object was replaced by one without it.
const LABEL_AGAIN_AFTER: Duration = Duration::from_secs(3600);
const WELL: &str = "ok";
pub const STOPPED: &str = "agent-stopped";

#[derive(Default)]
pub struct Health {
    checked: Option<(&'static str, Instant)>,
    labelled: Option<(&'static str, Instant)>,
}

impl Duty for Health {
    const NAME: &str = "label the node";
    const EVERY: Duration = Duration::from_secs(5);
    const RETRY: Duration = Duration::from_secs(10);

    async fn round(&mut self, agent: &Agent) -> Result<(), Error> {
        let is_labelled = |code| self.labelled.is_some_and(|(own, at)| own == code && at.elapsed() < LABEL_AGAIN_AFTER);
        if self.checked.is_some_and(|(code, at)| code == WELL && at.elapsed() < CHECK_WELL_EVERY) && is_labelled(WELL) {
            return Ok(());
        }
        let findings = doctor::check(&agent.registry, None, Path::new("/")).await;
        let worst = findings.first().filter(|finding| finding.severity != Severity::Warning);
        let (code, detail) =
            (worst.map_or(WELL, |worst| worst.code), worst.map(|worst| format!("{} {}", worst.message, worst.fix)));
        agent.metrics.show_health(worst.is_none(), findings.iter().map(|finding| finding.code));
        {
            let codes = BTreeSet::from_iter(findings.iter().map(|finding| finding.code));
            let mut status = agent.status.lock();
            (status.health, status.findings) = (code.into(), codes.into_iter().take(32).map(String::from).collect());
        }
        if self.checked.is_none_or(|(earlier, _)| earlier != code) {
            match &detail {
                Some(detail) => warn!(code, "{detail}"),
                None => info!("the node is ready to start images lazily"),
            }
        }
        let is_due = !is_labelled(code);
        self.checked = Some((code, Instant::now()));
        if is_due {
            label(code, detail.as_deref()).await?;
            self.labelled = self.checked;
        }
        Ok(())
    }
}

pub async fn say_stopped() -> Result<(), Error> {
    label(STOPPED, None).await
}

async fn label(code: &str, detail: Option<&str>) -> Result<(), Error> {
    let Some(node) = OwnNode::as_kubelet().await? else { return Ok(()) };
    node.set(HEALTH, code, detail).await
}
