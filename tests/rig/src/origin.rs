//! A fake registry, for what a real one will not do on demand: fail, stall, be far away, or speak
//! another registry's dialect. It records every request.

mod answer;
mod auth;
mod body;
mod dialect;
mod secure;

use std::{
    collections::{BTreeMap, HashMap},
    net::{SocketAddr, TcpListener},
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{Router, http::HeaderMap, serve::ListenerExt};
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::{net::TcpSocket, runtime::Runtime, sync::watch};

pub use self::dialect::{Behaviour, Quirk};
use crate::{Image, Launch, Manifest, digest};

#[derive(Clone, Debug)]
pub enum Fault {
    Status(u16),
    /// Status 429, with this `Retry-After`.
    Throttle(u32),
    /// Status 200, with this content type and body.
    Page(&'static str, Bytes),
    Delay(Duration),
    /// The connection closes after this many bytes of a blob.
    CutAfter(usize),
    /// The byte at this offset of a blob is wrong.
    Flip(usize),
    /// A blob comes at this many bytes a second.
    Trickle(f64),
    /// A blob lacks this many bytes at its end, and its headers agree.
    Shorten(usize),
}

#[derive(Clone, Debug)]
pub struct Seen {
    pub method: String,
    pub path: String,
    pub query: String,
    pub headers: HeaderMap,
    /// Set if it came as to a forward proxy.
    pub target: Option<String>,
}

impl Seen {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    fn parameter(&self, name: &str) -> Option<String> {
        form_urlencoded::parse(self.query.as_bytes()).find(|(key, _)| key == name).map(|(_, value)| value.into())
    }
}

#[derive(Default)]
struct Repository {
    /// Each in pieces, which may repeat.
    blobs: HashMap<String, Arc<[Bytes]>>,
    /// By tag and by digest.
    manifests: BTreeMap<String, Manifest>,
}

type Faults = Box<dyn FnMut(&Seen) -> Option<Fault> + Send>;

struct State {
    address: String,
    storage_address: String,
    repositories: Mutex<HashMap<String, Repository>>,
    behaviour: Mutex<Behaviour>,
    faults: Mutex<Faults>,
    requests: Mutex<Vec<Seen>>,
    blob_bytes: AtomicU64,
    /// No blob is sent past this offset.
    gate: watch::Sender<usize>,
}

pub struct Origin {
    state: Arc<State>,
    runtime: Option<Runtime>,
    /// These sockets hold its ports without listening, so that no other test gets one after it has stopped.
    _reserved: [TcpSocket; 2],
}

impl Origin {
    pub fn start() -> Self {
        Self::at("127.0.0.1:0")
    }

    pub fn at(address: &str) -> Self {
        let address: SocketAddr = address.parse().expect("an address");
        let reserved = [address, SocketAddr::new(address.ip(), 0)].map(|address| {
            let socket = TcpSocket::new_v4().expect("a socket");
            socket.set_reuseaddr(true).and_then(|()| socket.bind(address)).expect("a free address");
            socket
        });
        let listen = |socket: &TcpSocket| socket.local_addr().and_then(TcpListener::bind).expect("a reserved port");
        let [api, storage] = reserved.each_ref().map(listen);
        let local = |listener: &TcpListener| listener.local_addr().expect("a bound socket");
        let state = Arc::new(State {
            address: local(&api).to_string(),
            storage_address: local(&storage).to_string(),
            repositories: Mutex::default(),
            behaviour: Mutex::default(),
            faults: Mutex::new(Box::new(|_| None)),
            requests: Mutex::default(),
            blob_bytes: AtomicU64::new(0),
            gate: watch::Sender::new(usize::MAX),
        });
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let runtime = runtime.expect("a runtime");
        for listener in [api, storage] {
            let router = Router::new().fallback(answer::answer).with_state(state.clone());
            runtime.spawn(async move {
                listener.set_nonblocking(true)?;
                let listener = tokio::net::TcpListener::from_std(listener)?;
                axum::serve(listener.tap_io(|socket| drop(socket.set_nodelay(true))), router).await
            });
        }
        Self { state, runtime: Some(runtime), _reserved: reserved }
    }

    pub fn address(&self) -> &str {
        &self.state.address
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address())
    }

    /// A proxy in front of it, to which it is `origin.test`. That indexes layers of 1 MiB and more, unless told otherwise.
    pub fn launch(&self, binary: impl Into<PathBuf>, more: &[&str]) -> Launch {
        let launch = Launch::new(binary, &[&["--upstream", &format!("origin.test={}", self.url())], more].concat());
        launch.variables([("SOCI_PROXY_MIN_LAYER_SIZE", "1MiB")])
    }

    /// Closes its sockets, and keeps its record of requests.
    pub fn stop(&mut self) {
        self.runtime = None;
    }

    pub fn behave(&self, change: impl FnOnce(&mut Behaviour)) {
        change(&mut self.state.behaviour.lock());
    }

    pub fn inject(&self, faults: impl FnMut(&Seen) -> Option<Fault> + Send + 'static) {
        *self.state.faults.lock() = Box::new(faults);
    }

    /// Blob answers stall at this offset until it is raised.
    pub fn hold_from(&self, offset: usize) {
        self.state.gate.send_replace(offset);
    }

    pub fn release(&self) {
        self.hold_from(usize::MAX);
    }

    pub fn requests(&self) -> Vec<Seen> {
        self.state.requests.lock().clone()
    }

    /// The requests with this method whose path holds `part`.
    pub fn count(&self, method: &str, part: &str) -> usize {
        self.state.requests.lock().iter().filter(|seen| seen.method == method && seen.path.contains(part)).count()
    }

    pub fn blob_bytes(&self) -> u64 {
        self.state.blob_bytes.load(Relaxed)
    }

    pub fn push(&self, repository: &str, tag: &str, image: &Image) {
        image.blobs().for_each(|(digest, bytes)| self.push_pieces(repository, &digest, vec![bytes]));
        self.push_manifest(repository, tag, &image.manifest);
    }

    /// Gives the blob's path.
    pub fn push_blob(&self, repository: &str, bytes: &Bytes) -> String {
        let digest = digest(bytes);
        self.push_pieces(repository, &digest, vec![bytes.clone()]);
        format!("/v2/{repository}/blobs/{digest}")
    }

    pub fn push_pieces(&self, repository: &str, digest: &str, pieces: Vec<Bytes>) {
        self.change(repository, |held| held.blobs.extend([(digest.into(), pieces.into())]));
    }

    /// `reference` is a tag, or the manifest's own digest.
    pub fn push_manifest(&self, repository: &str, reference: &str, manifest: &Manifest) {
        let names = [reference.to_owned(), manifest.digest.clone()];
        self.change(repository, |held| held.manifests.extend(names.map(|name| (name, manifest.clone()))));
    }

    pub fn delete(&self, repository: &str) {
        self.state.repositories.lock().remove(repository);
    }

    fn change(&self, repository: &str, change: impl FnOnce(&mut Repository)) {
        change(self.state.repositories.lock().entry(repository.into()).or_default());
    }
}
