//! Each access mode, over TLS, in front of Debian's registry with a password and TLS of its own.

use std::{fs, path::Path, process::Command, thread, time::Duration};

use rig::{Authority, Client, Daemon, Image, Launch, Layer, Network, Node, Proxy, Registry, installed, noise};

use crate::BINARY;

const POD: &str = "pod:pod-password";
const NAME: &str = "origin.test/team/app:v1";
const IMAGE: &str = "proxy.test:5000/origin.test/team/app:v1";
const OWN_LOGIN: &str = "username = 'proxy'\npassword = 'proxy-password'";
const WEIGHTS: usize = 60 << 20;

struct Site {
    proxy: Proxy,
    registry: Registry,
    image: Image,
    authority: Authority,
    network: Network,
}

/// `rest` follows the upstream's entry in the config.
fn site(arguments: &[&str], rest: &str) -> Site {
    let (network, authority) = (Network::enter(), Authority::default());
    let (own, client) = (authority.issue(&["proxy.test", Network::HOST]), authority.issue(&["upstream-client"]));
    let registry = Registry::private(&network, &authority, &[POD, "proxy:proxy-password"], Some(&client));
    let image = Image::new(&[Layer::installed("base"), Layer::seeded(1, WEIGHTS)]);
    registry.push("team/app", "v1", &image);
    let config = format!(
        "tls_cert = '{}'\ntls_key = '{}'\n[[upstream]]\nname = 'origin.test'\nurl = '{}'\nca_cert = '{}'\n\
         client_cert = '{}'\nclient_key = '{}'\n{rest}",
        own.cert,
        own.key,
        registry.url,
        authority.path(),
        client.cert,
        client.key,
    );
    let listen = format!("{}:5000", Network::HOST);
    let proxy = Launch::new(BINARY, &[&["--listen", &listen], arguments].concat()).config(&config).start();
    Site { proxy, registry, image, authority, network }
}

impl Site {
    /// Whether skopeo, crane and a node each get the image. What they get is checked.
    fn pulls(&self, login: &str) -> [bool; 3] {
        let (folder, name) = (rig::scratch(), format!("{}/{NAME}", self.proxy.address));
        let (user, password) = login.split_once(':').unwrap_or_default();
        let auth = serde_json::json!({ "auths": { &self.proxy.address: { "auth": base64(login), "username": user, "password": password } } });
        fs::write(folder.path().join("config.json"), if login.is_empty() { "{}".into() } else { auth.to_string() })
            .unwrap();
        let copies = |program: &Path, arguments: &[&str], into: &str| {
            let mut command: Command = Daemon::command(program);
            command
                .current_dir(&folder)
                .args(arguments)
                .envs(["HOME", "DOCKER_CONFIG"].map(|name| (name, folder.path())));
            let copied = command.env("SSL_CERT_FILE", self.authority.path()).output().unwrap().status.success();
            let holds = |(digest, bytes): (String, _)| {
                fs::read(folder.path().join(into).join("blobs").join(digest.replace(':', "/")))
                    .is_ok_and(|own| own == bytes)
            };
            assert_eq!(self.image.blobs().all(holds), copied);
            copied
        };
        let skopeo = copies(
            "skopeo".as_ref(),
            &["copy", "--insecure-policy", &format!("docker://{name}"), "oci:skopeo"],
            "skopeo",
        );
        let crane = copies(&installed("bin/crane"), &["pull", "--format", "oci", &name, "crane"], "crane");
        let node = Node::secure(&self.network, &self.authority);
        let pulled = node.cri_pull_command(IMAGE, login).output().unwrap().status.success();
        if pulled {
            self.assert_lazy(&node);
        }
        [skopeo, crane, pulled]
    }

    fn assert_lazy(&self, node: &Node) {
        assert_eq!((node.run(IMAGE, &["echo", "ran"]).trim(), node.fuse_mounts()), ("ran", 2));
        assert!(node.bytes_received() < self.image.size() / 3);
    }
}

fn base64(text: &str) -> String {
    use base64::Engine;
    base64::prelude::BASE64_STANDARD.encode(text)
}

#[test]
fn open_mode_lends_the_proxys_login_and_starts_a_cached_tag_with_the_upstream_stopped() {
    let mut site = site(&["--access", "open"], OWN_LOGIN);
    assert_eq!(site.pulls(""), [true; 3]);

    site.registry.daemon.kill();
    site.proxy.stop();
    site.proxy.restart(&[]);
    let node = Node::secure(&site.network, &site.authority);
    node.cri_pull(IMAGE, "");
    site.assert_lazy(&node);
}

#[test]
fn clients_mode_admits_its_own_clients_and_not_the_upstreams() {
    let client = "[[client]]\nname = 'fleet'\ntoken = 'fleet-token'\nrepositories = ['origin.test/team/*']";
    let site = site(&["--access", "clients"], &format!("{OWN_LOGIN}\n{client}"));
    assert_eq!(site.pulls("fleet:fleet-token"), [true; 3]);
    assert_eq!([site.pulls(""), site.pulls(POD)], [[false; 3]; 2]);
}

#[test]
fn passthrough_mode_admits_whom_the_upstream_does() {
    let site = site(&["--access", "passthrough"], "");
    assert_eq!(site.pulls(POD), [true; 3]);
    assert_eq!([site.pulls(""), site.pulls("pod:wrong")], [[false; 3]; 2]);
}

#[test]
fn a_lazy_container_reads_on_after_the_token_and_its_pull_credential_have_expired() {
    let mut site = site(&["--access", "passthrough", "--token-ttl", "2s", "--access-ttl", "1s"], "");
    let node = Node::secure(&site.network, &site.authority);
    node.cri_pull(IMAGE, POD);
    let container = node.keep_running(IMAGE);
    assert!(site.proxy.logged("audit client=credential:") > 0);

    site.registry.set_logins(&[]);
    site.proxy.stop();
    site.proxy.restart(&[]);
    thread::sleep(Duration::from_secs(3));
    Client::secure(&site.proxy.address, &site.authority, None).login(POD).get("/v2/team/app/manifests/v1").expect(401);
    let before = node.bytes_received();
    assert_eq!(container.exec(&["sha256sum", "/seeded/1"])[..64], rig::digest(&noise(1, WEIGHTS))[7..]);
    assert!(node.bytes_received() - before > WEIGHTS as u64 / 2);
}
