//! An OTLP receiver over HTTP, which keeps what it is sent.

use std::{net::TcpListener, sync::Arc};

use axum::{Router, http::Uri};
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::runtime::Runtime;

pub struct Collector {
    pub url: String,
    received: Arc<Mutex<Vec<(Uri, Bytes)>>>,
    _runtime: Runtime,
}

impl Collector {
    pub fn start() -> Self {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().expect("a runtime");
        let (listener, received) = (TcpListener::bind("127.0.0.1:0").expect("a port"), Arc::<Mutex<Vec<_>>>::default());
        let (url, kept) = (format!("http://{}", listener.local_addr().expect("its address")), received.clone());
        listener.set_nonblocking(true).expect("a socket");
        let router = Router::new().fallback(async move |uri: Uri, body: Bytes| kept.lock().push((uri, body)));
        runtime.spawn(async { axum::serve(tokio::net::TcpListener::from_std(listener)?, router).await });
        Self { url, received, _runtime: runtime }
    }

    /// The bodies sent for `traces` or `metrics`.
    pub fn received(&self, signal: &str) -> Vec<Bytes> {
        let all = self.received.lock();
        all.iter().filter(|(uri, _)| uri.path() == format!("/v1/{signal}")).map(|(_, body)| body.clone()).collect()
    }
}
