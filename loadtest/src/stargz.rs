//! Converts an image for eStargz, with the files that its start reads put first.

use std::fs;

use rig::{Daemon, Image, Layer, Manifest, installed, media_type, output};
use serde_json::{Value, json};

use crate::{bench::Bench, workload::Workload};

/// With larger files first too, a start would move over half of the image.
const LARGEST_FIRST: u64 = 16_000_000;

/// Pushes the converted image to the origin, and returns its repository. `inspected` is the image in `inspect --json`.
pub fn push_converted(bench: &Bench, workload: &Workload, inspected: &Value) -> String {
    let reports = inspected["layers"].as_array().expect("layers");
    let (layers, annotations): (Vec<_>, Vec<_>) =
        workload.image.layers.iter().zip(reports).map(|(layer, report)| convert(layer, report)).unzip();
    let (mut image, repository) = (Image::new(&layers), format!("{}-stargz", workload.repository));
    let mut manifest = image.manifest.json();
    annotations.into_iter().enumerate().for_each(|(nth, own)| manifest["layers"][nth]["annotations"] = own);
    image.manifest = Manifest::new(&manifest);
    bench.origin.push(&repository, "v1", &image);
    repository
}

/// Returns the new layer and its annotations. Both are kept in the user's cache folder.
fn convert(layer: &Layer, report: &Value) -> (Layer, Value) {
    let [blob, told] =
        ["zst", "json"].map(|ending| installed("layers").join(format!("stargz-{}.{ending}", &layer.digest[7..])));
    if !told.exists() {
        let read = report["profile"]["pages"].as_array().into_iter().flatten();
        let first = read.filter(|file| file["size"].as_u64() < Some(LARGEST_FIRST)).map(|file| &file["path"]);
        let folder = rig::scratch();
        let [source, list] = ["layer", "first"].map(|name| folder.path().join(name));
        fs::write(&source, &layer.bytes).expect("a scratch file");
        fs::write(&list, json!(Vec::from_iter(first)).to_string()).expect("a scratch file");
        let printed = output(Daemon::command(installed("bin/stargz-convert")).args([&source, &list, &blob]));
        fs::write(&told, printed).expect("the cache folder");
    }
    let [bytes, told] = [blob, told].map(|path| fs::read(path).expect("a converted layer"));
    let mut told: Value = serde_json::from_slice(&told).expect("JSON");
    let diff_id = told["diff_id"].as_str().expect("a digest").into();
    (
        Layer { media_type: media_type::ZSTD, digest: rig::digest(&bytes), diff_id, bytes: bytes.into() },
        told["annotations"].take(),
    )
}
