//! Builds an upstream's HTTP client, with its CA, client certificate and outbound proxy, and with a DNS resolver that
//! rejects the addresses that the upstream's guard forbids.

use std::{
    hash::{BuildHasher, RandomState},
    io,
    path::Path,
    sync::{Arc, LazyLock},
    time::Duration,
};

use reqwest::{
    Client, Proxy,
    dns::{Addrs, Name, Resolve, Resolving},
    header::{self, HeaderMap, HeaderValue},
    redirect,
};
use tokio_rustls::rustls::{
    ClientConfig,
    pki_types::{PrivateKeyDer, pem::PemObject},
};
use url::Url;

use super::guard::Guard;
use crate::{
    base::net::{Proxies, trust},
    config::UpstreamConfig,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub const PRODUCT: &str = concat!("soci-proxy/", env!("CARGO_PKG_VERSION"));
/// The `Via` header of this process's requests. It lets the proxy recognise a request that DNS has looped back to it.
pub static VIA: LazyLock<HeaderValue> =
    LazyLock::new(|| format!("1.1 soci-proxy-{:x}", RandomState::new().hash_one(())).try_into().expect("it is ASCII"));

pub struct Dialler {
    tls: ClientConfig,
    proxy: Proxy,
    /// The hosts of outbound proxies. The operator chose them, so the guard does not check their addresses.
    proxy_hosts: Vec<String>,
}

impl Dialler {
    pub async fn new(config: &UpstreamConfig) -> Result<Self, String> {
        let read =
            async |path: &Path| tokio::fs::read(path).await.map_err(|cause| format!("{}: {cause}", path.display()));
        let trusted = match &config.ca_cert {
            Some(path) => trust::from_pem(&read(path).await?)
                .ok_or_else(|| format!("ca_cert: {} holds no PEM certificate", path.display()))?,
            None => Vec::new(),
        };
        let tls = trust::client_with_alias(trusted, config.tls_name.as_deref());
        let tls = match config.client_cert.as_ref().zip(config.client_key.as_ref()) {
            Some((cert, key)) => trust::from_pem(&read(cert).await?)
                .zip(PrivateKeyDer::from_pem_slice(&read(key).await?).ok())
                .and_then(|(chain, key)| tls.with_client_auth_cert(chain, key).ok())
                .ok_or("client_cert and client_key are not a PEM certificate and key")?,
            None => tls.with_no_client_auth(),
        };
        let (proxy, urls) = match &config.proxy {
            Some(secret) => {
                let text = secret.read().await.map_err(|cause| format!("proxy: {cause}"))?;
                let url = Url::parse(&text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
                url.and_then(|url| Some((Proxy::all(url.clone()).ok()?, vec![url])))
                    .ok_or("proxy: expected an http:// or https:// URL")?
            }
            None => {
                let proxies = if config.ignores_proxy_variables { Proxies::default() } else { Proxies::from_env() };
                (proxies.clone().into(), proxies.urls().cloned().collect())
            }
        };
        Ok(Self { tls, proxy, proxy_hosts: urls.iter().filter_map(Url::host_str).map(String::from).collect() })
    }

    /// Builds a client. It has no time limit for answers, because that differs from one request to the next.
    pub fn client(&self, guard: Arc<Guard>) -> Result<Client, String> {
        let builder = Client::builder()
            .user_agent(PRODUCT)
            .default_headers(HeaderMap::from_iter([(header::VIA, VIA.clone())]))
            .redirect(redirect::Policy::none())
            // Ranges are fetched in parallel to get the bandwidth of several connections. HTTP/2 would put them on one.
            .http1_only()
            .connect_timeout(CONNECT_TIMEOUT)
            .tls_backend_preconfigured(self.tls.clone())
            .proxy(self.proxy.clone());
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
