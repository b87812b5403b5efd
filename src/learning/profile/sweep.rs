//! Finds the reads that belong to the snapshotter's background fetch, here called a sweep. A sweep reads spans in order
//! and slowly, and skips those that its node already has.

use std::collections::{BTreeMap, BTreeSet};

use super::Reads;

/// The shortest gap between two reads of a sweep, in milliseconds. The snapshotter's period is 500 by default, and 100
/// with the settings from `node-config`. A container that reads in order is much faster.
const PACE: u64 = 80;
const SHORTEST: usize = 3;
/// Each pass can uncover the sweep of one more node.
const PASSES: usize = 8;

/// Returns the spans that sweeps have read. `had` lists spans that a node may hold although they are not in `reads`.
pub fn find(reads: &BTreeMap<usize, Reads>, had: &BTreeSet<usize>) -> BTreeSet<usize> {
    let mut swept = BTreeSet::new();
    for _ in 0..PASSES {
        let (mut runs, mut last) = (vec![Vec::new()], None::<u64>);
        let mut expected = 0;
        for span in BTreeSet::from_iter(reads.keys().chain(had).copied()) {
            if std::mem::replace(&mut expected, span + 1) != span {
                last = None;
            }
            let Some(at) = reads.get(&span).filter(|_| !swept.contains(&span)).map(|reads| reads.first.0) else {
                continue;
            };
            match last {
                Some(last) if at < last => continue,
                Some(last) if at >= last + PACE => {}
                _ => runs.push(Vec::new()),
            }
            runs.last_mut().into_iter().for_each(|run| run.push(span));
            last = Some(at);
        }
        let before = swept.len();
        swept.extend(runs.into_iter().filter(|run| run.len() >= SHORTEST).flatten());
        if swept.len() == before {
            break;
        }
    }
    swept
}
