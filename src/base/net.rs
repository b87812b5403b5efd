//! The rules that our listeners and HTTP clients share: which hosts are local, which outbound proxy a request takes,
//! and which certificates are trusted.

mod proxies;
pub mod trust;

use std::net::{IpAddr, Ipv4Addr};

use axum::http::uri::Authority;
use url::{Host, Url};

pub use self::proxies::Proxies;

/// EC2 also serves metadata and pod credentials from this IPv6 /32 prefix, which is not link-local.
const EC2_METADATA: [u16; 2] = [0xfd00, 0x0ec2];

/// The unspecified address counts too, because Linux treats a connection to 0.0.0.0 as one to this host.
pub fn is_this_host(address: IpAddr) -> bool {
    address.to_canonical().is_loopback() || address.to_canonical().is_unspecified()
}

pub fn is_link_local(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local() || address.segments().starts_with(&EC2_METADATA),
    }
}

/// The address of a URL's host, if that is known without DNS.
pub fn literal_address(url: &Url) -> Option<IpAddr> {
    match url.host()? {
        Host::Ipv4(address) => Some(address.into()),
        Host::Ipv6(address) => Some(address.into()),
        Host::Domain(name) => is_localhost(name).then_some(Ipv4Addr::LOCALHOST.into()),
    }
}

/// Whether a `Host` header is `localhost` or an IP address. A web page that has pointed its own DNS name at this host
/// can send neither.
pub fn needs_no_dns(host: &str) -> bool {
    host.parse::<Authority>()
        .is_ok_and(|own| is_localhost(own.host()) || own.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok())
}

fn is_localhost(name: &str) -> bool {
    name.trim_end_matches('.').rsplit('.').next().is_some_and(|last| last.eq_ignore_ascii_case("localhost"))
}
