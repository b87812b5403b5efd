//! What every measure shares: the release binary, the PyTorch image, and an origin that is far away.

use std::{
    array,
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

use rig::{Image, Launch, Network, Origin, Proxy};

use crate::workload::Workload;

pub const REPOSITORY: &str = "ml/pytorch";
/// The origin's latency, and the bytes a second that it gives each connection.
const FAR: (Duration, Option<f64>) = (Duration::from_millis(40), Some(90e6));

pub struct Bench {
    pub binary: PathBuf,
    pub pytorch: Workload,
    /// That of `pytorch`.
    pub image: Image,
    pub origin: Origin,
    pub network: Network,
    pub runs: usize,
}

impl Bench {
    /// All that needs a download is made here, since this thread then leaves the host's network.
    pub fn prepare(runs: usize, more_layers: &[&str]) -> Self {
        assert!(rustix::process::geteuid().is_root(), "loadtest needs root, to run containerd and to install it");
        prepare(&["bash", "tests/rig/install.sh"]);
        prepare(&["bash", "loadtest/pytorch-layers.sh"]);
        prepare(&["bash", "loadtest/gpt2-layer.sh"]);
        prepare(&["bash", "loadtest/rapidgzip.sh"]);
        prepare(&["bash", "loadtest/stargz.sh"]);
        more_layers.iter().for_each(|kind| prepare(&["bash", "loadtest/more-layers.sh", kind]));
        prepare(&[env!("CARGO"), "build", "--release", "--package", "soci-proxy"]);
        let binary = std::env::current_exe().expect("this program's path").with_file_name("../release/soci-proxy");
        let pytorch = Workload::pytorch();
        let image = pytorch.image.clone();

        let network = Network::enter();
        let origin = Origin::at(&format!("{}:5002", Network::HOST));
        origin.behave(|origin| ((origin.latency, origin.rate), origin.referrers_api) = (FAR, true));
        origin.push(REPOSITORY, "v1", &image);
        Self { binary, pytorch, image, origin, network, runs }
    }

    /// The origin has no latency and no limit on its rate meanwhile.
    pub fn with_origin_near<T>(&self, work: impl FnOnce() -> T) -> T {
        self.origin.behave(|origin| (origin.latency, origin.rate) = (Duration::ZERO, None));
        let outcome = work();
        self.origin.behave(|origin| (origin.latency, origin.rate) = FAR);
        outcome
    }

    /// With an empty cache.
    pub fn proxy(&self, more: &[&str]) -> Proxy {
        let listen = format!("{}:5000", Network::HOST);
        self.launch(&[&["--listen", &listen], more].concat()).start()
    }

    /// On a port of its own.
    pub fn launch(&self, more: &[&str]) -> Launch {
        Launch::new(&self.binary, &[&["--upstream", &format!("origin.test={}", self.origin.url())], more].concat())
    }

    /// Each run measures all contenders in turn, so that a slow minute of the machine hits them alike.
    pub fn medians<const N: usize>(&self, mut run: impl FnMut() -> [f64; N]) -> [f64; N] {
        let runs: Vec<_> = (0..self.runs).map(|_| run()).inspect(|figures| eprintln!("  {figures:.2?}")).collect();
        array::from_fn(|figure| {
            let mut values: Vec<_> = runs.iter().map(|run| run[figure]).collect();
            values.sort_by(f64::total_cmp);
            values[values.len() / 2]
        })
    }
}

/// Runs a command at the top of the checkout.
pub fn prepare(command: &[&str]) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let status = Command::new(command[0]).args(&command[1..]).current_dir(root).status();
    assert!(status.is_ok_and(|status| status.success()), "{} failed", command.join(" "));
}

/// Earlier work's writes are flushed first, so that they do not slow this down.
pub fn seconds(work: impl FnOnce()) -> f64 {
    rustix::fs::sync();
    let started = Instant::now();
    work();
    started.elapsed().as_secs_f64()
}

pub fn peak_mib(proxy: &Proxy) -> f64 {
    proxy.daemon.memory("VmHWM")
}
