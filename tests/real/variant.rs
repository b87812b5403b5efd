//! Our v2 variant beside the reference converter's. Each difference here is in `docs/soci.md`.

use std::{fs, process::Command};

use rig::{Image, Layer, Manifest, Origin, Proxy, installed, media_type, output};
use serde_json::{Value, json};

use crate::BINARY;

fn without(mut document: Value, pointers: &[&str]) -> Value {
    for pointer in pointers {
        let (parent, key) = pointer.rsplit_once('/').unwrap();
        assert!(document.pointer_mut(parent).unwrap().as_object_mut().unwrap().remove(key).is_some(), "{pointer}");
    }
    document
}

#[test]
fn it_differs_from_the_reference_converters_only_as_documented() {
    let [amd64, arm64] = [1, 2].map(|seed| Image::docker(&[Layer::seeded(seed, 11 << 20), Layer::seeded(3, 100)]));
    let list = Manifest::list(media_type::DOCKER_LIST, &[("amd64", &amd64), ("arm64", &arm64)]);
    let (origin, folder) = (Origin::start(), rig::scratch());
    let blob = |digest: &str| folder.path().join("blobs").join(digest.replace(':', "/"));
    fs::create_dir_all(blob("sha256")).unwrap();
    for image in [&amd64, &arm64] {
        origin.push("app", &image.manifest.digest, image);
        let manifests = [&image.manifest, &list].map(|manifest| (manifest.digest.clone(), manifest.bytes.clone()));
        image.blobs().chain(manifests).for_each(|(digest, bytes)| fs::write(blob(&digest), bytes).unwrap());
    }
    origin.push_manifest("app", "v1", &list);
    let proxy = Proxy::start(BINARY, &["--upstream", &format!("origin.test={}", origin.url())]);
    let printed = output(
        Command::new(installed("bin/reference")).arg("convert").arg(folder.path()).arg(list.descriptor().to_string()),
    );
    let read_theirs =
        |digest: &Value| serde_json::from_slice::<Value>(&fs::read(blob(digest.as_str().unwrap())).unwrap()).unwrap();
    let read_ours =
        |reference: &Value| proxy.get(&format!("/v2/app/manifests/{}", reference.as_str().unwrap())).expect(200).json();
    let (ours, mut theirs) = (read_ours(&json!("v1-soci")), read_theirs(&json!(printed.trim().lines().last())));

    let their_index = theirs["manifests"].as_array_mut().unwrap().pop().unwrap();
    assert_eq!(their_index["artifactType"], "application/vnd.amazon.soci.index.v2+json");
    assert_eq!(ours["manifests"][1], list.json()["manifests"][1]);
    assert_eq!(theirs["manifests"][1]["mediaType"], media_type::MANIFEST);

    const INDEX: &str = "/annotations/com.amazon.soci.index-digest";
    let (our_image, their_image) =
        (read_ours(&ours["manifests"][0]["digest"]), read_theirs(&theirs["manifests"][0]["digest"]));
    let (our_index, their_index) = (read_ours(our_image.pointer(INDEX).unwrap()), read_theirs(&their_index["digest"]));
    assert_eq!(ours["manifests"][0].pointer(INDEX), our_image.pointer(INDEX));
    let by_tool = ["/annotations/com.amazon.soci.build-tool-identifier", "/layers/0/digest", "/layers/0/size"];
    assert_eq!(without(our_index, &by_tool), without(their_index, &by_tool));
    assert_eq!(without(our_image, &[INDEX, "/annotations/soci-proxy.source-digest"]), without(their_image, &[INDEX]));
    let digests = [
        &format!("/manifests/0{INDEX}"),
        "/manifests/0/digest",
        "/manifests/0/size",
        "/manifests/1/digest",
        "/manifests/1/size",
        "/manifests/1/mediaType",
    ];
    assert_eq!(without(without(ours, &digests), &["/annotations"]), without(theirs, &digests));
}
