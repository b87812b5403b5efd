//! Tells a container's reads from the sweep, in the traces of one start from all replicas.
//!
//! A read is the container's if the sweep could not have made it. The tests for that hold even if a replica has lost
//! some reads. All times here are in milliseconds since the start began.

use std::collections::{BTreeMap, BTreeSet};

use super::{PACE, RESTING};

/// Layers join the sweep at different times, so one may be this many spans ahead of another.
const STAGGER: usize = 32;
/// The clocks of two replicas may differ by this much.
const SKEW: u64 = 300;
/// This many spans in a row show the pace of their reader.
const RUN: usize = 5;

/// The time at which each span was first asked for.
pub type Times = BTreeMap<usize, u64>;

pub struct Fetched {
    pub spans: usize,
    pub times: Times,
    /// The spans that the node may have been told to prefetch. Reads of them show nothing.
    pub given: BTreeSet<usize>,
}

/// Returns the container's reads of each layer.
pub fn demanded(layers: &[&Fetched]) -> Vec<Times> {
    let sizes = Vec::from_iter(layers.iter().map(|layer| layer.spans));
    let mut demanded = Vec::from_iter(layers.iter().map(|layer| beyond_the_sweep(layer, &sizes)));
    if let Some(running) = demanded.iter().flat_map(|times| times.values()).min().copied() {
        for (layer, demanded) in layers.iter().zip(&mut demanded) {
            demanded.extend(layer.own().filter(|(_, at)| (running..RESTING).contains(at)));
        }
    }
    demanded
}

impl Fetched {
    /// The reads that are no part of the prefetch.
    pub fn own(&self) -> impl Iterator<Item = (usize, u64)> {
        self.times.iter().map(|(&span, &at)| (span, at)).filter(|(span, _)| !self.given.contains(span))
    }
}

fn beyond_the_sweep(layer: &Fetched, sizes: &[usize]) -> Times {
    let (own, mut demanded) = (Vec::from_iter(layer.own()), Times::new());
    let (mut given, mut given_below, mut latest_below) = (layer.given.iter().peekable(), 0, 0);
    for (read_below, &(span, at)) in own.iter().enumerate() {
        given_below += std::iter::from_fn(|| given.next_if(|&&other| other < span)).count();
        let steps = sizes.iter().map(|&size| size.min(span.saturating_sub(STAGGER))).sum::<usize>();
        let is_too_early = at < PACE * steps as u64;
        let skips_spans = read_below + given_below < span.div_ceil(2);
        if is_too_early || skips_spans || latest_below > at + SKEW {
            demanded.insert(span, at);
        }
        latest_below = latest_below.max(at);
    }
    for run in own.windows(RUN).filter(|run| run[RUN - 1].0 - run[0].0 == RUN - 1) {
        let times = || run.iter().map(|&(_, at)| at);
        if times().max().zip(times().min()).is_some_and(|(last, first)| last - first < PACE * (RUN as u64 - 1)) {
            demanded.extend(run.iter().copied());
        }
    }
    demanded
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays a node until `end`: its container's reads as (time, layer, span), and a sweep with this period. The first
    /// mount completes after a second. It returns the traces, and the reads that the container had to send.
    fn play(sizes: &[usize], wanted: &[(u64, usize, usize)], period: u64, end: u64) -> (Vec<Fetched>, Vec<Times>) {
        let (mut times, mut sent) = (vec![Times::new(); sizes.len()], vec![Times::new(); sizes.len()]);
        let mut queue = std::collections::VecDeque::from_iter((0..sizes.len()).map(|layer| (layer, 0)));
        for now in (0..end).step_by(10) {
            for &(_, layer, span) in wanted.iter().filter(|read| read.0 / 10 == now / 10) {
                if *times[layer].entry(span).or_insert(now) == now {
                    sent[layer].insert(span, now);
                }
            }
            if now % period == 0
                && !(1000..31_000).contains(&now)
                && let Some((layer, span)) = queue.pop_front()
            {
                times[layer].entry(span).or_insert(now);
                queue.extend((span + 1 < sizes[layer]).then_some((layer, span + 1)));
            }
        }
        let fetched = |(&spans, times)| Fetched { spans, times, given: BTreeSet::new() };
        (sizes.iter().zip(times).map(fetched).collect(), sent)
    }

    fn scattered(count: u64, gap: u64) -> Vec<(u64, usize, usize)> {
        (0..count).map(|nth| (2000 + nth * gap, nth as usize % 2, (nth * 7919 + 400) as usize % 997)).collect()
    }

    #[test]
    fn a_start_of_minutes_is_told_from_the_sweep_that_runs_beside_it() {
        for period in [100, 500] {
            let (layers, sent) = play(&[1000, 1000, 40], &scattered(400, 450), period, 190_000);
            let found = demanded(&Vec::from_iter(&layers));
            let pairs = || found.iter().zip(&sent);
            assert!(pairs().all(|(found, sent)| found.keys().all(|span| sent.contains_key(span))));
            let [found, sent] = [&found, &sent].map(|times| times.iter().map(Times::len).sum::<usize>());
            assert!(found * 100 >= sent * 98 && sent > 250, "{found} of {sent}");
        }
    }

    #[test]
    fn a_sweep_alone_is_no_demand_even_with_a_prefetch_or_after_a_replica_has_lost_reads() {
        let (mut layers, _) = play(&[300, 900], &[], 100, 200_000);
        layers[0].given.extend((0..300).step_by(3));
        layers[0].times.extend((0..300).step_by(3).map(|span| (span, 500)));
        layers[1].times.retain(|span, _| !(100..140).contains(span));
        assert!(demanded(&Vec::from_iter(&layers)).iter().all(Times::is_empty));
    }

    #[test]
    fn the_sweep_between_two_reads_that_came_together_is_no_demand() {
        let (layers, _) = play(&[100], &[(2000, 0, 50), (2010, 0, 54)], 100, 60_000);
        assert_eq!(Vec::from_iter(demanded(&[&layers[0]])[0].keys().copied()), [50, 54]);
    }

    #[test]
    fn weights_that_are_read_in_order_are_demand_if_they_come_early_or_outpace_the_sweep() {
        for (begins, gap, least) in [(3000, 150, 590), (60_000, 40, 480)] {
            let mut wanted = Vec::from_iter((0..600).map(|span| (begins + span as u64 * gap, 2, span)));
            wanted.push((1500, 0, 700));
            let found = demanded(&Vec::from_iter(&play(&[1000, 1000, 600], &wanted, 100, 200_000).0));
            assert!(found[2].len() >= least && found[0].len() + found[1].len() == 1, "{}", found[2].len());
        }
    }
}
