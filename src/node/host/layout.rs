//! Says where a host keeps the files of containerd, the snapshotters, the kubelet and systemd.

use crate::oci::RegistryName;

pub const CONTAINERD_CONFIG: &str = "/etc/containerd/config.toml";
pub const CONTAINERD_SOCKET: &str = "/run/containerd/containerd.sock";
pub const HOSTS_FOLDER: &str = "/etc/containerd/certs.d";
/// Where containerd 2 looks for registries' settings if its config names no folder.
pub const USUAL_HOSTS_FOLDERS: &str = "/etc/containerd/certs.d:/etc/docker/certs.d";
pub const CONTAINERD_ROOT: &str = "/var/lib/containerd";
pub const SNAPSHOTTER_CONFIG: &str = "/etc/soci-snapshotter-grpc/config.toml";
pub const SNAPSHOTTER_SOCKET: &str = "/run/soci-snapshotter-grpc/soci-snapshotter-grpc.sock";
pub const SNAPSHOTTER_STATE: &str = "/var/lib/soci-snapshotter-grpc";
pub const DOCKER_CONFIG: &str = "/root/.docker/config.json";
/// Where kubeadm and EKS keep the kubelet's config.
pub const KUBELET_CONFIGS: [&str; 2] = ["/var/lib/kubelet/config.yaml", "/etc/kubernetes/kubelet/config.json"];
pub const UNITS: &str = "/etc/systemd/system";
/// A unit in a later folder overrides one in an earlier folder.
pub const UNIT_FOLDERS: [&str; 5] =
    ["/lib/systemd/system", "/usr/lib/systemd/system", "/usr/local/lib/systemd/system", "/run/systemd/system", UNITS];

pub const AGENT_CONFIG: &str = "/etc/soci-proxy/agent.toml";
pub const INSTALLATION: &str = "/etc/soci-proxy/containerd.json";
pub const CA_FOLDER: &str = "/etc/soci-proxy/certs";
pub const CA_FILE: &str = "/etc/soci-proxy/certs/ca.crt";
/// Holds our lock files and timestamp files. A reboot clears it.
pub const RUN_FOLDER: &str = "/run/soci-proxy";
pub const AGENT_RUN: &str = "/run/soci-proxy/agent";
pub const AGENT_SOCKET: &str = "/run/soci-proxy/agent/agent.sock";

pub const TRANSFER: [&str; 2] = ["plugins", "io.containerd.transfer.v1.local"];
pub const OLD_CRI: &str = "io.containerd.grpc.v1.cri";
const IMAGES: &str = "io.containerd.cri.v1.images";

/// The paths of the TOML tables that hold CRI's settings. They depend on the config file's version.
pub struct CriTables {
    pub cri: [&'static str; 2],
    pub snapshots: &'static [&'static str],
    pub registry: [&'static str; 3],
}

impl CriTables {
    /// The tables, of any version, whose entries are runtime classes that may name a snapshotter.
    pub const RUNTIME_LISTS: [&'static [&'static str]; 3] = [
        &["plugins", OLD_CRI, "containerd", "runtimes"],
        &["plugins", "io.containerd.cri.v1.runtime", "containerd", "runtimes"],
        &["plugins", IMAGES, "runtime_platforms"],
    ];

    pub fn of(version: i64) -> Self {
        match version {
            ..=2 => Self {
                cri: ["plugins", OLD_CRI],
                snapshots: &["plugins", OLD_CRI, "containerd"],
                registry: ["plugins", OLD_CRI, "registry"],
            },
            _ => Self {
                cri: ["plugins", IMAGES],
                snapshots: &["plugins", IMAGES],
                registry: ["plugins", IMAGES, "registry"],
            },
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
