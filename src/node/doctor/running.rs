//! The checks that need a running host: whether its daemons have loaded their current settings, and whether its lazy
//! layers are still served.

use std::{collections::BTreeSet, os::unix::net::UnixStream, path::Path};

use super::{Findings, Severity};
use crate::{
    node::{
        Error,
        agent::{AgentSettings, AgentStatus},
        containerd::{
            Runtime,
            inventory::{Inventory, user_of},
        },
        host::{
            Host, SOCI,
            configs::config_files,
            layout::{CA_FILE, SNAPSHOTTER_CONFIG, SNAPSHOTTER_SOCKET},
            mounts::Mounts,
            services::Service,
            unit::unit_files,
        },
    },
    oci::ImageName,
};

/// What is wrong with the node's other images and containers is only a warning `for_image`.
pub async fn check_agent(host: &Host, settings: &AgentSettings, for_image: bool, findings: &mut Findings) {
    let status = match AgentStatus::ask(&settings.socket()).await {
        Ok(status) => status,
        Err(error) => {
            return findings.problem(
                "agent-stopped",
                error,
                format!("Start {}, or run this as root.", Service::Agent.unit()),
            );
        }
    };
    check_restarts(host, findings);
    let severity = if for_image { Severity::Warning } else { Severity::Problem };
    if !status.wrong.is_empty() {
        let fix =
            "Restart the pods that use the image, and please report this. The finding goes when the image is removed.";
        findings.add(
            severity,
            "wrong-bytes",
            format!("Containers that started lazily may have read wrong files. {}", status.wrong.join(" ")),
            fix,
        );
    }
    if !status.cut_off.is_empty() {
        let mut names = BTreeSet::new();
        for (namespace, key) in &status.cut_off {
            let containers =
                async { Runtime::connect(host.containerd_socket()).await?.in_namespace(namespace).containers().await };
            names.insert(format!("{:?}", user_of(key, &containers.await.unwrap_or_default())));
        }
        let message = format!(
            "{} still run, but have lost their lazy layers while the agent was stopped.",
            Vec::from_iter(names).join(", ")
        );
        findings.add(
            severity,
            "cut-off-containers",
            message,
            "Delete those pods. Their reads fail, except for data that is already in memory.",
        );
    }
    if status.stalled_reads > 0 {
        let message = format!("{} reads have found no source, and wait for one.", status.stalled_reads);
        findings.add(
            severity,
            "stalled-reads",
            message,
            "Bring the proxy or the registry back. The agent's log names the images.",
        );
    }
    if let Some(trouble) = status.trouble() {
        findings.warning(
            "unfinished",
            trouble,
            "The agent keeps trying. Until then, the image needs the proxy or its registry.",
        );
    }
}

pub async fn check_stock(host: &Host, image: Option<&ImageName>, findings: &mut Findings) {
    if UnixStream::connect(SNAPSHOTTER_SOCKET).is_err() {
        let fix = format!("Start {}.", Service::Snapshotter.unit());
        return findings.problem("snapshotter-stopped", "The snapshotter does not answer on its socket.", fix);
    }
    check_restarts(host, findings);
    if let Err(error) = check_snapshots(host, image, findings).await {
        let message = format!("The lazy layers could not be checked: {error}.");
        findings.add(
            Severity::Unknown,
            "snapshots-unread",
            message,
            "See the journals of containerd and the snapshotter.",
        );
    }
}

/// Reports daemons that started before their settings last changed. The other checks read only the files, so they would
/// miss this.
fn check_restarts(host: &Host, findings: &mut Findings) {
    let snapshotter =
        [unit_files(&host.files, Service::Snapshotter.unit()), vec![SNAPSHOTTER_CONFIG.into(), CA_FILE.into()]];
    let settings = [
        (Service::Snapshotter, snapshotter.concat()),
        (Service::Containerd, config_files(&host.files).unwrap_or_default()),
        (Service::Kubelet, Vec::new()),
    ];
    let is_due = |(service, paths): &&(Service, Vec<String>)| {
        service.is_due()
            || service.process().is_some_and(|process| paths.iter().any(|path| process.predates(Path::new(path))))
    };
    let is_used = |(service, _): &&(Service, _)| *service != Service::Snapshotter || host.cri_snapshotter() == SOCI;
    let due =
        Vec::from_iter(settings.iter().filter(is_used).filter(is_due).map(|(service, _)| service.unit())).join(", ");
    if !due.is_empty() {
        let drain = Mounts::read().is_ok_and(|mounts| mounts.lazy_roots().next().is_some());
        let fix = if drain { "Drain the node, since lazy containers are running, and restart" } else { "Restart" };
        let message = format!("The settings of {due} have changed, and take effect only after a restart.");
        findings.add(Severity::Unknown, "restart-due", message, format!("{fix} {due}."));
    }
}

async fn check_snapshots(host: &Host, wanted: Option<&ImageName>, findings: &mut Findings) -> Result<(), Error> {
    for runtime in Runtime::connect(host.containerd_socket()).await?.in_each_namespace().await? {
        let inventory = Inventory::take(&runtime, SOCI).await?;
        let broken = Vec::from_iter(inventory.images.iter().filter(|image| inventory.is_broken(image)));
        if !broken.is_empty() {
            let is_wanted = wanted
                .is_none_or(|wanted| broken.iter().flat_map(|image| image.references()).any(|own| own == *wanted));
            let names = Vec::from_iter(broken.iter().map(|image| image.title())).join(", ");
            findings.add(
                if is_wanted { Severity::Problem } else { Severity::Warning },
                "dead-snapshots",
                format!(
                    "No container can start from {names} in the namespace {:?}: \
                     their lazy layers were not mounted again after a restart.",
                    runtime.namespace()
                ),
                "Remove those images and their containers, and pull them again.",
            );
        }
    }
    Ok(())
}
