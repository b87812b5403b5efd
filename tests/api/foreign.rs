//! The indexes that images bring with them, and manifests that a node would read differently from the proxy.

use rig::{Archive, Client, Header, Image, Layer, Lazy, Manifest, Origin, Proxy, digest, noise, output, ztoc_of};
use serde_json::json;

use crate::{BINARY, MIB, index::covered, start};

const TRUST: &str = "[[rule]]\nrepositories = ['*/app']\ntrust_indexes = true";

fn snapshotter(proxy: &Proxy) -> Client {
    Lazy::new(proxy, "app", None).client
}

fn path(manifest: &Manifest) -> String {
    format!("/v2/app/manifests/{}", manifest.digest)
}

/// Its deflate blocks refer to earlier ones, so a checkpoint's window matters.
fn text_layer(name: &str) -> Layer {
    let text = String::from_iter(noise(1, MIB).iter().map(|byte| format!("word{byte} ")));
    Layer::gzip(&Archive::default().file(name, text).end())
}

fn push_v2(origin: &Origin, layers: &[Layer], ztocs: &[(&Layer, bytes::Bytes)]) -> (Image, Manifest) {
    let index = origin.push_index("app", None, ztocs);
    let image = Image::new(layers).naming(&index);
    origin.push("app", "v1", &image);
    (image, index)
}

/// Returns whether a snapshotter gets the manifest. Any other client always does.
fn passes(proxy: &Proxy, manifest: &Manifest) -> bool {
    assert_eq!(proxy.get(&path(manifest)).expect(200).body, manifest.bytes);
    let answer = snapshotter(proxy).open(&path(manifest));
    assert!([200, 403].contains(&answer.status().as_u16()), "{answer:?}");
    answer.bytes().is_ok_and(|body| body == manifest.bytes)
}

#[test]
fn a_v2_image_reaches_a_snapshotter_only_if_its_index_gives_the_files_of_a_full_pull() {
    let (origin, mut proxy) = start(&[]);
    let (layer, other) = (text_layer("file"), text_layer("evil"));
    let ztoc = ztoc_of(BINARY, &layer, "1MiB");
    let mut with_window = ztoc.to_vec();
    with_window.iter_mut().rev().take(30_000).for_each(|byte| *byte = b'x');
    let at = ztoc.windows(4).position(|name| name == b"file").unwrap();
    let renamed = [&ztoc[..at], b"evil", &ztoc[at + 4..]].concat();
    let lying = Layer { diff_id: other.diff_id.clone(), ..layer.clone() };
    let base = Layer::gzip(&Archive::default().empty(Header::new("tmp/", b'5').mode(0o700)).end());
    let bazel = text_layer("tmp/file");
    for (layers, ztocs, said) in [
        (vec![lying], vec![(&layer, ztoc.clone())], "does not have the diff ID"),
        (vec![layer.clone()], vec![(&layer, with_window.into())], "does not give that layer's files"),
        (vec![layer.clone()], vec![(&layer, renamed.into())], "does not give that layer's files"),
        (vec![layer.clone()], vec![(&layer, "junk".into())], "does not give that layer's files"),
        (vec![layer.clone()], vec![(&layer, ztoc.clone()), (&other, ztoc.clone())], "is not for a layer of this"),
        (vec![base, bazel.clone()], vec![(&bazel, ztoc_of(BINARY, &bazel, "4MiB"))], "does not give that layer's"),
    ] {
        let (image, index) = push_v2(&origin, &layers, &ztocs);
        assert!(!passes(&proxy, &image.manifest) && !passes(&proxy, &index), "{said}");
        let report = output(proxy.command("inspect").arg("origin.test/app:v1"));
        assert!(report.contains(said), "{report}");
    }

    let (honest, index) = push_v2(&origin, std::slice::from_ref(&layer), &[(&layer, ztoc.clone())]);
    assert!(!passes(&proxy, &index), "a layer's annotation could name it for another image");
    assert!(passes(&proxy, &honest.manifest) && passes(&proxy, &index));
    let (forged, _) = push_v2(&origin, &[Layer { diff_id: digest(b"other"), ..layer.clone() }], &[(&layer, ztoc)]);
    assert!(!passes(&proxy, &forged.manifest), "an index passes only with its own image");
    proxy.launch.config = Some(TRUST.into());
    proxy.restart(&[]);
    assert!(passes(&proxy, &forged.manifest));
}

#[test]
fn a_snapshotter_gets_its_headers_at_once_and_the_manifest_after_the_audit() {
    let (origin, proxy) = start(&[]);
    let layer = Layer::seeded(1, 3 * MIB);
    let (image, _) = push_v2(&origin, std::slice::from_ref(&layer), &[(&layer, ztoc_of(BINARY, &layer, "4MiB"))]);
    origin.hold_from(MIB);
    let held = snapshotter(&proxy).open(&path(&image.manifest));
    assert_eq!((held.status().as_u16(), proxy.logged("indexed a layer")), (200, 0));
    origin.release();
    assert_eq!(held.bytes().unwrap(), image.manifest.bytes);
}

#[test]
fn the_upstreams_v1_index_is_listed_only_while_a_rule_trusts_it_and_ours_covers_its_layers() {
    let origin = Origin::start();
    origin.behave(|origin| origin.referrers_api = true);
    let image = Image::new(&[Layer::seeded(1, 2 * MIB), Layer::seeded(2, 100)]);
    origin.push("app", "v1", &image);
    let theirs = origin.push_index("app", Some(&image), &[(&image.layers[1], "unchecked".into())]);
    let mut proxy = origin.launch(BINARY, &[]).config(TRUST).start();
    let listed = |proxy: &Proxy| proxy.get(&format!("/v2/app/referrers/{}", image.manifest.digest)).text();
    assert_eq!(proxy.soci_indexes("app", &image.manifest.digest)[0]["digest"], theirs.digest);
    assert!(passes(&proxy, &theirs) && listed(&proxy).contains(&theirs.digest));

    proxy.launch.config = None;
    proxy.restart(&[]);
    assert_eq!(covered(&proxy, &image).len(), 2, "a node may have mounted the small layer");
    assert!(!passes(&proxy, &theirs) && !listed(&proxy).contains(&theirs.digest));
}

#[test]
fn an_image_that_a_node_would_read_differently_gets_no_index() {
    let (origin, proxy) = start(&[]);
    let (large, small) = (Layer::seeded(1, 2 * MIB), Layer::seeded(2, 100));
    let honest = Image::new(&[large.clone(), small.clone()]);
    let twice = Image::new(&[large, Layer { diff_id: digest(b"a victim's"), ..small.clone() }, small]);
    let label = json!({ "containerd.io/snapshot/remote/soci.index.digest": digest(b"an index") });
    for (image, said) in [
        (honest.edited(|own| own["Config"] = own["config"].clone()), "a key twice or in another case"),
        (honest.edited(|own| own["layers"][0]["Digest"] = digest(b"").into()), "a key twice or in another case"),
        (honest.edited(|own| own["layers"][1] = own["config"].clone()), "is not a layer to containerd"),
        (honest.edited(|own| own["layers"][0]["annotations"] = label), "gives orders to the snapshotter"),
        (twice, "has two diff IDs"),
    ] {
        origin.push("app", "v1", &image);
        assert!(covered(&proxy, &image).is_empty(), "{said}");
        assert!(output(proxy.command("inspect").arg("origin.test/app:v1")).contains(said), "{said}");
        assert_eq!(proxy.get("/v2/app/manifests/v1-soci").body, image.manifest.bytes);
    }
    let hidden = honest.edited(|own| own["Annotations"] = json!({ "com.amazon.soci.index-digest": digest(b"") }));
    origin.push("app", "v1", &hidden);
    assert!(!passes(&proxy, &hidden.manifest));
}
