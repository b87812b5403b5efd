use bytes::Bytes;
use rig::{Archive, noise};
use serde_json::{Value, json};

use super::*;
use crate::oci::{Descriptor, Digest};

fn stream(archive: &[u8], step: usize, cores: usize) -> LayerStream<impl Iterator<Item = Bytes> + use<>> {
    let layer = rig::gzip(archive);
    let bytes = Vec::from_iter(layer.chunks(step).map(Bytes::copy_from_slice)).into_iter();
    LayerStream { bytes, size: layer.len() as u64, diff_id: Digest::of(archive), cores }
}

/// Returns the blobs, once each has proved to have its diff ID.
fn blobs(archive: &[u8], piece_size: u64, step: usize, cores: usize) -> Vec<Vec<u8>> {
    let (found, plan) = survey(stream(archive, step, cores), piece_size).unwrap();
    let (mut blobs, mut open) = (Vec::new(), Vec::new());
    let gather = |packing| {
        match packing {
            Packing::Bytes(bytes) => open.extend(bytes),
            Packing::End(diff_id) => {
                assert!(diff_id.matches(&zstd::decode_all(&open[..]).unwrap()));
                blobs.push(std::mem::take(&mut open));
            }
        }
        Some(())
    };
    pack(stream(archive, step, cores), &plan, &vec![true; found.pieces.max(1)], gather).unwrap();
    blobs
}

fn names(archive: &[u8], piece_size: u64) -> Vec<String> {
    let listing = |blob: &Vec<u8>| {
        let mut piece = tar::Archive::new(zstd::Decoder::new(&blob[..]).unwrap());
        Vec::from_iter(piece.entries().unwrap().map(|own| own.unwrap().path_bytes().escape_ascii().to_string()))
            .join(" ")
    };
    blobs(archive, piece_size, 100, 1).iter().map(listing).collect()
}

fn files(count: u64, size: usize) -> Archive {
    (0..count).fold(Archive::default(), |all, nth| all.file(format!("{nth}"), noise(nth % 3, size)))
}

#[test]
fn a_piece_repeats_its_folders_and_takes_the_hard_links_to_its_files() {
    let archive = Archive::default().folder("a/").folder("a/b/").file("a/b/1", [1; 3000]).file("a/2", [2; 3000]);
    let archive = archive.file("c/3", [3; 3000]).folder("d/").hard_link("d/4", "a/b/1").end();
    assert_eq!(names(&archive, 5000), ["a/ a/b/ a/b/1 d/ d/4", "a/ a/2", "c/3 d/"]);
}

#[test]
fn an_archive_may_end_inside_its_last_padding() {
    let archive = files(2, 3000).0;
    assert_eq!(names(&archive[..archive.len() - 50], 4000), ["0", "1"]);
}

#[test]
fn the_blobs_depend_neither_on_the_cores_nor_on_how_the_layer_arrives() {
    let archive = files(9, 3 << 20).end();
    for (piece_size, count) in [(10 << 20, 3), (1 << 30, 1)] {
        let alone = blobs(&archive, piece_size, 1 << 20, 1);
        assert!(alone.len() == count && alone == blobs(&archive, piece_size, 70_001, 12));
    }
}

/// `zstd --long=28` writes such a window, which is over the library's default limit.
#[test]
fn a_zstd_layer_may_have_a_window_of_256_mib() {
    let (archive, mut encoder) = (files(2, 3000).end(), zstd::Encoder::new(Vec::new(), 1).unwrap());
    encoder.window_log(28).unwrap();
    std::io::copy(&mut &archive[..], &mut encoder).unwrap();
    let layer = Bytes::from(encoder.finish().unwrap());
    assert!(zstd::decode_all(&layer[..]).is_err());
    let stream =
        LayerStream { size: layer.len() as u64, bytes: [layer].into_iter(), diff_id: Digest::of(&archive), cores: 1 };
    assert_eq!(survey(stream, 4000).unwrap().0.pieces, 2);
}

/// Builds share pieces only as long as this holds. A change needs a new `REVISION`.
#[test]
fn the_pieces_keep_their_diff_ids() {
    let archive =
        Archive::default().folder("a/").file("a/1", [1; 3000]).file("a/2", [2; 3000]).hard_link("3", "a/1").end();
    let short = |blob: &Vec<u8>| Digest::of(&zstd::decode_all(&blob[..]).unwrap()).short();
    assert_eq!(
        (REVISION, Vec::from_iter(blobs(&archive, 5000, 100, 1).iter().map(short)).join(" ")),
        (1, "f1036ac442ae f75aad01b399".into())
    );
}

#[test]
fn a_layer_has_at_most_32_pieces_and_an_image_125_layers() {
    let of = |count, size| survey(stream(&files(count, size).end(), 1 << 20, 1), 1024).unwrap().0;
    let (large, small, one_file) = (of(1000, 512), of(20, 512), of(1, 5000));
    assert!((28..=32).contains(&large.pieces) && small.pieces == 20, "{}", large.pieces);
    let choices = choose(&[&small, &large, &large, &large, &small, &one_file].map(Some));
    assert_eq!(choices[..4], [Ok(true), Ok(true), Ok(true), Ok(true)]);
    assert!(choices[4].as_ref().is_err_and(|why| why.contains("over 125 layers")));
    assert!(choices[5].as_ref().is_err_and(|why| why.contains("one file")));
}

#[test]
fn the_history_gets_a_step_for_each_piece_and_the_rest_of_the_config_stays() {
    let ids = [b"1", b"2", b"3", b"4"].map(|own| Digest::of(own));
    let piece = |diff_id| PackedLayer { blob: Descriptor::new("", diff_id, 1), diff_id, piece_of: None };
    let history = json!([{ "created_by": "FROM" }, { "empty_layer": true }, { "created": "T", "created_by": "RUN" }, { "empty_layer": true }]);
    let config = format!(
        r#"{{"config":{{"z":1.0,"a":"\u003c"}},"history":{history},"moby.buildkit.cache.v0":"x","rootfs":{}}}"#,
        json!({ "type": "layers", "diff_ids": ids[..2] })
    );
    let layers = [Vec::new(), vec![piece(ids[2]), piece(ids[3])]];
    let written = config_with(config.as_bytes(), &layers).unwrap();
    assert!(written.starts_with(br#"{"config":{"z":1.0,"a":"\u003c"},"history""#));
    let read: Value = serde_json::from_slice(&written).unwrap();
    let added = json!({ "created": "T", "created_by": "soci-proxy publish --split # piece 2 of 2" });
    assert_eq!(read["history"], json!([history[0], history[1], history[2], added, history[3]]));
    assert_eq!(read["rootfs"], json!({ "type": "layers", "diff_ids": [ids[0], ids[2], ids[3]] }));
    assert_eq!(read.get("moby.buildkit.cache.v0"), None);
    assert_eq!(config_with(config.replacen('{', r#"{"History":[],"#, 1).as_bytes(), &layers), None);
}
