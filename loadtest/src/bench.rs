//! What every measure shares: the release binary, the PyTorch image, and an origin that is far away.

use std::{
    array,
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

use rig::{Image, Launch, Layer, Network, Origin, Proxy};

pub const REPOSITORY: &str = "ml/pytorch";

pub struct Bench {
    pub binary: PathBuf,
    pub image: Image,
    pub origin: Origin,
    pub network: Network,
    runs: usize,
}

impl Bench {
    pub fn prepare(runs: usize) -> Self {
        assert!(rustix::process::geteuid().is_root(), "loadtest needs root, to run containerd and to install it");
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
        for step in [
            &["bash", "tests/rig/install.sh"][..],
            &["bash", "loadtest/pytorch-layers.sh"],
            &[env!("CARGO"), "build", "--release", "--package", "soci-proxy"],
        ] {
            let status = Command::new(step[0]).args(&step[1..]).current_dir(&root).status();
            assert!(status.is_ok_and(|status| status.success()), "{} failed", step.join(" "));
        }
        let binary = std::env::current_exe().expect("this program's path").with_file_name("../release/soci-proxy");
        let script = Layer::gzip(&rig::archive(&[("train.py", include_bytes!("train.py"))]));
        let image =
            Image::new(&[Layer::installed("base"), Layer::installed("nvidia"), Layer::installed("torch"), script]);

        let network = Network::enter();
        let origin = Origin::at(&format!("{}:5002", Network::HOST));
        origin.behave(|origin| {
            (origin.latency, origin.rate, origin.referrers_api) = (Duration::from_millis(40), Some(90e6), true);
        });
        origin.push(REPOSITORY, "v1", &image);
        Self { binary, image, origin, network, runs }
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

/// Earlier work's writes are flushed first, so that they do not slow this down.
pub fn seconds(work: impl FnOnce()) -> f64 {
    rustix::fs::sync();
    let started = Instant::now();
    work();
    started.elapsed().as_secs_f64()
}

pub fn peak_mib(proxy: &Proxy) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", proxy.daemon.pid())).expect("the proxy's status");
    let peak = status.split_once("VmHWM:").and_then(|(_, rest)| rest.split_whitespace().next()?.parse::<f64>().ok());
    peak.expect("a peak in KiB") / 1024.0
}
