//! Reaches the proxy as this node, which the proxy knows by the running snapshotter's key.

use std::time::Duration;

use reqwest::{Client, Method, RequestBuilder, header::PROXY_AUTHORIZATION};
use url::Url;

use crate::{
    base::net::trust,
    node::{Error, plan::ca_path, units::KEY_FILE},
    upstream::{Credential, PRODUCT},
};

/// Returns the proxy's URL, with the running snapshotter's key as the user name. There is none in the DNS way, while
/// the snapshotter is stopped, or if the snapshotter started before the agent was set up.
pub fn keyed_proxy() -> Option<Url> {
    std::fs::read_to_string(KEY_FILE).ok()?.trim().strip_prefix("HTTP_PROXY=")?.parse().ok()
}

pub fn client() -> Result<Client, Error> {
    let trusted = std::fs::read(ca_path()).ok().and_then(|pem| trust::from_pem(&pem));
    let tls = trust::client(trusted.unwrap_or_default()).with_no_client_auth();
    let client = Client::builder().no_proxy().http1_only().user_agent(PRODUCT).timeout(Duration::from_secs(30));
    Ok(client.tls_backend_preconfigured(tls).build().map_err(|cause| cause.to_string())?)
}

pub fn request(client: &Client, proxy: &Url, method: Method, path: &str) -> RequestBuilder {
    let request = client.request(method, format!("{}{path}", proxy.origin().ascii_serialization()));
    request.header(PROXY_AUTHORIZATION, Credential::new(proxy.username(), "").basic())
}

pub fn unreachable(cause: reqwest::Error) -> Error {
    match cause.status() {
        Some(status) => format!("the proxy answers {status}, and may be older than this agent").into(),
        None => "the proxy cannot be reached".into(),
    }
}
