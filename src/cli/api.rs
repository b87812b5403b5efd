//! A client of the admin API.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use reqwest::{Client, RequestBuilder, StatusCode, redirect};
use serde::de::DeserializeOwned;
use url::Url;

use crate::{
    api::admin::{ImageRequest, Inspection, RegistryLogin},
    base::net::{Proxies, trust},
    oci::Platform,
};

#[derive(clap::Args)]
pub struct Connection {
    /// The proxy's admin listener
    #[arg(long, env = "SOCI_PROXY_ADMIN_URL", value_name = "URL", default_value = "http://127.0.0.1:5001", value_parser = url)]
    admin: Url,
    /// The admin listener's token, if it has one
    #[arg(long, env = "SOCI_PROXY_ADMIN_TOKEN", value_name = "TOKEN", hide_env_values = true)]
    admin_token: Option<String>,
    /// The PEM certificate of the CA behind the admin listener's TLS, if the system does not trust it
    #[arg(long, env = "SOCI_PROXY_ADMIN_CA", value_name = "FILE", value_parser = authorities)]
    admin_ca: Option<Authorities>,
    #[arg(skip)]
    client: std::sync::OnceLock<Client>,
}

/// A connection, and the flags of the commands that fetch an image from its registry.
#[derive(clap::Args)]
pub struct AdminClient {
    #[command(flatten)]
    connection: Connection,
    /// The platform of the image; repeat the flag for several [default: those of the proxy's rule, or linux/amd64]
    #[arg(long, value_name = "OS/ARCH", value_delimiter = ',')]
    platform: Vec<Platform>,
    /// A login for the image's registry, for a proxy in passthrough mode [default: the proxy's own]
    #[arg(long, env = "SOCI_PROXY_LOGIN", value_name = "USER:PASSWORD", hide_env_values = true)]
    login: Option<String>,
}

#[derive(Clone)]
struct Authorities(trust::Certificates);

fn authorities(path: &str) -> Result<Authorities> {
    trust::from_pem(&std::fs::read(path)?).map(Authorities).context("it holds no PEM certificate")
}

fn url(text: &str) -> Result<Url, url::ParseError> {
    if text.contains("://") { text.parse() } else { format!("http://{text}").parse() }
}

pub enum Failure {
    /// The proxy could not be reached.
    Unreachable(anyhow::Error),
    /// The failure is temporary, so a retry may succeed.
    Passing(anyhow::Error),
    Lasting(anyhow::Error),
}

impl From<Failure> for anyhow::Error {
    fn from(failure: Failure) -> Self {
        let (Failure::Unreachable(error) | Failure::Passing(error) | Failure::Lasting(error)) = failure;
        error
    }
}

impl AdminClient {
    pub async fn inspect(&self, image: &str, with_files: bool) -> Result<Inspection, Failure> {
        let platforms = self.platform.iter().map(|platform| ("platform", platform.to_string()));
        let query = [("name", image.to_owned())].into_iter().chain(with_files.then(|| ("files", "true".into())));
        self.send(self.connection.get("image", query.chain(platforms))).await
    }

    pub async fn warm(&self, image: &str) -> Result<Inspection, Failure> {
        let request = ImageRequest {
            image: image.into(),
            platforms: self.platform.iter().map(Platform::to_string).collect(),
            digest: None,
        };
        self.send(self.connection.post("warm", &request)).await
    }

    async fn send(&self, request: RequestBuilder) -> Result<Inspection, Failure> {
        let login = super::login(self.login.as_deref()).map_err(Failure::Lasting)?;
        let request = login.iter().fold(request, |request, login| request.header(RegistryLogin::HEADER, login.basic()));
        self.connection.send(request).await
    }
}

impl Connection {
    fn client(&self) -> &Client {
        self.client.get_or_init(|| {
            let trusted = self.admin_ca.iter().flat_map(|own| own.0.clone()).collect();
            // A redirect would carry the login to another host, and a proxy for plain HTTP could read the token.
            Client::builder()
                .redirect(redirect::Policy::none())
                .proxy(Proxies::from_env().for_tunnels_only().into())
                .tls_backend_preconfigured(trust::client(trusted).with_no_client_auth())
                .build()
                .expect("only the setup of TLS can fail, and that is done")
        })
    }

    fn url(&self, route: &str) -> Url {
        let mut url = self.admin.clone();
        url.set_path(&format!("{}/api/v1/{route}", self.admin.path().trim_end_matches('/')));
        url
    }

    pub fn get<'a>(&self, route: &str, query: impl IntoIterator<Item = (&'a str, String)>) -> RequestBuilder {
        let mut url = self.url(route);
        url.query_pairs_mut().extend_pairs(query);
        self.client().get(url)
    }

    pub fn post(&self, route: &str, request: &ImageRequest) -> RequestBuilder {
        self.client().post(self.url(route)).body(crate::store::json(request))
    }

    pub async fn send<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T, Failure> {
        let request = self.admin_token.iter().fold(request, |request, token| request.bearer_auth(token.trim()));
        let answer = async {
            let response = request.timeout(Duration::from_secs(120)).send().await?;
            Ok((response.status(), response.bytes().await?))
        };
        let place = self.admin.origin().ascii_serialization();
        let (status, body) = answer
            .await
            .map_err(reqwest::Error::without_url)
            .with_context(|| format!("cannot reach the proxy at {place}"))
            .map_err(Failure::Unreachable)?;
        let foreign = || {
            anyhow!(
                "{place} answered with status {status}, and is not the admin listener of a soci-proxy that has this command"
            )
        };
        if status.is_success() {
            return serde_json::from_slice(&body).map_err(|_| Failure::Lasting(foreign()));
        }
        let said = serde_json::from_slice::<serde_json::Value>(&body)
            .ok()
            .and_then(|body| Some(anyhow!("{}", body["error"].as_str()?)));
        let is_passing = status == StatusCode::SERVICE_UNAVAILABLE || (said.is_none() && status.is_server_error());
        Err(if is_passing { Failure::Passing } else { Failure::Lasting }(said.unwrap_or_else(foreign)))
    }
}
