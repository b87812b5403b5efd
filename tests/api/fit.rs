//! Which layers are corrected or left out so that lazy mounts equal full pulls, and what operators are told of that.

use rig::{Archive, Header, Image, Layer, Origin, Proxy, media_type, noise, output};
use serde_json::Value;

use crate::{MIB, index::covered, start};

/// It is large enough to be indexed.
fn large(archive: Archive) -> Layer {
    Layer::gzip(&archive.file("padding", noise(1, 2 * MIB)).end())
}

fn with_tmp(mode: u32) -> Layer {
    Layer::gzip(&Archive::default().empty(Header::new("tmp/", b'5').mode(mode)).end())
}

fn bazel() -> Layer {
    large(Archive::default().file("tmp/a", "a"))
}

fn ztocs_in(repository: &str, origin: &Origin, proxy: &Proxy, layers: &[Layer]) -> Vec<Value> {
    let image = Image::new(layers);
    origin.push(repository, "v1", &image);
    let Some(index) = proxy.soci_indexes(repository, &image.manifest.digest).into_iter().next() else {
        return Vec::new();
    };
    let index = proxy.get(&format!("/v2/{repository}/manifests/{}", index["digest"].as_str().unwrap())).json();
    index["layers"].as_array().unwrap().clone()
}

fn ztocs(origin: &Origin, proxy: &Proxy, layers: &[Layer]) -> Vec<Value> {
    ztocs_in("app", origin, proxy, layers)
}

fn inspect(proxy: &Proxy) -> String {
    output(proxy.command("inspect").arg("origin.test/app:v1"))
}

#[test]
fn one_layer_gets_another_ztoc_on_each_base_and_is_downloaded_once() {
    let (origin, proxy) = start(&[]);
    let on = |(repository, mode)| {
        ztocs_in(repository, &origin, &proxy, &[with_tmp(mode), Layer::gzip(&[0; 1024]), bazel()]).remove(0)
    };
    let [plain, private, sticky] = [("plain", 0o755), ("private", 0o700), ("app", 0o1777)].map(on);
    assert!(sticky["digest"] != private["digest"] && origin.blob_bytes() < 3 * MIB as u64);
    let source = |ztoc: &Value| ztoc["annotations"]["soci-proxy.spans-from"].clone();
    assert_eq!(
        [&plain, &private, &sticky].map(source),
        [Value::Null, plain["digest"].clone(), plain["digest"].clone()]
    );
    assert!(inspect(&proxy).contains(r#"indexed, and corrected for the entry "tmp/a""#));
}

#[test]
fn in_one_repository_a_layer_is_lazy_with_only_one_table_of_files() {
    let (origin, mut proxy) = start(&[]);
    let whiteout = || large(Archive::default().folder("a/").file("a/.wh.b", ""));
    assert_eq!(ztocs(&origin, &proxy, &[whiteout()]).len(), 1);
    assert_eq!(ztocs(&origin, &proxy, &[with_tmp(0o700), whiteout()]).len(), 0, "the first table has no whiteouts");
    assert_eq!(ztocs(&origin, &proxy, &[with_tmp(0o777), bazel()]).len(), 1);
    proxy.restart(&["--span-size", "1MiB"]);
    let newer = Layer::gzip(&Archive::default().empty(Header::new("tmp/", b'5').mode(0o777).time(9)).end());
    assert_eq!(ztocs(&origin, &proxy, &[newer, bazel()]).len(), 1, "a rebuilt base has the same folders");
    assert_eq!(ztocs(&origin, &proxy, &[with_tmp(0o700), bazel()]).len(), 0);
    assert!(inspect(&proxy).contains("has it over other folders"), "{}", inspect(&proxy));
}

#[test]
fn an_image_whose_lowest_layer_may_have_whiteouts_is_lazy_only_if_that_layer_is() {
    let (origin, proxy) = start(&[]);
    let (top, zstd) =
        (large(Archive::default()), |name| Layer::gzip(&Archive::default().file(name, "").end()).as_zstd());
    let sparse = Layer::gzip(&Archive::default().empty(Header::new("holes", b'S').gnu()).file(".wh.a", "").end());
    for (lowest, said) in [(zstd(".wh.a"), "has whiteouts"), (sparse, "cannot be read"), (zstd("a"), "Index: sha256:")]
    {
        ztocs(&origin, &proxy, &[lowest, top.clone()]);
        assert!(inspect(&proxy).contains(said), "{}", inspect(&proxy));
    }
}

#[test]
fn inspect_names_the_entry_for_which_a_layer_is_left_out() {
    let (origin, proxy) = start(&[]);
    let zstd = Layer::new(media_type::ZSTD, noise(2, 100), b"unread");
    let unfit = large(Archive::default().xattrs(&[("user.a", b""), ("user.b", b"")]).file("etc/odd", "a"));
    let forged = Layer { diff_id: with_tmp(0o755).diff_id, ..with_tmp(0o777) };
    for (layers, said) in [
        (vec![unfit], r#"at the entry "etc/odd": it has an empty xattr"#),
        (vec![zstd, bazel()], r#"at the entry "tmp/a": its folder has no entry"#),
        (vec![forged, bazel()], "a lower layer that the proxy cannot read"),
        (vec![with_tmp(0o700), bazel(), with_tmp(0o777), bazel()], "the image uses it twice"),
    ] {
        assert_eq!(ztocs(&origin, &proxy, &layers), [(); 0].map(Value::from), "{said}");
        assert!(inspect(&proxy).contains(said), "{}", inspect(&proxy));
    }
    assert_eq!(ztocs(&origin, &proxy, &[with_tmp(0o777), bazel()]).len(), 1, "the forgery spoils no honest image");
}

#[test]
fn an_index_that_would_leave_out_most_of_a_large_image_is_neither_built_nor_announced() {
    let (origin, proxy) = start(&[]);
    let whole = |size| Layer::new(media_type::ZSTD, noise(2, size * MIB), b"unread");
    let image = Image::new(&[bazel(), whole(70)]);
    origin.push("app", "v1", &image);
    assert!(covered(&proxy, &image).is_empty() && origin.count("GET", &image.layers[0].digest) == 0);
    assert!(inspect(&proxy).contains("an index would leave out 70.0 MiB of its 72.0 MiB"), "{}", inspect(&proxy));
    assert_eq!(ztocs(&origin, &proxy, &[bazel(), whole(10)]).len(), 1);
}
