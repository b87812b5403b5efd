//! Pulls stacks of layers on real nodes, in full from the registry and lazily with each snapshotter, and compares what a
//! container would see. The agent's node is compared again once it has finished the pull.

mod describe;
mod known;
mod random;
mod repacked;

use std::{path::Path, time::SystemTime};

pub use self::{known::known_stacks, repacked::RepackDifferential};
use crate::{Archive, Image, Layer, Network, Node, Origin, Proxy, Snapshotter, noise, output};

/// A layer is indexed if it is this large, which only padding makes it.
const INDEXED_FROM: usize = 4096;
/// Every image stays mounted on its nodes, so new ones take over after this many.
const STACKS_A_NODE: usize = 100;

/// One layer's entries, without the end of the archive.
#[derive(Clone)]
pub struct Stacked {
    pub archive: Archive,
    /// Whether it is padded to a size that the proxy indexes.
    pub is_large: bool,
}

#[derive(Debug, PartialEq)]
pub enum Compared {
    /// All nodes show the same files, and each snapshotter has mounted this many layers lazily.
    Same { lazy: usize },
    /// No node can unpack the image.
    BothFail,
    /// containerd cannot unpack the image, so there are no files to compare with. A layer that the stock snapshotter has
    /// failed to unpack goes to containerd half done, and that second attempt can succeed.
    OnlyFullFails,
}

#[derive(Debug, Default)]
pub struct Tally {
    pub stacks: usize,
    /// The stacks that containerd cannot unpack.
    pub refused: usize,
    /// The layers of the other stacks that were large enough to be indexed, and those of them that were lazy.
    pub large_layers: usize,
    pub lazy_layers: usize,
    /// The layers whose table of files the proxy corrected.
    pub corrected_layers: usize,
    /// The stacks that differed, each with its seed and the differences.
    pub differences: Vec<String>,
}

pub struct Differential<'a> {
    nodes: [Node; 3],
    proxy: Proxy,
    origin: &'a Origin,
    network: &'a Network,
    stacks: usize,
}

fn new_nodes(network: &Network, binary: &Path) -> [Node; 3] {
    let agent = Node::configured(network, binary, &["--finish-after", "1h"]);
    [Node::start(network, Snapshotter::Overlay), Node::without_background_fetch(network), agent]
}

impl<'a> Differential<'a> {
    /// `origin` must be at `origin.test:5002`.
    pub fn start(network: &'a Network, origin: &'a Origin, binary: &Path) -> Self {
        let (listen, least) = (format!("{}:5000", Network::HOST), INDEXED_FROM.to_string());
        let proxy = origin.launch(binary, &["--listen", &listen, "--min-layer-size", &least]).start();
        Self { nodes: new_nodes(network, binary), proxy, origin, network, stacks: 0 }
    }

    /// Returns the differences as an error.
    pub fn compare(&mut self, stack: &[Stacked]) -> Result<Compared, String> {
        self.stacks += 1;
        if self.stacks.is_multiple_of(STACKS_A_NODE) {
            self.nodes = new_nodes(self.network, &self.proxy.launch.binary);
        }
        // The padding also makes each layer one that the nodes do not have yet.
        let layers = stack.iter().enumerate().map(|(nth, Stacked { archive, is_large })| {
            let padding = noise((self.stacks * 100 + nth) as u64, if *is_large { INDEXED_FROM } else { 8 });
            Layer::gzip(&archive.clone().file(format!("padding-{nth}"), padding).end())
        });
        let tag = format!("v{}", self.stacks);
        self.origin.push("stack", &tag, &Image::new(&Vec::from_iter(layers)));

        let (began, [plain, stock, agent]) = (SystemTime::now(), &self.nodes);
        let (direct, proxied) =
            (format!("origin.test:5002/stack:{tag}"), format!("proxy.test:5000/origin.test/stack:{tag}"));
        // Returns how many layers the pull has mounted.
        let pull = |node: &Node, image: &str| {
            let (before, pulled) = (node.lazy_mounts(), node.pull_command(image).output().expect("ctr runs"));
            let count = pulled.status.success().then(|| node.lazy_mounts().difference(&before).count());
            count.ok_or_else(|| String::from_utf8_lossy(&pulled.stderr).into_owned())
        };
        let view = |node: &Node, image: &str, stage: &str| {
            let target = format!("/run/{tag}-{stage}");
            std::fs::create_dir(node.path(&target)).expect("a new folder");
            output(node.ctr("images mount --rw").args([image, &target]));
            describe::files(Path::new(&node.path(&target)))
        };
        let lazy = match [pull(plain, &direct), pull(stock, &proxied), pull(agent, &proxied)] {
            [Ok(_), Ok(lazy), Ok(own)] if lazy == own => lazy,
            [Err(_), stock, Err(_)] => {
                return Ok(if stock.is_ok() { Compared::OnlyFullFails } else { Compared::BothFail });
            }
            pulls => {
                return Err(format!(
                    "the pulls in full, with the stock snapshotter and with the agent differ: {pulls:?}"
                ));
            }
        };
        let (full, logged) = (view(plain, &direct, "full"), agent.agent_log().len());
        let mut views = vec![("stock", view(stock, &proxied, "lazy")), ("lazy", view(agent, &proxied, "lazy"))];
        agent.finish();
        views.push(("finished", view(agent, &proxied, "finished")));
        let differences = views.iter().flat_map(|(name, own)| {
            describe::differences(&full, own, began).into_iter().map(move |line| format!("{name}: {line}"))
        });
        let log = agent.agent_log().split_off(logged);
        let differences =
            Vec::from_iter(differences.chain(log.lines().filter(|line| line.contains("ERROR")).map(String::from)));
        if differences.is_empty() { Ok(Compared::Same { lazy }) } else { Err(differences.join("\n")) }
    }

    /// Compares the random stack of each seed.
    pub fn run(&mut self, seeds: impl Iterator<Item = u64>) -> Tally {
        let mut tally = Tally::default();
        for seed in seeds {
            let (stack, listing) = random::stack(seed);
            tally.stacks += 1;
            match self.compare(&stack) {
                Ok(Compared::Same { lazy }) => {
                    tally.large_layers += stack.iter().filter(|layer| layer.is_large).count();
                    tally.lazy_layers += lazy;
                }
                Ok(Compared::BothFail | Compared::OnlyFullFails) => tally.refused += 1,
                Err(differences) => tally.differences.push(format!("Seed {seed}:\n{listing}{differences}\n")),
            }
        }
        Tally { corrected_layers: self.proxy.logged("corrected a layer"), ..tally }
    }
}
