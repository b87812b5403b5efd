//! Checks that the agent's requests for a registry reach the proxy.

use super::Findings;
use crate::{
    node::{
        agent::AgentSettings,
        host::{
            Host,
            way::{Way, is_exposed},
        },
    },
    oci::RegistryName,
};

const APPLY: &str = "Run `soci-proxy node-config --apply` with this --registry.";

pub async fn way(
    host: &Host,
    settings: &AgentSettings,
    registry: &RegistryName,
    findings: &mut Findings,
) -> Option<Way> {
    if settings.leaving {
        findings.problem("leaving", "This node's setup is being removed, so the agent begins no lazy pull.", APPLY);
        return None;
    } else if !settings.serves(registry) {
        findings.problem("not-proxied", format!("The agent is not set up for {registry}."), APPLY);
        return None;
    }
    if settings.proxy.parse().is_ok_and(|proxy| is_exposed(&proxy)) {
        findings.plain_http();
    }
    let way = settings.way_to(registry, &host.files);
    match way.leads_to_proxy().await {
        Ok(true) => return Some(way),
        Ok(false) => findings.problem(
            "not-proxied",
            format!("What answers at {} is not the proxy.", way.url),
            "Correct its address.",
        ),
        Err(error) => findings.unreachable("The agent", &way, &error, "Give node-config its CA with --ca-cert."),
    }
    None
}
