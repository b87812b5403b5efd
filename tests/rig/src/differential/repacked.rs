//! Pulls a stack of layers and its repacked copy, cut small, on real nodes, and compares what a container would see.

use std::{path::Path, time::SystemTime};

use serde_json::Value;

use super::{Stacked, describe, random};
use crate::{Daemon, Image, Layer, Network, Node, Registry, Snapshotter, media_type, noise, output};

#[derive(Debug, Default)]
pub struct RepackTally {
    pub stacks: usize,
    /// The stacks that containerd cannot unpack.
    pub refused: usize,
    /// The layers that the copies of the other stacks have beyond those of their originals.
    pub cuts: usize,
    pub differences: Vec<String>,
}

pub struct RepackDifferential<'a> {
    nodes: [(&'static str, Node); 3],
    registry: Registry,
    binary: &'a Path,
    pub tally: RepackTally,
}

impl<'a> RepackDifferential<'a> {
    pub fn start(network: &Network, binary: &'a Path) -> Self {
        let nodes = [
            ("containerd", Node::start(network, Snapshotter::Overlay)),
            (
                "containerd in parallel",
                Node::configured(network, binary, &["--pull", "containerd", "--parallel-unpack"]),
            ),
            ("SOCI in parallel", Node::parallel(network, Snapshotter::Soci)),
        ];
        Self { nodes, registry: Registry::start(network), binary, tally: RepackTally::default() }
    }

    pub fn compare_random(&mut self, seed: u64) {
        let (stack, listing) = random::stack(seed);
        self.compare(&format!("Seed {seed}:\n{listing}"), &stack);
    }

    /// Returns what `publish` has said, and the number of cuts.
    pub fn compare(&mut self, name: &str, stack: &[Stacked]) -> (String, usize) {
        self.tally.stacks += 1;
        // The last file makes each layer one that the nodes do not have yet.
        let (nth, began, folder) = (self.tally.stacks, SystemTime::now(), crate::scratch());
        let unique = |layer: &Stacked| layer.archive.clone().file("padding", noise(nth as u64, 8)).end();
        let layers = Vec::from_iter(stack.iter().map(|layer| Layer::gzip(&unique(layer))));
        self.registry.push(&format!("stack{nth}"), "v1", &Image::new(&layers));
        let [original, copy] = ["v1", "v1-zstd"].map(|tag| format!("origin.test:5002/stack{nth}:{tag}"));
        let mut publish = Daemon::command(self.binary);
        publish.args(["publish", "--split", "1KiB", "--upstream", &format!("origin.test:5002={}", self.registry.url)]);
        let ran = publish.arg(&original).env("XDG_CACHE_HOME", folder.path()).output().expect("publish runs");
        let said = String::from_utf8_lossy(&ran.stderr).into_owned();
        assert!(ran.status.success(), "{name}: {said}");
        let asked = self.registry.client.with("accept", media_type::MANIFEST);
        let manifest: Value = asked.get(&format!("/v2/stack{nth}/manifests/v1-zstd")).json();
        let cuts = manifest["layers"].as_array().expect("layers").len() - stack.len();

        // Without a cut the copy has the original's diff IDs, so one node is enough to check them.
        for (at, (kind, node)) in self.nodes.iter().enumerate().take(if cuts == 0 { 1 } else { 3 }) {
            let view = |image: &str, stage: &str| {
                node.pull_command(image).output().expect("ctr runs").status.success().then_some(())?;
                let target = format!("/run/{nth}-{stage}");
                std::fs::create_dir(node.path(&target)).expect("a new folder");
                output(node.ctr("images mount --rw").args([image, &target]));
                Some(describe::without_stray_whiteouts(describe::files(Path::new(&node.path(&target)))))
            };
            let differences = match (view(&copy, "copy"), view(&original, "original")) {
                (Some(copy), Some(original)) => describe::differences(&original, &copy, began),
                (None, Some(_)) => vec!["only the copy cannot be pulled".into()],
                (_, None) if at == 0 => {
                    self.tally.refused += 1;
                    return (said, cuts);
                }
                (_, None) => Vec::new(),
            };
            self.tally.differences.extend(differences.iter().map(|line| format!("{name}\n{said}{kind}: {line}\n")));
        }
        self.tally.cuts += cuts;
        (said, cuts)
    }
}
