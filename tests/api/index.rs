//! What gets indexed, and when.

use std::{fs, thread};

use rig::{Fault, Image, Layer, Manifest, Proxy, archive, digest, eventually, media_type, noise};
use serde_json::Value;

use crate::{MIB, files, start};

/// The layers that the image's index covers, after fetching all that a node would.
pub fn covered(proxy: &Proxy, image: &Image) -> Vec<String> {
    let fetch = |kind: &str, descriptor: &Value| {
        let answer = proxy.get(&format!("/v2/app/{kind}/{}", descriptor["digest"].as_str().unwrap())).expect(200);
        assert!(descriptor["digest"] == digest(&answer.body) && descriptor["size"] == answer.body.len());
        answer
    };
    let Some(first) = proxy.soci_indexes("app", &image.manifest.digest).into_iter().next() else { return Vec::new() };
    let index = fetch("manifests", &first).json();
    assert_eq!(index["subject"], image.manifest.descriptor());
    fetch("blobs", &index["config"]);
    let entries = index["layers"].as_array().unwrap().iter().inspect(|entry| drop(fetch("blobs", entry)));
    let ztocs = entries.filter(|entry| entry["mediaType"] == "application/octet-stream");
    ztocs.map(|ztoc| ztoc["annotations"]["com.amazon.soci.image-layer-digest"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_crowd_of_nodes_and_images_costs_one_download_and_one_build_for_each_layer() {
    let (origin, proxy) = start(&[]);
    let [shared, one, two] = [1, 2, 3].map(|seed| Layer::seeded(seed, 5 * MIB));
    let images =
        [&one, &two].map(|own| Image::new(&[shared.clone(), own.clone(), shared.clone(), Layer::seeded(4, 1000)]));
    images.iter().for_each(|image| origin.push("app", &image.manifest.digest, image));
    thread::scope(|scope| {
        for image in images.iter().cycle().take(16) {
            scope.spawn(|| assert_eq!(covered(&proxy, image), [&*shared.digest, &*image.layers[1].digest]));
        }
    });
    for layer in [&shared, &one, &two] {
        proxy.get(&format!("/v2/app/blobs/{}", layer.digest)).expect(200);
    }
    assert_eq!(proxy.logged("indexed a layer"), 3);
    assert!(origin.blob_bytes() < (15 * MIB + MIB / 10) as u64, "{}", origin.blob_bytes());
}

#[test]
fn a_layer_request_indexes_the_platform_being_pulled_and_no_other() {
    let (origin, proxy) = start(&[]);
    let shared = Layer::seeded(0, 2 * MIB);
    let [amd64, arm64] = [1, 2].map(|seed| Image::new(&[shared.clone(), Layer::seeded(seed, 2 * MIB)]));
    origin.push_manifest("app", "v1", &Manifest::list(media_type::INDEX, &[("amd64", &amd64), ("arm64", &arm64)]));
    proxy.get("/v2/app/manifests/v1").expect(200);
    for image in [&amd64, &arm64] {
        origin.push("app", &image.manifest.digest, image);
        proxy.get(&format!("/v2/app/manifests/{}", image.manifest.digest)).expect(200);
        proxy.get(&format!("/v2/app/blobs/{}", digest(&image.config))).expect(200);
        proxy.get(&format!("/v2/app/referrers/{}", image.manifest.digest)).expect(200);
    }
    for layer in [&shared, &arm64.layers[1], &shared] {
        proxy.get(&format!("/v2/app/blobs/{}", layer.digest)).expect(200);
    }
    eventually("it is indexed", || (proxy.logged(&format!("manifest={}", arm64.manifest.digest)) == 1).then_some(()));
    assert_eq!(origin.count("GET", &amd64.layers[1].digest), 0);
}

#[test]
fn a_layer_that_cannot_be_indexed_is_left_out_served_and_logged_once() {
    let (origin, mut proxy) = start(&[]);
    let (good, content) =
        (Layer::gzip(&archive(&[("good", &noise(0, 2 * MIB))])), archive(&[("file", &noise(1, 2 * MIB))]));
    let mut sparse = tar::Header::new_gnu();
    sparse.set_entry_type(tar::EntryType::GNUSparse);
    sparse.set_cksum();
    let zstd = |seed| [&b"\x28\xb5\x2f\xfd"[..], &noise(seed, 2 * MIB)].concat().into();
    let bad = [
        ("lazy_zstd is off", Layer::new(media_type::ZSTD, zstd(2), &content)),
        ("zstd stream", Layer::new(media_type::GZIP, zstd(3), &content)),
        ("sparse file", Layer::gzip(&[sparse.as_bytes(), &content[..]].concat())),
        ("gzip stream is damaged", Layer::new(media_type::GZIP, rig::gzip(&content).slice(..3 * MIB / 2), &content)),
    ];
    let image_with =
        |top| Image::new(&[&[good.clone()][..], &bad.each_ref().map(|(_, layer)| layer.clone()), &[top]].concat());
    for image in [4, 5].map(|seed| image_with(Layer::seeded(seed, 10))) {
        origin.push("app", "v1", &image);
        assert_eq!(covered(&proxy, &image), [&*good.digest]);
    }
    for (reason, layer) in &bad {
        assert!(proxy.get(&format!("/v2/app/blobs/{}", layer.digest)).body == layer.bytes);
        assert_eq!(proxy.logged(reason), 1, "{reason}");
    }

    proxy.restart(&[]);
    let image = image_with(Layer::seeded(6, 10));
    origin.push("app", "v1", &image);
    assert_eq!(covered(&proxy, &image), [&*good.digest]);
    assert_eq!(proxy.logged("indexed a layer") + proxy.logged("sparse file"), 0, "verdicts are kept");
}

#[test]
fn an_image_that_names_another_diff_id_gets_no_index_and_spoils_no_other() {
    let (origin, proxy) = start(&[]);
    let layer = Layer::seeded(1, 2 * MIB);
    let (honest, lying) = (
        Image::new(std::slice::from_ref(&layer)),
        Image::new(&[layer.clone(), Layer { diff_id: digest(b"a victim's"), ..layer }]),
    );
    origin.push("app", "lying", &lying);
    origin.push("app", "honest", &honest);
    assert_eq!([&lying, &honest, &lying].map(|image| covered(&proxy, image).len()), [0, 1, 0]);
    assert_eq!(proxy.logged("diff ID"), 1);
}

#[test]
fn damage_in_transit_is_no_verdict_on_the_layer() {
    let (origin, mut proxy) = start(&[]);
    let image = Image::new(&[Layer::seeded(1, 3 * MIB)]);
    origin.push("app", "v1", &image);
    let layer = image.layers[0].digest.clone();
    origin.inject(move |seen| seen.path.ends_with(&layer).then_some(Fault::Flip(11)));
    assert!(covered(&proxy, &image).is_empty());
    origin.inject(|_| None);
    proxy.restart(&[]);
    assert_eq!(covered(&proxy, &image).len(), 1);
}

#[test]
fn an_index_stays_announced_through_restarts_new_settings_eviction_and_an_outage() {
    let (mut origin, mut proxy) = start(&[]);
    let image = Image::new(&[Layer::seeded(1, 3 * MIB)]);
    origin.push("app", "v1", &image);
    let announced = proxy.soci_indexes("app", &image.manifest.digest);
    proxy.restart(&["--span-size", "64KiB", "--cache-size", "0"]);
    eventually("its chunks are evicted", || files(&proxy.cache_dir().join("chunks")).is_empty().then_some(()));
    origin.delete("app");
    assert_eq!(proxy.soci_indexes("app", &image.manifest.digest), announced);
    origin.stop();
    assert_eq!(proxy.soci_indexes("app", &image.manifest.digest), announced);
    assert_eq!(covered(&proxy, &image).len(), 1);
}

#[test]
fn a_damaged_announcement_is_made_again_and_is_never_an_empty_list() {
    let (origin, mut proxy) = start(&[]);
    let image = Image::new(&[Layer::seeded(1, 3 * MIB)]);
    origin.push("app", "v1", &image);
    let announced = proxy.soci_indexes("app", &image.manifest.digest);
    let records = proxy.cache_dir().join("records/origin.test");
    let damage = || fs::write(&files(&records.join("repositories/app/_indexes"))[0], "damage").unwrap();
    damage();
    proxy.restart(&[]);
    assert_eq!(proxy.soci_indexes("app", &image.manifest.digest), announced);

    damage();
    fs::remove_dir_all(records.join("repositories/app/_manifests")).unwrap();
    origin.delete("app");
    proxy.restart(&[]);
    proxy.get(&crate::referrers::soci_path(&image)).expect(503);
}

/// Nodes hold these digests. A change to them needs a new builder revision.
#[test]
fn generated_digests_are_stable() {
    let (origin, proxy) = start(&["--span-size", "256KiB"]);
    let content = archive(&[("a", &noise(1, 2 * MIB)), ("b", b"text")]);
    // Stored blocks, so that the stream does not depend on a compressor's version.
    let mut stream = b"\x1f\x8b\x08\0\0\0\0\0\0\xff".to_vec();
    for block in content.chunks(60_000).chain([&[][..]]) {
        let length = block.len() as u16;
        stream.extend(
            [&[u8::from(block.is_empty())][..], &length.to_le_bytes(), &(!length).to_le_bytes(), block].concat(),
        );
    }
    let mut checksum = flate2::Crc::new();
    checksum.update(&content);
    stream.extend([checksum.sum(), checksum.amount()].map(u32::to_le_bytes).concat());
    let image = Image::new(&[
        Layer::new(media_type::GZIP, stream.into(), &content),
        Layer::new(media_type::TAR, content.clone().into(), &content),
    ]);
    origin.push("app", "v1", &image);
    assert_eq!(covered(&proxy, &image).len(), 2);
    assert_eq!(
        proxy.soci_indexes("app", &image.manifest.digest)[0]["digest"],
        "sha256:49ca423d23959cea337b2f6b4045195195b3f8a66d19a6182a6d133fd37f6868"
    );
}
