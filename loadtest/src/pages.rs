//! Works out the least that a start could download: the pages that it reads, compressed.

use std::{
    collections::HashMap,
    io::{Read, Write},
};

use flate2::bufread::MultiGzDecoder;
use serde_json::Value;

use crate::workload::Workload;

/// Returns the size of the pages that agents have reported, as zstd, and that of the packs of weights, which are left out of
/// the comparison. `inspected` is the image in `inspect --json`.
pub fn compressed_pages(workload: &Workload, inspected: &Value) -> (f64, f64) {
    let (mut packed, mut aside) = (zstd::Encoder::new(Vec::new(), 3).expect("a level"), 0.0);
    for (layer, report) in workload.image.layers.iter().zip(inspected["layers"].as_array().expect("layers")) {
        let files = report["profile"]["pages"].as_array().into_iter().flatten();
        let files =
            HashMap::<_, _>::from_iter(files.map(|file| (file["path"].as_str().expect("a path"), &file["parts"])));
        let is_weights =
            report["profile"]["files"][0]["path"].as_str().is_some_and(|path| path.ends_with(".safetensors"));
        if is_weights || files.is_empty() {
            aside += report["profile"]["pack"].as_f64().unwrap_or_default();
            continue;
        }
        let mut archive = tar::Archive::new(MultiGzDecoder::new(&layer.bytes[..]));
        for mut entry in archive.entries().expect("an archive").map(|entry| entry.expect("an entry")) {
            let Some(parts) = files.get(String::from_utf8_lossy(&entry.path_bytes()).trim_start_matches("./")) else {
                continue;
            };
            let mut content = Vec::new();
            entry.read_to_end(&mut content).expect("a whole file");
            for (start, end) in serde_json::from_value::<Vec<(usize, usize)>>((*parts).clone()).expect("pairs") {
                packed.write_all(&content[start..end]).expect("memory takes any write");
            }
        }
    }
    let packed = packed.finish().expect("memory takes any write").len();
    assert!(packed > 1000, "the agent has reported no pages");
    (packed as f64, aside)
}
