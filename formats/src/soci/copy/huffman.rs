//! Builds the Huffman codes of a deflate block from the counts of its symbols.

/// A symbol's code, with the bit that is sent first in the lowest place.
#[derive(Clone, Copy, Default)]
pub struct Code {
    pub bits: u16,
    pub length: u8,
}

/// Returns a complete code in which no symbol is longer than `longest` bits. A symbol that does not occur has length 0.
pub fn codes<const N: usize>(counts: &[u32; N], longest: u8) -> [Code; N] {
    // A code with fewer than two symbols is incomplete, and not every decoder accepts that.
    let missing = 2_usize.saturating_sub(counts.iter().filter(|&&count| count > 0).count());
    let used = (0..N).filter(|&symbol| counts[symbol] > 0);
    let mut symbols = Vec::from_iter(used.chain((0..N).filter(|&symbol| counts[symbol] == 0).take(missing)));
    symbols.sort_unstable_by_key(|&symbol| (counts[symbol], symbol));

    // Raising the smallest counts makes the tree shallower, and keeps them in order.
    let with_floor = |floor: u32| depths(Vec::from_iter(symbols.iter().map(|&symbol| counts[symbol].max(floor))));
    let mut trees = (0..).map(|power| with_floor(1 << (2 * power)));
    let lengths = trees.find(|lengths| lengths.iter().all(|&length| length <= longest)).unwrap_or_default();

    let (mut codes, mut next) = ([Code::default(); N], [0_u32; 17]);
    for (&symbol, &length) in symbols.iter().zip(&lengths) {
        codes[symbol].length = length;
        next[usize::from(length) + 1] += 1;
    }
    // RFC 1951, 3.2.2: the first code of each length follows the last one of the length before.
    (1..next.len()).for_each(|length| next[length] = (next[length - 1] + next[length]) << 1);
    for code in codes.iter_mut().filter(|code| code.length > 0) {
        let own = &mut next[usize::from(code.length)];
        code.bits = (*own as u16).reverse_bits() >> (16 - code.length);
        *own += 1;
    }
    codes
}

/// Returns each leaf's depth in a Huffman tree. `weights` are in ascending order, and there are at least two.
fn depths(mut weights: Vec<u32>) -> Vec<u8> {
    let (leaves, nodes) = (weights.len(), 2 * weights.len() - 1);
    // Branches are appended in ascending order too, so the lightest node is the first unused leaf or branch.
    let (mut parents, mut leaf, mut branch) = (vec![0; nodes], 0, leaves);
    for parent in leaves..nodes {
        let mut weight = 0;
        for _ in 0..2 {
            let is_leaf = leaf < leaves && (branch == parent || weights[leaf] <= weights[branch]);
            let child = if is_leaf { &mut leaf } else { &mut branch };
            (parents[*child], weight) = (parent, weight + weights[*child]);
            *child += 1;
        }
        weights.push(weight);
    }
    let mut depths = vec![0; nodes];
    (0..nodes - 1).rev().for_each(|node| depths[node] = depths[parents[node]] + 1);
    depths.truncate(leaves);
    depths
}
