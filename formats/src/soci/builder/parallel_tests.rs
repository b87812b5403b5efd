//! Tests that parallel inflation gives the same results as the serial pass. The segments are so small that a few
//! hundred KiB of input make dozens of them.

use std::io::Read;

use flate2::read::MultiGzDecoder;
use rig::{archive, noise};

use super::{streams::*, *};

const SMALL: Sizes = Sizes { lead: 0, segment: 8 << 10, overlap: 4 << 10, output: 64 << 10 };

/// The zTOC's digest, its layout and the diff ID, or the reason why the layer is unindexable.
type Summary = Result<(Digest, Vec<[std::ops::Range<u64>; 2]>, Digest), Unindexable>;

/// Builds the layer in pieces of `piece` bytes, cycling through `threads` for the thread count of each piece.
fn build(layer: &[u8], piece: usize, threads: &[usize]) -> (Summary, CpuUsage) {
    let mut builder = Builder { sizes: SMALL, ..Builder::new(5000, 1) };
    let usage = builder.usage();
    let _ = layer.chunks(piece).zip(threads.iter().cycle()).try_for_each(|(piece, &threads)| {
        builder.set_threads(threads);
        builder.push(Bytes::copy_from_slice(piece))
    });
    let summary = builder.finish().map(|Ztoc { digest, layout, diff_id, .. }| {
        let spans = (0..layout.spans()).map(|span| [layout.compressed(span), layout.uncompressed(span)]);
        (digest, spans.collect(), diff_id)
    });
    (summary, usage)
}

/// Checks that serial and parallel builds agree with each other and with plain zlib. Returns the result, and the
/// fractions of the layer that were guessed and confirmed.
fn compare(layer: &[u8]) -> (Summary, f64, f64) {
    let (serial, unused) = build(layer, usize::MAX, &[1]);
    assert_eq!(unused.guessed.total(), 0);
    let mut content = Vec::new();
    match (MultiGzDecoder::new(layer).read_to_end(&mut content), &serial) {
        (Ok(_), Ok((.., diff_id))) => assert_eq!(*diff_id, Digest::of(&content)),
        (Ok(_), Err(verdict)) => assert!(!matches!(verdict, Unindexable::Gzip(_))),
        (Err(_), _) => assert!(serial.is_err()),
    }
    assert_eq!(build(layer, 333, &[1]).0, serial);
    assert_eq!(build(layer, 9001, &[8, 8, 8, 8, 3, 3, 2, 2, 1]).0, serial);
    let (parallel, usage) = build(layer, 7777, &[2]);
    assert_eq!(parallel, serial);
    let [guessed, confirmed] = [usage.guessed, usage.confirmed].map(|bytes| bytes.total() as f64 / layer.len() as f64);
    (serial, guessed, confirmed)
}

/// Returns the fraction of a valid layer that helpers inflated.
fn confirmed(layer: &[u8]) -> f64 {
    let (summary, _, confirmed) = compare(layer);
    summary.unwrap();
    confirmed
}

fn tar(content: &[u8]) -> Vec<u8> {
    archive(&content.chunks(90_001).map(|file| ("file", file)).collect::<Vec<_>>())
}

#[test]
fn dynamic_blocks_are_inflated_by_helpers() {
    for (seed, level, block) in [(1, DYNAMIC, 300), (2, DYNAMIC, 2000), (3, 9, 9000)] {
        assert!(confirmed(&stream(&tar(&text(seed, 900_000)), level, block)) > 0.8);
    }
}

#[test]
fn the_longest_codes_are_inflated_by_helpers() {
    // Lengths 1 to 15 and 15 again: the last two codes are fourteen ones, then a zero or a one.
    let ladder: Vec<u8> = (1..=15).chain([15]).collect();
    let mut literals = [0; 285];
    literals[..13].copy_from_slice(&ladder[..13]);
    (literals[256], literals[13], literals[284]) = (14, 15, 15);
    let distances = [&[0; 14][..], &ladder].concat();
    let (literal, longest_match) = ((0x3fff, 15), [(0x7fff, 15), (31, 5), (0x7fff, 15), (0x1fff, 13)]);
    let content = [&[literal, (0, 1), (0, 1)][..], &longest_match, &longest_match, &[(0x1fff, 14)]].concat();
    let (summary, confirmed) = around(&odd_block(&literals, &distances, &content), |output| {
        output.extend([13, 0, 0]);
        (0..2 * 258).for_each(|_| output.push(output[output.len() - 32768]));
    });
    assert!(summary.is_ok() && confirmed > 0.7);
}

#[test]
fn weights_are_inflated_by_helpers() {
    assert!(confirmed(&stream(&tar(&weights(4, 400_000)), DYNAMIC, 3000)) > 0.8);
}

#[test]
fn every_kind_of_block_can_follow_every_other() {
    assert!(confirmed(&mixed(&tar(&text(5, 600_000)))) > 0.7);
}

#[test]
fn members_of_any_size_agree() {
    let content = tar(&text(6, 900_000));
    let members = |size| content.chunks(size).flat_map(|member| stream(member, DYNAMIC, 1500)).collect::<Vec<_>>();
    assert!(confirmed(&members(310_000)) > 0.5);
    assert!(confirmed(&members(70_000)) > 0.0);
    assert_eq!(confirmed(&members(999)), 0.0);
    assert!(confirmed(&[members(310_000), member(&[], &[]).repeat(5000)].concat()) > 0.0);
}

#[test]
fn where_guessing_cannot_help_it_all_but_stops() {
    let inner = stream(&text(7, 100_000), DYNAMIC, 600).repeat(24);
    let empty_blocks = [blocks(&tar(b"x"), STORED, 999), b"\x02\x08\x20\x80\0".repeat(60_000)].concat();
    for (name, layer, least_confirmed) in [
        ("stored", stream(&tar(&text(8, 200_000).repeat(6)), STORED, 1000), 0.001),
        ("incompressible", stream(&tar(&noise(9, 1_200_000)), DYNAMIC, 2000), 0.001),
        ("fixed", stream(&tar(&text(10, 100_000).repeat(16)), FIXED, 20_000), 0.0),
        ("gzip in gzip", stream(&tar(&inner), STORED, 30_000), 0.0),
        ("empty blocks", member(&empty_blocks, &tar(b"x")), 0.0),
    ] {
        let (summary, guessed, confirmed) = compare(&layer);
        assert!(
            summary.is_ok() && guessed > 0.0 && guessed < 0.25 && confirmed >= least_confirmed,
            "{name}: {guessed}"
        );
    }
}

#[test]
fn guessing_resumes_after_false_boundaries() {
    let inner = stream(&text(11, 200_000), DYNAMIC, 600);
    let content = tar(&[inner.clone(), text(12, 900_000)].concat());
    let (first, rest) = content.split_at(inner.len());
    let fraction = confirmed(&member(&[blocks(first, STORED, 30_000), blocks(rest, DYNAMIC, 2000)].concat(), &content));
    assert!(fraction > 0.4 && fraction < 0.9);
}

#[test]
fn output_that_does_not_fit_a_guess_is_left_to_zlib() {
    let content: Vec<_> = (0..6).flat_map(|seed| [text(seed, 100_000), vec![0; 700_000]].concat()).collect();
    assert!(confirmed(&stream(&tar(&content), DYNAMIC, 5000)) > 0.5);
}

#[test]
fn damage_gets_the_same_verdict() {
    let layer = mixed(&tar(&text(13, 130_000)));
    let mut reached = 0;
    for &[low, high, bit] in noise(14, 3 * 24).as_chunks().0 {
        let mut layer = layer.clone();
        let at = layer.len() - 1 - usize::from(u16::from_le_bytes([low, high])) % (layer.len() - 4);
        layer[at] ^= 1 << (bit % 8);
        reached += usize::from(compare(&layer).2 > 0.0);
    }
    assert!(reached > 12);
}

#[test]
fn a_bad_trailer_or_a_lost_end_is_damage() {
    let layer = stream(&tar(&text(15, 150_000)), DYNAMIC, 2000);
    let size = layer.len();
    for field in [size - 8, size - 4] {
        let mut layer = layer.clone();
        layer[field] ^= 1;
        let (summary, _, confirmed) = compare(&layer);
        assert!(summary == Err(Unindexable::Gzip(size as u64)) && confirmed > 0.0);
    }
    for cut in (size - 11..size).chain((5..size).step_by(4001)) {
        assert_eq!(compare(&layer[..cut]).0, Err(Unindexable::Gzip(cut as u64)));
    }
}

/// Builds a layer that has `block` between ordinary blocks, in the padding after an archive. `inflate` must append the
/// output that `block` is meant to produce.
fn around(block: &[u8], inflate: impl FnOnce(&mut Vec<u8>)) -> (Summary, f64) {
    let (mut content, after) = (tar(&text(16, 200_000)), text(17, 200_000));
    let stream = [&blocks(&content, DYNAMIC, 2000), block, &blocks(&after, DYNAMIC, 2000)].concat();
    inflate(&mut content);
    let (summary, _, confirmed) = compare(&member(&stream, &[content, after].concat()));
    (summary, confirmed)
}

/// Returns literal/length code lengths for three symbols: the byte 0, the end of the block, and a match of length 3.
fn literals(lengths: [u8; 3]) -> Vec<u8> {
    [&lengths[..1], &[0; 255], &lengths[1..]].concat()
}

#[test]
fn odd_codes_are_judged_as_zlib_judges_them() {
    let is_valid = |literals: &[u8], distances: &[u8], content: &[(u32, u32)], zeros| {
        around(&odd_block(literals, distances, content), |output| output.extend(vec![0; zeros])).0.is_ok()
    };
    let (complete, zero, end, three) = (literals([1, 2, 2]), (0, 1), (0b01, 2), (0b11, 2));
    assert!(is_valid(&complete, &[0], &[zero, end], 1));
    assert!(is_valid(&complete, &[1], &[zero, three, (0, 1), end], 4));
    assert!(is_valid(&literals([0, 1, 0]), &[0], &[(0, 1)], 0));
    assert!(!is_valid(&complete, &[1], &[zero, three, (1, 1), end], 4));
    assert!(!is_valid(&complete, &[0], &[zero, three, (0, 1), end], 4));
    for distances in [&[2][..], &[2, 2], &[1, 2], &[1, 1, 1], &[0; 31]] {
        assert!(!is_valid(&complete, distances, &[zero, end], 1));
    }
    for literals in [literals([1, 2, 0]), literals([1, 2, 1]), literals([1, 0, 1]), [complete, vec![0; 29]].concat()] {
        assert!(!is_valid(&literals, &[0], &[zero, end], 1));
    }
}

#[test]
fn a_match_cannot_reach_into_the_member_before() {
    let first = tar(&text(18, 150_000));
    // This block holds one match of length 3 at distance 24,577.
    let far = odd_block(&literals([1, 2, 2]), &[&[0; 29][..], &[1]].concat(), &[(0b11, 2), (0, 1), (0, 13), (0b01, 2)]);
    for (lead, is_valid) in [(24_576, false), (24_577, true)] {
        let (before, after) = (weights(19, 30_000)[..lead].to_vec(), text(20, 90_000));
        let reached = if is_valid { before[..3].to_vec() } else { vec![0, before[0], before[1]] };
        let second = [blocks(&before, DYNAMIC, 1000), far.clone(), blocks(&after, DYNAMIC, 2000)].concat();
        let layer = [stream(&first, DYNAMIC, 2000), member(&second, &[before, reached, after].concat())].concat();
        let (summary, _, confirmed) = compare(&layer);
        assert!(summary.is_ok() == is_valid && confirmed > 0.0);
    }
}
