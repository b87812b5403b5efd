//! Checks whether an image would start lazily on this node. It reads the node's files to learn where containerd and the
//! snapshotter would send their requests, and then sends the same requests itself.

mod agent;
mod containerd;
mod health;
mod image;
mod running;
mod stock;

use std::{fmt, path::Path};

use serde::Serialize;

pub use self::health::HealthWatch;
use super::{
    agent::AgentSettings,
    host::{Host, layout::AGENT_CONFIG, way::Way},
};
use crate::{
    oci::{ImageName, RegistryName},
    upstream,
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Severity {
    /// The image would not start lazily through the proxy.
    Problem,
    /// Something could not be checked.
    Unknown,
    Warning,
}

#[derive(Serialize)]
struct NodeFinding {
    pub severity: Severity,
    /// A stable identifier that scripts can match.
    pub code: &'static str,
    pub message: String,
    pub fix: String,
}

#[derive(Default)]
struct Findings(Vec<NodeFinding>);

impl Findings {
    fn add(&mut self, severity: Severity, code: &'static str, message: impl ToString, fix: impl ToString) {
        self.0.push(NodeFinding { severity, code, message: message.to_string(), fix: fix.to_string() });
    }

    fn problem(&mut self, code: &'static str, message: impl ToString, fix: impl ToString) {
        self.add(Severity::Problem, code, message, fix);
    }

    fn warning(&mut self, code: &'static str, message: impl ToString, fix: impl ToString) {
        self.add(Severity::Warning, code, message, fix);
    }

    fn plain_http(&mut self) {
        self.warning(
            "plain-http",
            "Any pull credentials reach the proxy in clear.",
            "Give the proxy TLS, and name it with https://.",
        );
    }

    /// Adds a finding for a failed connection. `trust` is the advice on how to make `program` trust a certificate.
    fn unreachable(&mut self, program: &str, way: &Way, error: &upstream::Error, trust: &str) {
        // A proxy's URL may hold a password.
        let place = way.proxy.as_ref().map_or(&*way.url, |proxy| proxy.rsplit('@').next().unwrap_or_default());
        if error.to_string().contains("certificate") {
            self.problem(
                "untrusted-certificate",
                format!("{program} would refuse the certificate of {place}: {error}"),
                trust,
            );
        } else {
            self.problem(
                "unreachable",
                format!("{program} cannot reach {place}: {error}"),
                "Start the proxy, or correct its address.",
            );
        }
    }
}

#[derive(Serialize)]
pub struct Diagnosis {
    image: String,
    /// Whether the image would start lazily, or `None` if the checks could not tell.
    pub lazy: Option<bool>,
    findings: Vec<NodeFinding>,
}

/// Returns the findings, worst first. With no image, only the node is checked. `agent` stands for the host's own settings.
async fn check(
    registry: &RegistryName,
    image: Option<(&ImageName, Option<&str>)>,
    root: &Path,
    agent: Option<&AgentSettings>,
) -> Vec<NodeFinding> {
    let mut findings = Findings::default();
    let read = Host::read(root).and_then(|host| {
        let agent =
            agent.cloned().map_or_else(|| AgentSettings::read(&host.files, AGENT_CONFIG), |own| Ok(Some(own)))?;
        Ok((host, agent))
    });
    match read {
        Err(error) => findings.add(Severity::Unknown, "unreadable", error, "Repair that file, or run this as root."),
        Ok((host, Some(settings))) => {
            let mirror = containerd::check(&host, registry, &mut findings);
            containerd::check_mirror(&host, registry, mirror, Some(&settings), &mut findings).await;
            let way = agent::way(&host, &settings, registry, &mut findings).await;
            if let Some((image, login)) = image {
                image::check(&host, image, way, login, &mut findings).await;
            }
            if host.files.is_this_host() {
                running::check_agent(&host, &settings, image.is_some(), &mut findings).await;
            }
        }
        Ok((host, None)) => {
            let mirror = containerd::check(&host, registry, &mut findings);
            let way = stock::way(&host, registry, mirror.is_some(), &mut findings).await;
            if way.as_ref().is_some_and(|way| way.proxy.is_some()) || mirror.is_some() {
                containerd::check_mirror(&host, registry, mirror, None, &mut findings).await;
            }
            let is_v2 = match image {
                Some((image, login)) => image::check(&host, image, way, login, &mut findings).await,
                None => false,
            };
            stock::check(&host, is_v2, &mut findings);
            if host.files.is_this_host() {
                running::check_stock(&host, image.map(|(image, _)| image), &mut findings).await;
            }
        }
    }
    let Findings(mut findings) = findings;
    findings.sort_by_key(|finding| finding.severity);
    findings
}

pub async fn examine(image: &ImageName, login: Option<&str>, root: &Path) -> Diagnosis {
    let findings = check(&image.registry, Some((image, login)), root, None).await;
    let lazy = match findings.first().map(|finding| finding.severity) {
        Some(Severity::Problem) => Some(false),
        Some(Severity::Unknown) => None,
        _ => Some(true),
    };
    Diagnosis { image: image.to_string(), lazy, findings }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = self.lazy.map_or("may or may not", |lazy| if lazy { "would" } else { "would not" });
        write!(f, "{} {verdict} start lazily through the proxy.", self.image)?;
        self.findings.iter().try_for_each(|NodeFinding { severity, code, message, fix }| {
            let label = ["Problem", "Unknown", "Warning"][*severity as usize];
            write!(f, "\n\n{label} ({code}): {message}\n  {fix}")
        })
    }
}
