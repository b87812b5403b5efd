//! Restricts where an upstream may send the proxy with a token realm or a redirect. An upstream must not be able to
//! direct it to instance metadata or to services on this host, nor to downgrade a request from HTTPS.

use std::{
    net::{IpAddr, Ipv4Addr},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use url::{Host, Url};

/// EC2 also serves metadata and pod credentials from this IPv6 /32 prefix, which is not link-local.
const EC2_METADATA: [u16; 2] = [0xfd00, 0x0ec2];

pub struct Guard {
    api: Url,
    /// Whether the operator named this host, rather than a client through a pattern.
    chosen_by_operator: bool,
    upstream_on_loopback: AtomicBool,
}

impl Guard {
    pub fn new(api: Url, chosen_by_operator: bool) -> Self {
        let on_loopback = chosen_by_operator && literal_address(&api).is_some_and(is_this_host);
        Self { api, chosen_by_operator, upstream_on_loopback: AtomicBool::new(on_loopback) }
    }

    pub fn is_on_loopback(&self) -> bool {
        self.upstream_on_loopback.load(Relaxed)
    }

    /// Checks what the URL itself shows. The addresses that its host resolves to are checked by [`Guard::admit`].
    pub fn check(&self, target: &Url) -> Result<(), &'static str> {
        if target.origin() == self.api.origin() {
            return Ok(());
        }
        if target.scheme() != "https" && (target.scheme(), self.api.scheme()) != ("http", "http") {
            return Err("it leads out of HTTPS");
        }
        literal_address(target).map_or(Ok(()), |address| self.check_address(address))
    }

    /// Checks an address that `host` resolved to.
    pub fn admit(&self, host: &str, address: IpAddr) -> Result<(), &'static str> {
        if self.chosen_by_operator && self.api.host_str() == Some(host) {
            self.upstream_on_loopback.fetch_or(is_this_host(address), Relaxed);
            return Ok(());
        }
        self.check_address(address)
    }

    fn check_address(&self, address: IpAddr) -> Result<(), &'static str> {
        let is_link_local = match address.to_canonical() {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local() || address.segments().starts_with(&EC2_METADATA),
        };
        match address {
            _ if is_link_local => Err("it leads to a link-local address"),
            _ if is_this_host(address) && !self.is_on_loopback() => Err("it leads to this host's loopback"),
            _ => Ok(()),
        }
    }

    /// Whether a token service may be given the upstream's credentials: it is on the registry's own
    /// host or in its domain, as `auth.docker.io` is for `registry-1.docker.io`, or it is listed.
    pub fn trusts_realm(&self, realm: &Url, listed: &[String]) -> bool {
        let Some(host) = realm.host_str() else { return false };
        let domain = self
            .api
            .domain()
            .map(|own| own.split_once('.').map(|(_, parent)| parent).filter(|parent| is_domain(parent)).unwrap_or(own));
        self.api.host_str() == Some(host)
            || domain.is_some_and(|domain| format!(".{host}").ends_with(&format!(".{domain}")))
            || listed.iter().any(|listed| listed.trim().eq_ignore_ascii_case(host))
    }
}

/// Whether `name` looks like a domain that one owner holds, and not a public suffix such as `io` or `co.uk`.
fn is_domain(name: &str) -> bool {
    let labels: Vec<_> = name.split('.').collect();
    labels.len() > 2 || matches!(labels[..], [second, top] if second.len() > 3 || top.len() > 2)
}

/// The unspecified address counts too, because Linux treats a connection to 0.0.0.0 as one to this host.
fn is_this_host(address: IpAddr) -> bool {
    address.to_canonical().is_loopback() || address.to_canonical().is_unspecified()
}

fn literal_address(url: &Url) -> Option<IpAddr> {
    match url.host()? {
        Host::Ipv4(address) => Some(address.into()),
        Host::Ipv6(address) => Some(address.into()),
        Host::Domain(name) => {
            (name.trim_end_matches('.').rsplit('.').next() == Some("localhost")).then_some(Ipv4Addr::LOCALHOST.into())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guard(api: &str) -> Guard {
        Guard::new(api.parse().unwrap(), true)
    }

    #[test]
    fn targets_are_judged_by_where_the_upstream_itself_is() {
        let upstreams = ["https://registry.example", "http://registry.example", "http://127.0.0.1:5002"].map(guard);
        for (target, allowed) in [
            ("https://cdn.example/blob", [true, true, true]),
            ("https://10.0.0.7/blob", [true, true, true]),
            ("http://registry.example/blob", [false, true, true]),
            ("ftp://cdn.example/blob", [false, false, false]),
            ("https://127.0.0.2:1", [false, false, true]),
            ("https://LOCALHOST.", [false, false, true]),
            ("https://0.0.0.0", [false, false, true]),
            ("https://2130706433", [false, false, true]),
            ("https://[::1]", [false, false, true]),
            ("https://[::ffff:127.0.0.1]", [false, false, true]),
            ("https://169.254.169.254", [false, false, false]),
            ("https://[::ffff:169.254.170.23]", [false, false, false]),
            ("https://[fe80::1]", [false, false, false]),
            ("https://[fd00:ec2::254]", [false, false, false]),
        ] {
            assert_eq!(
                upstreams.each_ref().map(|guard| guard.check(&target.parse().unwrap()).is_ok()),
                allowed,
                "{target}"
            );
        }
    }

    #[test]
    fn a_name_is_judged_by_what_it_resolves_to() {
        let (named, by_pattern) =
            (guard("https://registry.example"), Guard::new("https://a.example".parse().unwrap(), false));
        let [loopback, link_local] = ["127.0.0.1", "169.254.0.1"].map(|address| address.parse().unwrap());
        assert!(named.admit("cdn.example", loopback).is_err() && by_pattern.admit("a.example", loopback).is_err());
        assert!(named.admit("registry.example", loopback).is_ok() && named.admit("cdn.example", loopback).is_ok());
        assert!(named.admit("cdn.example", link_local).is_err());
    }

    #[test]
    fn credentials_stay_in_the_registrys_domain() {
        for (registry, realm, trusted) in [
            ("registry-1.docker.io", "auth.docker.io", true),
            ("registry.gitlab.com", "gitlab.com", true),
            ("ghcr.io", "ghcr.io:8443", true),
            ("ghcr.io", "other.io", false),
            ("example.co.uk", "other.co.uk", false),
            ("registry.example.com", "badexample.com", false),
            ("10.0.0.1", "10.0.0.2", false),
            ("nvcr.io", "listed.example", true),
        ] {
            let realm = format!("https://{realm}").parse().unwrap();
            assert_eq!(
                guard(&format!("https://{registry}")).trusts_realm(&realm, &["Listed.example".into()]),
                trusted,
                "{realm}"
            );
        }
    }
}
