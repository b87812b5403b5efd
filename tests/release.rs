//! Builds a release for this machine with the release script, installs it outside the checkout, and starts an image lazily
//! through it.
#![allow(clippy::unwrap_used)]

use std::{env, fs, path::Path, process::Command};

use rig::{Daemon, Image, Layer, Network, Node, Registry, installed, output};
use serde_json::Value;

const VERSION: &str = env!("CARGO_PKG_VERSION");

fn shell(folder: &Path, script: &str) -> String {
    output(
        Daemon::command("unshare").args(["--mount", "bash", "-ec", script]).current_dir(folder).env("VERSION", VERSION),
    )
}

/// It is built without optimisation, on an empty base image, and with the tests' own snapshotter.
fn build(folder: &Path) {
    let snapshotter = folder.join("snapshotter/out");
    fs::create_dir_all(&snapshotter).unwrap();
    fs::copy(installed("bin/soci-snapshotter-grpc"), snapshotter.join("soci-snapshotter-grpc")).unwrap();
    let mut release = Command::new("unshare");
    release
        .arg("--mount")
        .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("deploy/release.sh"))
        .arg(folder.join("dist"));
    release.args(["--pull-never", "--isolation", "chroot", "--build-arg", "BASE=scratch", "--build-context"]);
    release.arg(format!("snapshotter={}/snapshotter", folder.display()));
    // Cargo sets these for a test. Build scripts that watch them would run again.
    for (name, _) in
        env::vars().filter(|(name, _)| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
    {
        release.env_remove(name);
    }
    let path = format!("{}:{}", env::var("PATH").unwrap(), installed("bin").display());
    output(release.envs([
        ("PATH", &*path),
        ("PROFILE", "test"),
        ("ARCHITECTURES", "amd64"),
        ("CARGO_NET_OFFLINE", "true"),
    ]));
}

#[test]
fn the_static_binary_and_the_debian_package_start_an_image_lazily() {
    let scratch = rig::scratch();
    let folder = scratch.path();
    build(folder);
    assert_eq!(shell(&folder.join("dist"), "sha256sum --check SHA256SUMS").lines().count(), 6);
    let sbom = fs::read(folder.join(format!("dist/soci-proxy-{VERSION}-linux-amd64.cdx.json"))).unwrap();
    let sbom: Value = serde_json::from_slice(&sbom).unwrap();
    let has = |name| sbom["components"].as_array().unwrap().iter().any(|own| own["name"] == name);
    assert_eq!(["tokio", "glibc", "proptest"].map(has), [true, true, false]);
    let install = format!(
        r#"mkdir alone rpm && tar xf dist/*-amd64.tar.gz -C alone
        rpm --root "$PWD/rpm" --install --nodeps --noscripts dist/*.x86_64.rpm && cmp alone/soci-proxy rpm/usr/bin/soci-proxy
        skopeo inspect --config oci-archive:dist/soci-proxy-$VERSION-image.tar | grep -q /usr/local/bin/soci-proxy
        tar tf dist/soci-proxy-$VERSION.tgz soci-proxy/monitoring/alerts.yaml
        cp -a {} debian && cp dist/*.deb debian/package.deb
        chroot debian dpkg --install package.deb
        chroot debian systemctl enable soci-proxy
        mkdir alone/etc && echo "hosts: absent [UNAVAIL=return] files" >alone/etc/nsswitch.conf
        cp --parents /etc/ssl/certs/ca-certificates.crt alone/
        for root in alone debian; do echo "{} registry.test" >$root/etc/hosts; done"#,
        installed("machine").display(),
        Network::HOST,
    );
    shell(folder, &install);

    let network = Network::enter();
    let (registry, image) = (Registry::start(&network), Image::new(&[Layer::installed("base")]));
    registry.push("app", "v1", &image);
    let unit = fs::read_to_string(folder.join("debian/usr/lib/systemd/system/soci-proxy.service")).unwrap();
    let [user, command] =
        ["User=", "ExecStart="].map(|key| unit.lines().find_map(|line| line.strip_prefix(key)).unwrap());
    // The first root has no C library. The shell stays, because a process that changes its user no longer dies with its parent.
    for (root, user, command) in [("alone", "0", "/soci-proxy serve"), ("debian", user, command)] {
        let enter = format!(
            "mkdir -p {root}/proc; mount -t proc proc {root}/proc; install -d -m 777 {root}/cache; chroot --userspec {user} {root} {command}; exit"
        );
        let mut serve = Daemon::command("unshare");
        serve.args(["--mount", "--pid", "--fork", "--kill-child", "bash", "-ec", &enter]).current_dir(folder);
        let (listen, upstream) = (format!("{}:5000", Network::HOST), "origin.test=http://registry.test:5002");
        serve.envs([
            ("SOCI_PROXY_LISTEN", &*listen),
            ("SOCI_PROXY_UPSTREAM", upstream),
            ("SOCI_PROXY_CACHE_DIR", "/cache"),
        ]);
        let mut proxy = Daemon::start("the installed proxy", &mut serve);
        proxy.until("it listens", |proxy| proxy.log().contains("Admin on").then_some(()));
        let (node, name) = (Node::without_background_fetch(&network), "proxy.test:5000/origin.test/app:v1");
        node.pull(name);
        assert_eq!((node.run(name, &["python3", "-c", "print(6 * 7)"]).trim(), node.fuse_mounts()), ("42", 1));
        drop(proxy);
        rig::eventually("it has ended", || std::net::TcpStream::connect(&listen).err());
    }
    shell(
        folder,
        "chroot debian dpkg --remove soci-proxy; test ! -e debian/usr/bin/soci-proxy; test -e debian/etc/soci-proxy/config.toml",
    );
}
