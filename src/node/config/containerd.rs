//! Writes containerd's config, its `hosts.toml` for each registry, and `/etc/hosts`.

use toml_edit::{Array, DocumentMut, Item};

use super::{
    edit,
    plan::{ContainerdLine, NodeWay, Plan, PullMode},
};
use crate::{
    node::{
        Error, Notes,
        agent::USUAL_MIRROR,
        host::{
            AGENT, OVERLAY,
            files::Files,
            layout::{
                AGENT_SOCKET, CA_FILE, CONTAINERD_CONFIG, CriTables, HOSTS_FOLDER, SNAPSHOTTER_SOCKET,
                SNAPSHOTTER_STATE, config_files, folders_for,
            },
            versions,
        },
    },
    oci::RegistryName,
};

pub const TRANSFER: [&str; 2] = ["plugins", "io.containerd.transfer.v1.local"];
/// The number of concurrent downloads. EKS uses the same number for SOCI's parallel pull.
pub const DOWNLOADS: i64 = 20;
pub const CHUNK_SIZE: i64 = 16 << 20;

pub fn configure(plan: &Plan, files: &mut Files) -> Result<(), Error> {
    let containerd = plan.containerd.unwrap_or_else(|| match versions::installed(files, "containerd") {
        Some((1, _)) => ContainerdLine::V1,
        _ => ContainerdLine::V2,
    });
    let imports = config_files(files)?.split_off(1);
    let read = imports.iter().map(|path| files.document(path)).collect::<Result<Vec<_>, _>>()?;
    // containerd refuses an imported file whose version is newer than the main config's.
    let oldest =
        read.iter().filter_map(version_of).fold(if containerd == ContainerdLine::V1 { 2 } else { 3 }, i64::max);
    let (mut folders, mut version) = (String::new(), 0);
    files.edit_toml(CONTAINERD_CONFIG, |config| {
        main_config(plan, containerd, oldest, config).map(|chosen| (folders, version) = chosen)
    })?;
    // An imported file overrides the main config: key by key, or before containerd 2 by replacing CRI's whole section.
    // NVIDIA's toolkit writes such a file, with a copy of that section as it was when the toolkit ran.
    for (path, import) in imports.iter().zip(read) {
        let version = version_of(&import).unwrap_or(version);
        if edit::get(&import, &CriTables::of(version).cri).is_some() {
            files.edit_toml(path, |import| cri_settings(plan, version, &folders, import).map(|own| folders = own))?;
        }
    }
    plan.registries.iter().try_for_each(|registry| hosts(plan, containerd, files, first_of(&folders), registry))
}

fn version_of(config: &DocumentMut) -> Option<i64> {
    config.get("version")?.as_integer()
}

fn first_of(folders: &str) -> &str {
    folders.split(':').next().unwrap_or(HOSTS_FOLDER)
}

/// Edits the main config, and returns its `config_path` and its version. A config with no version gets `new_version`.
fn main_config(
    plan: &Plan,
    containerd: ContainerdLine,
    new_version: i64,
    config: &mut DocumentMut,
) -> Result<(String, i64), String> {
    let version = match version_of(config) {
        Some(version @ 2..=4) => version,
        Some(version @ 5..) => return Err(format!("it is of version {version}, and this program knows 2 to 4")),
        _ if ["plugins", "disabled_plugins", "required_plugins"].iter().any(|key| config.contains_key(key)) => {
            return Err(
                "it is of version 1: add `version = 2` and full plugin names, as `containerd config migrate` does"
                    .into(),
            );
        }
        _ => new_version,
    };
    edit::set(config, &[], "version", version)?;
    let registry = CriTables::of(version).registry;
    let in_registry = |key| edit::get(config, &registry)?.get(key);
    let entries = |key| in_registry(key).and_then(Item::as_table_like).into_iter().flat_map(|table| table.iter());
    let has_tls =
        containerd == ContainerdLine::V1 && entries("configs").any(|(_, settings)| settings.get("tls").is_some());
    if let Some(key) = entries("mirrors").next().map(|_| "mirrors").or(has_tls.then_some("configs.*.tls")) {
        return Err(format!(
            "it has registry.{key}, which containerd refuses together with a config_path: move them to hosts.toml files"
        ));
    }
    let folders = cri_settings(plan, version, HOSTS_FOLDER, config)?;
    if let Some(name) = plan.snapshotter() {
        add_plugin(config, name, name == AGENT || plan.pull != PullMode::Lazy)?;
    }
    if version > 2 {
        transfer_service(plan, config, first_of(&folders))?;
    }
    Ok((folders, version))
}

/// A pod with a user namespace fails unless the snapshotter `remaps`. But when the stock one is lazy, such a pod's exit
/// would close layers that other containers use.
pub fn add_plugin(config: &mut DocumentMut, name: &str, remaps: bool) -> Result<(), String> {
    let (plugin, exports) = (["proxy_plugins", name], ["proxy_plugins", name, "exports"]);
    edit::set(config, &plugin, "type", "snapshot")?;
    edit::set(config, &plugin, "address", if name == AGENT { AGENT_SOCKET } else { SNAPSHOTTER_SOCKET })?;
    let mut capabilities =
        edit::get(config, &plugin).and_then(|own| own.get("capabilities")?.as_array()).cloned().unwrap_or_default();
    for wanted in ["remap-ids", "multi-remap-ids"] {
        if capabilities.iter().all(|own| own.as_str() != Some(wanted)) {
            capabilities.push(wanted);
        }
    }
    if remaps {
        edit::set(config, &plugin, "capabilities", capabilities)?;
    }
    // The agent's data is where containerd expects it.
    if name != AGENT && edit::get(config, &exports).is_none_or(|exports| exports.get("root").is_none()) {
        edit::set(config, &exports, "root", SNAPSHOTTER_STATE)?;
    }
    edit::set(config, &exports, "enable_remote_snapshot_annotations", "true")
}

/// Sets CRI's settings in one file, and returns the file's `config_path`. A file that has none gets `otherwise`.
fn cri_settings(plan: &Plan, version: i64, otherwise: &str, config: &mut DocumentMut) -> Result<String, String> {
    let CriTables { cri, snapshots, registry } = CriTables::of(version);
    let own = edit::get(config, &registry).and_then(|registry| registry.get("config_path")?.as_str());
    let folders = own.filter(|folders| !folders.is_empty()).unwrap_or(otherwise).to_owned();
    edit::set(config, &registry, "config_path", &folders)?;
    // Both branches also keep CRI from using the transfer service, which ignores a config_path with several folders.
    if let Some(name) = plan.snapshotter() {
        edit::set(config, snapshots, "snapshotter", name)?;
        edit::set(config, snapshots, "disable_snapshot_annotations", false)?;
        // containerd 2 ignores those two settings in a version 2 file that lists no runtime.
        let runc = [snapshots, &["runtimes", "runc"]].concat();
        if version == 2 && edit::get(config, &runc[..runc.len() - 1]).is_none() {
            edit::set(config, &runc, "runtime_type", "io.containerd.runc.v2")?;
        }
    }
    if plan.pull == PullMode::Containerd || (plan.parallel_fallback && plan.agent.is_some()) {
        edit::set(config, &cri, "max_concurrent_downloads", DOWNLOADS)?;
        if version > 2 {
            edit::set(config, &cri, "concurrent_layer_fetch_buffer", CHUNK_SIZE)?;
        }
    }
    Ok(folders)
}

/// Configures the transfer service, which `ctr images pull` uses.
fn transfer_service(plan: &Plan, config: &mut DocumentMut, folder: &str) -> Result<(), String> {
    edit::set(config, &TRANSFER, "config_path", folder)?;
    let listed = edit::get(config, &TRANSFER).and_then(|transfer| transfer.get("unpack_config"));
    let listed: Vec<_> =
        (0..).map_while(|at| listed?.get(at)).filter_map(|entry| entry.get("snapshotter")?.as_str()).collect();
    // An `unpack_config` list replaces the default list, so a new one must include overlayfs too.
    let own = plan.snapshotter().filter(|name| !listed.contains(name));
    let missing = Vec::from_iter(own.filter(|_| listed.is_empty()).map(|_| OVERLAY).into_iter().chain(own));
    missing.iter().try_for_each(|&name| {
        edit::prepend(
            config,
            &TRANSFER,
            "unpack_config",
            edit::entry([("platform", "linux".into()), ("snapshotter", name.into())]),
        )
    })
}

fn hosts(
    plan: &Plan,
    containerd: ContainerdLine,
    files: &mut Files,
    root: &str,
    registry: &RegistryName,
) -> Result<(), Error> {
    if plan.way == NodeWay::Dns && plan.ca.is_none() && plan.agent.is_none() {
        return Ok(());
    }
    let own = format!("{}/{registry}", root.trim_end_matches('/'));
    let in_use = folders_for(root, registry)
        .into_iter()
        .find(|folder| files.list(folder).iter().any(|path| files.get(path).is_ok_and(|text| text.is_some())));
    let path =
        format!("{}/hosts.toml", in_use.as_ref().filter(|folder| !folder.ends_with("/_default")).unwrap_or(&own));
    // A new hosts.toml hides `_default` and any certificates in its own folder, so it must inherit their settings.
    if let Some(folder) = in_use.filter(|_| files.get(&path).is_ok_and(|text| text.is_none())) {
        let inherited = format!("{folder}/hosts.toml");
        match files.get(&inherited)? {
            Some(text) => files.parse_toml(&inherited, &text).and_then(|_| files.put(&path, &text))?,
            None => carry_certificates(files, &folder, &path)?,
        }
    }
    files.edit_toml(&path, |hosts| {
        if plan.way == NodeWay::Dns && plan.ca.is_some() {
            let earlier = hosts.get("ca").and_then(Item::as_value).cloned();
            let mut trusted = earlier
                .iter()
                .flat_map(|ca| ca.as_array().map_or(vec![ca], |all| all.iter().collect()))
                .cloned()
                .collect::<Array>();
            trusted.push(CA_FILE);
            edit::set(hosts, &[], "ca", trusted)?;
        }
        let url = match (&plan.agent, plan.way) {
            (Some(_), _) => format!("http://{USUAL_MIRROR}"),
            (None, NodeWay::Forward) => plan.proxy.clone(),
            (None, NodeWay::Dns) => return Ok(()),
        };
        // Before 2.2, the capability `referrers` makes containerd drop the whole file.
        let mirror = ["host", &url];
        edit::set(hosts, &mirror, "capabilities", Array::from_iter(["pull", "resolve"]))?;
        if containerd == ContainerdLine::V2 && plan.agent.is_none() {
            edit::set(hosts, &mirror, "dial_timeout", "3s")?;
        }
        if plan.ca.is_some() && plan.agent.is_none() {
            edit::set(hosts, &mirror, "ca", CA_FILE)?;
        }
        edit::put_first(hosts, "host", &url);
        Ok(())
    })
}

fn carry_certificates(files: &mut Files, folder: &str, path: &str) -> Result<(), Error> {
    let found = files.list(folder);
    let ca: Array = found.iter().filter(|path| path.ends_with(".crt")).collect();
    let pair = |cert: &String| Some(Array::from_iter([cert.clone(), format!("{}.key", cert.strip_suffix(".cert")?)]));
    let client: Array = found.iter().filter_map(pair).collect();
    files.edit_toml(path, |hosts| {
        [("ca", ca), ("client", client)]
            .into_iter()
            .filter(|(_, paths)| !paths.is_empty())
            .try_for_each(|(key, paths)| edit::set(hosts, &[], key, paths))
    })
}

pub fn point_names(plan: &Plan, files: &mut Files, notes: &mut Notes) -> Result<(), Error> {
    let names = plan.host_names().join(" ");
    match (plan.way, plan.address) {
        (NodeWay::Forward, _) => {}
        // The first line for a name wins.
        (NodeWay::Dns, Some(address)) => files.put(
            "/etc/hosts",
            &format!("{address} {names} # soci-proxy\n{}", files.get("/etc/hosts")?.unwrap_or_default()),
        )?,
        (NodeWay::Dns, None) => {
            notes.push(format!("In the nodes' DNS, but not the proxy's, point these names at {}: {names}", plan.proxy))
        }
    }
    Ok(())
}
