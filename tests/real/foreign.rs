//! On a real node, no image changes the files of another, whatever index it brings or whichever tag it takes over.

use std::{fs, process::Command};

use rig::{Archive, Header, Image, Layer, Manifest, Network, Node, Origin, Proxy, digest, installed, output, ztoc_of};
use serde_json::json;

use crate::BINARY;

const TRUST: &str = "[[rule]]\nrepositories = ['*/trusted']\ntrust_indexes = true";

struct Site {
    node: Node,
    _proxy: Proxy,
    origin: Origin,
    _network: Network,
}

impl Site {
    fn new() -> Self {
        let (network, origin) = (Network::enter(), Origin::at(&format!("{}:5002", Network::HOST)));
        origin.behave(|origin| origin.referrers_api = true);
        let launch = origin.launch(BINARY, &["--listen", &format!("{}:5000", Network::HOST)]);
        Self {
            _proxy: launch.config(TRUST).start(),
            node: Node::without_background_fetch(&network),
            origin,
            _network: network,
        }
    }

    /// Pushes and pulls the image. Returns where the node shows its files, unless the pull fails.
    fn pull(&self, repository: &str, image: &Image) -> Option<String> {
        self.origin.push(repository, "v1", image);
        self.mount(repository, &image.manifest)
    }

    fn mount(&self, repository: &str, manifest: &Manifest) -> Option<String> {
        let (name, target) =
            (format!("proxy.test:5000/origin.test/{repository}:v1"), format!("/run/{}", &manifest.digest[7..]));
        self.node.pull_command(&name).output().unwrap().status.success().then(|| {
            fs::create_dir(self.node.path(&target)).unwrap();
            output(self.node.ctr("images mount --rw").args([&name, &target]));
            self.node.path(&target)
        })
    }
}

fn large(archive: Archive, seed: u64) -> Layer {
    Layer::gzip(&archive.file("padding", rig::noise(seed, 2 << 20)).end())
}

#[test]
fn an_image_cannot_plant_its_files_in_another() {
    let site = Site::new();
    let ways = ["v1", "v2", "Config", "label", "twice", "trusted"];
    for (seed, way) in (0..).zip(ways) {
        let [victim, planted] = ["victim", "planted"].map(|text| large(Archive::default().file("who", text), seed));
        let liar = Image::new(&[Layer { diff_id: victim.diff_id.clone(), ..planted.clone() }]);
        let repository = way.to_lowercase();
        let index =
            |subject| site.origin.push_index(&repository, subject, &[(&planted, ztoc_of(BINARY, &planted, "4MiB"))]);
        let liar = match way {
            "v2" => liar.naming(&index(None)),
            "label" => {
                let label = json!({ "containerd.io/snapshot/remote/soci.index.digest": index(None).digest });
                liar.edited(|own| own["layers"][0]["annotations"] = label)
            }
            "Config" => {
                let honest = Image::new(std::slice::from_ref(&planted));
                site.origin.push(&repository, "honest", &honest);
                let both = format!(
                    r#"{},"Config":{}}}"#,
                    honest.manifest.json().to_string().trim_end_matches('}'),
                    liar.manifest.json()["config"]
                );
                Image { manifest: Manifest::from_bytes(both.into()), ..liar }
            }
            "twice" => {
                let small = Layer::gzip(&Archive::default().file("who", "planted").end());
                Image::new(&[Layer { diff_id: victim.diff_id.clone(), ..small.clone() }, small, planted.clone()])
            }
            _ => {
                index(Some(&liar));
                liar.clone()
            }
        };
        let is_pulled = site.pull(&repository, &liar).is_some();
        let files = site.pull("victim", &Image::new(&[victim])).unwrap();
        // The trusted repository shows that the trick works on this node.
        let expected = if way == "trusted" { (true, "planted") } else { (false, "victim") };
        assert_eq!((is_pulled, &*fs::read_to_string(format!("{files}/who")).unwrap()), expected, "{way}");
    }
}

#[test]
fn an_image_from_socis_own_converter_is_lazy() {
    let (site, folder) = (Site::new(), rig::scratch());
    let image = Image::new(&[Layer::installed("base")]);
    let list = Manifest::list(rig::media_type::INDEX, &[("amd64", &image)]);
    let blobs = folder.path().join("blobs/sha256");
    fs::create_dir_all(&blobs).unwrap();
    let manifests = [&image.manifest, &list].map(|own| (own.digest.clone(), own.bytes.clone()));
    image.blobs().chain(manifests).for_each(|(digest, bytes)| fs::write(blobs.join(&digest[7..]), bytes).unwrap());
    let mut convert = Command::new(installed("bin/reference"));
    let printed =
        output(convert.env("TZ", "Asia/Tokyo").arg("convert").arg(folder.path()).arg(list.descriptor().to_string()));
    for bytes in rig::files(&blobs).into_iter().map(|path| bytes::Bytes::from(fs::read(path).unwrap())) {
        site.origin.push_blob("app", &bytes);
        if serde_json::from_slice::<serde_json::Value>(&bytes).is_ok_and(|own| own["schemaVersion"] == 2) {
            let reference = if printed.trim().ends_with(&digest(&bytes)) { "v1".into() } else { digest(&bytes) };
            site.origin.push_manifest("app", &reference, &Manifest::from_bytes(bytes));
        }
    }
    let files = site.mount("app", &list).unwrap();
    assert!(fs::read_to_string(format!("{files}/etc/debian_version")).unwrap().starts_with("12"));
    assert_eq!(site.node.fuse_mounts(), 1);
}

#[test]
fn a_tag_that_moves_to_other_lower_layers_shows_their_folders() {
    use std::os::unix::fs::MetadataExt;

    let site = Site::new();
    let top = large(Archive::default().file("data/a", "a"), 1);
    for (mode, owner) in [(0o777, 0), (0o700, 1000), (0o755, 0)] {
        let base = large(Archive::default().empty(Header::new("data/", b'5').mode(mode).owner(owner, owner)), 2);
        let data = fs::metadata(site.pull("app", &Image::new(&[base, top.clone()])).unwrap() + "/data").unwrap();
        assert_eq!((data.mode() & 0o7777, data.uid()), (mode, owner));
    }
    assert_eq!(site.node.fuse_mounts(), 4, "every base is lazy, and so is the top layer on the first");
}

#[test]
fn the_whiteouts_of_a_lowest_zstd_layer_leave_no_name_behind() {
    let site = Site::new();
    for (seed, name, names, lazy) in [(1, "a/.wh.b", 0, 0), (2, "a/b", 1, 1)] {
        let lowest = large(Archive::default().folder("a/").file(name, ""), seed).as_zstd();
        let files = site.pull("app", &Image::new(&[lowest, large(Archive::default(), seed)])).unwrap();
        assert_eq!((fs::read_dir(files + "/a").unwrap().count(), site.node.fuse_mounts()), (names, lazy));
    }
}
