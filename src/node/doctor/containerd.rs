//! Checks that containerd hands layers to the snapshotter with their labels, and that it uses the proxy as a mirror.

use toml::Value;

use super::Findings;
use crate::{
    node::{
        agent::AgentSettings,
        host::{
            Host,
            layout::{CriTables, HOSTS_FOLDER},
            way::Way,
        },
    },
    oci::RegistryName,
};

/// The first host in a registry's `hosts.toml`.
pub struct Mirror {
    path: String,
    url: String,
    settings: toml::Table,
    /// Why containerd does not read that file.
    unread: Option<UnreadHosts>,
}

/// The cause and the fix.
type UnreadHosts = (&'static str, String);

pub fn check(host: &Host, registry: &RegistryName, findings: &mut Findings) -> Option<Mirror> {
    let config = &host.containerd;
    let CriTables { snapshots, registry: in_registry, .. } = CriTables::of(3);
    // The settings are read from the tables of version 3, but an older file has them elsewhere.
    let written = CriTables::of(config.number(&[], "version").unwrap_or(3));
    let name = host.cri_snapshotter();
    let place = |path: &[&str]| {
        format!(
            "[{}] of {}",
            path.iter().map(|key| toml_edit::Key::new(*key).to_string()).collect::<Vec<_>>().join("."),
            host.installation.config
        )
    };
    if !config.text(&["proxy_plugins", name], "address").is_some_and(|address| address.contains("soci")) {
        let message = format!("containerd unpacks images with {name:?}, which starts none lazily.");
        let fix = match config.text(written.snapshots, "snapshotter").filter(|&own| own != name) {
            Some(_) => format!(
                "containerd 2 ignores the snapshotter in a config of version 2 that lists no runtime. \
                 Add runtimes.runc.runtime_type = \"io.containerd.runc.v2\" to {}.",
                place(written.snapshots)
            ),
            None => "Run `soci-proxy node-config --apply`.".into(),
        };
        findings.problem("snapshotter-unused", message, fix);
    }
    // An old table that containerd ignores has been reported above, and the same fix brings this setting back.
    let disables = |table| config.flag(table, "disable_snapshot_annotations");
    let sends_labels = disables(snapshots).or(disables(written.snapshots)) == Some(false);
    let pulls_locally = host.containerd_version < (2, 1)
        || sends_labels
        || host.local_pull_setting().is_some()
        || config.entries(&in_registry, "mirrors").is_some();
    let exports_labels =
        config.text(&["proxy_plugins", name, "exports"], "enable_remote_snapshot_annotations") == Some("true");
    if !sends_labels && (pulls_locally || !exports_labels) {
        let fix = format!("Set disable_snapshot_annotations = false in {}.", place(written.snapshots));
        findings.problem(
            "no-snapshot-labels",
            "containerd does not tell the snapshotter which image a layer belongs to.",
            fix,
        );
    }

    let (folders, find) = (host.hosts_folders(), |root: &str| host.folder_of(root, registry));
    let (folder, unread) = match folders.split(':').filter(|root| !root.is_empty()).find_map(find) {
        Some(folder) if folders.contains(':') && !pulls_locally => {
            (folder, Some("the transfer service does not split a config_path of several folders"))
        }
        Some(folder) => (folder, None),
        None => (find(HOSTS_FOLDER)?, Some("config_path does not lead there")),
    };
    let unread =
        unread.map(|cause| (cause, format!("Set config_path = \"{HOSTS_FOLDER}\" in {}.", place(&written.registry))));
    first_mirror(host, format!("{folder}/hosts.toml"), unread, findings)
}

fn first_mirror(host: &Host, path: String, unread: Option<UnreadHosts>, findings: &mut Findings) -> Option<Mirror> {
    let document = host.files.get(&path).transpose()?.and_then(|text| host.files.parse_toml(&path, &text));
    let document = document
        .inspect_err(|error| {
            findings.problem("hosts-file", error, "Repair the file: containerd ignores a file that it cannot read.")
        })
        .ok()?;
    let all: toml::Table = document.to_string().parse().ok()?;
    let hosts = all.get("host")?.as_table()?;
    let words = hosts
        .values()
        .filter_map(|host| host.get("capabilities"))
        .chain(all.get("capabilities"))
        .filter_map(Value::as_array)
        .flatten();
    let is_known = |word: &&str| {
        matches!(&*word.to_lowercase(), "pull" | "resolve" | "push")
            || (*word == "referrers" && host.containerd_version >= (2, 2))
    };
    if let Some(word) = words.filter_map(Value::as_str).find(|word| !is_known(word)) {
        let message = format!("This containerd does not know the capability {word:?}, and so ignores all of {path}.");
        findings.problem("capability", message, r#"Set capabilities = ["pull", "resolve"]."#);
    }
    let (url, _) = document.get("host")?.as_table_like()?.iter().next()?;
    Some(Mirror { path, url: url.into(), settings: hosts.get(url)?.as_table()?.clone(), unread })
}

pub async fn check_mirror(
    host: &Host,
    registry: &RegistryName,
    mirror: Option<Mirror>,
    agent: Option<&AgentSettings>,
    findings: &mut Findings,
) {
    let Some(Mirror { path, url, settings, unread }) = mirror else {
        let message =
            format!("containerd has no mirror for {registry}, and asks the registry itself for tags and manifests.");
        return findings.problem("no-mirror", message, "Run `soci-proxy node-config --apply` with this --registry.");
    };
    if let Some((cause, fix)) = unread {
        findings.problem("config-path", format!("containerd does not read {path}: {cause}."), fix);
    }
    let lacks = |word: &str| {
        settings.get("capabilities").and_then(Value::as_array).is_some_and(|own| !own.contains(&word.into()))
    };
    if let Some(word) = ["pull", "resolve"].into_iter().find(|word| lacks(word)) {
        let message = format!("The mirror in {path} lacks the capability {word:?}, so containerd skips it.");
        findings.problem("capability", message, r#"Set capabilities = ["pull", "resolve"]."#);
    }
    let way = Way::of_host(&host.files, registry, &path, &url, &settings);
    let is_ours = match agent {
        Some(agent) => Ok(url == agent.mirror_url()),
        None => way.leads_to_proxy().await,
    };
    match is_ours {
        Ok(true) => {}
        Ok(false) => findings.warning(
            "other-mirror",
            format!("containerd tries {:?} first, which does not lead to the proxy.", way.url),
            format!("Put {} first in {path}.", agent.map_or("the proxy".into(), AgentSettings::mirror_url)),
        ),
        Err(error)
            if error.to_string().contains("certificate") && settings.get("skip_verify") == Some(&true.into()) => {}
        Err(error) => findings.unreachable(
            "containerd",
            &way,
            &error,
            &format!("Name its CA as `ca` in {path}, as node-config does with --ca-cert."),
        ),
    }
}
