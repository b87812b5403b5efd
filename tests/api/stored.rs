//! What is stored: old folders open, newer records are left alone, and what is lost is made again.

use std::{fs, path::Path, process::Command};

use rig::{Image, Layer, Origin, Proxy, eventually, output};

use crate::{MIB, files, index::covered, start};

/// Every folder under `tests/fixtures` holds this image, warmed by one released version. Add one with
/// `NEW_FIXTURE=tests/fixtures/<version> cargo test fixture`; never change those that exist.
#[test]
fn every_released_fixture_opens_and_its_index_is_still_the_one_we_build() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
    let (mut origin, image) = (Origin::start(), rig::fixture_image(&fixtures));
    origin.push("app", "v1", &image);
    let mut fresh = rig::fixture_launch(crate::BINARY, &origin).start();
    output(fresh.command("warm").arg("origin.test/app:v1"));
    rig::assert_serves_fixture(&fresh, &image);
    fresh.stop();
    if let Ok(new) = std::env::var("NEW_FIXTURE") {
        output(Command::new("cp").arg("-rT").arg(fresh.cache_dir()).arg(Path::new(&new).join("folder")));
    }
    origin.stop();
    for version in rig::fixture_versions(&fixtures) {
        let mut proxy = rig::fixture_launch(crate::BINARY, &origin).start();
        proxy.stop();
        output(Command::new("cp").arg("-rT").arg(version.join("folder")).arg(proxy.cache_dir()));
        proxy.restart(&[]);
        rig::assert_serves_fixture(&proxy, &image);
    }
}

fn indexed() -> (Origin, Proxy, Image) {
    let ((origin, proxy), image) = (start(&[]), Image::new(&[Layer::seeded(1, 2 * MIB)]));
    origin.push("app", "v1", &image);
    output(proxy.command("warm").arg("origin.test/app:v1"));
    (origin, proxy, image)
}

#[test]
fn any_one_record_may_be_damaged_or_deleted_and_the_same_index_is_served() {
    let (_origin, mut proxy, image) = indexed();
    let announced = proxy.soci_indexes("app", &image.manifest.digest);
    proxy.stop();
    for (record, is_deleted) in
        files(&proxy.cache_dir().join("records")).iter().flat_map(|record| [(record, false), (record, true)])
    {
        let Ok(bytes) = fs::read(record) else { continue };
        let spoilt = Vec::from_iter(bytes.iter().enumerate().map(|(at, byte)| byte ^ u8::from(at + 1 == bytes.len())));
        if is_deleted { fs::remove_file(record) } else { fs::write(record, spoilt) }.unwrap();
        proxy.restart(&[]);
        assert_eq!(proxy.soci_indexes("app", &image.manifest.digest), announced, "{}", record.display());
        assert_eq!(covered(&proxy, &image).len(), 1);
        proxy.stop();
    }
}

#[test]
fn records_of_a_later_version_are_named_and_left_as_they_are() {
    let (_origin, mut proxy, image) = indexed();
    proxy.stop();
    let later = b"SOCP\x02 laid out in a way that only a later version knows";
    let records = files(&proxy.cache_dir().join("records"));
    let records = Vec::from_iter(records.iter().filter(|record| fs::read(record).unwrap().starts_with(b"SOCP")));
    records.iter().for_each(|record| fs::write(record, later).unwrap());
    proxy.restart(&["--retention", "1s"]);
    assert_eq!(proxy.get("/v2/app/manifests/v1").expect(200).body, image.manifest.bytes);
    assert!(proxy.get(&format!("/v2/app/blobs/{}", image.layers[0].digest)).body == image.layers[0].bytes);
    let lookup = format!("/v2/app/referrers/{}?artifactType={}", image.manifest.digest, rig::media_type::SOCI_INDEX);
    assert!(proxy.get(&lookup).expect(503).body.escape_ascii().to_string().contains("from a later version"));
    eventually("retention has had its turn", || (proxy.logged("nothing more is collected") > 0).then_some(()));
    proxy.stop();
    assert!(records.len() > 5 && records.iter().all(|record| fs::read(record).unwrap() == later));
}
