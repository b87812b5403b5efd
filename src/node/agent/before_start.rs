//! Runs before each start of the snapshotter, and keeps it from mounting the pods' lazy layers again.
//!
//! The snapshotter would mount them one by one before it serves requests, while containerd and the kubelet wait. At
//! that point it has no pull secrets, and after a boot no cluster IP works, so each image fails after 35 s. It also
//! remembers that failure as "no index". Skipping the mounts loses nothing, since the snapshotter never reuses what an
//! earlier run fetched. Once the node is up, a pull mounts the layers again: see `repair`.

use std::{path::Path, process::Stdio, time::Duration};

use tokio::{
    process::Command,
    time::{sleep, timeout},
};
use tracing::info;

use crate::node::{
    Error, RUN_FOLDER,
    host::Host,
    runtime::{KUBERNETES, Runtime},
    snapshots::{IMAGE_LABEL, SOCI},
    versions,
};

const NAMESPACE_LABEL: &str = "containerd.io/snapshot/remote/namespace";

/// Labels can be changed only through a running snapshotter. With this config it starts at once, and mounts nothing.
const OFFLINE: &str = "skip_check_snapshotter_supported = true\n\
    pull_modes = { soci_v1 = { enable = false }, soci_v2 = { enable = false } }\n\
    snapshotter = { allow_invalid_mounts_on_restart = true }\n";
/// How long to wait for the offline snapshotter. It needs a fraction of a second, but a booting machine is busy.
const PATIENCE: Duration = Duration::from_secs(20);

pub async fn before_snapshotter() -> Result<(), Error> {
    let host = Host::read(Path::new("/"))?;
    let state = host.state();
    if state.is_in_use() {
        return Err("the snapshotter is running".into());
    } else if !state.database().exists() {
        return Ok(());
    }
    state.discard_last_run()?;

    let program = host.files.program(versions::SNAPSHOTTER).ok_or("the snapshotter is not installed")?;
    let unusable = |cause| format!("cannot run {program}: {cause}");
    let folder =
        std::fs::create_dir_all(RUN_FOLDER).and_then(|()| tempfile::tempdir_in(RUN_FOLDER)).map_err(unusable)?;
    let [config, socket] = ["config.toml", "socket"].map(|name| folder.path().join(name).display().to_string());
    std::fs::write(&config, OFFLINE).map_err(unusable)?;
    let mut command = Command::new(&program);
    command.args(["--config", &config, "--address", &socket, "--root"]).arg(&state.0).env_clear().stderr(Stdio::null());
    let mut offline = command.kill_on_drop(true).spawn().map_err(unusable)?;
    let outcome = tokio::select! {
        _ = offline.wait() => Err(format!("{program} exited before it answered on its socket").into()),
        unlabelled = timeout(PATIENCE, unlabel(&socket)) => {
            unlabelled.unwrap_or_else(|_| Err(format!("{program} does not answer").into()))
        }
    };
    // `kill` waits for the process to exit, which releases the lock on its database.
    let _ = offline.kill().await;
    outcome
}

/// Removes `IMAGE_LABEL` from the lazy layers in the kubelet's namespace. Layers in other namespaces are left for the
/// snapshotter to mount, because no kubelet would pull them again.
async fn unlabel(socket: &str) -> Result<(), Error> {
    let snapshotter = loop {
        match Runtime::connect(socket).await {
            Ok(snapshotter) => break snapshotter,
            Err(_) => sleep(Duration::from_millis(20)).await,
        }
    };
    let mut layers = snapshotter.snapshots(SOCI).await?.unwrap_or_default();
    layers.retain(|layer| layer.is_lazy() && layer.labels.get(NAMESPACE_LABEL).is_some_and(|own| own == KUBERNETES));
    for layer in &layers {
        snapshotter.remove_snapshot_label(&layer.name, IMAGE_LABEL).await?;
    }
    info!(layers = layers.len(), "the snapshotter starts without the pods' lazy layers, which the agent restores");
    Ok(())
}
