//! Builds an upstream's HTTP client, with its CA, client certificate and outbound proxy, and with a DNS resolver that
//! rejects the addresses that the upstream's guard forbids.

use std::{
    env,
    hash::{BuildHasher, RandomState},
    io,
    path::Path,
    sync::{Arc, LazyLock},
    time::Duration,
};

use reqwest::{
    Certificate, Client, Identity, Proxy,
    dns::{Addrs, Name, Resolve, Resolving},
    header::{self, HeaderMap, HeaderValue},
    redirect,
};
use url::Url;

use super::guard::Guard;
use crate::config::UpstreamConfig;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const PROXY_VARIABLES: [&str; 6] = ["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"];

pub const PRODUCT: &str = concat!("soci-proxy/", env!("CARGO_PKG_VERSION"));
/// The `Via` header of this process's requests. It lets the proxy recognise a request that DNS has looped back to it.
pub static VIA: LazyLock<HeaderValue> =
    LazyLock::new(|| format!("1.1 soci-proxy-{:x}", RandomState::new().hash_one(())).try_into().expect("it is ASCII"));

pub struct Dialler {
    authorities: Vec<Certificate>,
    identity: Option<Identity>,
    proxy: Option<Proxy>,
    /// The hosts of outbound proxies. The operator chose them, so the guard does not check their addresses.
    proxy_hosts: Vec<String>,
}

impl Dialler {
    pub async fn new(config: &UpstreamConfig) -> Result<Self, String> {
        let read =
            async |path: &Path| tokio::fs::read(path).await.map_err(|cause| format!("{}: {cause}", path.display()));
        let mut dialler = Self { authorities: Vec::new(), identity: None, proxy: None, proxy_hosts: Vec::new() };
        if let Some(path) = &config.ca_cert {
            let found = Certificate::from_pem_bundle(&read(path).await?).ok().filter(|found| !found.is_empty());
            dialler.authorities =
                found.ok_or_else(|| format!("ca_cert: {} holds no PEM certificate", path.display()))?;
        }
        if let Some((cert, key)) = config.client_cert.as_ref().zip(config.client_key.as_ref()) {
            let identity = Identity::from_pem(&[read(cert).await?, read(key).await?].join(&b'\n'));
            dialler.identity =
                Some(identity.map_err(|_| "client_cert and client_key are not a PEM certificate and key")?);
        }
        let mut proxies: Vec<_> = PROXY_VARIABLES.iter().filter_map(|name| env::var(name).ok()).collect();
        if let Some(secret) = &config.proxy {
            let url = secret.read().await.map_err(|cause| format!("proxy: {cause}"))?;
            let proxy = Proxy::all(&url).ok().filter(|_| url.starts_with("http://") || url.starts_with("https://"));
            (dialler.proxy, proxies) = (Some(proxy.ok_or("proxy: expected an http:// or https:// URL")?), vec![url]);
        }
        let host = |proxy: &String| {
            Some(Url::parse(&format!("http://{}", proxy.rsplit("://").next()?)).ok()?.host_str()?.into())
        };
        dialler.proxy_hosts = proxies.iter().filter_map(host).collect();
        Ok(dialler)
    }

    /// Builds a client. It has no time limit for answers, because that differs from one request to the next.
    pub fn client(&self, guard: Arc<Guard>) -> Result<Client, String> {
        let mut builder = Client::builder()
            .user_agent(PRODUCT)
            .default_headers(HeaderMap::from_iter([(header::VIA, VIA.clone())]))
            .redirect(redirect::Policy::none())
            // Ranges are fetched in parallel to get the bandwidth of several connections. HTTP/2 would put them on one.
            .http1_only()
            .connect_timeout(CONNECT_TIMEOUT)
            .tls_certs_merge(self.authorities.clone());
        builder = match &self.proxy {
            Some(proxy) => builder.proxy(proxy.clone()),
            None if guard.is_on_loopback() => builder.no_proxy(),
            None => builder,
        };
        if let Some(identity) = &self.identity {
            builder = builder.identity(identity.clone());
        }
        let resolver = Resolver { guard, proxy_hosts: self.proxy_hosts.clone() };
        builder.dns_resolver(resolver).build().map_err(super::error::describe)
    }
}

struct Resolver {
    guard: Arc<Guard>,
    proxy_hosts: Vec<String>,
}

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        let (guard, is_proxy) = (self.guard.clone(), self.proxy_hosts.iter().any(|host| host == name.as_str()));
        Box::pin(async move {
            let host = name.as_str();
            let addresses: Vec<_> = tokio::net::lookup_host((host, 0)).await?.collect();
            for address in addresses.iter().filter(|_| !is_proxy) {
                guard
                    .admit(host, address.ip())
                    .map_err(|cause| io::Error::other(format!("not dialling {host}: {cause}")))?;
            }
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
}
