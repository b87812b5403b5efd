//! MinIO, and a plain client of it.

use aws_lc_rs::hmac;
use bytes::Bytes;
use reqwest::{Method, blocking::RequestBuilder};
use tempfile::TempDir;

use crate::{Answer, Client, Daemon, Launch, Network, aws_variables, digest, installed};

pub struct S3 {
    pub daemon: Daemon,
    pub address: String,
    client: Client,
    _folder: TempDir,
}

pub struct Object {
    pub key: String,
    pub size: u64,
    pub modified: String,
}

impl S3 {
    pub const BUCKET: &str = "s3://cache/region";
    pub const KMS_KEY: &str = "rig-key";

    pub fn start(_: &Network) -> Self {
        let (folder, address) = (crate::scratch(), format!("{}:9000", Network::HOST));
        let mut command = Daemon::command(installed("bin/minio"));
        command
            .args(["server", "--quiet", "--address", &address])
            .arg(folder.path().join("data"))
            .env("HOME", folder.path());
        command.envs([
            ("MINIO_ROOT_USER", "rig-user"),
            ("MINIO_ROOT_PASSWORD", "rig-secret"),
            ("MINIO_BROWSER", "off"),
            ("MINIO_UPDATE", "off"),
        ]);
        command.env("MINIO_KMS_SECRET_KEY", format!("{}:{}=", Self::KMS_KEY, "A".repeat(43)));
        let s3 = Self {
            daemon: Daemon::start("MinIO", &mut command),
            client: Client::new(&address),
            address,
            _folder: folder,
        };
        crate::eventually("MinIO has a bucket", || {
            s3.signed(Method::PUT, "", "").send().ok().filter(|answer| answer.status() == 200)
        });
        s3
    }

    /// Makes a proxy a replica, which reaches this store at `address`. Nodes reach it through a balancer, as `proxy.test`.
    pub fn replica_through(&self, address: &str, mut launch: Launch) -> Launch {
        launch.arguments.extend(["--bucket".into(), Self::BUCKET.into()]);
        launch
            .variables(aws_variables(&format!("http://{address}")))
            .variables([("SOCI_PROXY_HOST_NAMES", "proxy.test")])
    }

    pub fn replica(&self, launch: Launch) -> Launch {
        self.replica_through(&self.address, launch)
    }

    /// `query` is sorted and encoded.
    fn signed(&self, method: Method, key: &str, query: &str) -> RequestBuilder {
        let (now, path) = (
            jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ").to_string(),
            format!("/cache/{}", key.replace(':', "%3A")),
        );
        let (scope, names) =
            (format!("{}/us-east-1/s3/aws4_request", &now[..8]), "host;x-amz-content-sha256;x-amz-date");
        let headers = format!("host:{}\nx-amz-content-sha256:UNSIGNED-PAYLOAD\nx-amz-date:{now}\n", self.address);
        let request = format!("{method}\n{path}\n{query}\n{headers}\n{names}\nUNSIGNED-PAYLOAD");
        let text = format!("AWS4-HMAC-SHA256\n{now}\n{scope}\n{}", &digest(request.as_bytes())[7..]);
        let sign = |key: Vec<u8>, text: &str| {
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), text.as_bytes()).as_ref().to_vec()
        };
        let signature = hex::encode(scope.split('/').chain([&*text]).fold(b"AWS4rig-secret".to_vec(), sign));
        let authorization =
            format!("AWS4-HMAC-SHA256 Credential=rig-user/{scope}, SignedHeaders={names}, Signature={signature}");
        let request = self.client.request(method, &format!("{path}?{query}"));
        request
            .header("authorization", authorization)
            .header("x-amz-date", now)
            .header("x-amz-content-sha256", "UNSIGNED-PAYLOAD")
    }

    /// Those of the first thousand whose keys hold `part`.
    pub fn list(&self, part: &str) -> Vec<Object> {
        let listing = Answer::to(self.signed(Method::GET, "", "list-type=2")).expect(200).body;
        let field = |entry: &str, name: &str| {
            entry
                .split_once(&format!("<{name}>"))
                .and_then(|(_, rest)| rest.split('<').next())
                .expect("a field")
                .to_owned()
        };
        let object = |entry| Object {
            key: field(entry, "Key"),
            size: field(entry, "Size").parse().expect("a size"),
            modified: field(entry, "LastModified"),
        };
        String::from_utf8_lossy(&listing)
            .split("<Contents>")
            .skip(1)
            .map(object)
            .filter(|object| object.key.contains(part))
            .collect()
    }

    pub fn open(&self, key: &str) -> reqwest::blocking::Response {
        self.signed(Method::GET, key, "").send().and_then(|answer| answer.error_for_status()).expect("an object")
    }

    pub fn get(&self, key: &str) -> Option<Bytes> {
        self.signed(Method::GET, key, "").send().and_then(|answer| answer.error_for_status()?.bytes()).ok()
    }

    pub fn put(&self, key: &str, body: Bytes) {
        Answer::to(self.signed(Method::PUT, key, "").body(body)).expect(200);
    }

    pub fn delete(&self, key: &str) {
        Answer::to(self.signed(Method::DELETE, key, "")).expect(204);
    }
}
