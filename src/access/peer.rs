use std::net::IpAddr;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::Identity;

/// The other end of one connection.
pub struct Peer {
    /// As a listed load balancer gave it, if it came through one.
    pub address: IpAddr,
    /// The PrivateLink endpoint that it came through. Addresses repeat from one VPC to the next.
    pub endpoint: Option<String>,
    pub is_tls: bool,
    /// The names in its TLS certificate, which has been verified.
    pub certificate: Vec<String>,
    header: Mutex<Option<(Vec<u8>, Identity, Instant)>>,
    pub(super) last_audited: Mutex<String>,
}

impl Peer {
    pub fn new(address: IpAddr) -> Self {
        let (endpoint, is_tls, certificate, header, last_audited) = Default::default();
        Self { address: address.to_canonical(), endpoint, is_tls, certificate, header, last_audited }
    }

    /// Behind a balancer one connection carries many clients' requests, so the comparison takes constant time.
    pub(super) fn recall(&self, header: &[u8]) -> Option<Identity> {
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
