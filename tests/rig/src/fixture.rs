//! The image in the stored fixtures, and what must be served of it.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::{Image, Launch, Layer, Origin, Proxy, digest, media_type};

/// The digests of its v1 index and of its variant. Users have pinned and signed such digests.
const GOLDEN: [&str; 2] = [
    "sha256:3ad82ced53bdad7cdd87e8fd1567ec7d4a7f87d0b143f3c4064bd98c2f1b285a",
    "sha256:601e5c71698b22849f3e597ec73e39841b479f05cfee56b478f97f43896d9687",
];

/// Its layer is a file, since another compressor would give other bytes.
pub fn fixture_image(fixtures: &Path) -> Image {
    let bytes = bytes::Bytes::from(fs::read(fixtures.join("layer.tar.gz")).expect("the fixture's layer"));
    let diff_id = crate::digest_of(flate2::bufread::MultiGzDecoder::new(&bytes[..]));
    Image::new(&[Layer { media_type: media_type::GZIP, digest: digest(&bytes), diff_id, bytes }])
}

pub fn fixture_launch(binary: &str, origin: &Origin) -> Launch {
    let upstream = format!("origin.test={}", origin.url());
    Launch::new(
        binary,
        &["--upstream", &upstream, "--min-layer-size", "0", "--stale-ttl", "36000d", "--span-size", "1MiB"],
    )
}

pub fn fixture_versions(fixtures: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(fixtures).expect("the fixtures").flatten().map(|entry| entry.path());
    let versions = Vec::from_iter(entries.filter(|path| path.is_dir()));
    assert!(!versions.is_empty());
    versions
}

pub fn assert_serves_fixture(proxy: &Proxy, image: &Image) {
    let fetch = |kind: &str, wanted: &str| {
        let answer = proxy.get(&format!("/v2/app/{kind}/{wanted}")).expect(200);
        assert_eq!(digest(&answer.body), wanted);
        answer
    };
    assert_eq!(proxy.get("/v2/app/manifests/v1").expect(200).body, image.manifest.bytes);
    let listed = proxy.soci_indexes("app", &image.manifest.digest);
    let variant = digest(&proxy.get("/v2/app/manifests/v1-soci").expect(200).body);
    assert_eq!([listed[0]["digest"].as_str().unwrap_or_default(), &variant], GOLDEN);
    let index = fetch("manifests", GOLDEN[0]).json();
    let parts =
        [&index["layers"][0], &index["config"]].map(|part| part["digest"].as_str().unwrap_or_default().to_owned());
    parts.into_iter().chain(image.blobs().map(|(digest, _)| digest)).for_each(|part| drop(fetch("blobs", &part)));
}
