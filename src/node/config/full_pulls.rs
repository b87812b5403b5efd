//! Chooses the settings with which containerd downloads and unpacks whole layers.

use super::{
    edit::Setting,
    hosts,
    plan::{NodeTarget, Plan, PullMode},
};
use crate::{
    base::version::Version,
    node::{
        Error,
        host::{
            Host, OVERLAY,
            layout::{CriTables, TRANSFER},
            versions,
        },
    },
};

/// EKS uses the same three numbers for SOCI's parallel pull.
pub const DOWNLOADS: i64 = 20;
pub const CHUNK_SIZE: i64 = 16 << 20;
pub const UNPACKS: i64 = 12;
/// Before this release, a parallel unpack ignores whiteouts, so that deleted files come back.
const UNPACKS_RIGHTLY: Version = Version::new(2, 2, 3);

/// Whether CRI is to pull through the transfer service, which alone can unpack in parallel. It reads only the first of the
/// `folders` of hosts. This fails if the plan asks for parallel unpacks that the host cannot have.
pub fn use_transfer_service(plan: &Plan, host: &Host, folders: &str) -> Result<bool, Error> {
    if plan.pull != PullMode::Containerd || plan.target != NodeTarget::Host {
        return Ok(false);
    }
    let in_use =
        |folder: &&str| folder.trim_end_matches('/') != hosts::first_of(folders) && !host.files.list(folder).is_empty();
    let other_folder = folders.split(':').filter(|folder| !folder.is_empty()).find(in_use);
    let unpacks_wrongly = || versions::release_of_containerd(&host.files).is_some_and(|own| own < UNPACKS_RIGHTLY);
    // The transfer service unpacks only for overlayfs, unless its config lists other snapshotters.
    let snapshotters = host.containerd.runtime_snapshotters().into_iter().map(|(_, name)| name);
    let other_snapshotter =
        snapshotters.chain([host.cri_snapshotter()]).find(|&name| name != OVERLAY).map(|_| "snapshotter");
    let obstacle = match (host.local_pull_setting().or(other_snapshotter), other_folder) {
        _ if host.containerd_version < (2, 1) || (plan.parallel_unpack && unpacks_wrongly()) => {
            format!("needs containerd {UNPACKS_RIGHTLY} or later")
        }
        (Some(key), _) => format!("has no effect while containerd's config sets {key} for CRI: remove that setting"),
        (_, Some(folder)) => {
            format!(
                "would make containerd ignore {folder}: move what it needs from there to {}",
                hosts::first_of(folders)
            )
        }
        (None, None) => return Ok(true),
    };
    if plan.parallel_unpack { Err(format!("--parallel-unpack {obstacle}").into()) } else { Ok(false) }
}

/// `layout` is the version of the config. CRI leaves the transfer service if it has a number of downloads of its own.
pub fn settings<'a>(plan: &Plan, layout: i64, transfers: bool) -> Vec<Setting<'a>> {
    let table = if transfers { TRANSFER } else { CriTables::of(layout).cri };
    let falls_back = plan.parallel_fallback && plan.agent.is_some();
    // containerd asks for each chunk with an open range and then hangs up, so up to a half more bytes cross the network.
    let has_chunks = (plan.parallel_fetch || falls_back) && (transfers || layout > 2);
    let numbers = [
        ("max_concurrent_downloads", DOWNLOADS, plan.pull == PullMode::Containerd || falls_back),
        ("concurrent_layer_fetch_buffer", CHUNK_SIZE, has_chunks),
        ("max_concurrent_unpacks", UNPACKS, transfers && plan.parallel_unpack),
    ];
    numbers.into_iter().filter(|own| own.2).map(|(key, value, _)| (table.into(), key, value.into())).collect()
}
