//! Writes containerd's config, its `hosts.toml` for each registry, and `/etc/hosts`.

use std::path::Path;

use globset::Glob;
use toml_edit::{Array, DocumentMut, Item};

use super::{
    CONTAINERD_CONFIG, Error, Notes, Plan, SNAPSHOTTER_SOCKET, SNAPSHOTTER_STATE, edit,
    files::Files,
    plan::{Containerd, Pull, Way, ca_path},
    versions,
};
use crate::oci::RegistryName;

pub const HOSTS_FOLDER: &str = "/etc/containerd/certs.d";
/// What containerd 2.2 and later import if the config lists no `imports`.
const DEFAULT_IMPORTS: &str = "conf.d/*.toml";
pub const TRANSFER: [&str; 2] = ["plugins", "io.containerd.transfer.v1.local"];
/// The number of concurrent downloads. EKS uses the same number for SOCI's parallel pull.
pub const DOWNLOADS: i64 = 20;
pub const CHUNK_SIZE: i64 = 16 << 20;

/// The paths of the TOML tables that hold CRI's settings. They depend on the config file's version.
pub struct Tables {
    pub cri: [&'static str; 2],
    pub snapshots: &'static [&'static str],
    pub registry: [&'static str; 3],
}

impl Tables {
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

pub fn configure(plan: &Plan, files: &mut Files) -> Result<(), Error> {
    let containerd = plan.containerd.unwrap_or_else(|| match versions::installed(files, "containerd") {
        Some((1, _)) => Containerd::V1,
        _ => Containerd::V2,
    });
    let imports = config_files(files)?.split_off(1);
    let read = imports.iter().map(|path| files.document(path)).collect::<Result<Vec<_>, _>>()?;
    // containerd refuses an imported file whose version is newer than the main config's.
    let oldest = read.iter().filter_map(version_of).fold(if containerd == Containerd::V1 { 2 } else { 3 }, i64::max);
    let (mut folders, mut version) = (String::new(), 0);
    files.edit_toml(CONTAINERD_CONFIG, |config| {
        main_config(plan, containerd, oldest, config).map(|chosen| (folders, version) = chosen)
    })?;
    // An imported file overrides the main config: key by key, or before containerd 2 by replacing CRI's whole section.
    // NVIDIA's toolkit writes such a file, with a copy of that section as it was when the toolkit ran.
    for (path, import) in imports.iter().zip(read) {
        let version = version_of(&import).unwrap_or(version);
        if edit::get(&import, &Tables::of(version).cri).is_some() {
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
    containerd: Containerd,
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
    let registry = Tables::of(version).registry;
    let in_registry = |key| edit::get(config, &registry)?.get(key);
    let entries = |key| in_registry(key).and_then(Item::as_table_like).into_iter().flat_map(|table| table.iter());
    let has_tls = containerd == Containerd::V1 && entries("configs").any(|(_, settings)| settings.get("tls").is_some());
    if let Some(key) = entries("mirrors").next().map(|_| "mirrors").or(has_tls.then_some("configs.*.tls")) {
        return Err(format!(
            "it has registry.{key}, which containerd refuses together with a config_path: move them to hosts.toml files"
        ));
    }
    let folders = cri_settings(plan, version, HOSTS_FOLDER, config)?;
    if plan.uses_snapshotter() {
        let (plugin, exports) = (["proxy_plugins", "soci"], ["proxy_plugins", "soci", "exports"]);
        edit::set(config, &plugin, "type", "snapshot")?;
        edit::set(config, &plugin, "address", SNAPSHOTTER_SOCKET)?;
        // A pod with a user namespace fails without these capabilities. But on a lazy node with no agent, such a pod's
        // exit would break other containers (see `agent::remapped`), so they are not added there.
        let is_safe = plan.agent.is_some() || plan.pull != Pull::Lazy;
        let mut capabilities =
            edit::get(config, &plugin).and_then(|own| own.get("capabilities")?.as_array()).cloned().unwrap_or_default();
        for wanted in ["remap-ids", "multi-remap-ids"] {
            if capabilities.iter().all(|own| own.as_str() != Some(wanted)) {
                capabilities.push(wanted);
            }
        }
        if is_safe {
            edit::set(config, &plugin, "capabilities", capabilities)?;
        }
        if edit::get(config, &exports).is_none_or(|exports| exports.get("root").is_none()) {
            edit::set(config, &exports, "root", SNAPSHOTTER_STATE)?;
        }
        edit::set(config, &exports, "enable_remote_snapshot_annotations", "true")?;
    }
    if version > 2 {
        transfer_service(plan, config, first_of(&folders))?;
    }
    Ok((folders, version))
}

/// Sets CRI's settings in one file, and returns the file's `config_path`. A file that has none gets `otherwise`.
fn cri_settings(plan: &Plan, version: i64, otherwise: &str, config: &mut DocumentMut) -> Result<String, String> {
    let Tables { cri, snapshots, registry } = Tables::of(version);
    let own = edit::get(config, &registry).and_then(|registry| registry.get("config_path")?.as_str());
    let folders = own.filter(|folders| !folders.is_empty()).unwrap_or(otherwise).to_owned();
    edit::set(config, &registry, "config_path", &folders)?;
    // Both branches also keep CRI from using the transfer service, which ignores a config_path with several folders.
    if plan.uses_snapshotter() {
        edit::set(config, snapshots, "snapshotter", "soci")?;
        edit::set(config, snapshots, "disable_snapshot_annotations", false)?;
        // containerd 2 ignores those two settings in a version 2 file that lists no runtime.
        let runc = [snapshots, &["runtimes", "runc"]].concat();
        if version == 2 && edit::get(config, &runc[..runc.len() - 1]).is_none() {
            edit::set(config, &runc, "runtime_type", "io.containerd.runc.v2")?;
        }
    } else {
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
    let missing: &[&str] = match listed[..] {
        _ if !plan.uses_snapshotter() || listed.contains(&"soci") => &[],
        [] => &["overlayfs", "soci"],
        _ => &["soci"],
    };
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
    containerd: Containerd,
    files: &mut Files,
    root: &str,
    registry: &RegistryName,
) -> Result<(), Error> {
    if plan.way == Way::Dns && plan.ca.is_none() {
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
        if plan.way == Way::Dns {
            let earlier = hosts.get("ca").and_then(Item::as_value).cloned();
            let mut trusted = earlier
                .iter()
                .flat_map(|ca| ca.as_array().map_or(vec![ca], |all| all.iter().collect()))
                .cloned()
                .collect::<Array>();
            trusted.push(ca_path());
            return edit::set(hosts, &[], "ca", trusted);
        }
        // Before 2.2, the capability `referrers` makes containerd drop the whole file.
        let mirror = ["host", &plan.proxy];
        edit::set(hosts, &mirror, "capabilities", Array::from_iter(["pull", "resolve"]))?;
        if containerd == Containerd::V2 {
            edit::set(hosts, &mirror, "dial_timeout", "3s")?;
        }
        if plan.ca.is_some() {
            edit::set(hosts, &mirror, "ca", ca_path())?;
        }
        edit::put_first(hosts, "host", &plan.proxy);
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
        (Way::Forward, _) => {}
        // The first line for a name wins.
        (Way::Dns, Some(address)) => files.put(
            "/etc/hosts",
            &format!("{address} {names} # soci-proxy\n{}", files.get("/etc/hosts")?.unwrap_or_default()),
        )?,
        (Way::Dns, None) => {
            notes.push(format!("In the nodes' DNS, but not the proxy's, point these names at {}: {names}", plan.proxy))
        }
    }
    Ok(())
}
