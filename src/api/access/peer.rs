//! What the proxy knows about the client at the other end of a connection.

use std::net::IpAddr;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::Identity;

/// The other end of one connection.
pub struct Peer {
    /// The client's address. Behind a load balancer in `proxy_protocol_from`, it is the one that the balancer reported.
    pub address: IpAddr,
    /// The PrivateLink endpoint that the client came through. It tells apart clients in different VPCs, whose addresses
    /// may be the same.
    pub endpoint: Option<String>,
    pub is_tls: bool,
    /// The names in the client's TLS certificate, which has been verified.
    pub certificate: Vec<String>,
    header: Mutex<Option<(Vec<u8>, Identity, Instant)>>,
    pub(super) last_audited: Mutex<String>,
}

impl Peer {
    pub fn new(address: IpAddr) -> Self {
        let (endpoint, is_tls, certificate, header, last_audited) = Default::default();
        Self { address: address.to_canonical(), endpoint, is_tls, certificate, header, last_audited }
    }

    /// Returns the cached identity, if `header` is the one that was last checked and the result has not expired. The
    /// comparison takes constant time, because behind a load balancer one connection carries many clients' requests.
    pub(super) fn known_identity(&self, header: &[u8]) -> Option<Identity> {
        let known = self.header.lock();
        let (earlier, identity, until) = known.as_ref()?;
        let is_same = aws_lc_rs::constant_time::verify_slices_are_equal(earlier, header).is_ok();
        (is_same && Instant::now() < *until).then(|| identity.clone())
    }

    pub(super) fn remember(&self, header: &[u8], identity: Identity, until: Instant) -> Identity {
        *self.header.lock() = Some((header.into(), identity.clone(), until));
        identity
    }
}
