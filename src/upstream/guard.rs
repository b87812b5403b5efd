//! Restricts where an upstream may send the proxy with a token realm or a redirect. An upstream must not be able to
//! direct it to instance metadata or to services on this host, nor to downgrade a request from HTTPS.

use std::{
    net::IpAddr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use url::Url;

use crate::base::net::{is_link_local, is_this_host, literal_address};

/// The public registries whose token service is on another host, each with that host.
const TOKEN_SERVICES: [(&str, &str); 6] = [
    ("registry-1.docker.io", "auth.docker.io"),
    ("index.docker.io", "auth.docker.io"),
    ("registry.hub.docker.com", "auth.docker.io"),
    ("registry.gitlab.com", "gitlab.com"),
    ("registry.digitalocean.com", "api.digitalocean.com"),
    ("registry.suse.com", "scc.suse.com"),
];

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

    fn is_on_loopback(&self) -> bool {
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
        match address {
            _ if is_link_local(address) => Err("it leads to a link-local address"),
            _ if is_this_host(address) && !self.is_on_loopback() => Err("it leads to this host's loopback"),
            _ => Ok(()),
        }
    }

    /// Whether a token service may be given the upstream's credentials. Being in the registry's domain is not enough,
    /// because the host next to it may be another tenant's.
    pub fn trusts_realm(&self, realm: &Url, listed: &[String]) -> bool {
        let Some((own, host)) = self.api.host_str().zip(realm.host_str()) else { return false };
        own == host
            || TOKEN_SERVICES.contains(&(own, host))
            || listed.iter().any(|listed| listed.trim().eq_ignore_ascii_case(host))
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
    fn credentials_go_only_to_the_registrys_host_its_known_token_service_or_a_listed_one() {
        for (registry, realm, trusted) in [
            ("registry-1.docker.io", "auth.docker.io", true),
            ("registry.gitlab.com", "gitlab.com", true),
            ("ghcr.io", "ghcr.io:8443", true),
            ("ghcr.io", "other.io", false),
            ("ours.azurecr.io", "theirs.azurecr.io", false),
            ("registry.example.com", "auth.example.com", false),
            ("registry.example.com", "example.com", false),
            ("example.com", "pages.example.com", false),
            ("registry.gitlab.com", "pages.gitlab.com", false),
            ("registry.example.com", "auth.docker.io", false),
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
