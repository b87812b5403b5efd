//! Reads a node's current setup: the configs and versions of containerd and the stock snapshotter.

pub mod configs;
pub mod files;
pub mod gpus;
pub mod installation;
pub mod kubernetes;
pub mod layout;
pub mod mounts;
pub mod processes;
pub mod services;
pub mod state;
pub mod unit;
pub mod versions;
pub mod way;

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use toml::{Table, Value};

use self::{
    configs::HostConfig,
    files::Files,
    installation::Installation,
    layout::{
        CONTAINERD_ROOT, CONTAINERD_SOCKET, CriTables, DOCKER_CONFIG, SNAPSHOTTER_CONFIG, SNAPSHOTTER_STATE,
        USUAL_HOSTS_FOLDERS, folders_for,
    },
    processes::flag_in,
    services::Service,
    state::{DataFolder, entries},
    unit::{Unit, UnitEnvironment},
    versions::ProgramVersion,
    way::Way,
};
use super::Error;
use crate::oci::RegistryName;

/// These are the names under which containerd knows the snapshotters. nerdctl tells a snapshotter which image a layer
/// belongs to only if its name has `soci` in it, or that of another lazy one.
pub const AGENT: &str = "soci-proxy";
pub const SOCI: &str = "soci";
pub const OVERLAY: &str = "overlayfs";

pub struct Host {
    pub files: Files,
    pub installation: Installation,
    pub containerd: HostConfig,
    pub containerd_version: ProgramVersion,
    pub snapshotter_version: Option<ProgramVersion>,
    pub snapshotter: HostConfig,
}

impl Host {
    pub fn read(root: &Path) -> Result<Self, Error> {
        Self::of(Files::under(Some(root)))
    }

    pub fn of(files: Files) -> Result<Self, Error> {
        let main = HostConfig::read(&files, &Installation::of(&files).config)?;
        let is_old = main.number(&[], "version") == Some(2) && main.table(&CriTables::of(3).cri).is_none();
        let version = versions::of_containerd(&files).unwrap_or(if is_old { (1, 7) } else { (2, 2) });
        Self::with_containerd(files, version)
    }

    pub fn with_containerd(files: Files, containerd_version: ProgramVersion) -> Result<Self, Error> {
        Ok(Self {
            installation: Installation::of(&files),
            containerd: HostConfig::of_containerd(&files, containerd_version)?,
            containerd_version,
            snapshotter_version: versions::installed(&files, versions::SNAPSHOTTER),
            snapshotter: HostConfig::read(&files, SNAPSHOTTER_CONFIG)?,
            files,
        })
    }

    /// Version 4 of the config keeps this setting in a different table.
    pub fn containerd_socket(&self) -> &str {
        let places = [&["plugins", "io.containerd.server.v1.grpc"][..], &["grpc"]];
        let set = places.into_iter().find_map(|place| self.containerd.text(place, "address"));
        self.installation.address.as_deref().or(set).unwrap_or(CONTAINERD_SOCKET)
    }

    pub fn containerd_state(&self) -> &str {
        self.installation.state.as_deref().or(self.containerd.text(&[], "state")).unwrap_or("/run/containerd")
    }

    fn containerd_root(&self) -> &Path {
        Path::new(self.installation.root.as_deref().or(self.containerd.text(&[], "root")).unwrap_or(CONTAINERD_ROOT))
    }

    /// The name of the snapshotter that CRI uses for pods.
    pub fn cri_snapshotter(&self) -> &str {
        self.containerd.text(CriTables::of(3).snapshots, "snapshotter").unwrap_or(OVERLAY)
    }

    pub fn has_plugin(&self, snapshotter: &str) -> bool {
        self.containerd.text(&["proxy_plugins", snapshotter], "address").is_some()
    }

    /// Whether the stock snapshotter is set to start images lazily.
    pub fn starts_lazily(&self) -> bool {
        self.snapshotter.flag(&["pull_modes", "parallel_pull_unpack"], "enable") != Some(true)
    }

    /// Where a snapshotter has its data or, if it has none yet, where it is to have it: on the disk of the node's images.
    pub fn data_of(&self, snapshotter: &str) -> DataFolder {
        let stock_command = match snapshotter {
            SOCI => Unit::read(&self.files, Service::Snapshotter.unit()).map(|unit| unit.command()).unwrap_or_default(),
            _ => Vec::new(),
        };
        let exported = self.containerd.text(&["proxy_plugins", snapshotter, "exports"], "root");
        if let Some(folder) = exported.or(flag_in(&stock_command, "root")) {
            return DataFolder(folder.into());
        }
        let usual =
            DataFolder(if snapshotter == SOCI { SNAPSHOTTER_STATE.into() } else { self.plugin_folder(snapshotter) });
        let is_used =
            self.files.path(&usual.snapshots().to_string_lossy()).is_some_and(|own| entries(&own).next().is_some());
        let disk = |path: &Path| {
            let path = self.files.path(&path.to_string_lossy())?;
            path.ancestors().find_map(|own| own.metadata().ok()).map(|own| own.dev())
        };
        let (root, moved) = (
            self.containerd_root(),
            self.containerd.text(&["plugins", "io.containerd.snapshotter.v1.overlayfs"], "root_path"),
        );
        let images = moved.map_or_else(|| self.plugin_folder(OVERLAY), PathBuf::from);
        match () {
            // The operator may have given the usual folder a disk of its own.
            () if is_used || usual.0.parent().is_some_and(|parent| disk(parent) != disk(&usual.0)) => usual,
            () if moved.is_some() || disk(&images) != disk(root) => DataFolder(images.join(snapshotter)),
            () if root == Path::new(CONTAINERD_ROOT) && disk(root) == disk(&usual.0) => usual,
            () => DataFolder(self.plugin_folder(snapshotter)),
        }
    }

    /// Where containerd expects a snapshotter's data, unless its plugin exports another root.
    pub fn plugin_folder(&self, snapshotter: &str) -> PathBuf {
        self.containerd_root().join(format!("io.containerd.snapshotter.v1.{snapshotter}"))
    }

    /// A service's environment variables, from its systemd unit and drop-ins.
    pub fn environment_of(&self, service: Service) -> Result<UnitEnvironment, Error> {
        Ok(Unit::read(&self.files, service.unit_in(&self.installation))?.environment)
    }

    /// The variables that a daemon runs with. Unlike its unit's, they include those that a script or a parent has set.
    pub fn running_environment_of(&self, service: Service) -> Result<UnitEnvironment, Error> {
        let running = self.files.is_this_host().then(|| service.process()?.environment()).flatten();
        running.map_or_else(|| self.environment_of(service), Ok)
    }

    /// The folders in which CRI looks for registries' settings, separated by colons.
    pub fn hosts_folders(&self) -> &str {
        let registry = CriTables::of(3).registry;
        let has_default = self.containerd_version >= (2, 0) && self.containerd.entries(&registry, "mirrors").is_none();
        self.containerd.text(&registry, "config_path").unwrap_or(if has_default { USUAL_HOSTS_FOLDERS } else { "" })
    }

    /// A setting, other than mirrors, for which CRI pulls by itself and not through the transfer service.
    pub fn local_pull_setting(&self) -> Option<&'static str> {
        let (config, CriTables { cri, registry, .. }) = (&self.containerd, CriTables::of(3));
        let flags = [
            ("use_local_image_pull", true),
            ("image_pull_with_sync_fs", true),
            ("discard_unpacked_layers", true),
            ("disable_snapshot_annotations", false),
        ];
        let flag = flags.into_iter().find(|&(key, value)| config.flag(&cri, key) == Some(value)).map(|(key, _)| key);
        let downloads =
            Some("max_concurrent_downloads").filter(|key| config.number(&cri, key).is_some_and(|own| own != 3));
        flag.or(downloads).or(["configs", "auths"].into_iter().find(|key| config.entries(&registry, key).is_some()))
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
            server = HostConfig::read(&self.files, &path)?.0;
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

        let variables = self.running_environment_of(Service::Containerd)?;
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
