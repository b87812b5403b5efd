//! What the AWS clients share: their HTTP client, and the wording of their errors.

use std::{collections::HashMap, error::Error, fmt, iter, sync::Arc, time::Duration};

use aws_config::ConfigLoader;
use aws_smithy_http_client::{
    Connector,
    proxy::ProxyConfig,
    tls::{Provider, rustls_provider::CryptoMode},
};
use aws_smithy_runtime_api::client::{
    http::{HttpConnector, HttpConnectorFuture, HttpConnectorSettings, SharedHttpConnector, http_client_fn},
    orchestrator::HttpRequest,
    result::ConnectorError,
};
use parking_lot::Mutex;
use url::Url;

use crate::base::net::Proxies;

/// Starts the SDK's config from the environment. The SDK's own client would send requests for loopback and for instance
/// credentials to `HTTP_PROXY`, so [`Proxies`] chooses in its place.
pub fn config() -> ConfigLoader {
    let (proxies, pools) = (Arc::new(Proxies::from_env()), Pools::default());
    if proxies.urls().next().is_none() {
        return aws_config::from_env();
    }
    aws_config::from_env().http_client(http_client_fn(move |settings, _| {
        SharedHttpConnector::new(Routed { proxies: proxies.clone(), pools: pools.clone(), settings: settings.clone() })
    }))
}

/// A pool of connections for each outbound proxy, or none, and each pair of time limits.
type Pools = Arc<Mutex<HashMap<(Option<Url>, [Option<Duration>; 2]), Connector>>>;

struct Routed {
    proxies: Arc<Proxies>,
    pools: Pools,
    settings: HttpConnectorSettings,
}

impl HttpConnector for Routed {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let proxy = request.uri().parse().ok().and_then(|url| self.proxies.choose(&url).cloned());
        let Ok(way) = proxy.as_ref().map_or(Ok(ProxyConfig::disabled()), |url| ProxyConfig::all(url.as_str())) else {
            let cause = "the outbound proxy is not an http:// or https:// URL";
            return HttpConnectorFuture::ready(Err(ConnectorError::user(cause.into())));
        };
        let connect = || {
            let builder = Connector::builder().connector_settings(self.settings.clone()).proxy_config(way);
            builder.tls_provider(Provider::Rustls(CryptoMode::AwsLc)).build()
        };
        let limits = [self.settings.connect_timeout(), self.settings.read_timeout()];
        self.pools.lock().entry((proxy, limits)).or_insert_with(connect).call(request)
    }
}

impl fmt::Debug for Routed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Routed")
    }
}

/// Formats an error with its causes, because the SDK puts the useful details there.
pub fn describe(error: &(dyn Error + 'static)) -> String {
    let causes = iter::successors(error.source(), |&cause| cause.source()).map(ToString::to_string);
    let mut causes: Vec<_> = causes.filter(|cause| !cause.starts_with("Error {")).collect();
    causes.dedup();
    if causes.is_empty() { error.to_string() } else { causes.join(": ") }.escape_debug().collect()
}
