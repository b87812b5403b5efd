//! Restarts what has new settings, unless that would stop a container.

use std::{fs, path::Path, process::Command};

use super::{CONTAINERD_CONFIG, Error, KUBELET_CONFIGS, SNAPSHOTTER_UNIT};

/// Running containers do not survive the snapshotter's restart.
fn has_lazy_mounts() -> bool {
    let is_lazy = |mount: &str| match mount.split(' ').collect::<Vec<_>>()[..] {
        [source, place, kind, ..] => {
            kind.starts_with("fuse") && (source == "soci" || place.contains("soci-snapshotter"))
        }
        _ => false,
    };
    // The snapshotter shares the first process's mounts, which this one may not.
    let mounts = fs::read_to_string("/proc/1/mounts").or_else(|_| fs::read_to_string("/proc/self/mounts"));
    mounts.map_or(true, |mounts| mounts.lines().any(is_lazy))
}

/// Says what it did, or what is left to do.
pub fn restart(changed: &[String], needs_snapshotter: bool, may_restart: bool) -> Result<String, Error> {
    let any = |parts: &[&str]| changed.iter().any(|path| parts.iter().any(|part| path.contains(part)));
    let units = [
        (SNAPSHOTTER_UNIT, any(&["soci-snapshotter", "/etc/soci-proxy/"])),
        ("containerd.service", any(&[CONTAINERD_CONFIG, "containerd.service"])),
        ("kubelet.service", any(&KUBELET_CONFIGS)),
    ];
    let units: Vec<_> = units.into_iter().filter_map(|(unit, is_due)| is_due.then_some(unit)).collect();
    let listed = units.join(", ");
    if units.is_empty() {
        return Ok("Nothing needs a restart.".into());
    } else if may_restart && has_lazy_mounts() {
        return Ok(format!(
            "Nothing was restarted, since layers are mounted lazily. Drain this node, then reboot it or restart {listed}."
        ));
    } else if !may_restart || !Path::new("/run/systemd/system").is_dir() {
        return Ok(format!("To take effect this needs `systemctl daemon-reload`, and a restart of {listed}."));
    }
    systemctl(&["daemon-reload"])?;
    for unit in units {
        systemctl(&[if unit == SNAPSHOTTER_UNIT && needs_snapshotter { "restart" } else { "try-restart" }, unit])
            .or_else(|error| if unit == SNAPSHOTTER_UNIT && !needs_snapshotter { Ok(()) } else { Err(error) })?;
    }
    Ok(format!("Restarted {listed}."))
}

fn systemctl(arguments: &[&str]) -> Result<(), Error> {
    match Command::new("systemctl").args(arguments).status() {
        Ok(status) if status.success() => Ok(()),
        _ => Err(format!(
            "the files are written, but `systemctl {}` failed; --remove puts them back",
            arguments.join(" ")
        )
        .into()),
    }
}
