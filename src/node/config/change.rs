//! Writes a host's new files, and restarts the services that can restart without harming a container.

use std::{collections::BTreeSet, time::Duration};

use serde::Serialize;
use tokio::time::{sleep, timeout};

use super::{edits::prepare, journal::Journal, plan::Plan, units};
use crate::node::{
    Error, Notes,
    containerd::{Runtime, carry::adopt_images},
    host::{
        Host, SOCI,
        files::Files,
        installation::Installation,
        layout::{AGENT_CONFIG, UNITS},
        mounts::Mounts,
        services::{KubeletPause, Service, note_unit_change, reload_changed_units, reload_units, systemctl},
    },
};

/// How long to wait for CRI after containerd restarts. containerd tells systemd that it is ready only once CRI is, so
/// this matters only if its unit does not wait for that notification.
const CRI_PATIENCE: Duration = Duration::from_secs(30);

/// What `--json` prints.
#[derive(Default, Serialize)]
pub struct Applied {
    pub changed: Vec<String>,
    pub restarted: Vec<&'static str>,
    /// Units that still run with older settings.
    pub restart_due: Vec<String>,
    /// Whether the end of lazy starts had to be postponed. systemd keeps retrying it.
    pub removal_pending: bool,
    pub notes: Notes,
}

impl Applied {
    pub fn is_pending(&self) -> bool {
        self.removal_pending || !self.restart_due.is_empty()
    }

    /// The outcome as sentences for the operator.
    pub fn sentences(&self) -> Notes {
        let mut said = Notes::from_iter(self.changed.iter().map(|path| format!("Changed {path}")));
        said.extend((said.is_empty() && !self.removal_pending).then(|| "Nothing needed changing.".into()));
        said.extend((!self.restarted.is_empty()).then(|| format!("Restarted {}.", self.restarted.join(", "))));
        [said, self.notes.clone()].concat()
    }
}

pub struct HostChange<'a> {
    pub plan: Option<&'a Plan>,
    pub before: Host,
    pub after: Host,
    pub outcome: Applied,
}

fn has_unit(paths: &[String]) -> bool {
    paths.iter().any(|path| path.starts_with(UNITS))
}

impl HostChange<'_> {
    /// Writes the files, and returns the services that must be restarted for this change or for an earlier one.
    pub fn write(&mut self, files: &Files) -> Result<BTreeSet<Service>, Error> {
        let (earlier, installation) = (Journal::originals(files)?, &self.before.installation);
        // A config may be on a read-only disk, and the files before it must not stay changed.
        let changed = Journal::commit(files).inspect_err(|_| drop(Journal::put_back(files, &earlier)))?;
        if files.is_this_host() && has_unit(&changed) {
            note_unit_change()?;
        }
        self.outcome.changed.extend(changed);
        let is_changed = |service: &Service| self.outcome.changed.iter().any(|path| service.reads(path, installation));
        let mut due = BTreeSet::from_iter(Service::ALL.into_iter().filter(is_changed));
        if files.is_this_host() {
            due.iter().try_for_each(|service| service.note_change())?;
            due.extend(Service::ALL.into_iter().filter(|service| service.is_due()));
        }
        Ok(due)
    }

    /// Returns false if systemd goes on with the units as they were.
    pub fn reload(&mut self) -> Result<bool, Error> {
        let skipped = reload_changed_units()?;
        self.outcome.notes.extend(skipped.clone());
        Ok(skipped.is_none())
    }

    fn leave_due(&mut self, due: BTreeSet<Service>, sentence: impl FnOnce(String) -> String) {
        self.outcome.restart_due = due.into_iter().map(|own| own.unit_in(&self.before.installation).into()).collect();
        if !self.outcome.restart_due.is_empty() {
            self.outcome.notes.insert(0, sentence(self.outcome.restart_due.join(", ")));
        }
    }

    pub fn only_write(&mut self) -> Result<(), Error> {
        let due = self.write(&self.after.files.clone())?;
        let reload = if has_unit(&self.outcome.changed) { "`systemctl daemon-reload`, and " } else { "" };
        self.leave_due(due, |units| format!("To take effect this needs {reload}a restart of {units}."));
        Ok(())
    }

    pub async fn write_and_restart(&mut self) -> Result<(), Error> {
        units::finish_later(&self.before.files, None)?;
        let earlier = Journal::originals(&self.after.files)?;
        let mut due = self.write(&self.after.files.clone())?;
        if !self.reload()? && due.contains(&Service::Snapshotter) && self.plan.and_then(Plan::snapshotter) == Some(SOCI)
        {
            self.leave_due(due, |units| {
                format!("The stock snapshotter needs its new unit, so {units} must wait. Reboot this node.")
            });
            return Ok(());
        }
        // The agent can be restarted even while lazy containers run.
        let agent = BTreeSet::from_iter(due.take(&Service::Agent));
        if let Err(cause) = self.restart(&agent, false).await {
            return Err(self.roll_back(&earlier, &agent, &cause));
        }
        if !due.is_empty() {
            match hold_still(false)? {
                Some(pause) => {
                    if let Err(cause) = self.restart(&due, pause.is_some()).await {
                        return Err(self.roll_back(&earlier, &due, &cause));
                    }
                }
                None => self.leave_due(due, |units| {
                    format!(
                        "Lazy containers are running, so {units} must wait. \
                         Drain this node and run this again, or reboot it."
                    )
                }),
            }
        }
        Ok(())
    }

    pub async fn restart(&mut self, due: &BTreeSet<Service>, is_kubelet_paused: bool) -> Result<(), Error> {
        let had_cri = due.contains(&Service::Containerd) && Runtime::serves_cri(self.before.containerd_socket()).await;
        for &service in due {
            let is_wanted = self.plan.is_some_and(|plan| match service {
                Service::Snapshotter => plan.snapshotter() == Some(SOCI),
                _ => plan.agent.is_some(),
            });
            match service {
                Service::Kubelet if is_kubelet_paused => {}
                Service::Containerd | Service::Kubelet => service.order("try-restart")?,

                _ if is_wanted => service.order("restart")?,
                // Ignore a failure, since the snapshotter's unit may have been deleted along with our files.
                Service::Snapshotter if self.after.has_plugin(SOCI) => drop(service.order("try-restart")),
                _ => {
                    service.stop()?;
                    continue;
                }
            }
            self.outcome.restarted.push(service.unit());
            // k3s and RKE2 have just rewritten the registries' settings, and systemd may not know our drop-in yet.
            if service == Service::Containerd && self.before.installation.rancher.is_some() && self.plan.is_some() {
                let mut files = Files::here();
                prepare(self.plan, &mut files).and_then(|_| Journal::commit(&files))?;
            }
            if service == Service::Containerd && had_cri {
                await_cri(self.after.containerd_socket()).await?;
            }
            if let (Service::Containerd, Some(snapshotter)) = (service, self.plan.and_then(Plan::snapshotter)) {
                self.check_plugin(snapshotter).await?;
                let adopted = adopt_images(self.after.containerd_socket(), snapshotter).await;
                self.outcome
                    .notes
                    .extend(adopted.err().map(|cause| format!("The node's images were not carried over: {cause}.")));
            }
        }
        Ok(())
    }

    /// Fails if containerd runs without our snapshotter, as when something rewrites its config at each start.
    async fn check_plugin(&self, snapshotter: &str) -> Result<(), Error> {
        let Ok(runtime) = Runtime::connect(self.after.containerd_socket()).await else { return Ok(()) };
        let Installation { unit, config, .. } = &self.after.installation;
        match runtime.snapshots(snapshotter).await {
            Ok(None) => Err(format!("{unit} has started without our settings in {config}").into()),
            _ => Ok(()),
        }
    }

    /// Restores the previous files and restarts the daemons, after one of them has failed to start with our settings.
    fn roll_back(&self, earlier: &[(String, Option<String>)], due: &BTreeSet<Service>, cause: &Error) -> Error {
        // systemd may still be retrying containerd, and each try can apply the plan again, so containerd is stopped
        // first. That also stops a kubelet that requires it, which the end of the pause starts again.
        let _pause = due.contains(&Service::Containerd).then(|| {
            let pause = KubeletPause::begin();
            let _ = Service::Containerd.order("stop");
            pause
        });
        let put_back = Journal::put_back(&self.after.files, earlier);
        if has_unit(&self.outcome.changed) {
            let _ = reload_units();
        }
        // An agent that stays is only restarted, since stopping it may end its mounts.
        let _ = match self.before.files.exists(AGENT_CONFIG) {
            true => systemctl(&["restart", "--no-block", Service::Agent.unit()]),
            false => Service::Agent.stop(),
        };
        for service in due.iter().filter(|&&service| service != Service::Agent) {
            let _ = systemctl(&["reset-failed", service.unit()]);
            let _ = match service {
                Service::Snapshotter if !self.before.has_plugin(SOCI) => service.order("stop"),
                Service::Containerd => systemctl(&["start", "--no-block", service.unit()]),
                _ => systemctl(&["restart", "--no-block", service.unit()]),
            };
        }

        match put_back {
            Ok(()) => format!("{cause}, so the files were put back as they were: see that unit's journal").into(),
            Err(other) => format!("{cause}, and the files could not be put back: {other}").into(),
        }
    }
}

async fn await_cri(socket: &str) -> Result<(), Error> {
    let serves = async {
        while !Runtime::serves_cri(socket).await {
            sleep(Duration::from_millis(200)).await;
        }
    };
    timeout(CRI_PATIENCE, serves).await.map_err(|_| "containerd has started without its CRI plugin".into())
}

/// Returns `None` while a container reads through the stock snapshotter. Otherwise pauses the kubelet so that it cannot start one, but only if a
/// lazy layer is mounted or `always` is set.
pub fn hold_still(always: bool) -> Result<Option<Option<KubeletPause>>, Error> {
    let mounts = Mounts::read()?;
    if mounts.lazy_roots().next().is_some() {
        return Ok(None);
    }
    let pause = (always || !mounts.layers.is_empty()).then(KubeletPause::begin).transpose()?;
    Ok(Mounts::read()?.lazy_roots().next().is_none().then_some(pause))
}
