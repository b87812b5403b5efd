//! Plays the stock snapshotter or the agent against a proxy, for tests that must choose each read.

use std::ops::Range;

use bytes::Bytes;
use parking_lot::Mutex;
use reqwest::Method;
use serde_json::{Value, json};

use crate::{Answer, Client, Image, Layer};

pub struct Lazy {
    pub client: Client,
    repository: String,
    is_agent: bool,
    /// The last offer that an agent has been made.
    offer: Mutex<Value>,
}

/// A layer's mount URL. An agent reads the blob's own, and says what for in a header.
pub struct Mount {
    client: Client,
    pub url: String,
}

impl Lazy {
    /// `repository` is one of `origin.test`. A node with a `key` is an agent.
    pub fn new(proxy: &Client, repository: &str, key: Option<&str>) -> Self {
        let client = key.map_or_else(
            || proxy.with("user-agent", "soci-snapshotter/v0.16.1"),
            |key| proxy.with("soci-proxy-node", key),
        );
        Self { client, repository: repository.into(), is_agent: key.is_some(), offer: Mutex::default() }
    }

    fn fetch(&self, kind: &str, digest: &Value) -> Value {
        self.client
            .get(&format!("/v2/{}/{kind}/{}", self.repository, digest.as_str().expect("a digest")))
            .expect(200)
            .json()
    }

    /// The digest of the index that this node is given, or null.
    pub fn index(&self, image: &Image) -> Value {
        let listed = self.client.soci_indexes(&self.repository, &image.manifest.digest);
        let index = listed.first().map(|first| first["digest"].clone()).unwrap_or_default();
        if self.is_agent && !index.is_null() { self.offer(image)["index"].take() } else { index }
    }

    /// What an agent is told beside an index that is ready. Its next mounts have the labels in this.
    pub fn offer(&self, image: &Image) -> Value {
        let path = format!(
            "/v2/{}/referrers/{}?artifactType=application/vnd.amazon.soci.index.v1%2Bjson",
            self.repository, image.manifest.digest
        );
        let offer = self.client.get(&path).expect(200).json()["soci-proxy.offer"].take();
        self.offer.lock().clone_from(&offer);
        offer
    }

    pub fn artifacts_in(&self, index: &Value) -> Vec<Value> {
        let index = self.fetch("manifests", index);
        let is_artifact = |entry: &&Value| entry["mediaType"] == "application/vnd.amazon.soci.prefetch.v1+json";
        index["layers"]
            .as_array()
            .expect("a list")
            .iter()
            .filter(is_artifact)
            .map(|entry| self.fetch("blobs", &entry["digest"]))
            .collect()
    }

    /// The spans that an index has its node prefetch, of one layer after another.
    pub fn spans_in(&self, index: &Value) -> Vec<usize> {
        let runs = self
            .artifacts_in(index)
            .into_iter()
            .flat_map(|own| own["prefetch_spans"].as_array().expect("a list").clone());
        let number = |number: &Value| number.as_u64().expect("a span") as usize;
        runs.flat_map(|run| number(&run["start_span"])..=number(&run["end_span"])).collect()
    }

    pub fn prefetch(&self, image: &Image) -> Vec<usize> {
        self.spans_in(&self.index(image))
    }

    pub fn mount(&self, layer: &Layer) -> Mount {
        let mount = self.mount_blob(&layer.digest);
        assert_eq!(self.client.range(&mount.url, "0-1").expect(206).body, layer.bytes[..2]);
        mount
    }

    /// Asks for a blob's mount URL, without following it.
    pub fn mount_blob(&self, digest: &str) -> Mount {
        let folder = format!("/v2/{}/blobs/", self.repository);
        if self.is_agent {
            let label = self.label(digest);
            return Mount {
                client: self.client.with("soci-proxy-intent", &format!("read {label}")),
                url: folder + digest,
            };
        }
        let answer = self.client.range(&format!("{folder}{digest}"), "0-1").expect(307);
        let location = answer.header("location");
        self.mounted_at(&(folder + location.strip_prefix("./").unwrap_or(&format!("{digest}{location}"))))
    }

    pub fn mounted_at(&self, url: &str) -> Mount {
        Mount { client: self.client.clone(), url: url.into() }
    }

    /// What the last offer says of a lazy layer.
    pub fn offered(&self, digest: &str) -> Value {
        let offer = self.offer.lock();
        let layer = offer["layers"].as_array().into_iter().flatten().find(|layer| layer["blob"]["digest"] == digest);
        layer.expect("an agent asks for the index before it mounts")["lazy"].clone()
    }

    fn label(&self, digest: &str) -> String {
        self.offered(digest)["label"].as_str().expect("a label").into()
    }

    pub fn path_of(&self, blob: &Value) -> String {
        format!("/v2/{}/blobs/{}", self.repository, blob["digest"].as_str().expect("a digest"))
    }

    /// The table of the pack that the last offer has for a layer, or null.
    pub fn pack_table(&self, layer: &Layer) -> Value {
        let blob = &self.offered(&layer.digest)["pack"];
        let table = (!blob.is_null()).then(|| self.client.get(&self.path_of(blob)).expect(200).body);
        let table = table.map(|table| zstd::decode_all(&table[..]).expect("zstd"));
        table.map(|table| serde_json::from_slice(&table).expect("JSON")).unwrap_or_default()
    }

    /// Asks for a new offer, and returns the runs of the archive that the layer's pack lists, frame after frame.
    pub fn packed(&self, image: &Image, layer: &Layer) -> Vec<Range<usize>> {
        self.offer(image);
        let frames = self.pack_table(layer)["frames"].as_array().cloned().unwrap_or_default();
        let runs =
            |mut frame: Value| serde_json::from_value::<Vec<(usize, usize)>>(frame["runs"].take()).expect("pairs");
        frames.into_iter().flat_map(runs).map(|(start, end)| start..end).collect()
    }

    pub fn pages_path(&self) -> String {
        format!("/v2/_pages?image=origin.test/{}:v1", self.repository)
    }

    /// Reports these runs of the layer's archive, with the label of the last offer. It returns the answer's status.
    pub fn report_pages(&self, layer: &Layer, runs: &[Range<usize>], has_ended: bool) -> u16 {
        let reads = Vec::from_iter(runs.iter().enumerate().map(|(at, run)| [run.start, run.len(), at]));
        let own = json!({ "label": self.label(&layer.digest), "reads": reads });
        self.report(&json!({ "layers": { &layer.digest: own }, "has_ended": has_ended }))
    }

    pub fn report(&self, report: &Value) -> u16 {
        Answer::to(self.client.request(Method::PUT, &self.pages_path()).body(report.to_string())).status
    }
}

impl Mount {
    pub fn read(&self, bytes: Range<usize>) -> Bytes {
        self.client.range(&self.url, &format!("{}-{}", bytes.start, bytes.end - 1)).expect(206).body
    }
}
