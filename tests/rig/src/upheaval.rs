//! Kills agents, replicas and nodes at random, under jobs that read their lazy images while those are being finished.
//!
//! The node runs systemd and containerd. Two replicas share a bucket behind a balancer. No job may meet an error or a wrong
//! byte, and after each fault every job must go on.

use std::{
    collections::VecDeque,
    fs,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::sleep,
    time::Duration,
};

use crate::{
    Authority, Balancer, Fault, Image, Job, Layer, Machine, Network, Origin, Proxy, S3, noise, output, within,
};

const REGISTRY: &str = "origin.test:5002";
const CTR: &str = "ctr --namespace k8s.io";
/// A new job, with a new image, takes the oldest one's place after this many faults.
const FAULTS_A_JOB: usize = 4;
const JOBS: usize = 2;

#[derive(Default)]
pub struct Endured {
    pub reads: usize,
    /// The faults that struck while a pull was unfinished.
    pub while_lazy: usize,
}

pub struct Upheaval {
    pub node: Machine,
    pub replicas: [Proxy; 2],
    balancer: Balancer,
    origin: Origin,
    is_origin_down: Arc<AtomicBool>,
    /// The seeds of the running jobs' images.
    jobs: VecDeque<u64>,
    endured: Endured,
    _s3: S3,
    _network: Network,
}

impl Upheaval {
    /// This thread enters namespaces of its own. `finish_after` is for `node-config`.
    pub fn start(binary: &Path, finish_after: &str) -> Self {
        let network = Network::enter();
        let (origin, s3) = (Origin::at(&format!("{}:5002", Network::HOST)), S3::start(&network));
        let is_origin_down = Arc::new(AtomicBool::new(false));
        let is_down = is_origin_down.clone();
        origin.inject(move |_| is_down.load(Relaxed).then_some(Fault::Status(503)));
        let upstream = format!("{REGISTRY}={}", origin.url());
        let arguments = ["--upstream", &upstream, "--span-size", "128KiB", "--min-layer-size", "1MiB"];
        let replicas = [(); 2].map(|()| s3.replica(crate::Launch::new(binary, &arguments)).start());
        let balancer =
            Balancer::start(&format!("{}:5000", Network::HOST), &replicas.each_ref().map(|own| &*own.address));
        let mut node = Machine::alone(&network, &Authority::default());
        node.write(
            &format!("/etc/containerd/certs.d/{REGISTRY}/hosts.toml"),
            &format!("server = 'http://{REGISTRY}'\n"),
        );
        node.install_proxy(binary);
        node.switch_on();
        node.run(&format!(
            "systemctl start containerd && soci-proxy node-config --apply --registry {REGISTRY} \
             --proxy http://proxy.test:5000 --plain-http --finish-after {finish_after}"
        ));
        let (jobs, endured) = Default::default();
        Self { node, replicas, balancer, origin, is_origin_down, jobs, endured, _s3: s3, _network: network }
    }

    /// Pulls a new image, and returns once its job reads.
    pub fn add_job(&mut self, seed: u64, files: u64) {
        self.origin.push("job", &seed.to_string(), &Image::new(&[Layer::installed("base"), Job::layer(seed, files)]));
        self.node.run(&format!("cri-pull /run/containerd/containerd.sock {REGISTRY}/job:{seed} ''"));
        self.jobs.push_back(seed);
        self.start_job(seed);
    }

    fn start_job(&self, seed: u64) {
        let mut run = self.node.command("ctr");
        run.args(
            format!("--namespace k8s.io run --detach --snapshotter soci-proxy --log-uri=file:///run/job-{seed}")
                .split(' '),
        );
        output(run.args([format!("{REGISTRY}/job:{seed}"), format!("job-{seed}")]).args(Job::command("0.02")));
        self.await_reads(seed);
    }

    pub fn job(&self, seed: u64) -> Job {
        Job::from_log(&fs::read_to_string(self.node.path(&format!("/run/job-{seed}"))).unwrap_or_default())
    }

    /// Returns once the job has read in each of its ways.
    pub fn await_reads(&self, seed: u64) {
        let before = self.job(seed).reads.len();
        within(2, "a job goes on reading", || (self.job(seed).reads.len() > before + 3).then_some(()));
    }

    /// The removal is synchronous, as the kubelet's is, since containerd forgets one that falls within a collection.
    fn end_job(&mut self, seed: u64) {
        self.endured.reads += self.job(seed).reads.len();
        self.node.run(&format!(
            "{CTR} tasks delete --force job-{seed} 2>&1; {CTR} containers delete job-{seed} && {CTR} images list \
             | grep -F $({CTR} images list | awk '/job:{seed} / {{ print $3 }}') | cut -d' ' -f1 | xargs {CTR} images remove --sync"
        ));
    }

    fn restart_replicas(&mut self, which: &[usize]) {
        which.iter().for_each(|&nth| self.replicas[nth].restart(&[]));
        self.balancer.point_at(&self.replicas.each_ref().map(|own| &*own.address));
    }

    /// From now on the proxy's address accepts connections, and sends nothing.
    pub fn silence_proxy(&self, is_silent: bool) {
        self.balancer.freeze(is_silent);
    }

    fn strike(&mut self, kind: u8) {
        let outage = || sleep(Duration::from_millis(700));
        match kind % 16 {
            0..=4 => drop(self.node.run("systemctl kill --signal KILL soci-proxy-agent")),
            5..=7 => drop(self.node.run("systemctl restart soci-proxy-agent")),
            8 | 9 => self.restart_replicas(&[usize::from(kind & 1)]),
            10 | 11 => {
                self.replicas.iter_mut().for_each(|replica| replica.daemon.kill());
                // With the registry alone, the jobs go on.
                self.jobs.iter().for_each(|&seed| self.await_reads(seed));
                self.restart_replicas(&[0, 1]);
            }
            12 => {
                // With no source, reads wait, and the agent that has taken them is killed.
                self.silence_proxy(true);
                self.is_origin_down.store(true, Relaxed);
                outage();
                self.node.run(if kind < 128 {
                    "systemctl kill --signal KILL soci-proxy-agent"
                } else {
                    "systemctl restart soci-proxy-agent"
                });
                self.is_origin_down.store(false, Relaxed);
                self.silence_proxy(false);
            }
            13 => {
                self.silence_proxy(true);
                outage();
                self.silence_proxy(false);
            }
            14 => drop(self.node.run("systemctl restart containerd")),
            _ => {
                self.endured.reads += self.jobs.iter().map(|&seed| self.job(seed).reads.len()).sum::<usize>();
                self.node.cut_power();
                self.node.switch_on();
                self.node.run("systemctl start containerd");
                for &seed in &self.jobs {
                    self.node.run(&format!("{CTR} containers delete job-{seed}"));
                    self.start_job(seed);
                }
            }
        }
        // A killed agent's successor is ready before the next fault, which might otherwise find no process.
        self.node.run("until systemctl is-active --quiet soci-proxy-agent && : </dev/tcp/127.0.0.1/5003; do sleep 0.05; done 2>/dev/null");
    }

    /// The first sixteen faults are one of each kind, and the seed chooses the rest.
    pub fn run(mut self, seed: u64, faults: usize) -> Endured {
        let dice = noise(seed, 2 * faults);
        for (nth, &[kind, pause]) in dice.as_chunks().0.iter().enumerate() {
            if nth % FAULTS_A_JOB == 0 {
                self.jobs.pop_front_if(|_| nth >= JOBS * FAULTS_A_JOB).inspect(|&oldest| self.end_job(oldest));
                self.add_job(nth as u64, 400);
            }
            sleep(Duration::from_millis(pause.into()));
            let unfinished = "find /var/lib/containerd/*.soci-proxy/snapshotter/snapshots -maxdepth 2 -type l";
            self.endured.while_lazy +=
                usize::from(!self.node.run(&format!("{unfinished} 2>/dev/null; true")).is_empty());
            self.strike(if nth < 16 { (nth as u8).wrapping_mul(5).wrapping_add(seed as u8) } else { kind });
            self.jobs.iter().for_each(|&seed| self.await_reads(seed));
            if nth % 50 == 49 || nth + 1 == faults {
                let log = self.node.run(
                    "journalctl --unit soci-proxy-agent --output cat | grep -E 'ERROR|I/O error|panick|lost its'; true",
                );
                assert_eq!(log, "", "by fault {nth} of seed {seed}");
            }
        }
        within(2, "every pull is finished", || {
            self.node.command("soci-proxy").args(["agent", "--finish"]).status().ok()?.success().then_some(())
        });
        for seed in std::mem::take(&mut self.jobs) {
            self.await_reads(seed);
            self.end_job(seed);
        }
        within(2, "nothing is left of the jobs and their images", || {
            let left = "ls /var/lib/containerd/*.soci-proxy/snapshotter/snapshots; systemctl show --value --property NFileDescriptorStore soci-proxy-agent";
            (self.node.run(left) == "2").then_some(())
        });
        std::mem::take(&mut self.endured)
    }
}
