//! The origin's storage over TLS, which is what a node needs to follow a redirect from a proxy with TLS.

use std::{io, net::SocketAddr, sync::Arc};

use axum::{Router, serve::Listener};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        crypto::aws_lc_rs,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
    server::TlsStream,
};

use super::{Origin, answer};
use crate::Authority;

impl Origin {
    /// From now on, blob requests are redirected to signed URLs on this host.
    pub fn serve_storage_securely(&self, host: &str, authority: &Authority) {
        let (own, runtime) = (authority.issue(&[host]), self.runtime.as_ref().expect("a running origin"));
        let chain = vec![CertificateDer::from_pem_file(&own.cert).expect("a certificate")];
        let config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .expect("TLS 1.3")
            .with_no_client_auth()
            .with_single_cert(chain, PrivateKeyDer::from_pem_file(&own.key).expect("a key"));
        let socket = runtime.block_on(TcpListener::bind((host, 0))).expect("a free port");
        let url = format!("https://{}", socket.local_addr().expect("a bound socket"));
        let listener = Secure(socket, Arc::new(config.expect("a matching key")).into());
        runtime.spawn(
            axum::serve(listener, Router::new().fallback(answer::answer).with_state(self.state.clone())).into_future(),
        );
        self.behave(|origin| (origin.redirect, origin.storage_url) = (true, Some(url)));
    }
}

struct Secure(TcpListener, TlsAcceptor);

impl Listener for Secure {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            let (socket, from) = Listener::accept(&mut self.0).await;
            let _ = socket.set_nodelay(true);
            if let Ok(stream) = self.1.accept(socket).await {
                return (stream, from);
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }
}
