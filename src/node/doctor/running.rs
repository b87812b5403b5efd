//! The checks that need a running host: whether its daemons have loaded their current settings, and whether its lazy
//! layers are still served.

use std::{os::unix::net::UnixStream, path::Path};

use super::{Findings, Severity};
use crate::{
    node::{
        Error, SNAPSHOTTER_CONFIG, SNAPSHOTTER_SOCKET, containerd::config_files, host::Host, inventory::Inventory,
        mounts::Mounts, plan::ca_path, runtime::Runtime, services::Service, units,
    },
    oci::ImageName,
};

pub async fn check(host: &Host, image: Option<&ImageName>, findings: &mut Findings) {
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
    let snapshotter = [units::files_of(&host.files, Service::Snapshotter), vec![SNAPSHOTTER_CONFIG.into(), ca_path()]];
    let settings = [
        (Service::Snapshotter, snapshotter.concat()),
        (Service::Containerd, config_files(&host.files).unwrap_or_default()),
        (Service::Kubelet, Vec::new()),
    ];
    let is_due = |(service, paths): &&(Service, Vec<String>)| {
        service.is_due()
            || service.process().is_some_and(|process| paths.iter().any(|path| process.predates(Path::new(path))))
    };
    let due = Vec::from_iter(settings.iter().filter(is_due).map(|(service, _)| service.unit())).join(", ");
    if !due.is_empty() {
        let drain = Mounts::read().is_ok_and(|mounts| mounts.lazy_roots().next().is_some());
        let fix = if drain { "Drain the node, since lazy containers are running, and restart" } else { "Restart" };
        let message = format!("The settings of {due} have changed, and take effect only after a restart.");
        findings.add(Severity::Unknown, "restart-due", message, format!("{fix} {due}."));
    }
}

async fn check_snapshots(host: &Host, wanted: Option<&ImageName>, findings: &mut Findings) -> Result<(), Error> {
    let cut_off = host.state().cut_off_containers(&Mounts::read()?);
    for runtime in Runtime::connect(host.containerd_socket()).await?.in_each_namespace().await? {
        let inventory = Inventory::take(&runtime).await?;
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
                "For pods, the agent repairs this within a minute. \
                 Otherwise remove those images and their containers, and pull them again.",
            );
        }
        let containers = inventory.containers.iter().filter(|container| cut_off.contains(&container.id));
        let names = Vec::from_iter(containers.map(|container| format!("{:?}", container.title()))).join(", ");
        if !names.is_empty() {
            findings.add(
                if wanted.is_none() { Severity::Problem } else { Severity::Warning },
                "cut-off-containers",
                format!("{names} still run, but have lost their lazy layers in a restart of the snapshotter."),
                "Delete those pods. Their reads fail, except for data that is already in memory.",
            );
        }
    }
    Ok(())
}
