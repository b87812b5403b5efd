use std::{
    fs,
    ops::Deref,
    path::{Path, PathBuf},
};

use tempfile::TempDir;

use crate::{Client, Daemon};

#[derive(Clone, Default)]
pub struct Launch {
    pub binary: PathBuf,
    pub arguments: Vec<String>,
    /// The text of a config file.
    pub config: Option<String>,
    pub variables: Vec<(String, String)>,
}

/// The real binary, with a cache folder of its own. It derefs to a client of its pull listener.
pub struct Proxy {
    pub daemon: Daemon,
    pub address: String,
    pub admin: Client,
    pub launch: Launch,
    client: Client,
    cache: TempDir,
}

impl Launch {
    pub fn new(binary: impl Into<PathBuf>, arguments: &[&str]) -> Self {
        Self { binary: binary.into(), arguments: owned(arguments), ..Self::default() }
    }

    pub fn config(self, text: &str) -> Self {
        Self { config: Some(text.into()), ..self }
    }

    pub fn variables(self, more: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) -> Self {
        let more = more.into_iter().map(|(name, value)| (name.into(), value.into()));
        Self { variables: self.variables.into_iter().chain(more).collect(), ..self }
    }

    pub fn start(self) -> Proxy {
        let names_upstream = self.arguments.contains(&"--upstream".into())
            || self.config.as_ref().is_some_and(|config| config.contains("[[upstream]]"));
        assert!(names_upstream, "no default upstream may be dialled");
        let cache = crate::scratch();
        let (daemon, address, admin) = self.run(cache.path(), &[]);
        Proxy { daemon, client: Client::new(&address), address, admin, launch: self, cache }
    }

    fn run(&self, cache: &Path, more: &[&str]) -> (Daemon, String, Client) {
        let (mut command, folder) = (Daemon::command(&self.binary), crate::scratch());
        command.arg("serve").args(&self.arguments).args(more).env("SOCI_PROXY_CACHE_DIR", cache);
        command.env("SOCI_PROXY_LISTEN", "127.0.0.1:0").env("SOCI_PROXY_ADMIN_LISTEN", "127.0.0.1:0");
        if let Some(config) = &self.config {
            fs::write(folder.path().join("proxy.toml"), config).expect("a scratch file");
            command.arg("--config").arg(folder.path().join("proxy.toml"));
        }
        let mut daemon = Daemon::start("the proxy", command.envs(self.variables.clone()));
        let [address, admin] =
            [["Listening on ", r#""listen":""#], ["Admin on ", r#""admin_listen":""#]].map(|labels| {
                let after = |log: &str, label| Some(log.split_once(label)?.1.split_once(['\n', '"'])?.0.to_owned());
                daemon.until("it listens", |daemon| labels.into_iter().find_map(|label| after(&daemon.log(), label)))
            });
        (daemon, address, Client::new(&admin))
    }
}

impl Proxy {
    pub fn start(binary: impl Into<PathBuf>, arguments: &[&str]) -> Self {
        Launch::new(binary, arguments).start()
    }

    /// Kills it if it still runs, and starts it on the same folder, with `more` arguments for this run.
    pub fn restart(&mut self, more: &[&str]) {
        self.daemon.kill();
        (self.daemon, self.address, self.admin) = self.launch.run(self.cache.path(), more);
        self.client = Client::new(&self.address);
    }

    /// With SIGTERM, which lets chunks reach the disk.
    pub fn stop(&mut self) {
        self.daemon.terminate();
        assert!(self.daemon.exit_status().success());
    }

    /// One of the admin API's verbs, which must succeed.
    pub fn order(&self, action: &str, image: &str) {
        self.admin.post(&format!("/api/v1/{action}"), &serde_json::json!({ "image": image })).expect(200);
    }

    /// `warm` or `inspect`, aimed at this proxy.
    pub fn command(&self, name: &str) -> std::process::Command {
        let mut command = Daemon::command(&self.launch.binary);
        command.args([name, "--admin", self.admin.base()]);
        command
    }

    /// The sum of the series that start with `name`.
    pub fn metric(&self, name: &str) -> f64 {
        let text = String::from_utf8_lossy(&self.admin.get("/metrics").expect(200).body).into_owned();
        text.lines()
            .filter(|line| line.starts_with(name))
            .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok())
            .sum()
    }

    /// Which tier has the byte at `offset`.
    pub fn tier(&self, path: &str, offset: usize) -> String {
        self.range(path, &format!("{offset}-{offset}")).expect(206).header("soci-proxy-tier").into()
    }

    pub fn cache_dir(&self) -> &Path {
        self.cache.path()
    }

    /// The lines of this run's log that hold `text`.
    pub fn logged(&self, text: &str) -> usize {
        self.daemon.log().lines().filter(|line| line.contains(text)).count()
    }
}

impl Deref for Proxy {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

fn owned(arguments: &[&str]) -> Vec<String> {
    arguments.iter().map(|&argument| argument.into()).collect()
}
