//! Measures the proxy, each time beside a peer in the same run, and prints a table. It needs root.

mod access;
mod bench;
mod build;
mod cold;
mod fleet;
mod generator;
mod nginx;
mod parallel;
mod region;
mod report;
mod start;
mod warm;

use clap::{Parser, ValueEnum};
use rustix::process::{Resource, Rlimit};

use self::{bench::Bench, report::Report};

#[derive(Clone, Copy, ValueEnum)]
enum Measure {
    /// From the pull to the first training step, on real nodes
    Start,
    /// Building one layer's zTOC
    Build,
    /// Ranges from a warm cache
    Warm,
    /// Origin bytes for a crowd on a cold blob
    Crowd,
    /// Memory while indexing and serving
    Memory,
    /// The cost of passthrough, and of pulls of an unchanged tag
    Access,
    /// Eight nodes pulling in full, in parallel parts
    Parallel,
    /// Replicas on a bucket
    Region,
    /// A thousand nodes replaying a start
    Fleet,
}

#[derive(Parser)]
struct Arguments {
    /// What to measure [default: everything]
    measures: Vec<Measure>,
    /// Timings are medians of this many runs, interleaved with the peer's
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    runs: u8,
}

fn main() {
    let Arguments { measures, runs } = Arguments::parse();
    let files = rustix::process::getrlimit(Resource::Nofile);
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).expect("the hard limit");
    let (bench, mut report) = (Bench::prepare(runs.into()), Report::default());
    for measure in if measures.is_empty() { Measure::value_variants() } else { &measures } {
        match measure {
            Measure::Start => start::measure(&bench, &mut report),
            Measure::Build => build::measure(&bench, &mut report),
            Measure::Warm => warm::measure(&bench, &mut report),
            Measure::Crowd => cold::crowd(&bench, &mut report),
            Measure::Access => access::measure(&bench, &mut report),
            Measure::Parallel => parallel::measure(&bench, &mut report),
            Measure::Region => region::measure(&bench, &mut report),
            Measure::Fleet => fleet::measure(&bench, &mut report),
            Measure::Memory => cold::memory(&bench, &mut report),
        }
    }
    print!("{report}");
}
