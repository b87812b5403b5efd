//! Referrers: the upstream's and ours, and waiting for ours.

use rig::{Fault, Image, Layer, Manifest, Origin, Proxy, media_type};
use serde_json::{Value, json};

use crate::{BINARY, MIB, index::covered, start};

const SIGNATURE: &str = "application/vnd.example.signature+json";

pub fn soci_path(image: &Image) -> String {
    format!("/v2/app/referrers/{}?artifactType={}", image.manifest.digest, media_type::SOCI_INDEX)
}

fn trusting() -> (Origin, Proxy) {
    let origin = Origin::start();
    let proxy = origin.launch(BINARY, &[]).config("[[rule]]\nrepositories = ['**']\ntrust_indexes = true").start();
    (origin, proxy)
}

fn pushed(origin: &Origin) -> Image {
    let image = Image::new(&[1, 2].map(|seed| Layer::seeded(seed, 2 * MIB)));
    origin.push("app", "v1", &image);
    image
}

/// Pushes an artifact about `image`, with a made-up zTOC for each of `layers`, and gives its entry in a list.
fn attach(origin: &Origin, image: &Image, artifact_type: &str, layers: &[Layer]) -> Value {
    let ztoc = |layer: &Layer| {
        let annotations = json!({ "com.amazon.soci.image-layer-digest": layer.digest });
        json!({ "mediaType": "application/octet-stream", "digest": layer.diff_id, "size": 1, "annotations": annotations })
    };
    let artifact = Manifest::new(&json!({
        "schemaVersion": 2,
        "mediaType": media_type::MANIFEST,
        "config": { "mediaType": artifact_type, "digest": rig::digest(b"{}"), "size": 2 },
        "layers": layers.iter().map(ztoc).collect::<Vec<_>>(),
        "subject": image.manifest.descriptor(),
    }));
    origin.push_manifest("app", &artifact.digest, &artifact);
    let mut entry = artifact.descriptor();
    entry["artifactType"] = artifact_type.into();
    let list = json!({ "schemaVersion": 2, "mediaType": media_type::INDEX, "manifests": [entry] });
    origin.push_manifest("app", &image.manifest.digest.replace(':', "-"), &Manifest::new(&list));
    entry
}

#[test]
fn ours_are_merged_with_the_upstreams_from_its_api_or_its_tag() {
    for referrers_api in [true, false] {
        let (origin, proxy) = start(&[]);
        origin.behave(|origin| origin.referrers_api = referrers_api);
        let image = pushed(&origin);
        let signature = attach(&origin, &image, SIGNATURE, &[]);
        let ours = proxy.soci_indexes("app", &image.manifest.digest);
        assert_eq!((ours.len(), &ours[0]["artifactType"]), (1, &json!(media_type::SOCI_INDEX)));

        let path = format!("/v2/app/referrers/{}", image.manifest.digest);
        let (all, signatures) = (proxy.get(&path), proxy.get(&format!("{path}?artifactType={SIGNATURE}")));
        assert_eq!(
            (all.json()["manifests"].take(), all.header("oci-filters-applied")),
            (json!([ours[0], signature]), "")
        );
        assert_eq!(
            (signatures.json()["manifests"].take(), signatures.header("oci-filters-applied")),
            (json!([signature]), "artifactType")
        );
        assert_eq!(all.header("content-type"), media_type::INDEX);
        assert!(proxy.soci_indexes("app", &rig::digest(b"no such image")).is_empty());
    }
}

#[test]
fn a_trusted_upstreams_own_index_wins_and_nothing_is_built() {
    let (origin, proxy) = trusting();
    let image = pushed(&origin);
    let theirs = [attach(&origin, &image, media_type::SOCI_INDEX, &image.layers[..1])];
    assert_eq!(proxy.soci_indexes("app", &image.manifest.digest), theirs);
    assert!(origin.blob_bytes() <= image.config.len() as u64, "only the config may be read, for its platform");
    origin.delete("app");
    assert_eq!(proxy.soci_indexes("app", &image.manifest.digest), theirs, "it stays announced");
    pushed(&origin);
    let listed = || Some(proxy.soci_indexes("app", &image.manifest.digest)).filter(|listed| listed.len() == 2);
    assert_eq!(rig::eventually("ours leads, now that the upstream has none", listed)[1..], theirs);
}

#[test]
fn a_later_trusted_index_goes_first_only_if_it_covers_what_ours_did() {
    let (origin, proxy) = trusting();
    let image = pushed(&origin);
    let ours = proxy.soci_indexes("app", &image.manifest.digest).remove(0);
    let until_listed = |wanted: [Value; 2]| {
        rig::eventually("it is listed", || (proxy.soci_indexes("app", &image.manifest.digest) == wanted).then_some(()))
    };
    let partial = attach(&origin, &image, media_type::SOCI_INDEX, &image.layers[..1]);
    until_listed([ours.clone(), partial]);
    let full = attach(&origin, &image, media_type::SOCI_INDEX, &image.layers);
    until_listed([full, ours]);
}

#[test]
fn while_it_builds_only_a_soci_request_is_paged_and_only_up_to_the_limit() {
    let (origin, proxy) = start(&["--index-wait", "3s"]);
    let image = pushed(&origin);
    origin.hold_from(MIB);
    let (mut path, mut links) = (Some(format!("{}&ns=origin.test", soci_path(&image))), Vec::new());
    while let Some(page) = path.filter(|_| links.len() < 5).map(|path| proxy.get(&path).expect(200)) {
        assert_eq!(page.json()["manifests"], json!([]));
        path = page.next_page();
        links.extend(path.as_ref().map(|link| link.split_once("&ns=origin.test&").unwrap().1.to_owned()));
    }
    assert_eq!(links, ["waited=2000", "waited=3000"]);
    for query in ["", "?artifactType=other"] {
        assert_eq!(
            proxy.get(&format!("/v2/app/referrers/{}{query}", image.manifest.digest)).expect(200).next_page(),
            None
        );
    }
    origin.release();
    assert_eq!(covered(&proxy, &image).len(), 2, "the build went on");
}

#[test]
fn once_the_build_fails_nodes_get_the_list_without_ours() {
    let (origin, proxy) = start(&[]);
    let image = pushed(&origin);
    let layer = image.layers[1].digest.clone();
    origin.inject(move |seen| seen.path.ends_with(&layer).then_some(Fault::Status(500)));
    assert!(proxy.soci_indexes("app", &image.manifest.digest).is_empty());
    assert_eq!(proxy.get(&soci_path(&image)).expect(200).next_page(), None);
    assert_eq!(proxy.logged("the index build failed"), 1);
}
