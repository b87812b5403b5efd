//! Tests for gzip copies: their bytes never change, zlib reads them, and bad zstd streams are refused.

use std::io::{Read, Write};

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use rig::{archive, noise};

use super::*;
use crate::soci::{
    Builder, Ztoc,
    builder::streams::{text, weights},
};

const SPAN: u64 = 256 << 10;

fn zstd(content: &[u8]) -> Vec<u8> {
    zstd::encode_all(content, 1).unwrap()
}

fn copy(layer: &[u8], piece: usize, threads: usize) -> Vec<u8> {
    let mut copy = Vec::new();
    let write = |piece: Bytes| {
        copy.extend_from_slice(&piece);
        ControlFlow::Continue(())
    };
    Copier::new(layer.len() as u64).run(layer.chunks(piece).map(Bytes::copy_from_slice), threads, write).unwrap();
    copy
}

fn build(span: u64, layer: &[u8]) -> Result<Ztoc, Unindexable> {
    let mut builder = Builder::new(span, 2).copying(layer.len() as u64, drop);
    let _ = layer.chunks(1 << 20).try_for_each(|piece| builder.push(Bytes::copy_from_slice(piece)));
    builder.finish()
}

fn content(kind: u8, seed: u64, size: usize) -> Vec<u8> {
    match kind {
        0 => text(seed, size),
        1 => weights(seed, size / 2 * 2),
        2 => noise(seed, size).into(),
        3 => vec![seed as u8; size],
        // The periods lie around the longest distance that a match may have.
        4 => noise(seed, 32_766 + seed as usize % 5).iter().copied().cycle().take(size).collect(),
        // Each byte value is half as frequent as the one before, which calls for codes that are too long.
        _ => noise(seed, 4 * size)
            .as_chunks()
            .0
            .iter()
            .map(|&four| u32::from_le_bytes(four).leading_zeros() as u8)
            .collect(),
    }
}

fn every_kind() -> Vec<u8> {
    archive(&[("file", &Vec::from_iter((0..6).flat_map(|kind| content(kind, 2, 500_000))))])
}

#[test]
fn the_released_recipe_gives_its_released_bytes() {
    let copy = copy(&zstd(&every_kind()), usize::MAX, 1);
    assert_eq!(
        Digest::of(&copy).to_string(),
        "sha256:9dc37a2d27ab00b3023e2a5e09e86f9c440cf229f8605d9344b806a5ea670099"
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

    #[test]
    fn zlib_reads_the_copy_and_neither_frames_nor_pieces_nor_threads_change_it(
        parts in vec((0..6_u8, any::<u64>(), prop_oneof![0..20_usize, 65_520..65_550_usize, 0..700_000_usize]), 1..6),
        piece in 1000..300_000_usize,
    ) {
        let parts = Vec::from_iter(parts.into_iter().map(|(kind, seed, size)| content(kind, seed, size)));
        let (whole, mut read) = (copy(&zstd(&parts.concat()), usize::MAX, 1), Vec::new());
        flate2::read::GzDecoder::new(&whole[..]).read_to_end(&mut read).unwrap();
        prop_assert!(read == parts.concat());
        let skippable = [0x50, 0x2a, 0x4d, 0x18, 1, 0, 0, 0, 7];
        let frames = Vec::from_iter(parts.iter().flat_map(|part| [zstd(part), skippable.into()].concat()));
        prop_assert!(copy(&frames, piece, 3) == whole);
    }
}

#[test]
fn the_ztoc_of_a_zstd_layer_is_that_of_its_copy() {
    let mut exact_segments = archive(&[("file", &text(1, 2 * SEGMENT - 1536))]);
    exact_segments.truncate(2 * SEGMENT);
    for plain in [every_kind(), exact_segments] {
        let layer = zstd(&plain);
        let (ztoc, copy) = (build(SPAN, &layer).unwrap(), copy(&layer, 5000, 2));
        assert_eq!(ztoc.copy, Some(GzipCopy { digest: Digest::of(&copy), size: copy.len() as u64 }));
        assert_eq!((ztoc.digest, ztoc.diff_id), (build(SPAN, &copy).unwrap().digest, Digest::of(&plain)));
    }
}

#[test]
fn the_spans_of_a_very_large_copy_grow() {
    let header = &archive(&[("file", &[])])[..512];
    let layer = [zstd(header), zstd(&header.repeat(2048)).repeat(400)].concat();
    let layout = build(60 << 10, &layer).unwrap().layout;
    let length = |span| layout.uncompressed(span).count() >> 10;
    assert_eq!((length(0), length(2300), length(2400), length(2600)), (64, 64, 128, 192));
}

#[test]
fn a_bad_stream_is_refused_with_its_cause() {
    let plain = archive(&[("file", &text(1, 3 << 20))]);
    let with = |change: &dyn Fn(&mut zstd::Encoder<'_, Vec<u8>>)| {
        let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
        change(&mut encoder);
        encoder.write_all(&plain).unwrap();
        encoder.finish().unwrap()
    };
    let refusal = |layer: &[u8]| build(SPAN, layer).err();
    assert_eq!(refusal(&with(&|encoder| encoder.window_log(27).unwrap())), None);
    assert_eq!(refusal(&with(&|encoder| encoder.window_log(28).unwrap())), Some(Unindexable::ZstdWindow));
    // This header names dictionary 7.
    assert_eq!(refusal(b"\x28\xb5\x2f\xfd\x01\x00\x07\x01\0\0"), Some(Unindexable::ZstdDictionary));

    let good = with(&|encoder| encoder.include_checksum(true).unwrap());
    let flipped = [&good[..good.len() - 1], &[!good[good.len() - 1]]].concat();
    for damaged in [&good[..good.len() - 1], &good[..5], &flipped, &[&good[..], b"trailing bytes"].concat()] {
        assert!(matches!(refusal(damaged), Some(Unindexable::ZstdFrame(_))), "{:?}", refusal(damaged));
    }
    assert!(matches!(refusal(&zstd(&text(1, 3 << 20))), Some(Unindexable::Tar { .. })));
}

#[test]
fn a_layer_whose_repetitions_gzip_cannot_use_is_refused() {
    let layer = zstd(&noise(1, 40_000).repeat(200)).repeat(40);
    let copied = Copier::new(layer.len() as u64).run([layer.into()], 2, |_| ControlFlow::Continue(()));
    assert_eq!(copied, Err(Some(Unindexable::CopyTooLarge)));
}
