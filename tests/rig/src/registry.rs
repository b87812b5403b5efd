use std::{fs, net::TcpStream};

use bytes::Bytes;
use reqwest::Method;
use serde_json::json;
use tempfile::TempDir;

use crate::{Answer, Client, Daemon, Image, Manifest, Network};

/// Debian's `docker-registry`, which has no referrers API.
pub struct Registry {
    pub daemon: Daemon,
    pub client: Client,
    pub address: String,
    _folder: TempDir,
}

impl Registry {
    pub fn start(_: &Network) -> Self {
        let (folder, address) = (crate::scratch(), format!("{}:5002", Network::HOST));
        let config = json!({
            "version": "0.1",
            "log": { "level": "error" },
            "storage": { "filesystem": { "rootdirectory": folder.path().join("data") } },
            "http": { "addr": address },
        });
        fs::write(folder.path().join("config.yml"), config.to_string()).expect("a scratch file");
        let mut command = Daemon::command("docker-registry");
        let mut daemon = Daemon::start("the registry", command.arg("serve").arg(folder.path().join("config.yml")));
        daemon.until("it listens", |_| TcpStream::connect(&address).ok());
        Self { daemon, client: Client::new(&address), address, _folder: folder }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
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
