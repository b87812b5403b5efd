//! Applies a plan to a host: writes its files, then restarts the services that can restart without harming a container.

use std::{collections::BTreeSet, path::Path, time::Duration};

use serde::Serialize;
use tokio::time::{sleep, timeout};

use super::{
    Error, Notes, Plan, RUN_FOLDER,
    agent::adopt_images,
    files::Files,
    host::Host,
    journal::Journal,
    kubernetes::OwnNode,
    mounts::Mounts,
    plan::Pull,
    prepare, retire,
    runtime::Runtime,
    services::{KubeletPause, Service, has_systemd, run_file, systemctl},
    snapshotter::check_programs,
    units,
};

/// How long to wait for CRI after containerd restarts. containerd tells systemd that it is ready only once CRI is, so
/// this matters only if its unit does not wait for that notification.
const CRI_PATIENCE: Duration = Duration::from_secs(30);

/// What `--json` prints.
#[derive(Default, Serialize)]
pub struct Outcome {
    pub changed: Vec<String>,
    pub restarted: Vec<&'static str>,
    /// Units that still run with older settings.
    pub restart_due: Vec<&'static str>,
    /// Whether the end of lazy starts had to be postponed. systemd keeps retrying it.
    pub removal_pending: bool,
    pub notes: Notes,
}

impl Outcome {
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

/// Applies `plan` to the host, replacing any earlier plan. With no plan, restores the host's original settings.
/// `replaced` lists the programs that the caller has just installed on the host.
pub async fn apply(plan: Option<&Plan>, root: &Path, may_restart: bool, replaced: &[&str]) -> Result<Outcome, Error> {
    let on_disk = Files::under(Some(root));
    let is_live = on_disk.is_this_host() && may_restart && has_systemd();
    let turn = is_live.then(|| run_file(&Path::new(RUN_FOLDER).join("node-config.lock"))).transpose()?;
    turn.iter()
        .try_for_each(|turn| turn.lock())
        .map_err(|cause| format!("cannot wait for another node-config: {cause}"))?;

    let mut files = on_disk.clone();
    let notes = prepare(plan, &mut files)?;
    plan.iter().try_for_each(|plan| check_programs(plan, &files))?;
    let (before, after) = (Host::of(on_disk.clone())?, Host::of(files)?);
    let was_ours = !Journal::load(&on_disk)?.is_empty();
    let ends_lazy_starts = on_disk.is_this_host()
        && plan.is_none_or(|plan| plan.pull != Pull::Lazy)
        && match before.has_soci_plugin() {
            true => was_ours && (before.starts_lazily() || !after.has_soci_plugin()),
            // An earlier removal may have left lazy images behind.
            false => plan.is_none() && before.state().database().exists(),
        };
    let replaced = replaced.iter().map(|&path| path.into()).collect();
    let mut change =
        Change { plan, before, after, outcome: Outcome { changed: replaced, notes, ..Outcome::default() } };
    match (is_live, ends_lazy_starts) {
        (true, true) => change.end_lazy_starts().await?,
        (true, false) => change.write_and_restart().await?,
        (false, _) => change.only_write(ends_lazy_starts).await?,
    }
    if is_live && plan.is_none() && !change.outcome.removal_pending {
        let _ = std::fs::remove_dir_all(units::OWN_FOLDER);
        OwnNode::clear_labels().await;
    }
    Ok(change.outcome)
}

struct Change<'a> {
    plan: Option<&'a Plan>,
    before: Host,
    after: Host,
    outcome: Outcome,
}

impl Change<'_> {
    /// Writes the files, and returns the services that must be restarted for this change or for an earlier one.
    fn write(&mut self) -> Result<BTreeSet<Service>, Error> {
        let files = &self.after.files;
        self.outcome.changed.extend(Journal::commit(files)?);
        let is_changed = |service: &Service| self.outcome.changed.iter().any(|path| service.reads(path));
        let mut due = BTreeSet::from_iter(Service::ALL.into_iter().filter(is_changed));
        if files.is_this_host() {
            due.iter().try_for_each(|service| service.note_change())?;
            due.extend(Service::ALL.into_iter().filter(|service| service.is_due()));
        }
        Ok(due)
    }

    fn leave_due(&mut self, due: BTreeSet<Service>, sentence: impl FnOnce(String) -> String) {
        self.outcome.restart_due = due.into_iter().map(Service::unit).collect();
        if !self.outcome.restart_due.is_empty() {
            self.outcome.notes.insert(0, sentence(self.outcome.restart_due.join(", ")));
        }
    }

    async fn only_write(&mut self, ends_lazy_starts: bool) -> Result<(), Error> {
        if ends_lazy_starts {
            let removed = retire::images(&self.before, &self.after).await;
            self.outcome
                .notes
                .extend(removed.unwrap_or_else(|cause| vec![format!("Lazy images were not removed: {cause}.")]));
            self.outcome.notes.push("Run this again after the restart, to delete the snapshotter's data.".into());
        }
        let due = self.write()?;
        self.leave_due(due, |units| {
            format!("To take effect this needs `systemctl daemon-reload`, and a restart of {units}.")
        });
        Ok(())
    }

    async fn write_and_restart(&mut self) -> Result<(), Error> {
        units::finish_later(&self.before.files, None)?;
        let earlier = Journal::originals(&self.after.files)?;
        let mut due = self.write()?;
        if !self.outcome.changed.is_empty() {
            systemctl(&["daemon-reload"])?;
        }
        // The agent can be restarted even while lazy containers run.
        self.restart(&due.take(&Service::Agent).into_iter().collect(), false).await?;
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

    async fn restart(&mut self, due: &BTreeSet<Service>, is_kubelet_paused: bool) -> Result<(), Error> {
        let had_cri = due.contains(&Service::Containerd) && Runtime::serves_cri(self.before.containerd_socket()).await;
        for &service in due {
            let is_wanted = self.plan.is_some_and(|plan| match service {
                Service::Snapshotter => plan.uses_snapshotter(),
                _ => plan.agent.is_some(),
            });
            match service {
                Service::Kubelet if is_kubelet_paused => {}
                Service::Containerd | Service::Kubelet => service.order("try-restart")?,
                // Do not wait for the agent, which may have to download its program first.
                Service::Agent if is_wanted => systemctl(&["restart", "--no-block", service.unit()])?,
                _ if is_wanted => service.order("restart")?,
                // Ignore a failure, since the snapshotter's unit may have been deleted along with our files.
                Service::Snapshotter if self.after.has_soci_plugin() => drop(service.order("try-restart")),
                _ => {
                    service.is_active().then(|| service.order("stop")).transpose()?;
                    continue;
                }
            }
            self.outcome.restarted.push(service.unit());
            if service == Service::Containerd && had_cri {
                await_cri(self.after.containerd_socket()).await?;
            }
            if service == Service::Containerd && self.after.has_soci_plugin() {
                let adopted = adopt_images(self.after.containerd_socket()).await;
                self.outcome
                    .notes
                    .extend(adopted.err().map(|cause| format!("The node's images were not carried over: {cause}.")));
            }
        }
        Ok(())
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
        let _ = systemctl(&["daemon-reload"]);
        let _ = systemctl(&["stop", "--quiet", Service::Agent.unit()]);
        for service in due {
            let _ = systemctl(&["reset-failed", service.unit()]);
            let _ = match service {
                Service::Snapshotter if !self.before.has_soci_plugin() => service.order("stop"),
                Service::Containerd => systemctl(&["start", "--no-block", service.unit()]),
                _ => systemctl(&["restart", "--no-block", service.unit()]),
            };
        }
        // This fails where the host had no agent before.
        let _ = systemctl(&["start", "--no-block", "--quiet", Service::Agent.unit()]);
        match put_back {
            Ok(()) => format!("{cause}, so the files were put back as they were: see that unit's journal").into(),
            Err(other) => format!("{cause}, and the files could not be put back: {other}").into(),
        }
    }

    /// Switches the node away from lazy starts. No file is changed until the whole switch can be done, because without
    /// the snapshotter containerd can neither use nor remove the snapshots that it has there.
    async fn end_lazy_starts(&mut self) -> Result<(), Error> {
        let obstacle = retire::obstacle(&self.before, &self.after).await?;
        let pause = if obstacle.is_none() { hold_still(true)? } else { None };
        let Some(_pause) = pause else {
            units::finish_later(&self.before.files, Some(&self.plan.map_or("--remove".into(), Plan::arguments)))?;
            self.outcome.removal_pending = true;
            let obstacle = obstacle.unwrap_or("Lazy containers are running. Drain this node, or reboot it.".into());
            self.outcome
                .notes
                .insert(0, format!("{obstacle} Nothing is changed until then; systemd finishes this by itself."));
            return Ok(());
        };
        if Service::Agent.is_active() {
            Service::Agent.order("stop")?;
        }
        self.outcome.notes.extend(retire::images(&self.before, &self.after).await?);
        retire::snapshots(&self.before, &self.after).await?;
        let mut due = self.write()?;
        systemctl(&["daemon-reload"])?;
        // Restart containerd before stopping the snapshotter, or its calls would restart a socket-activated
        // snapshotter.
        let snapshotter = if self.after.has_soci_plugin() { None } else { due.take(&Service::Snapshotter) };
        self.restart(&due, true).await?;
        self.restart(&snapshotter.into_iter().collect(), true).await?;
        if !self.after.has_soci_plugin() {
            self.outcome.notes.extend(retire::data(&self.before.state(), &self.before.files)?);
        }
        units::finish_later(&self.before.files, None).map(drop)
    }
}

async fn await_cri(socket: &str) -> Result<(), Error> {
    let serves = async {
        while !Runtime::serves_cri(socket).await {
            sleep(Duration::from_millis(200)).await;
        }
    };
    timeout(CRI_PATIENCE, serves).await.map_err(|_| "containerd.service has started without its CRI plugin".into())
}

/// Returns `None` while a lazy container runs. Otherwise pauses the kubelet so that it cannot start one, but only if a
/// lazy layer is mounted or `always` is set.
fn hold_still(always: bool) -> Result<Option<Option<KubeletPause>>, Error> {
    let mounts = Mounts::read()?;
    if mounts.lazy_roots().next().is_some() {
        return Ok(None);
    }
    let pause = (always || !mounts.layers.is_empty()).then(KubeletPause::begin).transpose()?;
    Ok(Mounts::read()?.lazy_roots().next().is_none().then_some(pause))
}
