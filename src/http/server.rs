//! Accepts connections, and drains them.

use std::{pin::pin, time::Duration};

use axum::Router;
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::{conn::auto, graceful::GracefulShutdown},
    service::TowerToHyperService,
};
use tokio::net::TcpListener;
use tracing::warn;

use crate::telemetry::Throttle;

/// Also how long an idle connection is kept. Go's clients keep theirs for 90 s, and should be the ones to close.
const HEADER_TIMEOUT: Duration = Duration::from_secs(120);
/// Out of descriptors, accepting again at once would only spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// Serves until `stop`, and returns once the answers under way have ended.
pub async fn serve(listener: TcpListener, router: Router, stop: impl Future<Output = ()>) {
    let mut protocols = auto::Builder::new(TokioExecutor::new());
    protocols.http1().timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT);
    let (connections, complaints, mut stop) = (GracefulShutdown::new(), Throttle::default(), pin!(stop));
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            () = &mut stop => break,
        };
        match accepted {
            Ok((socket, _)) => {
                let _ = socket.set_nodelay(true);
                let service = TowerToHyperService::new(router.clone());
                tokio::spawn(connections.watch(protocols.serve_connection(TokioIo::new(socket), service).into_owned()));
            }
            Err(error) => {
                if complaints.allows() {
                    warn!(%error, "cannot accept a connection");
                }
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
    drop(listener);
    connections.shutdown().await;
}
