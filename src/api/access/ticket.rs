//! Tickets, with which a node goes on with an unfinished image after a reboot has cost it the pull's credential.
//!
//! A ticket opens one blob of one repository, and is signed with the region's secret. The node may keep it on the same
//! disk as that blob.

use axum::http::HeaderValue;
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};

use super::{Access, Pass, Peer, Who, may_pull_from};
use crate::{
    base::clock::Timestamp,
    oci::{Digest, Object},
    upstream::Remote,
};

impl Access {
    /// Returns `None` for an anonymous client, which needs no ticket while the repository is public and must have none
    /// afterwards.
    pub fn ticket(&self, pass: &Pass, blob: Digest) -> Option<String> {
        let is_known = match pass.who {
            Who::Anonymous => false,
            Who::Client(_) => true,
            Who::Holder(_) => pass.remote.is_lent(),
        };
        is_known.then(|| self.sign_ticket(&pass.remote, blob, Timestamp::now().after(self.ticket_ttl)))
    }

    pub fn admit_by_ticket(
        &self,
        peer: &Peer,
        ticket: Option<&HeaderValue>,
        remote: &Remote,
        object: &Object,
    ) -> Option<Pass> {
        let (ticket, &Object::Blob(blob)) = (ticket?.to_str().ok()?, object) else { return None };
        let expiry = Some(Timestamp(ticket.split_once('.')?.0.parse().ok()?)).filter(|expiry| !expiry.has_come())?;
        let expected = self.sign_ticket(remote, blob, expiry);
        aws_lc_rs::constant_time::verify_slices_are_equal(expected.as_bytes(), ticket.as_bytes()).ok()?;
        may_pull_from(peer, remote).then(|| Pass { remote: remote.clone(), who: Who::Anonymous, entitlement: None })
    }

    fn sign_ticket(&self, remote: &Remote, blob: Digest, Timestamp(expiry): Timestamp) -> String {
        let signature = self.sign(format!("ticket {}@{blob} {expiry}", remote.id()).as_bytes());
        format!("{expiry}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
    }
}
