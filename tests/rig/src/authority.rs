use std::{fs, path::PathBuf};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

/// A certificate authority, whose files last as long as it does.
pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    folder: TempDir,
}

pub struct Issued {
    pub cert: String,
    pub key: String,
}

impl Default for Authority {
    fn default() -> Self {
        let mut parameters = CertificateParams::default();
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(parameters, KeyPair::generate().expect("a key")).expect("a CA");
        let authority = Self { issuer, folder: crate::scratch() };
        fs::write(authority.path(), authority.pem()).expect("a scratch file");
        authority
    }
}

impl Authority {
    pub fn pem(&self) -> String {
        self.issuer.pem()
    }

    pub fn path(&self) -> String {
        self.file("ca.crt").display().to_string()
    }

    /// A certificate that is its own CA, as `openssl req -x509` makes it. It expires when the year `until` begins.
    pub fn self_signed(&self, name: &str, until: i32) -> Issued {
        let (mut parameters, key) =
            (CertificateParams::new([name.into()]).expect("a name"), KeyPair::generate().expect("a key"));
        parameters.distinguished_name.push(DnType::CommonName, name);
        (parameters.is_ca, parameters.not_after) =
            (IsCa::Ca(BasicConstraints::Unconstrained), rcgen::date_time_ymd(until, 1, 1));
        self.write(&format!("{name}-{until}"), &parameters.self_signed(&key).expect("a certificate"), &key)
    }

    fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The paths of a new certificate for these hosts or addresses, and of its key.
    pub fn issue(&self, names: &[&str]) -> Issued {
        let mut parameters =
            CertificateParams::new(names.iter().map(|&name| name.into()).collect::<Vec<_>>()).expect("names");
        parameters.distinguished_name.push(DnType::CommonName, names[0]);
        let key = KeyPair::generate().expect("a key");
        let cert = parameters.signed_by(&key, &self.issuer).expect("a certificate");
        self.write(names[0], &cert, &key)
    }

    fn write(&self, name: &str, cert: &rcgen::Certificate, key: &KeyPair) -> Issued {
        let [cert, key] = [("cert", cert.pem()), ("key", key.serialize_pem())].map(|(ending, pem)| {
            let path = self.file(&format!("{name}.{ending}"));
            fs::write(&path, pem).expect("a scratch file");
            path.display().to_string()
        });
        Issued { cert, key }
    }
}
