//! Reads a node's current setup: the configs and versions of containerd and the stock snapshotter.

pub mod files;
pub mod kubernetes;
pub mod layout;
pub mod mounts;
pub mod processes;
pub mod services;
pub mod state;
pub mod versions;
pub mod way;

use std::{collections::HashMap, path::Path};

use toml::{Table, Value};

use self::{
    files::Files,
    layout::{
        CONTAINERD_CONFIG, CONTAINERD_SOCKET, CriTables, DOCKER_CONFIG, SNAPSHOTTER_CONFIG, SNAPSHOTTER_STATE,
        config_files, folders_for, unit_files,
    },
    services::Service,
    state::DataFolder,
    versions::ProgramVersion,
    way::Way,
};
use super::Error;
use crate::{base::net::Proxies, oci::RegistryName};

/// These are the names under which containerd knows the snapshotters. nerdctl tells a snapshotter which image a layer
/// belongs to only if its name has `soci` in it, or that of another lazy one.
pub const AGENT: &str = "soci-proxy";
pub const SOCI: &str = "soci";
pub const OVERLAY: &str = "overlayfs";

pub struct Host {
    pub files: Files,
    pub containerd: HostConfig,
    pub containerd_version: ProgramVersion,
    pub snapshotter_version: Option<ProgramVersion>,
    pub snapshotter: HostConfig,
}

pub struct HostConfig(pub Table);

impl HostConfig {
    /// containerd's config with its imports, as containerd of that version merges them.
    pub fn of_containerd(files: &Files, version: ProgramVersion) -> Result<Self, Error> {
        // Before 2.0, a plugin's whole section comes from the last file that has one.
        let (mut all, depth) = (Table::new(), if version < (2, 0) { 1 } else { usize::MAX });
        for path in config_files(files)? {
            merge(&mut all, table(files, &path)?, depth);
        }
        Ok(Self(all))
    }

    /// The path of containerd's socket. Version 4 of the config keeps this setting in a different table.
    pub fn grpc_address(&self) -> &str {
        let places = [&["plugins", "io.containerd.server.v1.grpc"][..], &["grpc"]];
        places.into_iter().find_map(|place| self.text(place, "address")).unwrap_or(CONTAINERD_SOCKET)
    }

    pub fn get(&self, path: &[&str], key: &str) -> Option<&Value> {
        path.iter().try_fold(&self.0, |table, key| table.get(*key)?.as_table())?.get(key)
    }

    pub fn flag(&self, path: &[&str], key: &str) -> Option<bool> {
        self.get(path, key)?.as_bool()
    }

    pub fn number(&self, path: &[&str], key: &str) -> Option<i64> {
        self.get(path, key)?.as_integer()
    }

    pub fn text(&self, path: &[&str], key: &str) -> Option<&str> {
        self.get(path, key)?.as_str().filter(|text| !text.is_empty())
    }
}

impl Host {
    pub fn read(root: &Path) -> Result<Self, Error> {
        Self::of(Files::under(Some(root)))
    }

    pub fn of(files: Files) -> Result<Self, Error> {
        let is_old = table(&files, CONTAINERD_CONFIG)?.get("version") == Some(&2.into());
        let containerd_version =
            versions::installed(&files, "containerd").unwrap_or(if is_old { (1, 7) } else { (2, 2) });
        Ok(Self {
            containerd: HostConfig::of_containerd(&files, containerd_version)?,
            containerd_version,
            snapshotter_version: versions::installed(&files, versions::SNAPSHOTTER),
            snapshotter: HostConfig(table(&files, SNAPSHOTTER_CONFIG)?),

            files,
        })
    }

    pub fn containerd_socket(&self) -> &str {
        self.containerd.grpc_address()
    }

    pub fn cri_tables(&self) -> CriTables {
        CriTables::of(self.containerd.number(&[], "version").unwrap_or(3))
    }

    /// The name of the snapshotter that CRI uses for pods.
    pub fn cri_snapshotter(&self) -> &str {
        self.containerd.text(self.cri_tables().snapshots, "snapshotter").unwrap_or(OVERLAY)
    }

    pub fn has_plugin(&self, snapshotter: &str) -> bool {
        self.containerd.text(&["proxy_plugins", snapshotter], "address").is_some()
    }

    /// Whether the stock snapshotter is set to start images lazily.
    pub fn starts_lazily(&self) -> bool {
        self.snapshotter.flag(&["pull_modes", "parallel_pull_unpack"], "enable") != Some(true)
    }

    pub fn data_of(&self, snapshotter: &str) -> DataFolder {
        let exported = self.containerd.text(&["proxy_plugins", snapshotter, "exports"], "root");
        let root = Path::new(self.containerd.text(&[], "root").unwrap_or("/var/lib/containerd"));
        DataFolder(match exported {
            Some(folder) => folder.into(),
            None if snapshotter == SOCI => SNAPSHOTTER_STATE.into(),
            None => root.join(format!("io.containerd.snapshotter.v1.{snapshotter}")),
        })
    }

    /// A service's environment variables, from its systemd unit and drop-ins.
    pub fn environment_of(&self, service: Service) -> Result<UnitEnvironment, Error> {
        environment(&self.files, &unit_files(&self.files, service.unit())).map(UnitEnvironment)
    }

    /// The folders in which CRI looks for registries' settings, separated by colons.
    pub fn hosts_folders(&self) -> &str {
        let default = if self.containerd_version < (2, 0) { "" } else { "/etc/containerd/certs.d:/etc/docker/certs.d" };
        self.containerd.text(&self.cri_tables().registry, "config_path").unwrap_or(default)
    }

    pub fn folder_of(&self, root: &str, registry: &RegistryName) -> Option<String> {
        folders_for(root, registry).into_iter().find(|folder| !self.files.list(folder).is_empty())
    }

    /// The hosts from which containerd pulls a registry's images, in order, other than `ours`. Each comes with the settings
    /// for [`Way::upstream`] that hold the node's own credentials.
    pub fn ways_to(&self, registry: &RegistryName, ours: &[String]) -> Result<Vec<(Way, Table)>, Error> {
        let mut roots = self.hosts_folders().split(':').filter(|root| !root.is_empty());
        let folder = roots.find_map(|root| self.folder_of(root, registry)).unwrap_or_default();
        let path = format!("{folder}/hosts.toml");
        let (mut server, mut hosts) = (Table::new(), Vec::new());
        if !folder.is_empty() && self.files.exists(&path) {
            server = table(&self.files, &path)?;
            let in_order = self.files.document(&path)?;
            let urls = in_order.get("host").and_then(|own| own.as_table_like()).into_iter().flat_map(|own| own.iter());
            hosts.extend(
                urls.filter_map(|(url, _)| Some((url.to_owned(), server.get("host")?.get(url)?.as_table()?.clone()))),
            );
        } else if !folder.is_empty() {
            // Without a `hosts.toml`, containerd reads the folder as Docker does.
            let with = |end| Vec::from_iter(self.files.list(&folder).into_iter().filter(|path| path.ends_with(end)));
            let pairs =
                with(".cert").into_iter().map(|cert| vec![cert.clone(), format!("{}key", &cert[..cert.len() - 4])]);
            server.extend([("ca".into(), with(".crt").into()), ("client".into(), Vec::from_iter(pairs).into())]);
        }
        let named = server.get("server").and_then(Value::as_str).map(String::from);
        hosts.push((named.unwrap_or_else(|| Way::usual_url(registry, false)), server));

        let variables = self.environment_of(Service::Containerd)?;
        let docker = Some(DOCKER_CONFIG).filter(|path| self.files.exists(path)).and_then(|path| self.files.path(path));
        let way = |(url, settings): (String, Table)| {
            let (mut way, mut login) =
                (Way::of_host(&self.files, registry, &path, &url, &settings), Way::without_login());
            way.proxy = variables.proxy_for(&way.url);
            login.extend(docker.as_ref().map(|path| ("docker_config".into(), path.display().to_string().into())));
            // A client's certificate is a file that holds its key too, or a pair of files.
            let client = settings.get("client").map(|own| own.get(0).unwrap_or(own));
            let pair = [0, 1].map(|nth| client.and_then(|own| own.get(nth).unwrap_or(own).as_str()));
            let named = ["client_cert", "client_key"].into_iter().zip(pair);
            login.extend(named.filter_map(|(key, name)| Some((key.into(), Way::beside(&path, name?).into()))));
            (way, login)
        };
        Ok(hosts.into_iter().filter(|(url, _)| !ours.contains(url)).map(way).collect())
    }
}

pub struct UnitEnvironment(HashMap<String, String>);

impl UnitEnvironment {
    /// Looks a variable up in upper and then lower case, as Go does for proxies.
    pub fn get(&self, name: &str) -> Option<&str> {
        [name.to_owned(), name.to_lowercase()]
            .iter()
            .find_map(|name| self.0.get(name).filter(|value| !value.is_empty()))
            .map(|value| &**value)
    }

    /// The forward proxy through which a Go program with these variables requests this URL.
    pub fn proxy_for(&self, url: &str) -> Option<String> {
        let proxies = Proxies::new(|name| self.get(name).map(String::from));
        let proxy = proxies.as_go(&url.parse().ok()?)?;
        Some(proxy.as_str().trim_end_matches('/').into())
    }
}

fn table(files: &Files, path: &str) -> Result<Table, Error> {
    let text = files.get(path)?.unwrap_or_default();
    files.parse_toml(path, &text).map(|_| text.parse().unwrap_or_default())
}

/// Merges `from` into `into`. Tables nested deeper than `depth` are replaced instead of merged.
fn merge(into: &mut Table, from: Table, depth: usize) {
    for (key, value) in from {
        match (into.get_mut(&key), value) {
            (Some(Value::Table(into)), Value::Table(from)) if depth > 0 => merge(into, from, depth - 1),
            (_, value) => drop(into.insert(key, value)),
        }
    }
}

fn environment(files: &Files, units: &[String]) -> Result<HashMap<String, String>, Error> {
    let (mut words, mut from_files) = (Vec::new(), Vec::new());
    for text in units.iter().map(|unit| files.get(unit)).collect::<Result<Vec<_>, _>>()?.iter().flatten() {
        for (key, value) in text.lines().filter_map(|line| line.split_once('=')) {
            match key.trim() {
                "Environment" => words.extend(value.split_whitespace().map(String::from)),

                "EnvironmentFile" => from_files.extend(
                    files
                        .get(value.trim().trim_start_matches('-'))?
                        .iter()
                        .flat_map(|text| text.lines().map(String::from)),
                ),
                _ => {}
            }
        }
    }
    let pair = |word: &String| {
        word.replace(['"', '\''], "").split_once('=').map(|(name, value)| (name.trim().into(), value.trim().into()))
    };
    Ok(words.iter().chain(&from_files).filter_map(pair).collect())
}
