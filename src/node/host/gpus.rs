//! Finds the containers that would lose their GPUs if systemd reloaded its units.
//!
//! NVIDIA's legacy hook opens a container's control group to the GPUs behind systemd's back. At a reload systemd applies its
//! own rules again, which lack them. Devices that are injected through CDI are in those rules.

use std::{collections::BTreeSet, fs, path::Path};

use serde_json::Value;

use super::{Host, state::entries};

const HOOKS: [&str; 2] = ["nvidia-container-runtime-hook", "nvidia-container-toolkit"];
/// The state folders of the usual containerd, and of one that Docker has started.
const STATE_FOLDERS: [&str; 2] = ["/run/containerd", "/run/docker/containerd/daemon"];

/// Returns the ID of such a container, if one runs.
pub fn fragile_container() -> Option<String> {
    let own = Host::read(Path::new("/")).ok().map(|host| host.containerd_state().to_owned());
    let folders = BTreeSet::from_iter(STATE_FOLDERS.into_iter().map(String::from).chain(own));
    let namespaces = folders.iter().flat_map(|state| entries(&Path::new(state).join("io.containerd.runtime.v2.task")));
    let is_fragile = |bundle: &fs::DirEntry| {
        let spec = fs::read(bundle.path().join("config.json")).unwrap_or_default();
        is_fragile(&serde_json::from_slice(&spec).unwrap_or_default())
    };
    Some(namespaces.flat_map(|own| entries(&own.path())).find(is_fragile)?.file_name().display().to_string())
}

/// `spec` is a container's OCI runtime spec.
fn is_fragile(spec: &Value) -> bool {
    let list = |pointer| spec.pointer(pointer).and_then(Value::as_array).into_iter().flatten();
    let starts = |text: &Value, start| text.as_str().is_some_and(|text| text.starts_with(start));
    let mut hooks =
        list("/hooks/prestart").chain(list("/hooks/createRuntime")).filter_map(|hook| hook["path"].as_str());
    // NVIDIA's runtime adds the hook to every container, but it acts only for one that asks for GPUs.
    let asks = list("/process/env").any(|own| starts(own, "NVIDIA_VISIBLE_DEVICES=") || starts(own, "CUDA_VERSION="))
        || list("/mounts").any(|mount| starts(&mount["destination"], "/var/run/nvidia-container-devices"));
    let is_privileged =
        list("/linux/resources/devices").last().is_some_and(|rule| rule["allow"] == true && rule["type"].is_null());
    // A control group that systemd manages is named `slice:prefix:name`.
    let is_systemds = spec["linux"]["cgroupsPath"].as_str().is_some_and(|path| path.matches(':').count() == 2);
    hooks.any(|path| HOOKS.iter().any(|hook| path.ends_with(hook))) && asks && is_systemds && !is_privileged
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_an_unprivileged_container_that_has_gpus_from_the_hook_in_a_group_of_systemd_is_fragile() {
        let fragile = json!({
            "hooks": { "prestart": [{ "path": "/usr/local/nvidia/toolkit/nvidia-container-runtime-hook" }] },
            "process": { "env": ["NVIDIA_VISIBLE_DEVICES=GPU-1"] },
            "linux": { "cgroupsPath": "kubepods.slice:cri-containerd:1", "resources": { "devices": [{ "allow": false }] } },
        });
        assert!(is_fragile(&fragile));
        for (pointer, value) in [
            ("/hooks/prestart/0/path", json!("/usr/bin/nvidia-cdi-hook")),
            ("/process/env/0", json!("HOME=/")),
            ("/linux/cgroupsPath", json!("/kubepods/1")),
            ("/linux/resources/devices/0/allow", json!(true)),
        ] {
            let mut safe = fragile.clone();
            *safe.pointer_mut(pointer).unwrap() = value;
            assert!(!is_fragile(&safe), "{pointer}");
        }
    }
}
