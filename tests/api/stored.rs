//! What is stored: old folders open, newer records are left alone, and what is lost is made again.

use std::{fs, path::PathBuf, process::Command};

use rig::{Fixtures, Image, Layer, Origin, Proxy, eventually, output};

use crate::{BINARY, MIB, files, index::covered, start};

#[test]
fn every_released_fixture_opens_and_its_index_is_still_the_one_we_build() {
    let (fixtures, mut origin) = (Fixtures::open(), Origin::start());
    let mut fresh = Fixtures::launch(&Fixtures::writer(BINARY), &origin).start();
    let told = fixtures.write(&origin, &mut fresh);
    let read = |file: PathBuf| (file.strip_prefix(fresh.cache_dir()).unwrap().into(), fs::read(&file).unwrap());
    Fixtures::save("folder", &told, files(fresh.cache_dir()).into_iter().map(read));
    origin.stop();
    for folder in fixtures.releases().iter().map(|release| release.join("folder")) {
        let mut proxy = Fixtures::launch(BINARY, &origin).start();
        proxy.stop();
        output(Command::new("cp").arg("-rT").arg(&folder).arg(proxy.cache_dir()));
        proxy.restart(&[]);
        fixtures.assert_opens(&proxy, &folder);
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
fn an_image_that_has_lost_its_catalog_entry_too_is_repaired_at_its_first_request() {
    let (origin, mut proxy) = start(&[]);
    let images = [1, 2, 3].map(|seed| Image::new(&[Layer::seeded(seed, 2 * MIB)]));
    for image in &images {
        origin.push("app", &image.manifest.digest, image);
        assert_eq!(covered(&proxy, image).len(), 1);
    }
    proxy.stop();
    let name = images[2].manifest.digest.replace(':', "-");
    let last = proxy.cache_dir().join("records/_images/origin.test/app/_").join(name);
    let entry = fs::read(&last).unwrap();
    for lost in ["_images", "origin.test/repositories/app/_blobs"] {
        fs::remove_dir_all(proxy.cache_dir().join("records").join(lost)).unwrap();
    }
    // The entry is written after the image's config has been looked up, and so after the node has asked for its zTOC.
    origin.behave(|origin| origin.latency = std::time::Duration::from_millis(100));
    proxy.restart(&[]);
    assert!(images[..2].iter().all(|image| covered(&proxy, image).len() == 1));
    // In a region, another replica may be the first to write the entry again.
    fs::write(last, entry).unwrap();
    assert_eq!(covered(&proxy, &images[2]).len(), 1);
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
