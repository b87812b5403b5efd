//! TLS for a listener. The certificate files are reread every few seconds, and new certificates apply to new
//! connections. If the files do not load, as in the middle of a renewal, the previous certificates stay in use.

use std::{fs, io, path::Path, sync::Arc, time::Duration};

use parking_lot::{Mutex, RwLock};
use tokio::net::TcpStream;
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        client::verify_server_name,
        crypto::aws_lc_rs,
        pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
        server::{ClientHello, ParsedCertificate, ResolvesServerCert},
        sign::CertifiedKey,
    },
    server::TlsStream,
};
use tracing::{info, warn};
use x509_parser::{extensions::GeneralName, parse_x509_certificate};

use crate::{
    api::access::Peer,
    base::{net::trust, tasks::unblock},
    config::{Certificate, TlsConfig},
};

const RELOAD_EVERY: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

fn wrong(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error(format!("{}: {cause}", path.display()))
}

pub struct Tls {
    config: TlsConfig,
    /// The contents of the files when they were last read.
    files: Mutex<Vec<Option<Vec<u8>>>>,
    loaded: RwLock<Arc<ServerConfig>>,
}

impl Tls {
    pub fn load(config: &TlsConfig) -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self { files: contents(config).into(), loaded: load(config)?.into(), config: config.clone() }))
    }

    pub async fn follow_files(self: Arc<Self>) {
        loop {
            tokio::time::sleep(RELOAD_EVERY).await;
            let tls = self.clone();
            unblock(move || tls.reload()).await;
        }
    }

    fn reload(&self) {
        let files = contents(&self.config);
        if std::mem::replace(&mut *self.files.lock(), files.clone()) == files {
            return;
        }
        match load(&self.config) {
            Ok(loaded) => {
                *self.loaded.write() = loaded;
                info!("loaded new TLS certificates");
            }
            Err(error) => warn!(%error, "keeping the last TLS certificates"),
        }
    }

    /// Waits for the client's first byte if need be, and says whether it is to be served with TLS.
    pub async fn is_wanted_by(&self, socket: &TcpStream) -> io::Result<bool> {
        /// The type of the record that begins a handshake. No HTTP request begins with this byte.
        const HANDSHAKE: u8 = 22;
        let mut first = [HANDSHAKE];
        if self.config.is_optional {
            socket.peek(&mut first).await?;
        }
        Ok(first == [HANDSHAKE])
    }

    pub async fn accept(&self, socket: TcpStream, peer: &mut Peer) -> io::Result<TlsStream<TcpStream>> {
        let acceptor = TlsAcceptor::from(self.loaded.read().clone());
        let stream = acceptor.accept(socket).await?;
        let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        (peer.is_tls, peer.certificate) = (true, certificate.and_then(names).unwrap_or_default());
        Ok(stream)
    }
}

fn contents(config: &TlsConfig) -> Vec<Option<Vec<u8>>> {
    config
        .certificates
        .iter()
        .flat_map(|own| [&own.cert, &own.key])
        .chain(&config.client_ca)
        .map(|path| fs::read(path).ok())
        .collect()
}

fn load(config: &TlsConfig) -> Result<Arc<ServerConfig>, Error> {
    let provider = Arc::new(aws_lc_rs::default_provider());
    let builder = ServerConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions();
    let builder = builder.expect("the provider has the default versions");
    let builder = match &config.client_ca {
        Some(path) => {
            let verifier = trust::of_clients(certificates(path)?).map_err(|cause| wrong(path, cause))?;
            builder.with_client_cert_verifier(verifier)
        }
        None => builder.with_no_client_auth(),
    };
    let certified = config.certificates.iter().map(|Certificate { cert, key }| {
        // The parser's own errors may quote the key.
        let secret = PrivateKeyDer::from_pem_file(key).map_err(|_| wrong(key, "it holds no unencrypted PEM key"))?;
        let certified = CertifiedKey::from_der(certificates(cert)?, secret, &provider).map(Arc::new);
        certified.map_err(|cause| wrong(cert, format_args!("it cannot be used with {}: {cause}", key.display())))
    });
    let mut server = builder.with_cert_resolver(Arc::new(ByName(certified.collect::<Result<_, _>>()?)));
    server.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(server))
}

#[derive(Debug)]
struct ByName(Vec<Arc<CertifiedKey>>);

impl ResolvesServerCert for ByName {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let name = hello.server_name().and_then(|name| ServerName::try_from(name).ok());
        let is_for = |own: &CertifiedKey| {
            verify_server_name(&ParsedCertificate::try_from(own.cert.first()?).ok()?, name.as_ref()?).ok()
        };
        self.0.iter().find(|own| is_for(own).is_some()).or(self.0.first()).cloned()
    }
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    let found = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    found.ok().filter(|found| !found.is_empty()).ok_or_else(|| wrong(path, "it holds no PEM certificate"))
}

fn names(certificate: &CertificateDer<'_>) -> Option<Vec<String>> {
    let (_, certificate) = parse_x509_certificate(certificate).ok()?;
    let common = certificate.subject().iter_common_name().filter_map(|name| name.as_str().ok());
    let others = certificate.subject_alternative_name().ok().flatten().map(|names| &names.value.general_names);
    let others = others.into_iter().flatten().filter_map(|name| match name {
        GeneralName::DNSName(name) | GeneralName::URI(name) => Some(*name),
        _ => None,
    });
    Some(common.chain(others).map(String::from).collect())
}
