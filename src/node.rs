//! The code that runs on a containerd host: `node-config` and `node-setup` write its config, `doctor` checks it, and
//! the agent looks after its lazy images.

pub mod agent;
mod apply;
mod carry;
mod containerd;
pub mod doctor;
mod edit;
mod files;
mod host;
mod inventory;
mod journal;
mod kubernetes;
mod leftovers;
mod mounts;
mod page_cache;
mod plan;
mod processes;
mod removal;
mod retire;
mod runtime;
mod services;
pub mod setup;
mod snapshots;
mod snapshotter;
mod state;
mod undo;
mod units;
mod user_data;
mod versions;

use std::path::Path;

pub use self::{
    apply::apply,
    plan::{Options, Plan, Target},
};
use self::{files::Files, journal::Journal};

const CONTAINERD_CONFIG: &str = "/etc/containerd/config.toml";
const CONTAINERD_SOCKET: &str = "/run/containerd/containerd.sock";
const SNAPSHOTTER_CONFIG: &str = "/etc/soci-snapshotter-grpc/config.toml";
const SNAPSHOTTER_SOCKET: &str = "/run/soci-snapshotter-grpc/soci-snapshotter-grpc.sock";
const SNAPSHOTTER_STATE: &str = "/var/lib/soci-snapshotter-grpc";
/// Holds our lock files and timestamp files. A reboot clears it.
const RUN_FOLDER: &str = "/run/soci-proxy";
const DOCKER_CONFIG: &str = "/root/.docker/config.json";
/// Where kubeadm and EKS keep the kubelet's config.
const KUBELET_CONFIGS: [&str; 2] = ["/var/lib/kubelet/config.yaml", "/etc/kubernetes/kubelet/config.json"];

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl<T: Into<String>> From<T> for Error {
    fn from(cause: T) -> Self {
        Self(cause.into())
    }
}

/// Messages for the operator that accompany a result.
pub type Notes = Vec<String>;

/// Undoes any earlier plan and applies `plan`, both in memory. With no plan, the files return to their original state.
fn prepare(plan: Option<&Plan>, files: &mut Files) -> Result<Notes, Error> {
    let mut notes = Notes::new();
    Journal::load(files)?.undo(files)?;
    if !plan.is_some_and(Plan::uses_snapshotter) {
        leftovers::remove(files)?;
    }
    let Some(plan) = plan else { return Ok(notes) };
    if let Some(pem) = &plan.ca {
        files.put(&plan::ca_path(), pem)?;
    }
    containerd::configure(plan, files)?;
    containerd::point_names(plan, files, &mut notes)?;
    if plan.uses_snapshotter() {
        snapshotter::configure(plan, files, &mut notes)?;
        units::configure(plan, files, &mut notes)?;
    }
    Ok(notes)
}

/// Returns what `node-config` prints: a platform's user data, or the files that the plan would change. Those files
/// start from the ones under `root`, or from nothing if there is no `root`.
pub fn render(plan: &Plan, root: Option<&Path>) -> Result<(String, Notes), Error> {
    let mut files = Files::under(root);
    let notes = prepare(Some(plan), &mut files)?;
    snapshotter::check_version(plan, &files)?;
    Ok(match plan.target {
        Target::Host => (
            files
                .changes()
                .map(|(path, change)| format!("# {path}\n{}", change.written))
                .collect::<Vec<_>>()
                .join("\n"),
            notes,
        ),
        Target::Al2023 => (user_data::al2023(plan, &files), notes),
        Target::Karpenter => (user_data::karpenter(plan, &files), notes),
        Target::Bottlerocket => (user_data::bottlerocket(plan), notes),
    })
}
