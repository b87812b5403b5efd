//! Accepts connections, identifies their clients, and drains the connections at shutdown.

mod batched;
mod delivery;
mod proxy_protocol;
pub mod tls;
mod unread;

use std::{
    convert::Infallible,
    future::{pending, ready},
    io,
    net::IpAddr,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{Router, http::request::Parts, response::Response};
use futures_util::{FutureExt, TryFutureExt};
use hyper::{Request, Version, body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use rustix::{
    net::sockopt::set_tcp_user_timeout,
    process::{Resource, getrlimit},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    sync::{Semaphore, watch},
    time::{Instant, sleep, timeout_at},
};
use tower::{Service, ServiceExt, util::Oneshot};
use tracing::warn;

pub use self::unread::Guarded;
use self::{batched::Batched, tls::Tls, unread::Unread};
use super::{quota::Quota, refusal::Refusal};
use crate::{
    api::access::Peer,
    base::tasks,
    config::{Limits, Network},
    telemetry::Throttle,
};

/// The time limit for a PROXY protocol header and the TLS handshake together. containerd allows the same.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How many connections over the quota may be kept open to receive a 503. Further ones are closed unanswered.
const MAX_TURNED_AWAY: usize = 256;
const TURNED_AWAY_FOR: Duration = Duration::from_secs(1);
const TOO_MANY: &str = "too many connections are open, in all or from this address";
/// The limit on a request's headers, which is the size of hyper's read buffer. hyper checks it only while the headers
/// are incomplete, so larger ones get past it if they arrive quickly.
const MAX_HEADER_BYTES: usize = 408 << 10;
/// The pause after a failed accept. When file descriptors have run out, retrying at once would only spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// Each connection holds one, and is notified when the server starts to drain. Draining ends when all are dropped.
type Watcher = watch::Receiver<()>;

/// One request, and the client that sent it.
pub struct Call {
    pub peer: Arc<Peer>,
    pub request: Arc<Parts>,
    pub body: Incoming,
    pub arrived: Instant,
}

/// A tower service that gives HTTP responses, and that connections on any thread can use.
pub trait Answers<R = Call, E = Infallible>:
    Service<R, Response = Response, Error = E, Future: Send + 'static> + Clone + Send + Sync + 'static
{
    fn answer(self, request: R) -> Oneshot<Self, R> {
        self.oneshot(request)
    }
}

impl<S, R, E> Answers<R, E> for S where
    S: Service<R, Response = Response, Error = E, Future: Send + 'static> + Clone + Send + Sync + 'static
{
}

/// Lets a [`Server`] serve an axum router.
pub fn routed(router: Router) -> impl Answers {
    router.map_request(|call: Call| Request::from_parts(Arc::unwrap_or_clone(call.request), call.body))
}

pub struct Server<S> {
    service: S,
    tls: Option<Arc<Tls>>,
    balancers: Vec<Network>,
    protocols: auto::Builder<TokioExecutor>,
    complaints: Throttle,
    patience: Duration,
    connections: Arc<Quota>,
    turned_away: Semaphore,
}

impl<S: Answers> Server<S> {
    /// Connections from `balancers` start with a PROXY protocol header.
    pub fn new(service: S, tls: Option<Arc<Tls>>, balancers: Vec<Network>, limits: &Limits) -> Arc<Self> {
        let (mut protocols, patience) = (auto::Builder::new(TokioExecutor::new()), limits.client_timeout);
        protocols.http1().timer(TokioTimer::new()).header_read_timeout(patience);
        protocols.http2().timer(TokioTimer::new()).keep_alive_interval(patience);
        // Clients get three quarters of the file descriptors. The rest are for the disk, the bucket and the upstreams.
        let descriptors = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |most| most as usize / 4 * 3);
        Arc::new(Self {
            service,
            tls,
            balancers,
            protocols,
            complaints: Throttle::default(),
            patience,
            connections: Quota::new(limits.max_connections.min(descriptors)),
            turned_away: Semaphore::new(MAX_TURNED_AWAY),
        })
    }

    /// Serves until `stop`, and returns once the answers under way have reached their clients.
    pub async fn serve(self: Arc<Self>, listener: TcpListener, stop: impl Future<Output = ()>) {
        let (connections, mut stop) = (watch::Sender::new(()), pin!(stop));
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                () = &mut stop => break,
            };
            match accepted {
                Ok((socket, from)) => {
                    tasks::start_job(
                        "a connection",
                        self.clone().connection(socket, from.ip(), connections.subscribe()),
                    );
                }
                Err(error) => {
                    if self.complaints.allows() {
                        warn!(%error, "cannot accept a connection");
                    }
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
        let address = listener.local_addr();
        drop(listener);
        connections.send_replace(());
        connections.closed().await;
        if let Ok(address) = address {
            delivery::finished(address.port()).await;
        }
    }

    async fn connection(self: Arc<Self>, socket: TcpStream, from: IpAddr, watcher: Watcher) {
        // A health check connects and hangs up, which is not worth a warning.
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
        // The kernel then ends a connection whose client has stopped reading.
        set_tcp_user_timeout(&socket, self.patience.as_millis().try_into().unwrap_or(u32::MAX >> 1))?;
        if Network::any_holds(&self.balancers, from) {
            timeout_at(deadline, proxy_protocol::read(&mut socket, &mut peer)).await??;
        }
        let permit = self.connections.take(peer.address);
        let _place = permit
            .is_none()
            .then(|| self.turned_away.try_acquire())
            .transpose()
            .map_err(|_| io::Error::other(TOO_MANY))?;
        let is_welcome = permit.is_some();
        let talk = async {
            match &self.tls {
                // Go's clients keep a connection that they have opened in vain, so silence is no failed handshake.
                Some(tls) if timeout_at(deadline, tls.is_wanted_by(&socket)).await.unwrap_or(Ok(false))? => {
                    let stream = timeout_at(deadline, Box::pin(tls.accept(socket, &mut peer))).await??;
                    Box::pin(self.speak(Batched::new(stream), peer, is_welcome, watcher)).await;
                }
                _ => self.speak(socket, peer, is_welcome, watcher).await,
            }
            Ok(())
        };
        tokio::select! { ended = talk => ended, () = sleep(TURNED_AWAY_FOR), if !is_welcome => Ok(()) }
    }

    async fn speak(
        &self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        peer: Peer,
        is_welcome: bool,
        mut watcher: Watcher,
    ) {
        let (peer, has_spoken) = (Arc::new(peer), AtomicBool::new(false));
        let unread = Unread::default();
        let service = service_fn(|request: Request<Incoming>| {
            has_spoken.store(true, Relaxed);
            let unread = (request.version() == Version::HTTP_2).then(|| unread.clone());
            let (request, body) = request.into_parts();
            match refusal(&request, is_welcome) {
                None => self
                    .service
                    .clone()
                    .answer(Call { peer: peer.clone(), request: request.into(), body, arrived: Instant::now() })
                    .left_future(),
                Some(refusal) => ready(Ok(refusal.into_response(""))).right_future(),
            }
            .map_ok(|response| match unread {
                Some(unread) => response.map(|body| unread.track(body)),
                None => response,
            })
        });
        // This closes a connection that never sends a request. hyper's own timer starts only once it knows the HTTP
        // version.
        let silence = async {
            sleep(self.patience).await;
            if has_spoken.load(Relaxed) {
                pending().await
            }
        };
        let mut connection = pin!(self.protocols.serve_connection(TokioIo::new(stream), service));
        let gives_up = tokio::select! {
            biased;
            _ = watcher.changed() => pending().left_future(),
            _ = &mut connection => return,
            () = silence => return,
            // A stream has stalled. The connection's other streams may finish, while new requests go to another
            // connection.
            epoch = unread.stalled(self.patience) => unread.stalled_again(epoch, self.patience).right_future(),
        };
        connection.as_mut().graceful_shutdown();
        tokio::select! { _ = connection => (), () = gives_up => () }
    }
}

/// Why a request is refused before any service sees it.
fn refusal(request: &Parts, is_welcome: bool) -> Option<Refusal> {
    if !is_welcome {
        return Some(Refusal::overloaded(TOO_MANY));
    }
    let size: usize = request.headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
    (size > MAX_HEADER_BYTES).then(|| Refusal::headers_too_large(MAX_HEADER_BYTES))
}
