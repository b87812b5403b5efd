//! Checks whether the DaemonSet knows how to set up this node. Nothing is written here.

use std::path::Path;

use k8s_openapi::api::core::v1::Node;

use super::{NodeStanding, STOCK};
use crate::node::{
    Error,
    config::{Plan, STOCK_STAYS, check_restartable, is_stock_set_up, prepare},
    host::{
        AGENT, Host, OVERLAY, SOCI,
        files::Files,
        installation::Installation,
        services::{Service, has_systemd},
    },
};

/// Returns the node's files as the plan would leave them.
pub fn check(plan: &Plan, node: &Node) -> Result<Files, NodeStanding> {
    let unknown =
        |cause: String| Err(NodeStanding("unknown-runtime", Some(format!("The node was left untouched: {cause}."))));
    let about = node.status.clone().and_then(|status| status.node_info).unwrap_or_default();
    let runtime = &about.container_runtime_version;
    if !runtime.starts_with("containerd://") {
        return unknown(format!("its runtime is {runtime:?}, not containerd"));
    } else if about.os_image.contains("Bottlerocket") {
        return unknown("Bottlerocket takes its settings only from user data".into());
    } else if !has_systemd() {
        return unknown("it has no systemd".into());
    } else if let Err(cause) = check_restartable() {
        return unknown(cause.to_string());
    } else if Installation::here().rancher.is_none() && !Service::Kubelet.is_active() {
        return unknown("its kubelet is not kubelet.service, and not that of k3s or RKE2".into());
    }

    let unreadable = |cause| NodeStanding("unreadable-config", Some(format!("The node was left untouched: {cause}")));
    let host = Host::read(Path::new("/")).map_err(unreadable)?;
    if is_stock_set_up(&host.files) {
        return Err(NodeStanding(STOCK, Some(STOCK_STAYS.into())));
    } else if ![OVERLAY, SOCI, AGENT].contains(&host.cri_snapshotter()) {
        return unknown(format!("its containerd uses the snapshotter {:?}", host.cri_snapshotter()));
    }
    planned(plan).map_err(unreadable)
}

pub fn planned(plan: &Plan) -> Result<Files, Error> {
    let mut files = Files::here();
    prepare(Some(plan), &mut files).map(|_| files)
}
