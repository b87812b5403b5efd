//! The properties that the parsers of `soci-proxy-formats` must have for any input.

use std::{
    io::{BufRead, BufReader, Write},
    path::{Component, Path},
    process::{ChildStdin, ChildStdout, Command, Stdio},
    sync::LazyLock,
};

use bytes::Bytes;
use parking_lot::Mutex;
use soci_proxy_formats::{
    ecr::{EcrHost, PushEvent},
    oci::{self, Digest, ImageName, Manifest, Object, Reference, RepositoryId},
    record::{Key, envelope},
    soci::{self, Builder, FileTree, SpanMap, StoredZtoc, tar},
};

pub fn path(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    if let Ok(name) = text.parse::<ImageName>() {
        assert!(name.to_string().parse::<ImageName>().is_ok_and(|again| again == name), "{name}");
    }
    let Ok(Some((name, object))) = oci::parse_path(text) else { return };
    let Some((Ok(registry), Ok(name))) = name.split_once('/').map(|(first, rest)| (first.parse(), rest.parse())) else {
        return;
    };
    let repository = RepositoryId { registry, name };
    let key = match (&object, object.digest()) {
        (Object::Manifest(Reference::Tag(tag)), _) => Key::Tag(repository, tag.clone()),
        (_, Some(digest)) => Key::Link(repository, digest),
        _ => return,
    };
    assert!(Key::from_path(&key.to_string()).is_some_and(|listed| listed.is_collectable()), "{key}");
}

/// Whatever we accept, Go reads the same. `REFERENCE` names the rig's program.
pub fn tar(input: &[u8]) {
    static GO: LazyLock<Mutex<(ChildStdin, BufReader<ChildStdout>)>> = LazyLock::new(|| {
        let mut go = Command::new(std::env::var_os("REFERENCE").expect("REFERENCE is set"));
        #[expect(clippy::zombie_processes, reason = "it ends with its input")]
        let go = go.arg("tar").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("the reference");
        Mutex::new((go.stdin.expect("a pipe"), BufReader::new(go.stdout.expect("a pipe"))))
    });
    // No mutation would get a checksum right.
    let mut archive = input.to_vec();
    for block in archive.as_chunks_mut::<512>().0.iter_mut().filter(|block| block[155] == b' ') {
        block[148..156].fill(b' ');
        let sum: u32 = block.iter().map(|&byte| u32::from(byte)).sum();
        block[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
    }
    let (mut parser, mut rest, mut ours) = (tar::Parser::default(), &archive[..], String::new());
    while let Some(entry) = parser.next(&mut rest).transpose() {
        let Ok(tar::Entry { name, link, user, group, offset, size, mode, uid, gid, modified, device, pax, .. }) = entry
        else {
            return;
        };
        let texts = [name, link, user, group].into_iter().chain(pax.into_iter().flat_map(<[_; 2]>::from));
        ours.extend(texts.map(|text| hex::encode(text) + " "));
        let time = modified.as_nanosecond();
        let (seconds, fraction) = (time.div_euclid(1_000_000_000), time.rem_euclid(1_000_000_000));
        ours += &format!("{offset} {size} {mode} {uid} {gid} {seconds} {fraction} {} {};", device.0, device.1);
    }
    let Ok(size) = parser.finish() else { return };
    let ((to_go, from_go), mut theirs) = (&mut *GO.lock(), String::new());
    to_go.write_all(&[&(archive.len() as u32).to_le_bytes()[..], &archive].concat()).expect("the reference runs");
    from_go.read_line(&mut theirs).expect("the reference answers");
    assert_eq!(format!("{ours}{size}\n"), theirs);
}

pub fn gzip(input: &[u8]) {
    let build = |piece, threads| {
        let mut builder = Builder::new(2000, threads);
        let _ = input.chunks(piece).try_for_each(|piece| builder.push(Bytes::copy_from_slice(piece)));
        builder.finish().map(|ztoc| (ztoc.digest, ztoc.diff_id))
    };
    assert_eq!(build(usize::MAX, 1), build(1237, 2));
}

/// Reads a zTOC as the agent does. The input is a layer, a marker, and edits to the layer's zTOC, of four bytes each.
/// An input that is no layer is taken as the zTOC itself.
pub fn ztoc(input: &[u8]) {
    let at = input.windows(5).rposition(|marker| marker == b"EDITS");
    let (layer, edits) = at.map_or((input, &[][..]), |at| (&input[..at], &input[at + 5..]));
    let (layer, mut builder) = (Bytes::copy_from_slice(layer), Builder::new(4000, 1));
    let _ = builder.push(layer.clone());
    let (mut encoded, windows) =
        builder.finish().map_or((input.into(), Bytes::new()), |own| (own.pieces.concat(), own.windows));
    for &[low, high, is_from_end, byte] in edits.as_chunks().0 {
        let at = usize::from(u16::from_le_bytes([low, high])) % encoded.len();
        let at = if is_from_end & 1 == 1 { encoded.len() - 1 - at } else { at };
        encoded[at] = byte;
    }
    let outline = StoredZtoc::decode(&encoded.into()).and_then(|ztoc| ztoc.into_outline().ok());
    let Some(ztoc) = StoredZtoc::from_outline(outline.as_deref().unwrap_or(input)) else { return };
    let places = soci::window_places(&windows);
    for (nth, span) in SpanMap::new(&ztoc, 4000).iter().flat_map(SpanMap::spans).enumerate() {
        let part = |all: &Bytes, range: &std::ops::Range<u64>| {
            all.get(range.start as usize..range.end as usize).map(|part| all.slice_ref(part))
        };
        let Some(input) = part(&layer, &span.compressed) else { continue };
        let pieces = span.inflate(&places.get(nth).and_then(|own| part(&windows, own)).unwrap_or_default(), input);
        let size = pieces.map(|piece| piece.map(|piece| piece.len() as u64)).sum::<Result<u64, _>>();
        assert!(size.is_err() || size == Ok(span.uncompressed.end - span.uncompressed.start));
    }
    for tree in [true, false].into_iter().flat_map(|is_lowest| FileTree::new(&ztoc, is_lowest)) {
        for (number, file) in (0..).zip(tree.files()) {
            let _ = (tree.path(number), tree.xattrs(number).count(), file.data(), file.device(), tree.target(file));
            for (name, child) in tree.children(file, 0) {
                assert!(!matches!(name, b"" | b"." | b"..") && !name.contains(&b'/') && !name.contains(&0));
                assert!(child != 0 && tree.find(file, name) == Some(child));
            }
        }
        tree.disk_usage();
    }
}

/// A stored record, its name in a bucket, or a manifest in one.
pub fn record(input: &[u8]) {
    let bytes = Bytes::copy_from_slice(input);
    if let Ok(payload) = envelope::open(bytes.clone()) {
        assert_eq!(envelope::wrap(payload).concat(), input);
    }
    if let Some(key) = str::from_utf8(input).ok().and_then(Key::from_path) {
        assert_eq!(key.to_string().as_bytes(), input);
        assert!(Path::new(&key.to_string()).components().all(|name| matches!(name, Component::Normal(_))));
    }
    let _ = oci::ImageConfig::parse(input);
    if let Some(manifest) = Manifest::new(Digest::of(input), "", bytes) {
        let converted = soci::Converted::new(&manifest, oci::Platform::linux("amd64"), &[]);
        assert_eq!(soci::source_of(&soci::variant(&manifest, &[converted], true)), Some(manifest.digest));
        let _ = manifest.image().map(|image| soci::indexed_layers(&image));
    }
}

pub fn event(input: &[u8]) {
    if let Ok(Some(push)) = PushEvent::parse(&String::from_utf8_lossy(input)) {
        assert!(push.registries.iter().all(|name| EcrHost::recognise(name.as_str()).is_some()));
    }
}
