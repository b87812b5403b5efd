//! What runs on a containerd host: writing its config, and checking it.

mod containerd;
pub mod doctor;
mod edit;
mod files;
mod journal;
mod plan;
mod services;
mod snapshotter;
mod undo;
mod user_data;
mod versions;

use std::path::Path;

pub use self::plan::{Options, Plan, Target};
use self::{files::Files, journal::Journal};

const CONTAINERD_CONFIG: &str = "/etc/containerd/config.toml";
const CONTAINERD_SOCKET: &str = "/run/containerd/containerd.sock";
const SNAPSHOTTER_CONFIG: &str = "/etc/soci-snapshotter-grpc/config.toml";
const SNAPSHOTTER_SOCKET: &str = "/run/soci-snapshotter-grpc/soci-snapshotter-grpc.sock";
const SNAPSHOTTER_STATE: &str = "/var/lib/soci-snapshotter-grpc";
const SNAPSHOTTER_UNIT: &str = "soci-snapshotter.service";
const DOCKER_CONFIG: &str = "/root/.docker/config.json";
/// kubeadm's, and EKS's.
const KUBELET_CONFIGS: [&str; 2] = ["/var/lib/kubelet/config.yaml", "/etc/kubernetes/kubelet/config.json"];

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl<T: Into<String>> From<T> for Error {
    fn from(cause: T) -> Self {
        Self(cause.into())
    }
}

/// What to tell the operator besides the result.
pub type Notes = Vec<String>;

fn configure(plan: &Plan, files: &mut Files) -> Result<Notes, Error> {
    let mut notes = Notes::new();
    if let Some(pem) = &plan.ca {
        files.put(&plan::ca_path(), pem)?;
    }
    containerd::configure(plan, files, &mut notes)?;
    containerd::point_names(plan, files, &mut notes)?;
    if plan.uses_snapshotter() {
        snapshotter::configure(plan, files, &mut notes)?;
    }
    Ok(notes)
}

/// The files of a blank host, or those under `root` as they would become; or a platform's user data.
pub fn render(plan: &Plan, root: Option<&Path>) -> Result<(String, Notes), Error> {
    let mut files = Files::under(root);
    Journal::load(&files)?.undo(&mut files)?;
    let notes = configure(plan, &mut files)?;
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

/// Makes the host as `plan` says, in place of any earlier plan; without one, as it was before.
pub fn apply(plan: Option<&Plan>, root: &Path, restart: bool) -> Result<Notes, Error> {
    let (mut files, is_this_host) = (Files::under(Some(root)), root == Path::new("/"));
    Journal::load(&files)?.undo(&mut files)?;
    let notes = plan.map(|plan| configure(plan, &mut files)).transpose()?.unwrap_or_default();
    let needs_snapshotter = plan.is_some_and(Plan::uses_snapshotter);
    if is_this_host && needs_snapshotter && files.program(versions::SNAPSHOTTER).is_none() {
        return Err("soci-snapshotter-grpc is not installed, and containerd could start nothing without it: install it, or use --pull containerd".into());
    }
    let changed = Journal::commit(&files)?;
    let mut said: Notes = changed.iter().map(|path| format!("Changed {path}")).collect();
    match changed.is_empty() {
        true => said.push("Nothing needed changing.".into()),
        false => said.push(services::restart(&changed, needs_snapshotter, is_this_host && restart)?),
    }
    Ok([said, notes].concat())
}
