//! Checks whether an image would start lazily on this node. It reads the node's files to learn where containerd and the
//! snapshotter would send their requests, and then sends the same requests itself.

mod containerd;
mod image;
mod running;
mod snapshotter;
mod way;

use std::{fmt, path::Path};

use serde::Serialize;

use super::host::Host;
use crate::{
    oci::{ImageName, RegistryName},
    upstream::{self, Credential},
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Severity {
    /// The image would not start lazily through the proxy.
    Problem,
    /// Something could not be checked.
    Unknown,
    Warning,
}

#[derive(Serialize)]
pub(super) struct Finding {
    pub severity: Severity,
    /// A stable identifier that scripts can match.
    pub code: &'static str,
    pub message: String,
    pub fix: String,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn add(&mut self, severity: Severity, code: &'static str, message: impl ToString, fix: impl ToString) {
        self.0.push(Finding { severity, code, message: message.to_string(), fix: fix.to_string() });
    }

    fn problem(&mut self, code: &'static str, message: impl ToString, fix: impl ToString) {
        self.add(Severity::Problem, code, message, fix);
    }

    fn warning(&mut self, code: &'static str, message: impl ToString, fix: impl ToString) {
        self.add(Severity::Warning, code, message, fix);
    }
}

#[derive(Serialize)]
pub struct Report {
    image: String,
    /// Whether the image would start lazily, or `None` if the checks could not tell.
    pub lazy: Option<bool>,
    findings: Vec<Finding>,
}

/// Returns the findings, worst first. With no image, only the node is checked.
pub(super) async fn check(
    registry: &RegistryName,
    image: Option<(&ImageName, Option<&str>)>,
    root: &Path,
) -> Vec<Finding> {
    let mut findings = Findings::default();
    match Host::read(root) {
        Err(error) => findings.add(Severity::Unknown, "unreadable", error, "Repair that file, or run this as root."),
        Ok(host) => {
            let mirror = containerd::check(&host, registry, &mut findings);
            let way = snapshotter::way(&host, registry, mirror.is_some(), &mut findings).await;
            if way.as_ref().is_some_and(|way| way.proxy.is_some()) || mirror.is_some() {
                containerd::check_mirror(&host, registry, mirror, &mut findings).await;
            }
            let is_v2 = match image {
                Some((image, login)) => image::check(&host, image, way, login, &mut findings).await,
                None => false,
            };
            snapshotter::check(&host, is_v2, &mut findings);
            if host.files.is_this_host() {
                running::check(&host, image.map(|(image, _)| image), &mut findings).await;
            }
        }
    }
    let Findings(mut findings) = findings;
    findings.sort_by_key(|finding| finding.severity);
    findings
}

/// Whether the snapshotter's requests for this registry would reach the proxy.
pub(super) async fn reaches_proxy(registry: &RegistryName) -> bool {
    let Ok(host) = Host::read(Path::new("/")) else { return false };
    snapshotter::way(&host, registry, false, &mut Findings::default()).await.is_some()
}

/// Asks the proxy for an image as the snapshotter would if it had only the node's own credentials, and returns those
/// credentials. Returns `None` if the proxy does not answer.
pub(super) async fn ask_as_node(host: &Host, image: &ImageName) -> Option<Result<Option<Credential>, upstream::Error>> {
    let way = snapshotter::way(host, &image.registry, false, &mut Findings::default()).await?;
    Some(async { image::fetch_as_node(host, image, &way).await?.0.own_credential().await }.await)
}

pub async fn examine(image: &ImageName, login: Option<&str>, root: &Path) -> Report {
    let findings = check(&image.registry, Some((image, login)), root).await;
    let lazy = match findings.first().map(|finding| finding.severity) {
        Some(Severity::Problem) => Some(false),
        Some(Severity::Unknown) => None,
        _ => Some(true),
    };
    Report { image: image.to_string(), lazy, findings }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = self.lazy.map_or("may or may not", |lazy| if lazy { "would" } else { "would not" });
        write!(f, "{} {verdict} start lazily through the proxy.", self.image)?;
        self.findings.iter().try_for_each(|Finding { severity, code, message, fix }| {
            let label = ["Problem", "Unknown", "Warning"][*severity as usize];
            write!(f, "\n\n{label} ({code}): {message}\n  {fix}")
        })
    }
}
