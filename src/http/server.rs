//! Accepts connections, finds out who is at the other end, and drains them.

use std::{convert::Infallible, io, net::IpAddr, pin::pin, sync::Arc, time::Duration};

use axum::{Router, response::Response};
use futures_util::FutureExt;
use hyper::{Request, body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::{
        conn::auto,
        graceful::{GracefulShutdown, Watcher},
    },
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    time::{Instant, timeout_at},
};
use tower::ServiceExt;
use tracing::warn;

use super::{proxy_protocol, tls::Tls};
use crate::{access::Peer, config::Network, telemetry::Throttle};

/// Also how long an idle connection is kept. Go's clients keep theirs for 90 s, and should be the ones to close.
const HEADER_TIMEOUT: Duration = Duration::from_secs(120);
/// For a balancer's header and the TLS handshake. containerd allows as much.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Out of descriptors, accepting again at once would only spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub trait Handler: Send + Sync + 'static {
    fn handle(self: Arc<Self>, peer: Arc<Peer>, request: Request<Incoming>) -> impl Future<Output = Response> + Send;
}

impl Handler for Router {
    async fn handle(self: Arc<Self>, _: Arc<Peer>, request: Request<Incoming>) -> Response {
        let Ok(response) = Router::clone(&self).oneshot(request).await;
        response
    }
}

pub struct Server<H> {
    handler: Arc<H>,
    tls: Option<Arc<Tls>>,
    balancers: Vec<Network>,
    protocols: auto::Builder<TokioExecutor>,
    complaints: Throttle,
}

impl<H: Handler> Server<H> {
    /// Connections from `balancers` start with a PROXY protocol header.
    pub fn new(handler: H, tls: Option<Arc<Tls>>, balancers: Vec<Network>) -> Arc<Self> {
        let mut protocols = auto::Builder::new(TokioExecutor::new());
        protocols.http1().timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT);
        Arc::new(Self { handler: Arc::new(handler), tls, balancers, protocols, complaints: Throttle::default() })
    }

    /// Serves until `stop`, and returns once the answers under way have ended.
    pub async fn serve(self: Arc<Self>, listener: TcpListener, stop: impl Future<Output = ()>) {
        let (connections, mut stop) = (GracefulShutdown::new(), pin!(stop));
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                () = &mut stop => break,
            };
            match accepted {
                Ok((socket, from)) => {
                    drop(tokio::spawn(self.clone().connection(socket, from.ip(), connections.watcher())))
                }
                Err(error) => {
                    if self.complaints.allows() {
                        warn!(%error, "cannot accept a connection");
                    }
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        }
        drop(listener);
        connections.shutdown().await;
    }

    async fn connection(self: Arc<Self>, socket: TcpStream, from: IpAddr, watcher: Watcher) {
        // A health check connects and hangs up.
        if let Err(error) = self.open(socket, from, watcher).await
            && !matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset)
            && self.complaints.allows()
        {
            warn!(%from, %error, "a connection failed before its first request");
        }
    }

    async fn open(&self, mut socket: TcpStream, from: IpAddr, watcher: Watcher) -> io::Result<()> {
        let (mut peer, deadline) = (Peer::new(from), Instant::now() + HANDSHAKE_TIMEOUT);
        socket.set_nodelay(true)?;
        if Network::any_holds(&self.balancers, from) {
            timeout_at(deadline, proxy_protocol::read(&mut socket, &mut peer)).await??;
        }
        match &self.tls {
            Some(tls) => {
                let stream = timeout_at(deadline, Box::pin(tls.accept(socket, &mut peer))).await??;
                Box::pin(self.speak(stream, peer, watcher)).await;
            }
            None => self.speak(socket, peer, watcher).await,
        }
        Ok(())
    }

    async fn speak(&self, stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static, peer: Peer, watcher: Watcher) {
        let (handler, peer) = (self.handler.clone(), Arc::new(peer));
        let service = service_fn(move |request| handler.clone().handle(peer.clone(), request).map(Ok::<_, Infallible>));
        let _ = watcher.watch(self.protocols.serve_connection(TokioIo::new(stream), service)).await;
    }
}
