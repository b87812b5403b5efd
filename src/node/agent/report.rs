//! Tells the proxy which layers this node holds, so that the node's next index leaves them out.

use std::time::Duration;

use reqwest::{Certificate, Client, header::PROXY_AUTHORIZATION};
use tokio::time::Instant;
use url::Url;

use super::{Agent, Duty};
use crate::{
    clock::Timestamp,
    node::{
        Error, SNAPSHOTTER_SOCKET,
        plan::ca_path,
        runtime::Runtime,
        snapshots::{SOCI, Snapshots},
        units::KEY_FILE,
    },
    oci::Digest,
    soci::{Holdings, ShortChain},
    upstream::{Credential, PRODUCT},
};

/// How often an unchanged report gets a new revision. The proxy trusts a stored report for three times as long.
const RENEW_EVERY: Duration = Duration::from_secs(600);
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Report {
    client: Option<Client>,
    /// The last report, the proxy URL (with the snapshotter's key) that it was made for, and when it was made.
    last: Option<(Holdings, Url, Instant)>,
    sent_at: Option<Instant>,
}

impl Duty for Report {
    const NAME: &str = "tell the proxy which layers this node holds";
    /// A proxy without a bucket forgets the report when it restarts.
    const EVERY: Duration = Duration::from_secs(30);
    const RETRY: Duration = Duration::from_secs(5);
    const AFTER_CHANGE: Option<Duration> = Some(Duration::ZERO);

    async fn round(&mut self, _: &Agent) -> Result<(), Error> {
        // Read the key first, so that the layers of a snapshotter that has just exited are never reported under the key
        // of its successor.
        let Some(proxy) = keyed_proxy() else { return Ok(()) };
        let snapshots = Snapshots::list(&Runtime::connect(SNAPSHOTTER_SOCKET).await?, SOCI).await?.unwrap_or_default();
        let chains = snapshots.usable_chains().filter_map(|chain| chain.parse::<Digest>().ok().map(ShortChain::from));
        let chains = chains.take(Holdings::MAX_CHAINS).collect();
        let is_current = |(last, to, made_at): &(Holdings, Url, Instant)| {
            last.chains == chains && *to == proxy && (chains.is_empty() || made_at.elapsed() < RENEW_EVERY)
        };
        let current = self.last.take().filter(is_current);
        self.sent_at = self.sent_at.filter(|at| current.is_some() && at.elapsed() < Self::EVERY);
        let (holdings, ..) =
            self.last.insert(current.unwrap_or_else(|| (revised(chains), proxy.clone(), Instant::now())));
        if self.sent_at.is_none() {
            let client = self.client.take().map_or_else(client, Ok)?;
            send(&client, proxy, holdings).await?;
            (self.client, self.sent_at) = (Some(client), Some(Instant::now()));
        }
        Ok(())
    }
}

/// Sends an empty report. The agent does this as it stops, because it would no longer notice when layers are removed.
pub async fn withdraw() -> Result<(), Error> {
    let Some(proxy) = keyed_proxy() else { return Ok(()) };
    send(&client()?, proxy, &revised(Default::default())).await
}

fn revised(chains: std::collections::BTreeSet<ShortChain>) -> Holdings {
    Holdings { revision: Timestamp::now().0, chains }
}

/// Returns the proxy's URL, with the running snapshotter's key as the user name. There is none in the DNS way, while
/// the snapshotter is stopped, or if the snapshotter started before the agent was set up.
fn keyed_proxy() -> Option<Url> {
    std::fs::read_to_string(KEY_FILE).ok()?.trim().strip_prefix("HTTP_PROXY=")?.parse().ok()
}

fn client() -> Result<Client, Error> {
    let trusted = std::fs::read(ca_path()).ok().and_then(|pem| Certificate::from_pem_bundle(&pem).ok());
    let client = Client::builder().no_proxy().http1_only().user_agent(PRODUCT).timeout(PATIENCE);
    Ok(client.tls_certs_merge(trusted.unwrap_or_default()).build().map_err(|cause| cause.to_string())?)
}

async fn send(client: &Client, proxy: Url, holdings: &Holdings) -> Result<(), Error> {
    let request = client.put(format!("{}{}", proxy.origin().ascii_serialization(), Holdings::PATH));
    let request = request.header(PROXY_AUTHORIZATION, Credential::new(proxy.username(), "").basic());
    match request.body(serde_json::to_vec(holdings).expect("it has no map")).send().await.map(|answer| answer.status())
    {
        Ok(status) if status.is_success() => Ok(()),
        Ok(status) => Err(format!("the proxy answers {status}, and may be older than this agent").into()),
        Err(_) => Err("the proxy cannot be reached".into()),
    }
}
