//! Measures the proxy, each time beside a peer in the same run, and prints a table. It needs root.

mod access;
mod agent;
mod background;
mod bench;
mod build;
mod cold;
mod faults;
mod files;
mod fleet;
mod floods;
mod gang;
mod generator;
mod left_out;
mod nginx;
mod pages;
mod parallel;
mod pending;
mod region;
mod repack;
mod report;
mod rush;
mod scale;
mod search;
mod site;
mod stargz;
mod start;
mod telemetry;
mod tls;
mod warm;
mod workload;
mod zstd;

use std::path::PathBuf;

use clap::{Parser, ValueEnum};
use rustix::process::{Resource, Rlimit};

use self::{bench::Bench, report::Report, workload::Workload};

#[derive(Clone, Copy, ValueEnum)]
enum Measure {
    /// From the pull to the first training step, on real nodes
    Start,
    /// The first node of a rebuild of that image, warmed and not
    Rebuild,
    /// Its learned start with the stock snapshotter, against the release that `--earlier` names
    Stock,
    /// That image with zstd layers
    Zstd,
    /// The memory that the gzip copies of large layers take
    ZstdMemory,
    /// The starts of a model server
    Serving,
    /// The starts of a JVM application
    Jvm,
    /// The starts of an image of 80 layers
    Layers,
    /// That image with smaller and smaller layers indexed
    MinLayerSize,
    /// The agent against the stock snapshotter, and a finished image against a full pull
    Agent,
    /// Reads while the proxy or the agent dies, and the agent's memory
    Outages,
    /// A thousand kills of agents, replicas and nodes, under running jobs
    Upheaval,
    /// What fifty simulated nodes teach with a start of three minutes
    Gang,
    /// A pod that is pending while its node boots
    Pending,
    /// The starts of an image of model weights, which reads most of itself
    Weights,
    /// The learned start of a model that is too large for a pack, once
    Model,
    /// The starts of a 12.5 GB image, once
    Large,
    /// A first epoch against a second
    Epochs,
    /// Building one layer's zTOC
    Build,
    /// Ranges from a warm cache
    Warm,
    /// The same over TLS, with HTTP/1.1 and HTTP/2
    Tls,
    /// What the proxy sends to a learned node when its background fetch is redirected
    Background,
    /// A thousand simulated agents on three replicas whose networks are the limit, against as many stock snapshotters
    Rush,
    /// Those snapshotters with redirects, and without
    RushRedirected,
    /// Warm ranges while layers are being indexed
    Busy,
    /// The first byte of a cold range
    FirstByte,
    /// Origin bytes for a crowd on a cold blob
    Crowd,
    /// Memory while indexing and serving
    Memory,
    /// The cost of passthrough, and of pulls of an unchanged tag
    Access,
    /// The cost of metrics and traces
    Telemetry,
    /// Eight nodes pulling in full, in parallel parts
    Parallel,
    /// Full pulls of repacked copies
    FullPulls,
    /// The time and the memory that repacking takes
    Repack,
    /// Replicas on a bucket
    Region,
    /// The first byte of a cold range while the bucket is slow
    SlowBucket,
    /// The requests to the bucket that an image costs
    Requests,
    /// A thousand nodes replaying a start
    Fleet,
    /// Ten times the usual layer, cache and connections
    Scale,
    /// The status page and searches with 100,000 images
    Search,
    /// A thousand random faults
    Faults,
    /// Two thousand stalled readers, and a thousand invented registry names
    Floods,
    /// A thousand random stacks of awkward layers, lazily and in full
    Files,
    /// Pulls with an index that leaves out more and more of the image
    LeftOut,
}

impl Measure {
    /// The kind of layers that `more-layers.sh` must make for it.
    fn more_layers(self) -> Option<&'static str> {
        match self {
            Self::Rebuild => Some("rebuilt"),
            Self::Serving | Self::FullPulls | Self::Repack => Some("serving"),
            Self::Jvm => Some("jvm"),
            Self::Layers | Self::MinLayerSize => Some("many"),
            _ => None,
        }
    }
}

#[derive(Parser)]
struct Arguments {
    /// What to measure [default: everything]
    measures: Vec<Measure>,
    /// Timings are medians of this many runs, interleaved with the peer's
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    runs: u8,
    /// Of the faults, and of the stacks of layers
    #[arg(long, default_value_t = 2)]
    seed: u64,
    /// The binary of an earlier release, as a peer for `warm`, `requests` and `stock`
    #[arg(long, value_name = "FILE")]
    earlier: Option<PathBuf>,
    /// Measure only the starts of this image: a folder made by `skopeo copy docker://IMAGE oci:FOLDER`
    #[arg(long, value_name = "FOLDER", requires = "command", conflicts_with = "measures")]
    image: Option<PathBuf>,
    /// What its container runs; it must end by itself
    #[arg(last = true, requires = "image")]
    command: Vec<String>,
}

fn main() {
    let Arguments { measures, runs, seed, earlier, image, command } = Arguments::parse();
    let own = image.map(|layout| Workload::own(&layout, command)).transpose();
    let own = own.unwrap_or_else(|cause| clap::Error::raw(clap::error::ErrorKind::Io, cause + "\n").exit());
    let files = rustix::process::getrlimit(Resource::Nofile);
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).expect("the hard limit");
    let measures = if measures.is_empty() && own.is_none() { Measure::value_variants() } else { &measures };
    let more_layers = Vec::from_iter(measures.iter().filter_map(|measure| measure.more_layers()));
    let (bench, mut report) = (Bench::prepare(runs.into(), &more_layers), Report::default());
    if let Some(own) = own {
        start::measure(&bench, &own, &mut report);
        return print!("{report}");
    }
    for measure in measures {
        match measure {
            Measure::Start => start::pytorch(&bench, &mut report),
            Measure::Rebuild => start::rebuild(&bench, &mut report),
            Measure::Stock => start::stock(&bench, earlier.as_deref(), &mut report),
            Measure::Zstd => zstd::measure(&bench, &mut report),
            Measure::ZstdMemory => zstd::memory(&bench, &mut report),
            Measure::Serving => start::measure(&bench, &Workload::serving(&bench.pytorch), &mut report),
            Measure::Jvm => start::measure(&bench, &Workload::jvm(), &mut report),
            Measure::Layers => start::measure(&bench, &Workload::many_layers(), &mut report),
            Measure::MinLayerSize => start::min_layer_size(&bench, &mut report),
            Measure::Agent => agent::measure(&bench, &mut report),
            Measure::Outages => agent::outages(&bench, &mut report),
            Measure::Upheaval => faults::on_a_node(&bench, seed, &mut report),
            Measure::Gang => gang::measure(&bench, &mut report),
            Measure::Pending => pending::measure(&bench, &mut report),
            Measure::Weights => start::measure(&bench, &Workload::gpt2(), &mut report),
            Measure::Model => agent::model(&bench, &mut report),
            Measure::Large => start::large(&bench, &mut report),
            Measure::Epochs => start::epochs(&bench, &mut report),
            Measure::Busy => warm::while_indexing(&bench, &mut report),
            Measure::FirstByte => cold::first_byte(&bench, &mut report),
            Measure::Build => build::measure(&bench, &mut report),
            Measure::Warm => warm::measure(&bench, earlier.as_deref(), &mut report),
            Measure::Tls => tls::measure(&bench, &mut report),
            Measure::Background => background::measure(&bench, &mut report),
            Measure::Rush => rush::measure(&bench, &mut report),
            Measure::RushRedirected => rush::redirected(&bench, &mut report),
            Measure::SlowBucket => region::slow_bucket(&bench, &mut report),
            Measure::Requests => region::requests(&bench, earlier.as_deref(), &mut report),
            Measure::Crowd => cold::crowd(&bench, &mut report),
            Measure::Telemetry => telemetry::measure(&bench, &mut report),
            Measure::Access => access::measure(&bench, &mut report),
            Measure::Parallel => parallel::measure(&bench, &mut report),
            Measure::Repack => repack::measure(&bench, &mut report),
            Measure::FullPulls => repack::full_pulls(&bench, &mut report),
            Measure::Region => region::measure(&bench, &mut report),
            Measure::Scale => scale::measure(&bench, &mut report),
            Measure::Search => search::measure(&bench, &mut report),
            Measure::Faults => faults::measure(&bench, seed, &mut report),
            Measure::Floods => floods::measure(&bench, &mut report),
            Measure::Files => files::measure(&bench, seed, &mut report),
            Measure::LeftOut => left_out::measure(&bench, &mut report),
            Measure::Fleet => fleet::measure(&bench, &mut report),
            Measure::Memory => cold::memory(&bench, &mut report),
        }
    }
    print!("{report}");
}
