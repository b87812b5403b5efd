use std::{
    ops::Deref,
    path::{Path, PathBuf},
};

use tempfile::TempDir;

use crate::{Client, Daemon};

/// The real binary, with a cache folder of its own. It derefs to a client of its pull listener.
pub struct Proxy {
    pub daemon: Daemon,
    pub address: String,
    pub admin: Client,
    client: Client,
    binary: PathBuf,
    arguments: Vec<String>,
    cache: TempDir,
}

impl Proxy {
    /// `arguments` must name an upstream, so that no default one can be dialled.
    pub fn start(binary: impl Into<PathBuf>, arguments: &[&str]) -> Self {
        assert!(arguments.contains(&"--upstream") || arguments.contains(&"--config"));
        let (binary, cache, arguments) = (binary.into(), crate::scratch(), owned(arguments));
        let (daemon, address, admin) = launch(&binary, cache.path(), &arguments);
        Self { daemon, client: Client::new(&address), address, admin, binary, arguments, cache }
    }

    /// Kills it if it still runs, and starts it on the same folder, with `more` arguments for this run.
    pub fn restart(&mut self, more: &[&str]) {
        self.daemon.kill();
        let arguments = [self.arguments.clone(), owned(more)].concat();
        (self.daemon, self.address, self.admin) = launch(&self.binary, self.cache.path(), &arguments);
        self.client = Client::new(&self.address);
    }

    /// With SIGTERM, which lets chunks reach the disk.
    pub fn stop(&mut self) {
        self.daemon.terminate();
        assert!(self.daemon.exit_status().success());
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

fn launch(binary: &Path, cache: &Path, arguments: &[String]) -> (Daemon, String, Client) {
    let mut command = Daemon::command(binary);
    command.arg("serve").args(arguments).env("SOCI_PROXY_CACHE_DIR", cache);
    command.env("SOCI_PROXY_LISTEN", "127.0.0.1:0").env("SOCI_PROXY_ADMIN_LISTEN", "127.0.0.1:0");
    let mut daemon = Daemon::start("the proxy", &mut command);
    let [address, admin] = ["Listening on ", "Admin on "].map(|label| {
        daemon.until("it listens", |daemon| Some(daemon.log().split_once(label)?.1.split_once('\n')?.0.to_owned()))
    });
    (daemon, address, Client::new(&admin))
}
