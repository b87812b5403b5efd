//! Builds a release for this machine with the release script, installs it outside the checkout, and starts an image lazily
//! through it.
#![allow(clippy::unwrap_used)]

use std::{env, fs, path::Path, process::Command};

use rig::{Authority, Cluster, Daemon, Image, Layer, Network, Node, Registry, installed, output};
use serde_json::Value;

const VERSION: &str = env!("CARGO_PKG_VERSION");

fn shell(folder: &Path, script: &str) -> String {
    output(Daemon::command("bash").args(["-ec", script]).current_dir(folder).env("VERSION", VERSION))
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
        mkdir alone/etc alone/proc && echo "hosts: absent [UNAVAIL=return] files" >alone/etc/nsswitch.conf
        cp --parents /etc/ssl/certs/ca-certificates.crt alone/
        echo "{} registry.test" >alone/etc/hosts"#,
        Network::HOST,
    );
    shell(folder, &install);

    let (network, image) = (Network::enter(), Image::new(&[Layer::installed("base")]));
    the_static_binary_needs_no_library(&network, folder, &image);
    the_package_sets_up_one_host(&network, &folder.join(format!("dist/soci-proxy_{VERSION}_amd64.deb")), &image);
}

fn the_static_binary_needs_no_library(network: &Network, folder: &Path, image: &Image) {
    let registry = Registry::start(network);
    registry.push("app", "v1", image);
    let mut serve = Daemon::command("unshare");
    serve.args(["--mount-proc", "--pid", "--fork", "--kill-child", "--root", "alone", "/soci-proxy", "serve"]);
    serve.current_dir(folder).envs([
        ("SOCI_PROXY_LISTEN", &*format!("{}:5000", Network::HOST)),
        ("SOCI_PROXY_UPSTREAM", "origin.test=http://registry.test:5002"),
        ("SOCI_PROXY_CACHE_DIR", "/cache"),
    ]);
    let mut proxy = Daemon::start("the static binary", &mut serve);
    proxy.until("it listens", |proxy| proxy.log().contains("Admin on").then_some(()));
    let (node, name) = (Node::without_background_fetch(network), "proxy.test:5000/origin.test/app:v1");
    node.pull(name);
    assert_eq!((node.run(name, &["python3", "-c", "print(6 * 7)"]).trim(), node.fuse_mounts()), ("42", 1));
}

/// It runs the commands of the README and of docs/deploy.md, on a machine with systemd.
fn the_package_sets_up_one_host(network: &Network, package: &Path, image: &Image) {
    let (authority, name) = (Authority::default(), "origin.test:5002/app:v1");
    let registry = Registry::private(network, &authority, &["host:host-password"], None);
    registry.push("app", "v1", image);
    let (_cluster, [mut host, _]) = Cluster::start(network, &authority);

    host.switch_on();
    fs::copy(package, host.path("/var/lib/package.deb")).unwrap();
    // A test machine's /var/lib starts empty.
    let database = installed("machine/var/lib/dpkg");
    host.run(&format!("cp -a {} /var/lib/ && dpkg --install /var/lib/package.deb", database.display()));
    host.write("/etc/soci-proxy/environment", "PASSWORD=host-password");
    let upstream = format!(
        "[[upstream]]\nname = 'origin.test:5002'\nurl = '{}'\naccess = 'open'\nusername = 'host'\npassword = {{ env = 'PASSWORD' }}",
        registry.url
    );
    host.run(&format!("echo \"{upstream}\" >>/etc/soci-proxy/config.toml"));
    host.run("systemctl enable --now soci-proxy && soci-proxy status");

    host.run("soci-proxy node-config --apply --proxy http://127.0.0.1:5000 --registry origin.test:5002");
    let verdict = host.run(&format!("soci-proxy doctor {name}"));
    assert!(verdict.contains("would start lazily") && !verdict.contains("plain-http"), "{verdict}");
    host.run(&format!("cri-pull /run/containerd/containerd.sock {name} ''"));
    let run = format!("ctr -n k8s.io run --rm --snapshotter soci-proxy {name} demo python3 -c 'print(6 * 7)'");
    assert_eq!((&*host.run(&run), host.fuse_mounts()), ("42", 1));
    let status: Value = host.run("soci-proxy status --json").parse().unwrap();
    assert!(status["days"].as_array().unwrap().iter().any(|day| day["lazy_starts"] == 1), "{status}");
    rig::within(1, "the node is healthy", || host.run("soci-proxy nodes").contains(" ok ").then_some(()));

    // The package takes its agent out of containerd's config before its program goes.
    host.run("dpkg --remove soci-proxy");
    assert_eq!(host.run(&run.replace("soci-proxy", "overlayfs")), "42");
    assert_eq!(host.run("systemctl is-active soci-proxy || true"), "inactive");
    let kept = ["/usr/bin/soci-proxy", "/etc/soci-proxy/config.toml", "/var/cache/soci-proxy"];
    assert_eq!(kept.map(|path| host.path(path).exists()), [false, true, true]);
}
