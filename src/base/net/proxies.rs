//! Chooses a request's outbound proxy from `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY`. They are read as Go reads them,
//! because the same values serve containerd, Docker and the kubelet.

use std::{env, net::IpAddr};

use ipnet::IpNet;
use url::{Host, Url};

use super::{is_link_local, is_this_host, literal_address};

/// It has no `Debug`, because a proxy's URL may hold a password.
#[derive(Clone, Default)]
pub struct Proxies {
    http: Option<Url>,
    https: Option<Url>,
    /// The entries of `NO_PROXY`, in lower case.
    exempt: Vec<String>,
}

impl Proxies {
    /// `variable` gives the value for a name in upper case.
    pub fn new(variable: impl Fn(&str) -> Option<String>) -> Self {
        let url = |name| {
            let text = variable(name)?;
            if text.contains("://") { text.parse().ok() } else { format!("http://{text}").parse().ok() }
        };
        let exempt = variable("NO_PROXY").unwrap_or_default().to_lowercase();
        let exempt = exempt.split(',').map(str::trim).filter(|entry| !entry.is_empty()).map(String::from).collect();
        Self { http: url("HTTP_PROXY"), https: url("HTTPS_PROXY"), exempt }
    }

    /// Reads this process's variables. `ALL_PROXY`, which Go lacks, stands in for either proxy.
    pub fn from_env() -> Self {
        let set = |name: &str| env::var(name).ok().filter(|value| !value.is_empty());
        let either = |name: &str| set(name).or_else(|| set(&name.to_lowercase()));
        Self::new(|name| either(name).or_else(|| either("ALL_PROXY").filter(|_| name != "NO_PROXY")))
    }

    /// The same proxies for HTTPS, and none for plain HTTP, whose requests a proxy could read.
    pub fn for_tunnels_only(self) -> Self {
        Self { http: None, ..self }
    }

    pub fn urls(&self) -> impl Iterator<Item = &Url> {
        self.http.iter().chain(&self.https)
    }

    /// The proxy that a Go program would use.
    pub fn as_go(&self, url: &Url) -> Option<&Url> {
        let proxy = if url.scheme() == "https" { &self.https } else { &self.http };
        let (host, port) = (url.host()?, url.port_or_known_default()?);
        let is_loopback = host == Host::Domain("localhost") || address(&host).is_some_and(|own| own.is_loopback());
        proxy.as_ref().filter(|_| !is_loopback && !self.exempt.iter().any(|entry| covers(entry, &host, port)))
    }

    /// The proxy for a request of ours. Link-local addresses get none either, because AWS's credentials come from there.
    pub fn choose(&self, url: &Url) -> Option<&Url> {
        self.as_go(url).filter(|_| !literal_address(url).is_some_and(|own| is_this_host(own) || is_link_local(own)))
    }

    /// Takes the proxy that kube has read from `HTTPS_PROXY` out of its config, if the API server is exempt.
    pub fn exempt_cluster(&self, mut config: kube::Config) -> kube::Config {
        let cluster = config.cluster_url.to_string().parse();
        config.proxy_url.take_if(|_| self.https.is_some() && cluster.is_ok_and(|url| self.choose(&url).is_none()));
        config
    }
}

impl From<Proxies> for reqwest::Proxy {
    fn from(proxies: Proxies) -> Self {
        Self::custom(move |url| proxies.choose(url).cloned())
    }
}

fn address(host: &Host<&str>) -> Option<IpAddr> {
    match *host {
        Host::Ipv4(address) => Some(address.into()),
        Host::Ipv6(address) => Some(address.to_canonical()),
        Host::Domain(_) => None,
    }
}

/// Whether an entry of `NO_PROXY` covers a host.
fn covers(entry: &str, host: &Host<&str>, port: u16) -> bool {
    if let Ok(network) = entry.parse::<IpNet>() {
        return address(host).is_some_and(|own| network.contains(&own));
    }
    let (name, only_port) = match entry.rsplit_once(':') {
        Some((name, port)) if entry.parse::<IpAddr>().is_err() => (name.trim_matches(['[', ']']), port),
        _ => (entry, ""),
    };
    let is_named = match (host, name.strip_prefix("*.").or(name.strip_prefix('.'))) {
        (Host::Domain(own), parent) => Host::parse(parent.unwrap_or(name)).is_ok_and(|domain| {
            own.ends_with(&format!(".{domain}")) || (parent.is_none() && *own == domain.to_string())
        }),
        _ => name.parse::<IpAddr>().is_ok_and(|listed| Some(listed.to_canonical()) == address(host)),
    };
    entry == "*" || (is_named && (only_port.is_empty() || only_port == port.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxies(exempt: &str) -> Proxies {
        Proxies::new(|name| Some(if name == "NO_PROXY" { exempt } else { "gate.test:3128" }.into()))
    }

    #[test]
    fn no_proxy_is_read_as_go_reads_it() {
        for (exempt, direct, proxied) in [
            ("*.inside.test", "https://a.b.inside.test", "https://inside.test"),
            (".inside.test", "https://a.inside.test", "https://inside.test"),
            ("inside.test", "https://inside.test:5000", "https://notinside.test"),
            (" other.test ,, Inside.TEST ", "http://a.inside.test", "http://inside.test.example"),
            ("inside.test:443", "https://inside.test", "http://inside.test"),
            ("*.inside.test:5000", "https://a.inside.test:5000", "https://a.inside.test"),
            ("bücher.test", "https://xn--bcher-kva.test", "https://bucher.test"),
            ("10.1.2.3/8", "https://10.9.9.9", "https://11.0.0.1"),
            ("10.0.0.1:80", "http://10.0.0.1", "https://10.0.0.1"),
            ("2001:db8::1", "https://[2001:db8:0::1]:5000", "https://[2001:db8::2]"),
            ("[2001:db8::1]:443", "https://[2001:db8::1]", "http://[2001:db8::1]"),
            ("2001:db8::/32", "https://[2001:db8::9]", "https://[2001:db9::9]"),
            (":80,*inside.test,.", "http://localhost:1", "http://inside.test"),
            ("", "http://127.9.9.9", "http://localhost.test"),
        ] {
            let is_proxied = |url: &str| proxies(exempt).as_go(&url.parse().unwrap()).is_some();
            assert_eq!((is_proxied(direct), is_proxied(proxied)), (false, true), "{exempt}");
        }
        assert!(proxies("a.test,*").as_go(&"https://10.0.0.1".parse().unwrap()).is_none());
    }

    #[test]
    fn this_host_and_its_link_are_never_proxied() {
        let chosen = |host: &str| proxies("").choose(&format!("http://{host}").parse().unwrap()).map(Url::to_string);
        for host in ["[::1]", "0.0.0.0", "[::]:5001", "a.localhost", "169.254.170.2", "[fd00:ec2::23]"] {
            assert_eq!(chosen(host), None, "{host}");
        }
        assert_eq!(chosen("10.0.0.1").unwrap(), "http://gate.test:3128/");
    }

    #[test]
    fn a_client_with_secrets_uses_a_proxy_only_for_tunnels() {
        let is_proxied = |url: &str| proxies("").for_tunnels_only().choose(&url.parse().unwrap()).is_some();
        assert_eq!(["http://admin.test", "https://admin.test"].map(is_proxied), [false, true]);
    }

    #[test]
    fn an_exempt_api_server_gets_no_proxy() {
        let mut config = kube::Config::new("https://api.inside.test:6443".parse().unwrap());
        config.proxy_url = "http://gate.test:3128".parse().ok();
        let is_proxied = |exempt| proxies(exempt).exempt_cluster(config.clone()).proxy_url.is_some();
        assert_eq!((is_proxied("*.inside.test"), is_proxied("other.test")), (false, true));
    }
}
