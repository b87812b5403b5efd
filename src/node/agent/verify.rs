//! Compares what was served of a lazy layer with the files that containerd has verified and unpacked.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
};

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, openat, readlinkat, statat};
use tracing::error;

use super::{
    fuse::type_of,
    layer::{Layer, WRONG, open_beneath},
    metrics::AGENT_METRICS,
    pack::PackStore,
    spans::SpanStore,
};
use crate::soci::{FileTree, tar::Kind};

const STEP: u64 = 256 << 10;

/// Reports a difference, and then deletes the layer's spans. This blocks.
pub fn verify(layer: &Layer, files: &File) {
    // A layer whose zTOC cannot be read has served nothing since the agent started.
    if let (Ok(tree), Some(spans)) = (layer.tree(), layer.spans()) {
        let stored = spans.stored();
        // A folder comes before its files, so no path leads through anything that has not been found to be a folder.
        let differs =
            |file| compare(tree, file, files, (&spans, &stored)).unwrap_or(Some("it cannot be found or read"));
        let in_spans = (0..tree.files().len() as u32).find_map(|file| Some((file, differs(file)?)));
        if let Some((file, how)) = in_spans.or_else(|| wrong_frame(tree, &*layer.pack()?, files)) {
            report(
                layer,
                &format!("{:?} was not as in the verified layer: {how}", String::from_utf8_lossy(&tree.path(file))),
            );
        }
    }
    layer.drop_spans();
}

/// Says in the log, the metrics and the node's health that containers may have been given wrong files.
pub fn report(layer: &Layer, fault: &str) {
    let (image, digest) = (&layer.source.image, layer.source.blob.digest);
    error!(image, layer = %digest, "containers that started lazily may have read wrong files: {fault}");
    AGENT_METRICS.layers.with_label_values(&["wrong"]).inc();
    let _ = fs::write(layer.folder.join(WRONG), format!("In the layer {digest} of {image}, {fault}."));
}

/// Makes each frame that was served again from the verified files, and returns the first file of one that then has another hash.
fn wrong_frame(tree: &FileTree, pack: &PackStore, root: &File) -> Option<(u32, &'static str)> {
    let is_right = |frame: usize| {
        let mut content = Vec::new();
        for &file in pack.map.files_in(frame) {
            let (real, data) = (open_beneath(root, &tree.path(file))?, tree.files()[file as usize].data());
            for run in pack.map.piece(frame, &data) {
                let length = content.len();
                content.resize(length + (run.end - run.start) as usize, 0);
                real.read_exact_at(&mut content[length..], run.start - data.start)?;
            }
        }
        io::Result::Ok(pack.map.frame(frame).matches(&content))
    };
    let wrong =
        (0..pack.map.pack.frames.len()).find(|&frame| pack.was_opened(frame) && !is_right(frame).unwrap_or(false))?;
    Some((*pack.map.files_in(wrong).first()?, "it, or a file beside it in the start pack, has other bytes"))
}

fn compare(
    tree: &FileTree,
    number: u32,
    root: &File,
    (spans, stored): (&SpanStore, &[std::ops::Range<u64>]),
) -> io::Result<Option<&'static str>> {
    let (file, path) = (&tree.files()[number as usize], if number == 0 { b".".into() } else { tree.path(number) });
    let real = statat(root, &path[..], AtFlags::SYMLINK_NOFOLLOW)?;
    let count = || {
        let folder = openat(root, &path[..], OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
        io::Result::Ok(Dir::new(folder)?.count() - 2)
    };
    let attributes = (real.st_mode as u16 & 0o7777, real.st_uid, real.st_gid, real.st_size as u64);
    let fault = match file.kind {
        kind if FileType::from_raw_mode(real.st_mode) != type_of(kind) => Some("it is of another kind"),
        Kind::Folder if count()? != tree.children(file, 0).count() => Some("it holds other names"),
        Kind::Symlink if readlinkat(root, &path[..], Vec::new())?.as_bytes() != tree.target(file) => {
            Some("it has another target")
        }
        Kind::File if attributes != (file.permissions, file.uid, file.gid, file.size) => {
            Some("it has another size, owner or mode")
        }
        _ => None,
    };
    let (data, mut opened) = (file.data(), None);
    let overlapping =
        stored[stored.partition_point(|span| span.end <= data.start)..].iter().take_while(|span| span.start < data.end);
    for span in overlapping.filter(|_| fault.is_none()) {
        let (real, end) = (opened.take().map_or_else(|| open_beneath(root, &path), Ok)?, span.end.min(data.end));
        for at in (span.start.max(data.start)..end).step_by(STEP as usize) {
            let [mut served, mut verified] = [(); 2].map(|()| vec![0; (end - at).min(STEP) as usize]);
            spans
                .archive
                .read_exact_at(&mut served, at)
                .and_then(|()| real.read_exact_at(&mut verified, at - data.start))?;
            if served != verified {
                return Ok(Some("it has other bytes"));
            }
        }
        opened = Some(real);
    }
    Ok(fault)
}
