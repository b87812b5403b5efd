//! Finds out how a host runs containerd: from the running daemon, or else from its unit.

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::{
    files::Files,
    layout::{CONTAINERD_CONFIG, INSTALLATION, UNITS},
    processes::{HostProcess, flag_in},
    unit::Unit,
};

const USUAL_UNIT: &str = "containerd.service";
/// The units of k3s and RKE2, which start a containerd of their own, with their usual data folders.
const RANCHER_UNITS: [(&str, &str); 4] = [
    ("k3s.service", "/var/lib/rancher/k3s"),
    ("k3s-agent.service", "/var/lib/rancher/k3s"),
    ("rke2-server.service", "/var/lib/rancher/rke2"),
    ("rke2-agent.service", "/var/lib/rancher/rke2"),
];
const RANCHER_CONFIG: &str = "agent/etc/containerd/config.toml";

/// It is found once, so that it stays the same while containerd is being restarted.
static HERE: LazyLock<Installation> = LazyLock::new(|| {
    let files = Files::here();
    let at_rest = Installation::at_rest(&files);
    Installation::process().map_or(at_rest.clone(), |process| Installation::of_process(&process, at_rest))
});

/// `node-config` stores this on a host where it is not the usual one, for the times at which containerd does not run.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Installation {
    pub unit: String,
    pub config: String,
    /// The data folder of k3s or RKE2. They write `config` afresh at each start.
    pub rancher: Option<String>,
    /// The values of the flags of these names, which override the config.
    pub root: Option<String>,
    pub state: Option<String>,
    pub address: Option<String>,
    #[serde(skip)]
    pub program: Option<String>,
}

impl Installation {
    pub fn here() -> &'static Self {
        &HERE
    }

    pub fn of(files: &Files) -> Self {
        if files.is_this_host() { Self::here().clone() } else { Self::at_rest(files) }
    }

    /// The running containerd. On a host with two, it is the one of Kubernetes, and not the one that Docker has started.
    pub fn process() -> Option<HostProcess> {
        let rank = |own: &HostProcess| (rancher_of(own).is_none(), own.unit().as_deref() == Some("docker.service"));
        let is_daemon =
            |own: &HostProcess| !own.arguments.iter().any(|word| ["--version", "-v", "config"].contains(&&**word));
        HostProcess::all("containerd").filter(is_daemon).min_by_key(|own| (rank(own), own.started_at))
    }

    pub fn is_usual(&self) -> bool {
        Self { program: None, ..self.clone() } == Self::started_with(USUAL_UNIT, &[])
    }

    fn started_with(unit: &str, arguments: &[String]) -> Self {
        let flag = |names: &[&str]| names.iter().find_map(|name| flag_in(arguments, name)).map(String::from);
        Self {
            unit: unit.into(),
            config: flag(&["config", "c"]).unwrap_or(CONTAINERD_CONFIG.into()),
            rancher: None,
            root: flag(&["root"]),
            state: flag(&["state"]),
            address: flag(&["address", "a"]),
            program: arguments.first().filter(|program| program.starts_with('/')).cloned(),
        }
    }

    /// k3s erases containerd's arguments, but their values follow from its data folder.
    fn of_rancher(unit: &str, folder: &str) -> Self {
        Self {
            unit: unit.into(),
            config: format!("{folder}/{RANCHER_CONFIG}"),
            rancher: Some(folder.into()),
            root: Some(format!("{folder}/agent/containerd")),
            state: Some("/run/k3s/containerd".into()),
            address: Some("/run/k3s/containerd/containerd.sock".into()),
            program: Some(format!(
                "{folder}/{}/containerd",
                if unit.starts_with("rke2") { "bin" } else { "data/current/bin" }
            )),
        }
    }

    fn of_process(process: &HostProcess, at_rest: Self) -> Self {
        let unit = process.unit().unwrap_or(at_rest.unit);
        let mut found = match rancher_of(process) {
            Some(folder) => Self::of_rancher(&unit, &folder),
            None => Self::started_with(&unit, &process.arguments),
        };
        found.config = process.resolve(&found.config);
        // The file that runs has another name if it has been replaced, or if it is k3s, which acts by the name of a link.
        let beside = process.program().map(|program| program.with_file_name("containerd")).filter(|own| own.exists());
        Self { program: beside.map(|own| own.display().to_string()), ..found }
    }

    fn at_rest(files: &Files) -> Self {
        let stored =
            files.on_disk(INSTALLATION).ok().flatten().and_then(|text| serde_json::from_str::<Self>(&text).ok());
        let is_enabled = |unit: &str| {
            files.list(&format!("{UNITS}/multi-user.target.wants")).iter().any(|own| own.ends_with(&format!("/{unit}")))
        };
        let enabled = RANCHER_UNITS.into_iter().find(|(unit, _)| is_enabled(unit));
        let rancher = stored.as_ref().map_or(enabled, |stored| Some((&*stored.unit, stored.rancher.as_deref()?)));
        if let Some((unit, folder)) = rancher {
            return Self::of_rancher(unit, folder);
        }
        let unit = stored.as_ref().map_or(USUAL_UNIT, |stored| &stored.unit);
        let command = Unit::read(files, unit).map(|unit| unit.command()).unwrap_or_default();
        match command.iter().position(|word| word.rsplit('/').next() == Some("containerd")) {
            Some(at) => Self::started_with(unit, &command[at..]),
            None => stored.unwrap_or_else(|| Self::started_with(USUAL_UNIT, &[])),
        }
    }
}

/// Both distributions run containerd from `data/<version>/bin` in their data folder.
fn rancher_of(process: &HostProcess) -> Option<String> {
    let program = process.program()?;
    let folder = program.ancestors().nth(3).filter(|data| data.ends_with("data"))?.parent()?;
    folder.join(RANCHER_CONFIG).exists().then(|| folder.display().to_string())
}
