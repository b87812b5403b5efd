//! How the stored fixtures are written, and what must be served from them.
//!
//! A fixture is the cache folder and the bucket that one release left. To add one, run
//! `NEW_FIXTURE=$PWD/tests/fixtures/<release> FIXTURE_WRITER=<its binary> cargo test released_fixture`. Never change
//! those that exist.

use std::{
    collections::BTreeMap,
    env, fs,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use serde_json::{Value, json};

use crate::{Image, Launch, Layer, Lazy, Origin, Proxy, digest, digest_of, eventually, media_type, output};

/// The digests of the v1 index and of the variant of `app:v1`. Users have pinned and signed such digests.
const GOLDEN: [&str; 2] = [
    "sha256:3ad82ced53bdad7cdd87e8fd1567ec7d4a7f87d0b143f3c4064bd98c2f1b285a",
    "sha256:601e5c71698b22849f3e597ec73e39841b479f05cfee56b478f97f43896d9687",
];

pub struct Fixtures {
    folder: PathBuf,
    /// `app:v1` has a gzip layer, and is only warmed.
    app: Image,
    /// `used:v1` has a zstd layer, and is started. The first release's fixture lacks it.
    used: Image,
}

impl Fixtures {
    /// The layers are files, since another compressor would give other bytes.
    pub fn open() -> Self {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures");
        let [gzip, zstd] =
            ["layer.tar.gz", "layer.tar.zst"].map(|name| Bytes::from(fs::read(folder.join(name)).expect("a layer")));
        let image = |media_type, bytes: &Bytes, diff_id| {
            Image::new(&[Layer { media_type, digest: digest(bytes), diff_id, bytes: bytes.clone() }])
        };
        let app = image(media_type::GZIP, &gzip, digest_of(flate2::bufread::MultiGzDecoder::new(&gzip[..])));
        let used = image(media_type::ZSTD, &zstd, digest_of(zstd::Decoder::new(&zstd[..]).expect("a decoder")));
        Self { folder, app, used }
    }

    pub fn releases(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(&self.folder).expect("the fixtures").flatten().map(|entry| entry.path());
        let releases = Vec::from_iter(entries.filter(|path| path.is_dir()));
        assert!(releases.len() >= 2, "{releases:?}");
        releases
    }

    pub fn launch(binary: &str, origin: &Origin) -> Launch {
        let upstream = format!("origin.test={}", origin.url());
        let arguments = ["--upstream", &upstream, "--min-layer-size", "0", "--span-size", "1MiB"];
        Launch::new(binary, &arguments)
            .config("stale_ttl = '36000d'\nretention = '36000d'\n[[rule]]\nrepositories = ['*/used']\nlazy_zstd = true")
    }

    /// Returns the binary that is to write: a release's if a fixture is being added, and otherwise `own`.
    pub fn writer(own: &str) -> String {
        env::var("FIXTURE_WRITER").unwrap_or(own.into())
    }

    /// Uses both images, and stops the proxy. Returns what it has told its clients about `used:v1`.
    pub fn write(&self, origin: &Origin, proxy: &mut Proxy) -> Value {
        origin.push("used", "v1", &self.used);
        let node = Lazy::new(proxy, "used", None);
        let plain = node.index(&self.used);
        let layout =
            fs::read(&crate::files(&proxy.cache_dir().join("records/origin.test/layouts"))[0]).expect("a layout");
        let list = layout.windows(2).position(|own| own == b"[[").expect("a list");
        let spans: Vec<[usize; 2]> = serde_json::from_slice(&layout[list..]).expect("the spans");
        let mount = node.mount_blob(&self.used.layers[0].digest);
        [0..2, 0..spans[0][0], spans[5][0]..spans[6][0], spans[2][0]..spans[3][0]]
            .into_iter()
            .for_each(|range| drop(mount.read(range)));
        eventually("the start is over and learnt", || {
            let image = report(proxy);
            (image["timeline"]["latest"][0]["is_over"] == true && image["layers"][0]["profile"]["hot"][1].is_object())
                .then_some(())
        });
        let learnt = eventually("it has a prefetch", || Some(node.index(&self.used)).filter(|index| *index != plain));

        let variant = proxy.get("/v2/used/manifests/v1-soci").expect(200);
        let mut announced = BTreeMap::new();
        for root in [plain, learnt, digest(&variant.body).into()] {
            fetch_all(proxy, "manifests", &root, &mut announced);
        }
        let told = json!({ "announced": announced, "mount": mount.url, "remembered": remembered(proxy) });
        origin.push("app", "v1", &self.app);
        output(proxy.command("warm").arg("origin.test/app:v1"));
        self.assert_serves(proxy, Some(&told));
        proxy.stop();
        told
    }

    /// If a fixture is being added, this saves one half of it, which is the `folder` or the `bucket`.
    pub fn save(half: &str, told: &Value, files: impl IntoIterator<Item = (PathBuf, Vec<u8>)>) {
        let Some(release) = env::var_os("NEW_FIXTURE").map(PathBuf::from) else { return };
        for (name, bytes) in files {
            let path = release.join(half).join(name);
            fs::create_dir_all(path.parent().expect("a folder")).and_then(|()| fs::write(path, bytes)).expect("a file");
        }
        fs::write(release.join(half).with_extension("json"), format!("{told:#}\n")).expect("a file");
    }

    /// Checks a proxy that was given the files of `half`, which is a release's folder or bucket.
    pub fn assert_opens(&self, proxy: &Proxy, half: &Path) {
        let told = (!half.parent().is_some_and(|release| release.ends_with("0.1.0")))
            .then(|| serde_json::from_slice(&fs::read(half.with_extension("json")).expect("a file")).expect("JSON"));
        self.assert_serves(proxy, told.as_ref());
    }

    fn assert_serves(&self, proxy: &Proxy, told: Option<&Value>) {
        assert_eq!(proxy.get("/v2/app/manifests/v1").expect(200).body, self.app.manifest.bytes);
        let listed = proxy.soci_indexes("app", &self.app.manifest.digest);
        let variant = digest(&proxy.get("/v2/app/manifests/v1-soci").expect(200).body);
        assert_eq!([listed[0]["digest"].as_str().unwrap_or_default(), &variant], GOLDEN);
        let index = fetch(proxy, "app/manifests", GOLDEN[0]).json();
        let parts = [&index["layers"][0], &index["config"]].map(|part| text(&part["digest"]).to_owned());
        let blobs = parts.into_iter().chain(self.app.blobs().map(|(digest, _)| digest));
        blobs.for_each(|blob| drop(fetch(proxy, "app/blobs", &blob)));

        let Some(told) = told else { return };
        assert_eq!(remembered(proxy), told["remembered"]);
        for (digest, kind) in told["announced"].as_object().expect("a map") {
            fetch(proxy, &format!("used/{}", text(kind)), digest);
        }
        let (node, copy) = (Lazy::new(proxy, "used", None), &told["remembered"]["copy"]);
        let read = node.mounted_at(text(&told["mount"])).read(0..copy["size"].as_u64().expect("a size") as usize);
        assert_eq!((&*digest(&read), proxy.metric("soci_proxy_copies_made_again_total")), (text(&copy["digest"]), 0.0));
        assert_eq!(node.prefetch(&self.used), [2, 5]);
    }
}

fn text(value: &Value) -> &str {
    value.as_str().expect("a string")
}

fn fetch(proxy: &Proxy, folder: &str, wanted: &str) -> crate::Answer {
    let answer = proxy.get(&format!("/v2/{folder}/{wanted}")).expect(200);
    assert_eq!(digest(&answer.body), wanted);
    answer
}

/// Fetches a manifest or a blob of `used`, and all that it names. It notes the kind of each by its digest.
fn fetch_all(proxy: &Proxy, kind: &'static str, digest: &Value, found: &mut BTreeMap<String, &'static str>) {
    let answer = fetch(proxy, &format!("used/{kind}"), text(digest));
    found.insert(text(digest).into(), kind);
    let manifest = if kind == "manifests" { answer.json() } else { return };
    let entries = |name| manifest[name].as_array().into_iter().flatten();
    entries("manifests").for_each(|entry| fetch_all(proxy, "manifests", &entry["digest"], found));
    let blobs = entries("layers").chain(manifest.get("config"));
    blobs.for_each(|entry| fetch_all(proxy, "blobs", &entry["digest"], found));
}

fn report(proxy: &Proxy) -> Value {
    proxy.admin.get("/api/v1/image?name=origin.test/used:v1").expect(200).json()["images"][0].take()
}

/// Returns the profile, the first start and the gzip copy of `used:v1`, as operators see them.
fn remembered(proxy: &Proxy) -> Value {
    let image = report(proxy);
    let (layer, start) = (&image["layers"][0], image["timeline"]["latest"].as_array().and_then(|all| all.last()));
    let (copy, start) = (&layer["gzip_copy"], start.expect("a start"));
    json!({
        "hot": layer["profile"]["hot"],
        "start": { "began_at": start["began_at"], "sent_bytes": start["sent_bytes"], "outcome": start["outcome"] },
        "copy": { "digest": copy["digest"], "size": copy["size"] },
    })
}
