//! Pulls and runs an image with containerd's own client, on a host that has no other.

use std::{
    io::{self, IsTerminal},
    os::unix::process::CommandExt,
    path::Path,
    process::Command,
};

use super::{
    Doing, Error,
    agent::{AGENT_CONFIG, AgentSettings, AgentStatus},
    host::{AGENT, Host},
};
use crate::{oci::ImageName, store::nonce};

pub struct Ctr {
    host: Host,
    agent: AgentSettings,
}

impl Ctr {
    pub fn find() -> Result<Self, Error> {
        rustix::process::geteuid().is_root().then_some(()).ok_or("containerd takes orders only from root: use sudo")?;
        Ok(Self { agent: AgentSettings::load(Path::new(AGENT_CONFIG))?, host: Host::read(Path::new("/"))? })
    }

    fn command(&self, words: &[&str]) -> Command {
        let beside = self.host.installation.program.as_ref().map(|own| Path::new(own).with_file_name("ctr"));
        let mut ctr = Command::new(beside.filter(|own| own.exists()).unwrap_or("ctr".into()));
        ctr.args(["--address", self.host.containerd_socket()]).args(words).args(["--snapshotter", AGENT]);
        ctr
    }

    /// Returns whether the image is lazy now.
    pub async fn pull(&self, image: &ImageName, login: Option<&str>) -> Result<bool, Error> {
        let (mut pull, name) = (self.command(&["images", "pull"]), image.to_string());
        // ctr takes one folder, which must be the one that has the registry's settings.
        let roots =
            self.host.hosts_folders().split(':').find(|root| self.host.folder_of(root, &image.registry).is_some());
        pull.args(roots.map(|root| format!("--hosts-dir={root}"))).args(login.map(|login| format!("--user={login}")));
        // The standard output is the container's.
        let status =
            pull.arg(&name).stdout(io::stderr()).status().doing("cannot run ctr, which comes with containerd")?;
        status.success().then_some(()).ok_or_else(|| format!("ctr could not pull {name}"))?;
        Ok(AgentStatus::ask(&self.agent.socket()).await?.unfinished.iter().any(|layer| layer.image == name))
    }

    /// Replaces this process with one that runs the container, and so returns only an error.
    pub fn run(&self, image: &ImageName, command: &[String]) -> io::Error {
        let mut run = self.command(&["run", "--rm"]);
        run.args((io::stdin().is_terminal() && io::stdout().is_terminal()).then_some("--tty"));
        run.args([image.to_string(), format!("soci-proxy-{}", nonce())]).args(command).exec()
    }
}
