//! Writes the audit log, with one line for each image that is pulled or refused. A pull asks for one manifest several
//! times, so a line is left out if it repeats the previous one of its connection.

use std::fmt;

use tracing::{field::display, info};

use super::{Error, Pass, Peer, Who};
use crate::{
    oci::{Digest, Object, Reference},
    telemetry::AUDIT,
    upstream,
};

impl fmt::Display for Who {
    /// Shows a credential's fingerprint and not its user name, because some registries take the secret as the user
    /// name.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Anonymous => f.write_str("anonymous"),
            Self::Client(client) => f.write_str(client.name()),
            Self::Holder(fingerprint) => write!(f, "credential:{}", &fingerprint.to_hex()[..12]),
        }
    }
}

pub fn allowed(peer: &Peer, pass: &Pass, object: &Object, manifest: Digest) {
    write(peer, pass, object, Some(manifest), "allowed", None);
}

pub fn refused(peer: &Peer, pass: &Pass, object: &Object, error: &Error) {
    let decision = match error {
        // A challenge is the normal start of a pull, and of each connection for its layers. Only one for a manifest
        // is logged.
        Error::Unidentified | Error::BadToken if matches!(object, Object::Manifest(_)) => "challenged",
        Error::Unidentified | Error::BadToken => return,
        Error::Upstream(error) if error.is_outage() || matches!(error, upstream::Error::NotFound) => "undecided",
        _ => "refused",
    };
    write(peer, pass, object, object.digest(), decision, Some(error));
}

pub fn login_refused(peer: &Peer, client: &Who) {
    let (address, endpoint, cause) = (peer.address, peer.endpoint.as_deref(), Error::UnknownClient.to_string());
    info!(target: AUDIT, %client, %address, endpoint, decision = %"refused", cause, "audit");
}

fn write(peer: &Peer, pass: &Pass, object: &Object, digest: Option<Digest>, decision: &str, cause: Option<&Error>) {
    let (client, repository) = (&pass.who, &pass.remote);
    let gist = format!("{client} {repository} {digest:?} {decision}");
    if std::mem::replace(&mut *peer.last_audited.lock(), gist.clone()) == gist {
        return;
    }
    let tag = if let Object::Manifest(Reference::Tag(tag)) = object { Some(display(tag)) } else { None };
    let (address, endpoint, cause) = (peer.address, peer.endpoint.as_deref(), cause.map(Error::to_string));
    info!(target: AUDIT, %client, %address, endpoint, %repository, tag, digest = digest.map(display), %decision, cause, "audit");
}
