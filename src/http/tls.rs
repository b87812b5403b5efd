//! The listener's TLS. Its files are read again every few seconds; new ones serve new connections, and
//! ones that do not load, as in the middle of a renewal, leave the last in place.

use std::{fs, io, path::Path, sync::Arc, thread, time::Duration};

use parking_lot::RwLock;
use tokio::net::TcpStream;
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        RootCertStore, ServerConfig,
        crypto::aws_lc_rs,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
        server::WebPkiClientVerifier,
    },
    server::TlsStream,
};
use tracing::{info, warn};
use x509_parser::{extensions::GeneralName, parse_x509_certificate};

use crate::{access::Peer, config::TlsConfig};

const RELOAD_EVERY: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

fn wrong(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error(format!("{}: {cause}", path.display()))
}

pub struct Tls(RwLock<Arc<ServerConfig>>);

impl Tls {
    pub fn start(config: &TlsConfig) -> Result<Arc<Self>, Error> {
        let (config, mut files) = (config.clone(), contents(config));
        let tls = Arc::new(Self(RwLock::new(load(&config)?)));
        let watched = Arc::downgrade(&tls);
        thread::spawn(move || {
            while let Some(tls) = watched.upgrade() {
                thread::sleep(RELOAD_EVERY);
                if std::mem::replace(&mut files, contents(&config)) == files {
                    continue;
                }
                match load(&config) {
                    Ok(loaded) => {
                        *tls.0.write() = loaded;
                        info!("loaded new TLS certificates");
                    }
                    Err(error) => warn!(%error, "keeping the last TLS certificates"),
                }
            }
        });
        Ok(tls)
    }

    pub async fn accept(&self, socket: TcpStream, peer: &mut Peer) -> io::Result<TlsStream<TcpStream>> {
        let acceptor = TlsAcceptor::from(self.0.read().clone());
        let stream = acceptor.accept(socket).await?;
        let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        (peer.is_tls, peer.certificate) = (true, certificate.and_then(names).unwrap_or_default());
        Ok(stream)
    }
}

fn contents(config: &TlsConfig) -> Vec<Option<Vec<u8>>> {
    [&config.cert, &config.key].into_iter().chain(&config.client_ca).map(|path| fs::read(path).ok()).collect()
}

fn load(config: &TlsConfig) -> Result<Arc<ServerConfig>, Error> {
    let provider = Arc::new(aws_lc_rs::default_provider());
    let builder = ServerConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions();
    let builder = builder.expect("the provider has the default versions");
    let builder = match &config.client_ca {
        Some(path) => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(certificates(path)?);
            // Other clients have passwords.
            let verifier =
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider).allow_unauthenticated().build();
            builder.with_client_cert_verifier(verifier.map_err(|cause| wrong(path, cause))?)
        }
        None => builder.with_no_client_auth(),
    };
    // The parser's own errors may quote the key.
    let key =
        PrivateKeyDer::from_pem_file(&config.key).map_err(|_| wrong(&config.key, "it holds no unencrypted PEM key"))?;
    let server = builder.with_single_cert(certificates(&config.cert)?, key);
    let mut server = server
        .map_err(|cause| wrong(&config.cert, format_args!("it does not go with {}: {cause}", config.key.display())))?;
    server.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(server))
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
