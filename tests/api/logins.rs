//! Certificates and Docker configs that work with crane and Docker.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
};

use rig::{Authority, Daemon, Image, Issued, Launch, Layer, Origin, Proxy, output};
use serde_json::json;

use crate::{BINARY, start};

const TAG: &str = "/v2/app/manifests/v1";

fn with_upstream(url: &str, settings: &str) -> Launch {
    Launch::new(BINARY, &[]).config(&format!("[[upstream]]\nname = 'origin.test'\nurl = '{url}'\n{settings}"))
}

/// A proxy with TLS on both listeners, which also plays a registry.
fn secure(own: &Issued) -> (Origin, Proxy) {
    let (cert, key) = (&*own.cert, &*own.key);
    let (origin, proxy) =
        start(&["--tls-cert", cert, "--tls-key", key, "--admin-tls-cert", cert, "--admin-tls-key", key]);
    origin.push("app", "v1", &Image::new(&[Layer::seeded(1, 2 << 20)]));
    (origin, proxy)
}

#[test]
fn a_self_signed_certificate_is_trusted_if_it_is_listed_current_and_for_that_host() {
    let (folder, other) = (Authority::default(), Authority::default());
    let [good, expired, misnamed] = [("127.0.0.1", 3000), ("127.0.0.1", 2000), ("other.test", 3000)]
        .map(|(name, until)| folder.self_signed(name, until));
    let twin = other.self_signed("127.0.0.1", 3000);
    for (own, listed, works) in
        [(&good, &good, true), (&good, &twin, false), (&expired, &expired, false), (&misnamed, &misnamed, false)]
    {
        let (_origin, registry) = secure(own);
        let url = format!("https://{}", registry.address);
        for launch in [
            with_upstream(&url, &format!("ca_cert = '{}'", listed.cert)),
            with_upstream(&url, "").variables([("SSL_CERT_FILE", &listed.cert)]),
        ] {
            let answer = launch.start().get(TAG).expect(if works { 200 } else { 503 });
            assert!(works || answer.text().contains("certificate"), "{}", answer.text());
        }
        let (admin, mut status) = (registry.admin.base().replace("http:", "https:"), Daemon::command(BINARY));
        let ran = status.args(["status", "--admin", &admin, "--admin-ca", &listed.cert]).output().unwrap();
        assert_eq!(ran.status.success(), works, "{ran:?}");
    }
}

#[test]
fn the_doctor_takes_a_self_signed_certificate_on_the_proxy() {
    let (folder, root) = (Authority::default(), rig::scratch());
    let own = folder.self_signed("127.0.0.1", 3000);
    let (_origin, proxy) = secure(&own);
    let (url, mut set_up) = (format!("https://{}", proxy.address), Daemon::command(BINARY));
    set_up.args(["node-config", "--apply", "--proxy", &url, "--ca-cert", &own.cert, "--registry", "origin.test"]);
    output(set_up.args(["--containerd", "2", "--root"]).arg(root.path()));
    let said = output(Daemon::command(BINARY).args(["doctor", "origin.test/app:v1", "--root"]).arg(root.path()));
    assert!(said.contains("would start lazily"), "{said}");
}

#[test]
fn a_clients_self_signed_certificate_is_trusted_if_it_is_listed() {
    let (origin, folder, other) = (Origin::start(), Authority::default(), Authority::default());
    origin.push("app", "v1", &Image::new(&[Layer::seeded(1, 1000)]));
    let (own, [listed, twin]) =
        (folder.issue(&["127.0.0.1"]), [&folder, &other].map(|at| at.self_signed("node.test", 3000)));
    let arguments =
        ["--access", "clients", "--tls-cert", &own.cert, "--tls-key", &own.key, "--tls-client-ca", &listed.cert];
    let client = "[[client]]\nname = 'node'\ncertificate = 'node.test'\nrepositories = ['**']";
    let registry = origin.launch(BINARY, &arguments).config(client).start();
    for (Issued { cert, key }, status) in [(&listed, 200), (&twin, 503)] {
        let settings = format!("ca_cert = '{}'\nclient_cert = '{cert}'\nclient_key = '{key}'", folder.path());
        with_upstream(&format!("https://{}", registry.address), &settings).start().get(TAG).expect(status);
    }
}

#[test]
fn a_docker_config_gives_the_login_that_docker_would_use() {
    let (origin, folder) = (Origin::start(), rig::scratch());
    origin.push("app", "v1", &Image::new(&[Layer::seeded(1, 1000)]));
    origin.behave(|origin| origin.logins = Some(vec!["user:right".into()]));
    let [path, helper] = ["config.json", "docker-credential-vault"].map(|name| folder.path().join(name));
    fs::write(&helper, "#!/bin/sh\necho '{\"Username\":\"user\",\"Secret\":\"right\"}'").unwrap();
    fs::set_permissions(&helper, Permissions::from_mode(0o755)).unwrap();
    fs::write(&path, r#"{"auths":null}"#).unwrap();
    let programs = format!("{}:{}", folder.path().display(), std::env::var("PATH").unwrap());
    let proxy =
        with_upstream(&origin.url(), &format!("docker_config = {path:?}")).variables([("PATH", programs)]).start();
    proxy.get(TAG).expect(403);
    let [right, stale] = ["right", "stale"].map(|password| json!({ "username": "user", "password": password }));
    for config in [
        json!({ "auths": { "https://origin.test": stale, "origin.test": right } }),
        json!({ "auths": { "origin.test": stale }, "credsStore": "vault" }),
        json!({ "auths": { "origin.test": right }, "credsStore": "not-installed" }),
    ] {
        fs::write(&path, config.to_string()).unwrap();
        proxy.get(TAG).expect(200);
    }
    origin.behave(|origin| origin.bearer = true);
    fs::write(&path, json!({ "auths": { "origin.test": { "registrytoken": "given" } } }).to_string()).unwrap();
    proxy.get(TAG);
    assert!(origin.requests().iter().any(|seen| seen.header("authorization") == Some("Bearer given")));
}
