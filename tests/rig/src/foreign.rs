//! Images that bring a SOCI index of their own, honest or not.

use std::{fs, process::Command};

use bytes::Bytes;
use serde_json::{Value, json};

use crate::{Image, Layer, Manifest, Origin, digest, media_type, output};

/// The zTOC that the proxy's `ztoc` command makes of a layer, which is the one that SOCI's own builder makes.
pub fn ztoc_of(binary: &str, layer: &Layer, span_size: &str) -> Bytes {
    let folder = crate::scratch();
    fs::write(folder.path().join("layer"), &layer.bytes).expect("a scratch file");
    output(Command::new(binary).current_dir(&folder).args(["ztoc", "layer", "-o", "ztoc", "--span-size", span_size]));
    fs::read(folder.path().join("ztoc")).expect("the zTOC").into()
}

impl Image {
    /// The same image, with a changed manifest.
    pub fn edited(&self, change: impl FnOnce(&mut Value)) -> Self {
        let mut manifest = self.manifest.json();
        change(&mut manifest);
        Self { manifest: Manifest::new(&manifest), ..self.clone() }
    }

    /// The same image, as a v2 image of this index.
    pub fn naming(&self, index: &Manifest) -> Self {
        self.edited(|manifest| manifest["annotations"] = json!({ "com.amazon.soci.index-digest": index.digest }))
    }
}

impl Origin {
    /// Pushes an index with these zTOCs, in the bytes that Go writes. It is a v1 index if it has a `subject`.
    pub fn push_index(&self, repository: &str, subject: Option<&Image>, ztocs: &[(&Layer, Bytes)]) -> Manifest {
        let descriptor = |kind: &str, bytes: &Bytes| {
            format!(r#""mediaType":"{kind}","digest":"{}","size":{}"#, digest(bytes), bytes.len())
        };
        let blob = |kind: &str, bytes: &Bytes| {
            self.push_blob(repository, bytes);
            descriptor(kind, bytes)
        };
        let entries = ztocs.iter().map(|(layer, ztoc)| {
            let annotations = json!({ "com.amazon.soci.image-layer-digest": layer.digest });
            format!(r#"{{{},"annotations":{annotations}}}"#, blob("application/octet-stream", ztoc))
        });
        let kind = media_type::SOCI_INDEX.replace("v1", if subject.is_some() { "v1" } else { "v2" });
        let subject = subject.map(|image| descriptor(&image.manifest.media_type, &image.manifest.bytes));
        let index = format!(
            r#"{{"schemaVersion":2,"mediaType":"{}","config":{{{}}},"layers":[{}]{}}}"#,
            media_type::MANIFEST,
            blob(&kind, &"{}".into()),
            Vec::from_iter(entries).join(","),
            subject.map(|subject| format!(r#","subject":{{{subject}}}"#)).unwrap_or_default(),
        );
        let index = Manifest::from_bytes(index.into());
        self.push_manifest(repository, &index.digest, &index);
        index
    }
}
