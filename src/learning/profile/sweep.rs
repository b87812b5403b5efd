//! Finds the snapshotter's background fetch among reads. It takes spans in order, at a slow pace, and passes
//! over those that its node already has.

use std::collections::{BTreeMap, BTreeSet};

use super::Reads;

/// In milliseconds. Its period is 500 by default and 100 by `node-config`; a container reads in order much faster.
const PACE: u64 = 80;
const SHORTEST: usize = 3;
/// Each pass can uncover the sweep of one more node.
const PASSES: usize = 8;

/// `had` are spans that a node may have without their being among `reads`.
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
