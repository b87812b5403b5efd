//! Says where a host keeps the files of containerd, the snapshotters, the kubelet and systemd.

use std::path::Path;

use globset::Glob;
use toml_edit::Item;

use super::{files::Files, versions};
use crate::{node::Error, oci::RegistryName};

pub const CONTAINERD_CONFIG: &str = "/etc/containerd/config.toml";
pub const CONTAINERD_SOCKET: &str = "/run/containerd/containerd.sock";
pub const HOSTS_FOLDER: &str = "/etc/containerd/certs.d";
/// What containerd 2.2 and later import if the config lists no `imports`.
const DEFAULT_IMPORTS: &str = "conf.d/*.toml";
pub const SNAPSHOTTER_CONFIG: &str = "/etc/soci-snapshotter-grpc/config.toml";
pub const SNAPSHOTTER_SOCKET: &str = "/run/soci-snapshotter-grpc/soci-snapshotter-grpc.sock";
pub const SNAPSHOTTER_STATE: &str = "/var/lib/soci-snapshotter-grpc";
pub const DOCKER_CONFIG: &str = "/root/.docker/config.json";
/// Where kubeadm and EKS keep the kubelet's config.
pub const KUBELET_CONFIGS: [&str; 2] = ["/var/lib/kubelet/config.yaml", "/etc/kubernetes/kubelet/config.json"];
pub const UNITS: &str = "/etc/systemd/system";
pub const UNIT_FOLDERS: [&str; 4] =
    ["/usr/lib/systemd/system", "/usr/local/lib/systemd/system", "/run/systemd/system", UNITS];

pub const AGENT_CONFIG: &str = "/etc/soci-proxy/agent.toml";
pub const CA_FOLDER: &str = "/etc/soci-proxy/certs";
pub const CA_FILE: &str = "/etc/soci-proxy/certs/ca.crt";
/// Holds our lock files and timestamp files. A reboot clears it.
pub const RUN_FOLDER: &str = "/run/soci-proxy";
pub const AGENT_RUN: &str = "/run/soci-proxy/agent";
pub const AGENT_SOCKET: &str = "/run/soci-proxy/agent/agent.sock";

/// The paths where systemd looks for a unit, followed by the paths of its drop-ins.
pub fn unit_files(files: &Files, unit: &str) -> Vec<String> {
    let units = UNIT_FOLDERS.map(|folder| format!("{folder}/{unit}"));
    units.iter().cloned().chain(units.iter().flat_map(|unit| files.list(&format!("{unit}.d")))).collect()
}

/// The paths of the TOML tables that hold CRI's settings. They depend on the config file's version.
pub struct CriTables {
    pub cri: [&'static str; 2],
    pub snapshots: &'static [&'static str],
    pub registry: [&'static str; 3],
}

impl CriTables {
    pub fn of(version: i64) -> Self {
        const OLD: &str = "io.containerd.grpc.v1.cri";
        const NEW: &str = "io.containerd.cri.v1.images";
        match version {
            ..=2 => Self {
                cri: ["plugins", OLD],
                snapshots: &["plugins", OLD, "containerd"],
                registry: ["plugins", OLD, "registry"],
            },
            _ => Self { cri: ["plugins", NEW], snapshots: &["plugins", NEW], registry: ["plugins", NEW, "registry"] },
        }
    }
}

/// The folders in which containerd looks for a registry's settings, in order. It uses the first that exists.
pub fn folders_for(root: &str, registry: &RegistryName) -> Vec<String> {
    let portable = registry.as_str().split_once(':').map(|(host, port)| format!("{host}_{port}_"));
    portable
        .into_iter()
        .chain([registry.to_string(), "_default".into()])
        .map(|name| format!("{}/{name}", root.trim_end_matches('/')))
        .collect()
}

/// containerd's config, and then the files that it imports, in the order in which containerd reads them.
pub fn config_files(files: &Files) -> Result<Vec<String>, Error> {
    let patterns = match files.document(CONTAINERD_CONFIG)?.get("imports").and_then(Item::as_array) {
        Some(listed) => listed.iter().filter_map(|pattern| pattern.as_str().map(String::from)).collect(),
        None if versions::installed(files, "containerd").is_none_or(|version| version >= (2, 2)) => {
            vec![DEFAULT_IMPORTS.into()]
        }
        None => Vec::new(),
    };
    let matching = |pattern| {
        let pattern = Path::new(CONTAINERD_CONFIG).with_file_name("").join(pattern).display().to_string();
        let (glob, (folder, _)) = (Glob::new(&pattern).ok()?.compile_matcher(), pattern.rsplit_once('/')?);
        Some(files.list(folder).into_iter().filter(move |path| glob.is_match(path) && path != CONTAINERD_CONFIG))
    };
    Ok([CONTAINERD_CONFIG.into()].into_iter().chain(patterns.into_iter().filter_map(matching).flatten()).collect())
}
