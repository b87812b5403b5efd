//! Tests the outcomes of the check. The real snapshotter judges the corrected tables, in `tests/real/files.rs`.

use bytes::Bytes;
use rig::{Archive, Header};

use super::*;
use crate::soci::{Builder, StoredZtoc, tar::Kind};

fn ztoc(archive: Archive) -> StoredZtoc {
    let mut builder = Builder::new(1 << 20, 1);
    let _ = builder.push(rig::gzip(&archive.end()));
    let built = builder.finish().unwrap();
    let decode = || StoredZtoc::decode(&Bytes::from(built.pieces.concat())).unwrap();
    assert_eq!(decode().encode().unwrap().digest, built.digest, "decoding loses nothing");
    decode()
}

fn fit(lower: impl IntoIterator<Item = Option<Archive>>, top: Archive) -> Result<Fit, Misfit> {
    let mut layers = Vec::new();
    for archive in lower {
        layers.push(archive.map(|archive| Unpacked::new(&ztoc(archive).entries, &layers).unwrap()));
    }
    let entries = ztoc(top).entries;
    Unpacked::new(&entries, &layers)?.fit(&entries)
}

fn new() -> Archive {
    Archive::default()
}

#[test]
fn a_layer_as_docker_writes_it_is_exact_whatever_lies_below() {
    let layer =
        new().folder("./").empty(Header::new("a/", b'5').owner(7, 7)).xattrs(&[("user.a", b"b")]).file("a/b", "b");
    let layer =
        layer.symlink("a/c", "b").file("d", "d").hard_link("e", "d").file("a/.wh.f", "").file("a/.wh..wh..opq", "");
    assert!(matches!(fit([None], layer), Ok(Fit::Exact)));
}

#[test]
fn a_folder_without_an_entry_takes_after_the_nearest_layer_that_has_it() {
    let with_tmp = |mode| Some(new().empty(Header::new("tmp/", b'5').mode(mode)));
    let mode_of_tmp = |lower: Vec<_>| match fit(lower, new().file("tmp/a", "a")).map_err(|misfit| misfit.cause)? {
        Fit::Exact => Ok(None),
        Fit::Corrected { entries, .. } => Ok(entries.iter().find(|entry| entry.name == b"tmp").map(|entry| entry.mode)),
    };
    assert_eq!(mode_of_tmp(vec![with_tmp(0o700), with_tmp(0o1777), Some(new().file("b", ""))]), Ok(Some(0o1777)));
    assert_eq!(mode_of_tmp(vec![None, with_tmp(0o1777)]), Ok(Some(0o1777)));
    assert_eq!(mode_of_tmp(vec![with_tmp(0o1777), Some(new().file(".wh.tmp", ""))]), Ok(None));
    assert_eq!(mode_of_tmp(vec![with_tmp(0o755)]), Ok(None));
    assert_eq!(mode_of_tmp(vec![with_tmp(0o1777), None]), Err(Cause::LowerLayerUnknown));
}

#[test]
fn a_corrected_table_leads_to_the_same_header_for_every_file() {
    let layer = new().folder("b/").symlink("a", "b").file("a/c", "c").file("d", "").pax(&[("comment", b"x")]);
    let layer = layer.file("e", "gone").file("e", "e").folder("f/").file("f/g", "g");
    let headers = |entries: &[Entry]| {
        let ends = [0].into_iter().chain(entries.iter().map(|entry| (entry.offset + entry.size).next_multiple_of(512)));
        let files = ends.zip(entries).filter(|(_, entry)| entry.kind == Kind::File && entry.size != 4);
        Vec::from_iter(files.map(|(header, entry)| (header, entry.clone())))
    };
    let Ok(Fit::Corrected { entries, because }) = fit([], layer.clone()) else { panic!("it is not corrected") };
    assert!(entries.is_sorted_by_key(|entry| entry.offset));
    assert_eq!((headers(&entries), &*because), (headers(&ztoc(layer).entries), "a/c"));
}

#[test]
fn a_refusal_names_its_entry_and_its_cause() {
    let long = |name: String| new().pax(&[("path", name.as_bytes())]).file("x", "");
    for (layer, expected) in [
        (new().xattrs(&[("user.a", b""), ("user.b", b"")]).file(b"a\n\xff", ""), r#""a\n\xff": it has an empty xattr"#),
        (new().xattrs(&[("system.posix_acl_default", b"x")]).folder("a/"), "it has an ACL"),
        (new().xattrs(&[("security.capability", b"x")]).file("a", ""), "xattrs is not valid"),
        (new().add(Header::new("a", b'0').base_256(108, 8, u32::MAX.into()), ""), "its owner is -1"),
        (new().symlink("a", "a").file("a/b", ""), "a loop of symbolic links"),
        (new().symlink("a", "b").symlink("b", "/etc").file("a/c/d", ""), "links that the proxy cannot follow"),
        (new().symlink("a", ""), "its target is empty"),
        (long("a".repeat(256)), "its name is too long"),
        (long("a/".repeat(100_000) + "b"), "its name is too long"),
        (new().file("a/b/c", "").file("a/.wh..wh..opq", ""), "it deletes files of its own layer"),
    ] {
        let said = fit([], layer).err().expect(expected).to_string();
        assert!(said.contains(expected), "{said}");
    }
}

#[test]
fn a_layer_that_implies_millions_of_folders_is_refused() {
    let deep =
        |layer: Archive, nth| layer.pax(&[("path", format!("{nth}/{}b", "a/".repeat(1900)).as_bytes())]).file("x", "");
    assert!(fit([], (0..300).fold(new(), deep)).err().unwrap().to_string().contains("too many or too deep paths"));
}
