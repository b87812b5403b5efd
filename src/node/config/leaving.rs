//! Takes a snapshotter off a host. Without it containerd can neither use nor remove the snapshots that it has there, so its
//! plugin stays until nothing needs it, and systemd keeps trying.

use std::{collections::BTreeSet, fs, path::Path};

use super::{
    agent::unit_paths,
    change::{HostChange, hold_still},
    containerd::add_plugin,
    edit,
    edits::prepare,
    mirrors, own_file,
    plan::Plan,
    retire::Retirement,
    units,
};
use crate::node::{
    Error,
    agent::{AgentStatus, USUAL_MIRROR, clear_run_folder, finish_now},
    containerd::inventory::user_of,
    host::{
        AGENT, Host, SOCI,
        kubernetes::{OwnNode, SETUP},
        layout::{AGENT_CONFIG, AGENT_RUN, AGENT_SOCKET, CA_FILE, INSTALLATION, RUN_FOLDER},
        services::{KubeletPause, Service},
    },
};

/// A label's annotation names this many pods at most.
const MOST_NAMED: usize = 20;

impl HostChange<'_> {
    fn retirement(&self, snapshotter: &'static str) -> Retirement<'_> {
        Retirement { snapshotter, before: &self.before, after: &self.after }
    }

    /// Has systemd try again, and says why, on the node's label too.
    async fn postpone(&mut self, obstacle: &str) -> Result<(), Error> {
        units::finish_later(&self.before.files, Some(&self.plan.map_or("--remove".into(), Plan::arguments)))?;
        let (sentence, last) =
            (format!("{obstacle} systemd then finishes this by itself."), Path::new(RUN_FOLDER).join("postponed"));
        if self.plan.is_none()
            && fs::read_to_string(&last).ok().as_ref() != Some(&sentence)
            && let Ok(Some(node)) = OwnNode::as_kubelet().await
            && node.set(SETUP, "removal-pending", Some(&sentence)).await.is_ok()
        {
            let _ = fs::write(last, &sentence);
        }
        self.outcome.removal_pending = true;
        self.outcome.notes.insert(0, sentence);
        Ok(())
    }

    pub async fn leave_without_restart(&mut self, snapshotter: &'static str) -> Result<(), Error> {
        let retire = async {
            if snapshotter == AGENT && self.before.has_plugin(AGENT) {
                finish_now(Path::new(AGENT_SOCKET)).await?.trouble().map_or(Ok(()), Err)?;
            }
            self.retirement(snapshotter).images().await
        };
        let notes = retire
            .await
            .unwrap_or_else(|cause| vec![format!("The snapshotter's images were not handed over: {cause}.")]);
        self.outcome.notes.extend(notes);
        self.outcome.notes.push("Run this again after the restart, to delete the snapshotter's data.".into());
        self.only_write()
    }

    /// No file is changed until the whole switch can be done.
    pub async fn leave_stock(&mut self) -> Result<(), Error> {
        let obstacle = self.retirement(SOCI).obstacle().await?;
        let pause = if obstacle.is_none() { hold_still(true)? } else { None };
        let Some(_pause) = pause else {
            return self
                .postpone(&obstacle.unwrap_or("Lazy containers are running. Drain this node, or reboot it.".into()))
                .await;
        };
        // On a node that a release before the agent's has set up, this unit repairs the stock snapshotter's images.
        Service::Agent.stop()?;
        let notes = self.retirement(SOCI).images().await?;
        self.outcome.notes.extend(notes);
        self.let_go(SOCI, Service::Snapshotter).await
    }

    /// The mirror goes at once. Then the pulls are finished, and CRI returns to its own snapshotter with all the images.
    pub async fn leave_agent(&mut self) -> Result<(), Error> {
        let (has_plugin, socket) = (self.before.has_plugin(AGENT), Path::new(AGENT_SOCKET));
        if has_plugin {
            self.withdraw_mirror()?;
            let trouble = finish_now(socket).await.map_or_else(
                |error| Some(format!("The pulls cannot be finished: {error}.")),
                |status| status.trouble(),
            );
            if let Some(trouble) = trouble {
                return self.postpone(&format!("{trouble} Mend that, or remove the image.")).await;
            }
            let has_switched = self.before.cri_snapshotter() != AGENT && !Service::Containerd.is_due();
            if let Some(users) = self.agent_users().await?.filter(|_| has_switched) {
                return self.postpone(&users).await;
            }
        }
        let _pause = KubeletPause::begin()?;
        let notes = self.retirement(AGENT).images().await?;
        self.outcome.notes.extend(notes);
        if has_plugin && let Some(users) = self.agent_users().await? {
            let mut files = self.after.files.clone();
            for path in unit_paths(&self.before).iter().map(String::as_str).chain([AGENT_CONFIG, CA_FILE, INSTALLATION])
            {
                self.before.files.get(path)?.map(|text| files.put(path, &text)).transpose()?;
            }
            let own = own_file::prepare(&self.after, &mut files)?;
            files.edit_toml(&own, |config| add_plugin(&self.before, config, AGENT, true))?;
            let mut due = self.write(&files)?;
            due.remove(&Service::Agent);
            self.reload()?;
            self.restart(&due, true).await?;
            return self.postpone(&users).await;
        }
        self.let_go(AGENT, Service::Agent).await
    }

    /// Restores the registries' settings, which containerd reads for each pull, and has the agent begin no lazy pull.
    fn withdraw_mirror(&mut self) -> Result<(), Error> {
        let (on_disk, mut original) = (&self.before.files, self.before.files.clone());
        if self.before.cri_snapshotter() == AGENT {
            prepare(None, &mut original)?;
        }
        // Mirrors that were in containerd's config stay in their files until its restart, so there only ours is taken out.
        let had_mirrors = !mirrors::named_in(&Host::of(original.clone())?).is_empty();
        for path in original.touched().filter(|path| path.ends_with("/hosts.toml") || *path == "/etc/hosts") {
            let text = match had_mirrors && path != "/etc/hosts" {
                true => {
                    let mut hosts = on_disk.document(path)?;
                    edit::existing(&mut hosts, &["host"]).map(|all| all.remove(&format!("http://{USUAL_MIRROR}")));
                    Some(hosts.to_string())
                }
                false => original.get(path)?,
            };
            self.outcome.changed.extend(on_disk.replace(path, text.as_deref(), 0o644)?.then(|| path.clone()));
        }
        let mut settings = on_disk.document(AGENT_CONFIG)?;
        edit::set(&mut settings, &[], "leaving", true)?;
        let is_changed = on_disk.replace(AGENT_CONFIG, Some(&settings.to_string()), 0o644)?;
        Service::Agent.order(if is_changed { "restart" } else { "start" })
    }

    /// Names what still needs the agent.
    async fn agent_users(&self) -> Result<Option<String>, Error> {
        let (retirement, AgentStatus { readers, .. }) =
            (self.retirement(AGENT), AgentStatus::ask(Path::new(AGENT_SOCKET)).await?);
        if readers.is_empty() {
            return retirement.obstacle().await;
        }
        let containers =
            Vec::from_iter(retirement.inventories().await?.into_iter().flat_map(|(_, own)| own.containers));
        let names = BTreeSet::from_iter(readers.iter().map(|(_, key)| user_of(key, &containers)));
        let names = Vec::from_iter(names.iter().take(MOST_NAMED).map(|name| format!("{name:?}"))).join(", ");
        Ok(Some(format!("The agent stays for {names}, which started lazily, until they have ended.")))
    }

    /// Removes the snapshotter's snapshots, its settings and its data. The kubelet must be stopped.
    async fn let_go(&mut self, snapshotter: &'static str, service: Service) -> Result<(), Error> {
        self.retirement(snapshotter).snapshots().await?;
        let (mut due, is_gone) = (self.write(&self.after.files.clone())?, !self.after.has_plugin(snapshotter));
        self.reload()?;
        // containerd is restarted first, or its calls would restart a socket-activated snapshotter.
        due.retain(|&own| own != service || !is_gone);
        self.restart(&due, true).await?;
        if is_gone {
            service.stop()?;
            clear_run_folder(Path::new(AGENT_RUN));
            let notes = self.retirement(snapshotter).data()?;
            self.outcome.notes.extend(notes);
        }
        let _ = fs::remove_file(Path::new(RUN_FOLDER).join("postponed"));
        units::finish_later(&self.before.files, None).map(drop)
    }
}
