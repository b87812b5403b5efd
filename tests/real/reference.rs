//! `soci-proxy ztoc` against the SOCI library's builder, field for field.

use std::{
    fs::{self, File},
    io::Write,
    path::Path,
    process::Command,
};

use flate2::{Compression, GzBuilder, write::GzEncoder};
use rig::{Archive, Header, gzip, installed, noise, output};

use crate::{BINARY, awkward};

const SPAN: u64 = 64 << 10;

#[derive(Debug, PartialEq)]
enum Outcome {
    Equal,
    Refused { by_reference_too: bool, reason: String },
}

fn compare_file(layer: &Path, algorithm: &str, span: u64) -> Outcome {
    let (folder, span) = (rig::scratch(), span.to_string());
    let ztoc = folder.path().join("ztoc");
    let reference = |action| {
        let mut command = Command::new(installed("bin/reference"));
        command.args([action, algorithm, &span]).arg(layer).arg(&ztoc).env("TZ", "UTC");
        command
    };
    let ours =
        Command::new(BINARY).arg("ztoc").arg(layer).args(["--span-size", &span, "-o"]).arg(&ztoc).output().unwrap();
    let reason = String::from_utf8_lossy(&ours.stderr).into_owned();
    if ours.status.success() {
        output(&mut reference("compare"));
        return Outcome::Equal;
    }
    assert!(ours.status.code() == Some(1) && !ztoc.exists(), "{reason}");
    Outcome::Refused { by_reference_too: reference("build").output().unwrap().status.code() == Some(3), reason }
}

fn compare(layer: &[u8]) -> Outcome {
    let folder = rig::scratch();
    fs::write(folder.path().join("layer"), layer).unwrap();
    let algorithm = if layer.starts_with(&[0x1f, 0x8b]) { "gzip" } else { "uncompressed" };
    compare_file(&folder.path().join("layer"), algorithm, SPAN)
}

/// Half noise and half text, so that its deflate blocks are of several kinds.
fn mixed() -> Vec<u8> {
    let text: String = noise(1, 200_000).iter().map(|byte| format!("{byte} ")).collect();
    Archive::default().file("text", &text).file("noise", noise(2, 500_000)).file("more", text).end()
}

#[test]
fn real_layers() {
    for (name, span) in [("base", 4 << 20), ("numpy", 4 << 20), ("numpy", SPAN)] {
        assert_eq!(compare_file(&installed(&format!("layers/{name}.tar.gz")), "gzip", span), Outcome::Equal, "{name}");
    }
}

/// The inflater has the sizes of a release here, and the layers are large enough to reach its helpers.
#[test]
fn real_layers_inflated_in_parallel() {
    for (name, threads) in [("base", "2"), ("numpy", "8")] {
        let (layer, folder) = (installed(&format!("layers/{name}.tar.gz")), rig::scratch());
        let ztoc = folder.path().join("ztoc");
        let stats =
            output(Command::new(BINARY).args(["ztoc", "--stats", "--threads", threads, "-o"]).arg(&ztoc).arg(&layer));
        let confirmed = stats.lines().find_map(|line| line.strip_prefix("confirmed")?.split_whitespace().next());
        let by_helpers = confirmed.unwrap().parse::<f64>().unwrap() * 1e6 / layer.metadata().unwrap().len() as f64;
        assert!(by_helpers > 0.5, "{name}: {stats}");
        let mut reference = Command::new(installed("bin/reference"));
        output(reference.args(["compare", "gzip", "4194304"]).arg(&layer).arg(&ztoc).env("TZ", "UTC"));
    }
}

#[test]
fn awkward_entries() {
    let file = || Header::new("file", b'0');
    let start = Archive::default;
    let archives = [
        ("the layer that a container is made of", awkward::layer()),
        ("V7", start().add(file().set(257, [0; 8]).set(265, "ignored"), "x").end()),
        ("old type flags", start().add(Header::new("a", 0), "x").empty(Header::new("b/", 0)).end()),
        ("STAR", start().add(file().set(345, [b'p'; 131]).set(476, "00000000001").set(508, "tar\0"), "x").end()),
        ("GNU times", start().add(file().gnu().set(345, "00000000001\x0000000000002"), "x").end()),
        ("a prefix from old Go", start().add(file().gnu().set(345, "some/prefix"), "x").end()),
        ("a GNU name beats PAX", start().pax(&[("path", b"pax")]).long(b'L', "gnu").add(file(), "x").end()),
        ("empty PAX values", start().pax(&[("path", b""), ("uid", b""), ("comment", b"")]).add(file(), "x").end()),
        ("the last PAX block wins", start().pax(&[("uid", b"1")]).pax(&[("gid", b"+2")]).add(file(), "x").end()),
        ("a PAX size", start().pax(&[("size", b"600")]).raw(file(), &[7; 600]).file("next", "x").end()),
        (
            "before 1970",
            start().pax(&[("mtime", b"-1.25")]).add(file(), "").add(file().base_256(136, 12, -5), "").end(),
        ),
        ("a long fraction", start().pax(&[("mtime", b"1.1000000009")]).add(file(), "").end()),
        ("padded numbers", start().add(file().set(100, " 644 \0 \0").set(108, "        "), "x").end()),
        ("a base-256 size", start().raw(file().base_256(124, 12, 3), b"abc").end()),
        ("no end blocks", start().file("a", "x").0),
        ("one end block", [start().file("a", "x").0, vec![0; 512]].concat()),
        ("an end inside padding", start().file("a", "x").0[..600].to_vec()),
        ("bytes after the end", [start().file("a", "x").end(), b"anything".repeat(900)].concat()),
    ];
    for (what, archive) in archives {
        assert_eq!(compare(&gzip(&archive)), Outcome::Equal, "{what}, compressed");
        assert_eq!(compare(&archive), Outcome::Equal, "{what}, plain");
    }
}

#[test]
fn awkward_streams() {
    let archive = mixed();
    let written = |mut encoder: GzEncoder<Vec<u8>>, flush: bool| {
        for piece in archive.chunks(30_011) {
            encoder.write_all(piece).and_then(|()| if flush { encoder.flush() } else { Ok(()) }).unwrap();
        }
        encoder.finish().unwrap()
    };
    let named = GzBuilder::new().filename("name").comment("comment").extra([1, 2, 3]);
    let streams = [
        ("several members", archive.chunks(100_003).flat_map(gzip).collect()),
        ("an empty last member", [gzip(&archive), gzip(b"")].concat()),
        ("stored blocks", written(GzEncoder::new(Vec::new(), Compression::none()), false)),
        ("fixed blocks", written(GzEncoder::new(Vec::new(), Compression::fast()), false)),
        ("flushes", written(GzEncoder::new(Vec::new(), Compression::best()), true)),
        ("a full header", written(named.write(Vec::new(), Compression::default()), false)),
    ];
    for (what, stream) in streams {
        assert_eq!(compare(&stream), Outcome::Equal, "{what}");
    }
}

#[test]
fn a_file_over_8_gib() {
    const PIECE: usize = 64 << 20;
    const PIECES: usize = 129;
    let folder = rig::scratch();
    let path = folder.path().join("layer");
    let header = Header::new("huge", b'0').gnu().base_256(124, 12, (PIECE * PIECES) as i64).block();
    let (zeros, after) = (gzip(&vec![0; PIECE]), gzip(&Archive::default().file("after", "x").end()));
    let mut layer = File::create(&path).unwrap();
    [&gzip(&header)]
        .into_iter()
        .chain([&zeros; PIECES])
        .chain([&after])
        .for_each(|member| layer.write_all(member).unwrap());
    assert_eq!(compare_file(&path, "gzip", 256 << 20), Outcome::Equal);
}

#[test]
fn what_the_reference_refuses_is_refused_with_a_reason() {
    let start = Archive::default;
    let (whole, mut flipped) = (gzip(&mixed()), gzip(&mixed()).to_vec());
    flipped[300_000] ^= 1;
    let layers = [
        ("sparse", start().empty(Header::new("holes", b'S').gnu()).end()),
        ("global header", start().add(Header::new("global", b'g'), "8 a=bcd\n").file("a", "x").end()),
        ("type is unknown", start().empty(Header::new("volume", b'V')).end()),
        ("checksum", [&b"x"[..], &start().file("a", "x").end()[1..]].concat()),
        ("PAX record", start().add(Header::new("pax", b'x'), "99 a=b\n").file("a", "x").end()),
        ("follows a zero block", [vec![0; 512], start().file("a", "x").end()].concat()),
        ("ends inside", mixed()[..5000].to_vec()),
        ("damaged", whole[..whole.len() / 2].to_vec()),
        ("damaged", flipped),
    ];
    for (cause, layer) in layers {
        let outcome = compare(&layer);
        assert!(
            matches!(&outcome, Outcome::Refused { by_reference_too: true, reason } if reason.contains(cause)),
            "{cause}: {outcome:?}"
        );
    }
}

/// Whatever is made of a changed header, the reference must make the same of it.
#[test]
fn headers_with_random_bytes_changed() {
    const BYTES: &[u8] = b"\0 0178/x\x80\xffLK5";
    const FIELDS: [usize; 16] = [0, 100, 106, 108, 114, 116, 124, 132, 136, 144, 156, 260, 329, 337, 345, 357];
    let mut accepted = 0;
    for seed in 0..300 {
        let choices = noise(seed, 7);
        let header = Header::new("name", b'0').set(124, "00000000003");
        let header = if choices[6] < 128 { header } else { header.gnu() };
        let header = choices.chunks_exact(3).fold(header, |header, choice| {
            let [field, within, byte] = [0, 1, 2].map(|at| usize::from(choice[at]));
            header.set(FIELDS[field % FIELDS.len()] + within % 4, [BYTES[byte % BYTES.len()]])
        });
        match compare(&Archive::default().raw(header, b"abc").file("next", "x").end()) {
            Outcome::Equal => accepted += 1,
            // We alone refuse entries that the reference would describe wrongly.
            Outcome::Refused { by_reference_too, reason } => {
                assert!(by_reference_too || reason.contains("cannot describe the entry"), "seed {seed}: {reason}");
            }
        }
    }
    assert!((50..250).contains(&accepted), "{accepted} accepted: the changes should test both ways");
}
