//! Tests for the builder: reproducible zTOCs, layers that it must refuse, and the placement of spans.

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use rig::{archive, gzip, noise};

use super::*;
use crate::oci::Digest;

const SPAN: u64 = 32 << 10;

fn build(layer: &[u8], piece: usize) -> Result<Ztoc, Unindexable> {
    let mut builder = Builder::new(SPAN, 1);
    let _ = layer.chunks(piece).try_for_each(|piece| builder.push(Bytes::copy_from_slice(piece)));
    builder.finish()
}

fn refusal(layer: &[u8]) -> String {
    build(layer, 1000).err().expect("a refusal").to_string()
}

fn entry(kind: tar::EntryType, change: impl FnOnce(&mut tar::Header)) -> Vec<u8> {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(kind);
    change(&mut header);
    let mut entries = archive(&[("dir/file", b"x")]);
    entries.truncate(1024);
    let mut archive = tar::Builder::new(entries);
    archive.append_data(&mut header, "entry", &[][..]).unwrap();
    archive.into_inner().unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 24, ..Default::default() })]

    #[test]
    fn the_ztoc_does_not_depend_on_how_the_layer_arrives(
        sizes in vec(0..150_000_usize, 1..4),
        member in 10_000..900_000_usize,
        piece in prop_oneof![1 => 3..9_usize, 7 => 9..70_000_usize],
    ) {
        let text = |size| noise(size as u64, size).iter().flat_map(|byte| [b'a' + byte % 16; 3]).collect::<Vec<_>>();
        let contents: Vec<_> = sizes.into_iter().map(text).chain([vec![0; 600_000]]).collect();
        let plain = archive(&contents.iter().map(|content| ("file", &content[..])).collect::<Vec<_>>());
        for layer in [plain.chunks(member).flat_map(gzip).collect(), plain.clone()] {
            let (whole, cut) = (build(&layer, usize::MAX).unwrap(), build(&layer, piece).unwrap());
            prop_assert_eq!((cut.digest, cut.diff_id), (whole.digest, Digest::of(&plain)));
            prop_assert_eq!(Digest::of(&cut.pieces.concat()), cut.digest);
        }
    }
}

#[test]
fn what_would_fail_later_on_the_node_is_refused_now() {
    use tar::EntryType::{Directory, Link, Regular};
    let link_to = |target: &str| entry(Link, |header| header.set_link_name_literal(target).unwrap());
    assert!(build(&link_to("./dir//other/../file"), 1000).is_ok());
    assert!(refusal(&link_to("in/a/lower/layer")).contains("hard link"));
    assert!(refusal(&entry(Directory, |header| header.set_size(1))).contains("has a size"));
    assert!(refusal(&entry(Regular, |header| header.set_uid(1 << 32))).contains("32 bits"));
    assert!(refusal(&entry(Regular, |header| header.set_mtime(1 << 40))).contains("years"));
    assert!(refusal(&archive(&[("file", &[1; SPAN as usize - 512])])[..SPAN as usize]).contains("edge of a span"));
    assert!(refusal(&[&gzip(&archive(&[("file", b"x")]))[..], b"trailing bytes"].concat()).contains("damaged"));
    assert!(refusal(b"\x28\xb5\x2f\xfd....").contains("zstd"));
    assert!(refusal(b"").contains("empty") && refusal(&gzip(&[0; 1024])).contains("empty"));
}

#[test]
fn no_span_starts_beyond_the_end_of_the_archive() {
    let padded = [&archive(&[("file", b"x")])[..], &noise(1, 500_000)].concat();
    let ztoc = build(&gzip(&padded), 1000).unwrap();
    assert_eq!((ztoc.layout.spans(), ztoc.diff_id), (1, Digest::of(&padded)));
}

#[test]
fn opaque_folders_count_as_xattrs() {
    let uses_xattrs = |name| build(&archive(&[(name, b"")]), 1000).unwrap().uses_xattrs;
    assert!(uses_xattrs("etc/.wh..wh..opq") && !uses_xattrs("etc/.wh.motd"));
}

#[test]
fn cuts_make_spans_that_end_at_the_edges_of_their_runs() {
    let layer = gzip(&archive(&[("file", &noise(1, 4 << 20))]));
    let layout = |cuts: Cuts| {
        let mut builder = Builder::new(cuts, 1);
        let _ = builder.push(layer.clone());
        builder.finish().unwrap().layout
    };
    let fine = layout(SPAN.into());
    let hot = vec![fine.uncompressed(21), fine.uncompressed(7), fine.uncompressed(20)];
    let cut = layout(Cuts::around(hot.clone(), 8 * SPAN, 32 * SPAN));
    let holder = |bytes| Vec::from_iter(cut.spans_of(bytes).map(|span| cut.uncompressed(span)));
    assert_eq!(
        (holder(&hot[1]), holder(&hot[0])),
        (vec![hot[1].clone()], std::iter::once(hot[2].start..hot[0].end).collect())
    );
    assert!(cut.spans() < 10 && fine.spans() > 50, "{} and {}", cut.spans(), fine.spans());
}
