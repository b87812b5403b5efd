//! The agent's settings. `node-config` accepts them too, and writes them into the agent's systemd unit.

use crate::{
    config::{Address, Period},
    node::Error,
};

#[derive(Clone, clap::Args)]
#[group(skip)]
pub struct Settings {
    /// The address on which the agent serves /metrics. `:5003` listens on every interface
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:5003")]
    pub agent_listen: Address,
    /// The agent removes unused lazy images when disk usage exceeds this. The kubelet starts evicting pods at 85%
    #[arg(long, value_name = "PERCENT", default_value = "80", value_parser = clap::value_parser!(u64).range(1..=100))]
    pub free_disk_above: u64,
    /// The agent does not read the pages that a start will need into memory when their layer is mounted
    #[arg(long)]
    pub no_read_ahead: bool,
    /// For the Helm chart: undo the node's setup once the DaemonSet has had no pod on the node for this long
    #[arg(long, value_name = "PERIOD")]
    pub undo_after: Option<Period>,
}

impl Settings {
    pub fn arguments(&self) -> String {
        let undo = self.undo_after.map(|period| format!(" --undo-after {}s", period.0.as_secs())).unwrap_or_default();
        let reading = if self.no_read_ahead { " --no-read-ahead" } else { "" };
        format!("--agent-listen {} --free-disk-above {}{reading}{undo}", self.agent_listen.0, self.free_disk_above)
    }
}

#[derive(Clone, clap::Args)]
pub struct AgentOptions {
    /// Do not run the agent. A reboot can then leave lazy images unusable, and nothing frees their disk space
    #[arg(long)]
    no_agent: bool,
    /// The https://, http:// or s3:// URL from which nodes download soci-proxy. {arch} stands for x86_64 or aarch64
    #[arg(long, value_name = "URL", requires = "agent_sha256", conflicts_with = "no_agent")]
    agent_url: Option<String>,
    /// The SHA-256 that the download must have. Give one for each architecture
    #[arg(long, value_name = "HEX", value_delimiter = ',', requires = "agent_url")]
    agent_sha256: Vec<String>,
    #[command(flatten)]
    settings: Settings,
}

pub struct AgentPlan {
    pub settings: Settings,
    /// The download URL and its accepted checksums. All are safe to embed in a shell script.
    pub download: Option<(String, Vec<String>)>,
}

impl AgentOptions {
    pub(in crate::node) fn check(self) -> Result<Option<AgentPlan>, Error> {
        let url = self.agent_url.map(|url| url.trim().to_owned());
        let is_plain = |url: &String| {
            let is_safe = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~/:%+[]".contains(&byte);
            ["https://", "http://", "s3://"].iter().any(|scheme| url.starts_with(scheme))
                && url.replace("{arch}", "").bytes().all(is_safe)
        };
        if !url.iter().all(is_plain) {
            return Err("--agent-url: expected an https://, http:// or s3:// URL, with no login and no query".into());
        }
        let sums = Vec::from_iter(
            self.agent_sha256.iter().map(|sum| sum.trim().trim_start_matches("sha256:").to_ascii_lowercase()),
        );
        if !sums.iter().all(|sum| hex::decode(sum).is_ok_and(|bytes| bytes.len() == 32)) {
            return Err("--agent-sha256: expected 64 hex digits".into());
        }
        Ok((!self.no_agent).then(|| AgentPlan { settings: self.settings, download: url.map(|url| (url, sums)) }))
    }
}
