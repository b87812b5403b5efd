use std::{fs, net::TcpStream};

use bytes::Bytes;
use reqwest::Method;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Answer, Authority, Client, Daemon, Image, Issued, Manifest, Network};

/// Debian's `docker-registry`, which has no referrers API.
pub struct Registry {
    pub daemon: Daemon,
    pub client: Client,
    pub url: String,
    folder: TempDir,
}

impl Registry {
    /// The login that pushes.
    const OWNER: &str = "owner:owner-password";

    pub fn start(network: &Network) -> Self {
        Self::at(network, &address())
    }

    pub fn at(_: &Network, address: &str) -> Self {
        Self::run(crate::scratch(), Client::new(address), json!({ "http": { "addr": address } }))
    }

    /// With TLS, and passwords. `client` is the certificate with which to push, if it is to ask for one.
    pub fn private(_: &Network, authority: &Authority, logins: &[&str], client: Option<&Issued>) -> Self {
        Self::secure(&address(), "origin.test", authority, Some(logins), client)
    }

    /// With TLS for `name`, on port 443 of `host`. It is public unless it has a `login`.
    pub fn named(_: &Network, host: &str, name: &str, authority: &Authority, login: Option<&str>) -> Self {
        Self::secure(&format!("{host}:443"), name, authority, login.as_ref().map(std::slice::from_ref), None)
    }

    fn secure(
        address: &str,
        name: &str,
        authority: &Authority,
        logins: Option<&[&str]>,
        client: Option<&Issued>,
    ) -> Self {
        let (folder, own) = (crate::scratch(), authority.issue(&[name, address.split(':').next().expect("a host")]));
        let issuers: Vec<_> = client.map(|_| authority.path()).into_iter().collect();
        let tls = json!({ "certificate": own.cert, "key": own.key, "clientcas": issuers });
        let mut settings =
            json!({ "http": { "addr": address, "tls": tls, "relativeurls": address.ends_with(":443") } });
        if let Some(logins) = logins {
            write_logins(&folder, logins);
            settings["auth"] = json!({ "htpasswd": { "realm": "rig", "path": folder.path().join("htpasswd") } });
        }
        Self::run(folder, Client::secure(address, authority, client).login(Self::OWNER), settings)
    }

    fn run(folder: TempDir, client: Client, mut config: Value) -> Self {
        (config["version"], config["log"]) = (json!("0.1"), json!({ "level": "error" }));
        config["validation"] = json!({ "manifests": { "urls": { "allow": ["^https://layers.test/"] } } });
        config["storage"] = json!({ "filesystem": { "rootdirectory": folder.path().join("data") } });
        fs::write(folder.path().join("config.yml"), config.to_string()).expect("a scratch file");
        let mut command = Daemon::command("docker-registry");
        let mut daemon = Daemon::start("the registry", command.arg("serve").arg(folder.path().join("config.yml")));
        daemon.until("it listens", |_| TcpStream::connect(config["http"]["addr"].as_str()?).ok());
        Self { daemon, url: client.base().into(), client, folder }
    }

    /// By its access log. The test's own servers are in 10.77.0.0/24, and pods in 10.244.0.0/16.
    pub fn requests_from_nodes(&self) -> usize {
        let log = self.daemon.log();
        let clients: Vec<_> =
            log.lines().filter(|line| line.contains(" /v2/")).filter_map(|line| line.split(' ').next()).collect();
        assert!(!clients.is_empty(), "the registry logs its requests");
        let is_node = |client: &&&str| ["10.77.", "10.78."].iter().any(|nodes| client.starts_with(nodes));
        clients.iter().filter(is_node).filter(|client| !client.starts_with("10.77.0.")).count()
    }

    /// Replaces those that it accepts.
    pub fn set_logins(&self, logins: &[&str]) {
        write_logins(&self.folder, logins);
    }

    pub fn push(&self, repository: &str, tag: &str, image: &Image) {
        image.blobs().for_each(|(digest, bytes)| self.push_blob(repository, &digest, bytes));
        self.push_manifest(repository, tag, &image.manifest);
    }

    pub fn push_blob(&self, repository: &str, digest: &str, bytes: Bytes) {
        let upload =
            Answer::to(self.client.request(Method::POST, &format!("/v2/{repository}/blobs/uploads/"))).expect(202);
        let target = format!("{}&digest={digest}", upload.header("location"));
        Answer::to(self.client.request(Method::PUT, &target).body(bytes)).expect(201);
    }

    pub fn push_manifest(&self, repository: &str, reference: &str, manifest: &Manifest) {
        let request = self.client.request(Method::PUT, &format!("/v2/{repository}/manifests/{reference}"));
        Answer::to(request.header("content-type", &manifest.media_type).body(manifest.bytes.clone())).expect(201);
    }
}

fn address() -> String {
    format!("{}:5002", Network::HOST)
}

fn write_logins(folder: &TempDir, logins: &[&str]) {
    let line = |login: &&str| {
        let (user, password) = login.split_once(':').expect("user:password");
        format!("{user}:{}\n", bcrypt::hash(password, 4).expect("a hash"))
    };
    let lines: String = logins.iter().chain([&Registry::OWNER]).map(line).collect();
    fs::write(folder.path().join("htpasswd"), lines).expect("a scratch file");
}
