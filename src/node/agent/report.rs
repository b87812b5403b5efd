//! Tells the proxy which layers this node holds, so that the node's next index leaves them out, and how long its
//! mounts may take, which bounds that index's prefetch.

use std::{collections::BTreeSet, fs, time::Duration};

use reqwest::{Client, Method};
use tokio::time::Instant;
use url::Url;

use super::{
    Agent, Duty,
    proxy::{client, keyed_proxy, request, unreachable},
};
use crate::{
    base::clock::Timestamp,
    node::{
        Error, SNAPSHOTTER_CONFIG, SNAPSHOTTER_SOCKET,
        runtime::Runtime,
        snapshots::{SOCI, Snapshots},
        units::KEY_FILE,
    },
    oci::Digest,
    soci::{Holdings, NodeStatus, ShortChain},
    store,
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

    async fn round(&mut self, agent: &Agent) -> Result<(), Error> {
        // Read the key first, so that the layers of a snapshotter that has just exited are never reported under the key
        // of its successor.
        let Some(proxy) = keyed_proxy() else { return Ok(()) };
        let snapshots = Snapshots::list(&Runtime::connect(SNAPSHOTTER_SOCKET).await?, SOCI).await?.unwrap_or_default();
        let chains = snapshots.usable_chains().filter_map(|chain| chain.parse::<Digest>().ok().map(ShortChain::from));
        let chains = chains.take(Holdings::MAX_CHAINS).collect();
        let status = Some(agent.status.lock().clone());
        let is_current = |(last, to, made_at): &(Holdings, Url, Instant)| {
            last.chains == chains && last.status == status && *to == proxy && made_at.elapsed() < RENEW_EVERY
        };
        let current = self.last.take().filter(is_current);
        self.sent_at = self.sent_at.filter(|at| current.is_some() && at.elapsed() < Self::EVERY);
        let (holdings, ..) =
            self.last.insert(current.unwrap_or_else(|| (revised(chains, status), proxy.clone(), Instant::now())));
        if self.sent_at.is_none() {
            let client = self.client.take().map_or_else(client, Ok)?;
            send(&client, proxy, holdings).await?;
            (self.client, self.sent_at) = (Some(client), Some(Instant::now()));
        }
        Ok(())
    }
}

/// Sends an empty report. The agent does this as it stops, because it would no longer notice when layers are removed.
pub async fn withdraw(status: NodeStatus) -> Result<(), Error> {
    let Some(proxy) = keyed_proxy() else { return Ok(()) };
    send(&client()?, proxy, &revised(Default::default(), Some(status))).await
}

fn revised(chains: BTreeSet<ShortChain>, status: Option<NodeStatus>) -> Holdings {
    Holdings { revision: Timestamp::now().0, chains, mount_timeout: mount_timeout(), status }
}

/// Returns the running snapshotter's mount timeout. A config that is newer than the snapshotter's key is not in force.
fn mount_timeout() -> Option<u64> {
    let [config, key] =
        [SNAPSHOTTER_CONFIG, KEY_FILE].map(|path| fs::metadata(path).and_then(|file| file.modified()).ok());
    let config: toml::Table = fs::read_to_string(SNAPSHOTTER_CONFIG).ok().filter(|_| config <= key)?.parse().ok()?;
    config.get("mount_timeout_sec")?.as_integer()?.try_into().ok()
}

async fn send(client: &Client, proxy: Url, holdings: &Holdings) -> Result<(), Error> {
    let request = request(client, &proxy, Method::PUT, Holdings::PATH).body(store::json(holdings)).timeout(PATIENCE);
    request.send().await.and_then(|answer| answer.error_for_status()).map(drop).map_err(unreachable)
}
