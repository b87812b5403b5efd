//! Pulls stacks of layers on two real nodes, lazily through the proxy and in full from the registry, and compares what a
//! container would see.

mod describe;
mod known;
mod random;

use std::{path::Path, time::SystemTime};

pub use self::known::known_stacks;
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
    /// Both nodes show the same files, and this many layers are mounted lazily.
    Same { lazy: usize },
    /// Neither node can unpack the image.
    BothFail,
    /// containerd cannot unpack the image, so there are no files to compare with. A layer that the snapshotter has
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
    nodes: [Node; 2],
    proxy: Proxy,
    origin: &'a Origin,
    network: &'a Network,
    stacks: usize,
}

fn new_nodes(network: &Network) -> [Node; 2] {
    [Node::start(network, Snapshotter::Overlay), Node::without_background_fetch(network)]
}

impl<'a> Differential<'a> {
    /// `origin` must be at `origin.test:5002`.
    pub fn start(network: &'a Network, origin: &'a Origin, binary: &Path) -> Self {
        let (listen, least) = (format!("{}:5000", Network::HOST), INDEXED_FROM.to_string());
        let proxy = origin.launch(binary, &["--listen", &listen, "--min-layer-size", &least]).start();
        Self { nodes: new_nodes(network), proxy, origin, network, stacks: 0 }
    }

    /// Returns the differences as an error.
    pub fn compare(&mut self, stack: &[Stacked]) -> Result<Compared, String> {
        self.stacks += 1;
        if self.stacks.is_multiple_of(STACKS_A_NODE) {
            self.nodes = new_nodes(self.network);
        }
        // The padding also makes each layer one that the nodes do not have yet.
        let layers = stack.iter().enumerate().map(|(nth, Stacked { archive, is_large })| {
            let padding = noise((self.stacks * 100 + nth) as u64, if *is_large { INDEXED_FROM } else { 8 });
            Layer::gzip(&archive.clone().file(format!("padding-{nth}"), padding).end())
        });
        let tag = format!("v{}", self.stacks);
        self.origin.push("stack", &tag, &Image::new(&Vec::from_iter(layers)));

        let (began, mounts) = (SystemTime::now(), self.nodes[1].lazy_mounts());
        let view = |node: &Node, registry: &str| {
            let (image, target) = (format!("{registry}/stack:{tag}"), format!("/run/{tag}"));
            let pulled = node.pull_command(&image).output().expect("ctr runs");
            if !pulled.status.success() {
                return Err(String::from_utf8_lossy(&pulled.stderr).into_owned());
            }
            std::fs::create_dir(node.path(&target)).expect("a new folder");
            output(node.ctr("images mount --rw").args([&image, &target]));
            Ok(describe::files(Path::new(&node.path(&target))))
        };
        match (view(&self.nodes[0], "origin.test:5002"), view(&self.nodes[1], "proxy.test:5000/origin.test")) {
            (Ok(full), Ok(lazy)) => match describe::differences(&full, &lazy, began) {
                none if none.is_empty() => {
                    Ok(Compared::Same { lazy: self.nodes[1].lazy_mounts().difference(&mounts).count() })
                }
                differences => Err(differences.join("\n")),
            },
            (Err(_), Err(_)) => Ok(Compared::BothFail),
            (Err(_), Ok(_)) => Ok(Compared::OnlyFullFails),
            (Ok(_), Err(error)) => Err(format!("only the lazy pull failed: {error}")),
        }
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
