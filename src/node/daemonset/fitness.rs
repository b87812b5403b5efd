//! Checks whether the DaemonSet knows how to set up this node. Nothing is written here.

use std::path::Path;

use k8s_openapi::api::core::v1::Node;

use super::{NodeStanding, STOCK};
use crate::node::{
    config::{Plan, STOCK_STAYS, is_stock_set_up, prepare},
    host::{
        AGENT, Host, OVERLAY, SOCI,
        files::Files,
        layout::CONTAINERD_CONFIG,
        services::{Service, has_systemd},
    },
};

pub fn check(plan: &Plan, node: &Node) -> Result<(), NodeStanding> {
    let unknown =
        |cause: String| Err(NodeStanding("unknown-runtime", Some(format!("The node was left untouched: {cause}."))));
    let about = node.status.clone().and_then(|status| status.node_info).unwrap_or_default();
    let runtime = &about.container_runtime_version;
    if !runtime.starts_with("containerd://") {
        return unknown(format!("its runtime is {runtime:?}, not containerd"));
    } else if about.os_image.contains("Bottlerocket") {
        return unknown("Bottlerocket takes its settings only from user data".into());
    } else if !has_systemd() || !Service::Containerd.is_active() || !Service::Kubelet.is_active() {
        return unknown("systemd does not run containerd.service and kubelet.service there".into());
    }
    let containerd = Service::Containerd.process();
    let config = containerd.as_ref().and_then(|process| process.flag("--config").or(process.flag("-c")));
    if let Some(other) = config.filter(|path| *path != CONTAINERD_CONFIG) {
        return unknown(format!("its containerd reads {other:?}, not {CONTAINERD_CONFIG}"));
    }

    let unreadable = |cause| NodeStanding("unreadable-config", Some(format!("The node was left untouched: {cause}")));
    let host = Host::read(Path::new("/")).map_err(unreadable)?;
    if is_stock_set_up(&host.files) {
        return Err(NodeStanding(STOCK, Some(STOCK_STAYS.into())));
    } else if ![OVERLAY, SOCI, AGENT].contains(&host.cri_snapshotter()) {
        return unknown(format!("its containerd uses the snapshotter {:?}", host.cri_snapshotter()));
    }
    prepare(Some(plan), &mut Files::under(Some(Path::new("/")))).map(drop).map_err(unreadable)
}
