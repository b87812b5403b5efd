//! The node's systemd units: which of them must be restarted, and restarting them.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use super::{
    files::{GKE_FOLDER, OWN_FOLDER},
    gpus::fragile_container,
    installation::Installation,
    layout::{AGENT_CONFIG, CA_FOLDER, INSTALLATION, KUBELET_CONFIGS, RUN_FOLDER, SNAPSHOTTER_CONFIG},
    processes::HostProcess,
    versions,
};
use crate::node::{Doing, Error};

/// The services, in the order in which they are restarted.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Service {
    Agent,
    Snapshotter,
    Containerd,
    Kubelet,
}

impl Service {
    pub const ALL: [Self; 4] = [Self::Agent, Self::Snapshotter, Self::Containerd, Self::Kubelet];

    /// Its unit on this host.
    pub fn unit(self) -> &'static str {
        match self {
            Self::Snapshotter => "soci-snapshotter.service",
            Self::Containerd => &Installation::here().unit,
            Self::Kubelet => "kubelet.service",
            Self::Agent => "soci-proxy-agent.service",
        }
    }

    pub fn unit_in(self, installation: &Installation) -> &str {
        if self == Self::Containerd { &installation.unit } else { self.unit() }
    }

    /// Whether the service must be restarted to pick up a change to this file.
    pub fn reads(self, path: &str, installation: &Installation) -> bool {
        match self {
            Self::Snapshotter => {
                path == SNAPSHOTTER_CONFIG || path.contains(self.unit()) || path.starts_with(CA_FOLDER)
            }
            Self::Containerd => {
                (path == installation.config || path.trim_end_matches(".tmpl").ends_with(".toml"))
                    && ![SNAPSHOTTER_CONFIG, AGENT_CONFIG].contains(&path)
                    && !path.ends_with("/hosts.toml")
            }
            Self::Kubelet => KUBELET_CONFIGS.contains(&path),
            Self::Agent => {
                [AGENT_CONFIG, INSTALLATION].contains(&path)
                    || path.contains(self.unit())
                    || [CA_FOLDER, OWN_FOLDER, GKE_FOLDER].iter().any(|folder| path.starts_with(folder))
            }
        }
    }

    /// The service's running process. Always `None` for the agent, because its restart is never postponed.
    pub fn process(self) -> Option<HostProcess> {
        match self {
            Self::Snapshotter => HostProcess::find(versions::SNAPSHOTTER),
            Self::Containerd => Installation::process(),
            Self::Kubelet => HostProcess::find("kubelet"),
            Self::Agent => None,
        }
    }

    /// Whether this is the unit's main process, and not one that some other program has started.
    pub fn is_main(self, process: &HostProcess) -> bool {
        let shown = Command::new("systemctl").args(["show", "--value", "--property", "MainPID", self.unit()]).output();
        shown.is_ok_and(|shown| shown.stdout.trim_ascii() == process.id().as_bytes())
    }

    /// An empty file whose modification time is when we last changed the service's settings. A reboot deletes it.
    fn stamp(self) -> PathBuf {
        Path::new(RUN_FOLDER).join(format!("{}.changed", self.unit()))
    }

    pub fn note_change(self) -> Result<(), Error> {
        run_file(&self.stamp()).map(drop)
    }

    /// Whether the service needs a restart, because it started before we last changed its settings.
    pub fn is_due(self) -> bool {
        self.process().is_some_and(|process| process.predates(&self.stamp()))
    }

    /// Whether the unit is active or activating, which includes waiting for an automatic restart.
    pub fn is_active(self) -> bool {
        self.state().starts_with(b"activ")
    }

    fn state(self) -> Vec<u8> {
        let state = Command::new("systemctl").args(["is-active", self.unit()]).output();
        state.map(|state| state.stdout).unwrap_or_default()
    }

    /// Stops the unit if it runs, and has systemd close the descriptors that it holds for it.
    pub fn stop(self) -> Result<(), Error> {
        self.is_active().then(|| self.order("stop")).transpose()?;
        // Before version 254, systemd has closed them already, and does not know this command.
        let _ = Command::new("systemctl").args(["clean", "--what=fdstore", self.unit()]).output();
        Ok(())
    }

    /// Gives the unit an order, and waits for the result. If containerd is starting, that start is awaited first: when
    /// containerd is told to stop while it reconnects to running containers, it deletes its records of them.
    pub fn order(self, verb: &str) -> Result<(), Error> {
        if self == Self::Containerd && self.state().starts_with(b"activating") {
            let _ = systemctl(&["start", self.unit()]);
        }
        systemctl(&[verb, self.unit()])
    }
}

pub fn has_systemd() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

pub fn systemctl(arguments: &[&str]) -> Result<(), Error> {
    let status =
        Command::new("systemctl").args(arguments).stdout(Stdio::null()).status().doing("cannot run systemctl")?;
    if status.success() { Ok(()) } else { Err(format!("`systemctl {}` failed", arguments.join(" ")).into()) }
}

/// An empty file that exists while systemd has not read a change that we have made to a unit.
fn reload_stamp() -> PathBuf {
    Path::new(RUN_FOLDER).join("units.changed")
}

pub fn note_unit_change() -> Result<(), Error> {
    run_file(&reload_stamp()).map(drop)
}

/// Has systemd read its units again, if we have changed one. If that would take the GPUs from a container, nothing is
/// reloaded, and the result is a sentence that says so. systemd reads a new unit without a reload, and our units take all
/// that may change from files, so the agent's setup is complete either way.
pub fn reload_changed_units() -> Result<Option<String>, Error> {
    if !reload_stamp().exists() {
        return Ok(None);
    } else if let Some(id) = fragile_container() {
        return Ok(Some(format!(
            "systemd was not reloaded, because the container {id:?} would lose its GPUs. It reads the changed units at the next boot."
        )));
    }
    systemctl(&["daemon-reload"])?;
    let _ = fs::remove_file(reload_stamp());
    Ok(None)
}

/// As [`reload_changed_units`], for a caller that has just changed a unit.
pub fn reload_units() -> Result<Option<String>, Error> {
    note_unit_change()?;
    reload_changed_units()
}

/// Makes a file under `/run`, or empties it.
pub fn run_file(path: &Path) -> Result<File, Error> {
    let made = fs::create_dir_all(RUN_FOLDER).and_then(|()| File::create(path));
    made.doing(path.display())
}

/// A guard that keeps the kubelet stopped, so that it starts no container. Running containers are not affected.
pub struct KubeletPause(bool);

impl KubeletPause {
    pub fn begin() -> Result<Self, Error> {
        let pause = Self(Service::Kubelet.is_active());
        if pause.0 {
            Service::Kubelet.order("stop")?;
        }
        Ok(pause)
    }
}

impl Drop for KubeletPause {
    fn drop(&mut self) {
        // Do not wait for the start: the caller may be a unit that the kubelet is ordered after, which would deadlock.
        if self.0 {
            let _ = systemctl(&["start", "--no-block", Service::Kubelet.unit()]);
        }
    }
}
