//! Writes containerd's config.

use toml_edit::DocumentMut;

use super::{
    edit::{self, Setting},
    full_pulls, hosts, mirrors, own_file,
    plan::{ContainerdLine, Plan, PullMode},
};
use crate::node::{
    Error,
    host::{
        AGENT, Host, OVERLAY, SOCI,
        configs::{HostConfig, MIGRATES_EACH_FILE, config_files},
        files::Files,
        layout::{AGENT_SOCKET, CriTables, HOSTS_FOLDER, INSTALLATION, SNAPSHOTTER_SOCKET, TRANSFER},
        versions,
    },
};

/// What decides the edits of each of containerd's files.
struct Edits<'a> {
    plan: &'a Plan,
    before: &'a Host,
    /// The file that takes our settings.
    own: &'a str,
    /// CRI's `config_path`.
    folders: &'a str,
    transfers: bool,
    followers: Vec<Setting<'a>>,
    /// Whether containerd reads CRI's settings from the tables of version 2, in a file of that version.
    is_migrated: bool,
}

pub fn configure(plan: &Plan, files: &mut Files) -> Result<(), Error> {
    let version = match (plan.containerd, versions::of_containerd(files)) {
        (Some(ContainerdLine::V1), _) => (1, 7),
        (Some(ContainerdLine::V2), installed) => installed.filter(|&own| own >= (2, 0)).unwrap_or((2, 2)),
        (None, installed) => installed.unwrap_or((2, 2)),
    };
    let before = Host::with_containerd(files.clone(), version)?;
    if !before.installation.is_usual() {
        files.put(INSTALLATION, &format!("{:#}\n", serde_json::json!(before.installation)))?;
    }
    let folders = Some(before.hosts_folders()).filter(|own| !own.is_empty()).unwrap_or(HOSTS_FOLDER);
    let transfers = full_pulls::use_transfer_service(plan, &before, folders)?;
    let folders = if transfers { hosts::first_of(folders) } else { folders };
    let own = own_file::prepare(&before, files)?;
    mirrors::write_hosts(&before, files, hosts::first_of(folders))?;

    let (followers, merged) = (followers(plan, &before)?, HostConfig::of_containerd(files, version)?);
    let is_migrated = !((2, 0)..MIGRATES_EACH_FILE).contains(&version) || merged.number(&[], "version") == Some(2);
    let edits = Edits { plan, before: &before, own: &own, folders, transfers, followers, is_migrated };
    config_files(files)?.iter().try_for_each(|path| edits.file(files, path))?;
    check(plan, &Host::with_containerd(files.clone(), version)?, folders)?;
    plan.registries.iter().try_for_each(|registry| hosts::configure(plan, version, files, folders, registry))
}

impl Edits<'_> {
    /// Our own file gets every setting. Another file gets those that it would override.
    fn file(&self, files: &mut Files, path: &str) -> Result<(), Error> {
        let (&Self { plan, before, own, folders, .. }, read) = (self, files.document(path)?);
        let (version, has) = (before.containerd_version, |table: &[&str]| edit::get(&read, table).is_some());
        let is_generated = before.installation.rancher.is_some() && path == before.installation.config;
        let is_old = version < (2, 0)
            || (self.is_migrated
                && read.get("version").and_then(|own| own.as_integer()) == Some(2)
                && !has(&CriTables::of(3).cri));
        // Before containerd 2, an imported file with CRI's section replaces all of it. NVIDIA's toolkit writes such a file.
        let takes_all = path == own || (version < (2, 0) && has(&CriTables::of(2).cri));
        // A `registry` in an old table replaces the new one whole.
        let is_set = |(table, key, _): &Setting<'_>| {
            has(&[table, &[*key][..]].concat()) || (*key == "config_path" && has(table) && !is_generated)
        };
        let in_layout = |layout| {
            let is_own_layout = takes_all && is_old == (layout == 2);
            self.settings(layout).into_iter().filter(move |own| is_own_layout || is_set(own))
        };
        let followers = self.followers.iter().filter(|own| is_set(own)).cloned();
        let mut settings = Vec::from_iter(in_layout(2).chain(followers).chain(in_layout(3)));
        // containerd 2 ignores the snapshotter in an old table that lists no runtime.
        if takes_all && is_old && plan.snapshotter().is_some() && !has(CriTables::RUNTIME_LISTS[0]) {
            settings.push((
                [CriTables::RUNTIME_LISTS[0], &["runc"]].concat(),
                "runtime_type",
                "io.containerd.runc.v2".into(),
            ));
        }
        let has_unpack_list = has(&[&TRANSFER[..], &["unpack_config"]].concat());
        files.edit_toml(if is_generated { own } else { path }, |config| {
            if !mirrors::named_in(before).is_empty() {
                mirrors::remove(config);
            }
            settings.into_iter().try_for_each(|(table, key, value)| edit::set(config, &table, key, value))?;
            if let Some(name) = plan.snapshotter().filter(|_| path == own) {
                add_plugin(before, config, name, name == AGENT || plan.pull != PullMode::Lazy)?;
            }
            if version >= (2, 0) && !is_generated && (path == own || has_unpack_list) {
                transfer_service(plan, config, hosts::first_of(folders))?;
            }
            Ok(())
        })
    }

    /// The settings for pulls through CRI, in the tables of this version of the config.
    fn settings(&self, layout: i64) -> Vec<Setting<'static>> {
        let CriTables { snapshots, registry, .. } = CriTables::of(layout);
        let mut settings = vec![(registry.into(), "config_path", self.folders.into())];
        // This also keeps CRI from the transfer service, which ignores a config_path with several folders.
        if let Some(name) = self.plan.snapshotter() {
            settings.push((snapshots.into(), "snapshotter", name.into()));
            settings.push((snapshots.into(), "disable_snapshot_annotations", false.into()));
        }
        settings.extend(full_pulls::settings(self.plan, layout, self.transfers));
        settings
    }
}

/// Fails unless containerd would end up with our settings, once it has merged all of its files.
fn check(plan: &Plan, after: &Host, folders: &str) -> Result<(), Error> {
    let cause = if !mirrors::named_in(after).is_empty() {
        "its template has registry.mirrors, which containerd refuses together with a config_path: move them to registries.yaml"
    } else if after.hosts_folders() != folders || plan.snapshotter().is_some_and(|name| after.cri_snapshotter() != name)
    {
        "containerd would not read our settings from it, since its imports mix versions: give them all the same version"
    } else {
        return Ok(());
    };
    Err(after.files.wrong(&after.installation.config, None, cause))
}

/// The kubelet pulls an image into CRI's default snapshotter, and containerd unpacks it again from the blobs for a runtime
/// class that names another. A runtime that names the default so far has needed no blobs, which may be discarded, and so
/// it follows the default.
fn followers<'a>(plan: &Plan, before: &'a Host) -> Result<Vec<Setting<'a>>, Error> {
    let Some(name) = plan.snapshotter() else { return Ok(Vec::new()) };
    let (same, others): (Vec<_>, Vec<_>) = before
        .containerd
        .runtime_snapshotters()
        .into_iter()
        .partition(|(_, own)| [before.cri_snapshotter(), name].contains(own));
    match others.first().filter(|_| name == SOCI && plan.pull == PullMode::Lazy) {
        Some((table, other)) => Err(format!(
            "the runtime {:?} has the snapshotter {other:?}, which needs an image's blobs, and the stock snapshotter never \
             fetches them: use the agent, or --pull containerd",
            table.last().unwrap_or(&"")
        )
        .into()),
        None => Ok(same.into_iter().map(|(table, _)| (table, "snapshotter", name.into())).collect()),
    }
}

/// A pod with a user namespace fails unless the snapshotter `remaps`. But when the stock one is lazy, such a pod's exit
/// would close layers that other containers use.
pub fn add_plugin(host: &Host, config: &mut DocumentMut, name: &str, remaps: bool) -> Result<(), String> {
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
    // The kubelet watches the disk of this folder.
    let data = host.data_of(name).0;
    if name == SOCI || data != host.plugin_folder(name) {
        edit::set(config, &exports, "root", data.display().to_string())?;
    }
    edit::set(config, &exports, "enable_remote_snapshot_annotations", "true")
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
