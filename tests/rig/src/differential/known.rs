//! One stack for each known way in which the snapshotter and containerd differ.

use super::{Compared, Stacked};
use crate::{Archive, Header};

const CAPABILITY: &[u8] = b"\x01\0\0\x02\0\x20\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

/// Each has a name, its layers, and the right outcome.
pub fn known_stacks() -> Vec<(&'static str, Vec<Stacked>, Compared)> {
    let (new, folder) = (Archive::default, |name| Header::new(name, b'5'));
    let large = |archive| Stacked { archive, is_large: true };
    let small = |archive| Stacked { archive, is_large: false };
    let base = || {
        let base = new().empty(folder("tmp/").mode(0o1777)).file("tmp/old", "old").xattrs(&[("user.kind", b"app")]);
        base.empty(folder("app/").owner(1000, 1000))
            .folder("usr/")
            .empty(folder("usr/bin/").mode(0o750))
            .symlink("bin", "usr/bin")
    };
    let bazel = || new().file("tmp/a", "a").file("app/b", "b").file("bin/c", "c").file("new/d", "d");
    let lazy = |lazy| Compared::Same { lazy };
    let lib = || new().folder("usr/").folder("usr/lib/").symlink("lib", "usr/lib");

    let corrected = [
        ("folders without entries", bazel()),
        ("a folder whose entry follows its files", new().file("app/b", "b").folder("app/")),
        (
            "a folder without an entry in a setgid one",
            new().empty(folder("g/").mode(0o2775).owner(0, 9)).file("g/h/i", ""),
        ),
        ("files written through a link", lib().file("lib/a.so", "a").file("lib/b/c", "c").hard_link("d", "lib/a.so")),
        ("files written through a link to the root", new().symlink("top", "/").file("top/a", "a")),
        ("a folder that is repeated with another owner", new().empty(folder("a/").owner(5, 5)).folder("a/")),
        ("a folder that replaces a file", new().file("a", "a").folder("a/").file("a/b", "b")),
        ("a file that replaces a folder", new().folder("a/").file("a/b", "b").file("a", "a")),
        ("a hard link that is replaced", new().file("a", "a").hard_link("b", "a").file("b", "b")),
        ("a symbolic link with a mode", new().empty(Header::new("a", b'2').link("b"))),
        ("an owner for the root", new().empty(folder("./").owner(1000, 1000).mode(0o700))),
        ("overlayfs's own xattr on a folder", new().xattrs(&[("trusted.overlay.opaque", b"y")]).folder("tmp/")),
        ("a user xattr on a pipe", new().xattrs(&[("user.a", b"b")]).empty(Header::new("a", b'6'))),
        ("a folder from before 1970", new().empty(folder("a/").time(-5))),
        ("an opaque folder without an entry", new().file("tmp/.wh..wh..opq", "")),
        ("a whiteout that is a device", new().folder("tmp/").empty(Header::new("tmp/.wh.old", b'3').device(1, 3))),
        ("a folder in place of its whiteout", new().file(".wh.tmp", "").folder("tmp/")),
        ("one xattr with an empty value", new().xattrs(&[("user.a", b"")]).file("a", "a")),
    ];
    let left_out = [
        ("two xattrs with empty values", new().xattrs(&[("user.a", b""), ("user.b", b"")]).file("a", "a")),
        ("a trusted xattr on a file", new().xattrs(&[("trusted.a", b"b")]).file("a", "a")),
        ("an xattr from macOS", new().xattrs(&[("com.apple.provenance", b"b")]).file("a", "a")),
        ("a file from before 1970", new().add(Header::new("a", b'0').time(-5), "a")),
        ("a file whose mode says folder", new().add(Header::new("a", b'0').mode(0o40644), "a")),
        ("a hard link with another mode", new().file("a", "a").empty(Header::new("b", b'1').link("a").mode(0o700))),
        (
            "a hard link without the capability",
            new().xattrs(&[("security.capability", CAPABILITY)]).file("a", "a").hard_link("b", "a"),
        ),
        ("a file that lives on as a hard link", new().file("a", "a").hard_link("b", "a").file("a", "new")),
        ("a link that is replaced after use", lib().file("lib/a", "a").folder("lib/")),
        ("a folder named like a whiteout", new().file(".wh.tmp/a", "a")),
        ("the snapshotter's own name", new().file(".soci-snapshotter", "a")),
    ];
    let on_base = |(name, top), layers| (name, vec![large(base()), large(top)], lazy(layers));
    let whiteout = || new().folder("a/").file("a/.wh.b", "");
    let others = [
        ("folders from a small lower layer", vec![small(base()), small(new()), large(bazel())], lazy(1)),
        ("folders from a corrected layer", vec![large(base()), large(bazel()), small(bazel())], lazy(2)),
        ("a whiteout in the lowest layer", vec![large(whiteout()), large(base())], lazy(2)),
        ("a whiteout in a small lowest layer", vec![small(whiteout()), large(base())], lazy(0)),
        (
            "a whiteout of its own layer's file",
            vec![large(base()), large(new().file("a", "").file(".wh.a", ""))],
            Compared::BothFail,
        ),
        ("a path through a file", vec![large(base()), large(new().file("a", "").file("a/b", ""))], Compared::BothFail),
    ];
    let corrected = corrected.into_iter().map(|case| on_base(case, 2));
    corrected.chain(left_out.into_iter().map(|case| on_base(case, 1))).chain(others).collect()
}
