//! Decides which certificates are trusted. As in Go, a peer may present a certificate that is itself in the trusted
//! list. rustls alone refuses that for the output of `openssl req -x509`, which is marked as a CA.

use std::sync::{Arc, LazyLock};

use tokio_rustls::rustls::{
    CertificateError, ClientConfig, ConfigBuilder, DigitallySignedStruct, DistinguishedName, Error, RootCertStore,
    SignatureScheme,
    client::{
        WantsClientCert,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
    server::{
        ParsedCertificate, VerifierBuilderError, WebPkiClientVerifier,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
};
use x509_parser::{extensions::ExtendedKeyUsage, parse_x509_certificate};

pub type Certificates = Vec<CertificateDer<'static>>;

static SYSTEM: LazyLock<Certificates> = LazyLock::new(|| rustls_native_certs::load_native_certs().certs);

/// Skips broken certificates, as Go does. Returns `None` if that leaves none.
pub fn from_pem(pem: &[u8]) -> Option<Certificates> {
    let found = CertificateDer::pem_slice_iter(pem).flatten().filter(|own| parse_x509_certificate(own).is_ok());
    Some(Vec::from_iter(found)).filter(|found| !found.is_empty())
}

/// Starts the TLS settings of a client that trusts the system's certificates and `more`.
pub fn client(more: Certificates) -> ConfigBuilder<ClientConfig, WantsClientCert> {
    client_with_alias(more, None)
}

/// As [`client`], but a server that is dialled by its IP address may have a certificate for `alias` instead.
pub fn client_with_alias(more: Certificates, alias: Option<&str>) -> ConfigBuilder<ClientConfig, WantsClientCert> {
    let alias = alias.and_then(|name| ServerName::try_from(name.to_owned()).ok());
    let provider = aws_lc_rs::default_provider();
    let (roots, algorithms) = (roots(more.iter().chain(&*SYSTEM)), provider.signature_verification_algorithms);
    let builder = ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions();
    let builder = builder.expect("the provider has the default versions");
    builder.dangerous().with_custom_certificate_verifier(Arc::new(ServerVerifier { more, roots, algorithms, alias }))
}

/// Makes a listener's check of its clients. A certificate is optional, because other clients log in with passwords.
pub fn of_clients(listed: Certificates) -> Result<Arc<dyn ClientCertVerifier>, VerifierBuilderError> {
    let provider = aws_lc_rs::default_provider().into();
    let chains = WebPkiClientVerifier::builder_with_provider(roots(listed.iter()).into(), provider).build()?;
    Ok(Arc::new(ClientVerifier { listed, chains }))
}

fn roots<'a>(certificates: impl Iterator<Item = &'a CertificateDer<'static>>) -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates.cloned());
    roots
}

/// Checks the dates and the purpose of a certificate that needs no issuer.
fn check_listed(
    certificate: &CertificateDer<'_>,
    now: UnixTime,
    has_purpose: fn(&ExtendedKeyUsage<'_>) -> bool,
) -> Result<(), CertificateError> {
    let (_, own) = parse_x509_certificate(certificate).map_err(|_| CertificateError::BadEncoding)?;
    let purposes = own.extended_key_usage().map_err(|_| CertificateError::BadEncoding)?;
    match now.as_secs() as i64 {
        now if now < own.validity().not_before.timestamp() => Err(CertificateError::NotValidYet),
        now if now > own.validity().not_after.timestamp() => Err(CertificateError::Expired),
        _ if purposes.is_some_and(|own| !own.value.any && !has_purpose(own.value)) => {
            Err(CertificateError::InvalidPurpose)
        }
        _ => Ok(()),
    }
}

type Signed = Result<HandshakeSignatureValid, Error>;

#[derive(Debug)]
struct ServerVerifier {
    more: Certificates,
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
    alias: Option<ServerName<'static>>,
}

impl ServerCertVerifier for ServerVerifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let parsed = ParsedCertificate::try_from(own)?;
        if self.more.iter().chain(&*SYSTEM).any(|listed| listed == own) {
            check_listed(own, now, |purposes| purposes.server_auth)?;
        } else {
            verify_server_cert_signed_by_trust_anchor(&parsed, &self.roots, intermediates, now, self.algorithms.all)?;
        }
        let alias = self.alias.as_ref().filter(|_| matches!(name, ServerName::IpAddress(_)));
        let name = alias.filter(|alias| verify_server_name(&parsed, alias).is_ok()).unwrap_or(name);
        verify_server_name(&parsed, name).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(&self, message: &[u8], by: &CertificateDer<'_>, with: &DigitallySignedStruct) -> Signed {
        verify_tls12_signature(message, by, with, &self.algorithms)
    }

    fn verify_tls13_signature(&self, message: &[u8], by: &CertificateDer<'_>, with: &DigitallySignedStruct) -> Signed {
        verify_tls13_signature(message, by, with, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[derive(Debug)]
struct ClientVerifier {
    listed: Certificates,
    chains: Arc<dyn ClientCertVerifier>,
}

impl ClientCertVerifier for ClientVerifier {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.chains.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        if !self.listed.iter().any(|listed| listed == own) {
            return self.chains.verify_client_cert(own, intermediates, now);
        }
        check_listed(own, now, |purposes| purposes.client_auth)?;
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(&self, message: &[u8], by: &CertificateDer<'_>, with: &DigitallySignedStruct) -> Signed {
        self.chains.verify_tls12_signature(message, by, with)
    }

    fn verify_tls13_signature(&self, message: &[u8], by: &CertificateDer<'_>, with: &DigitallySignedStruct) -> Signed {
        self.chains.verify_tls13_signature(message, by, with)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}
