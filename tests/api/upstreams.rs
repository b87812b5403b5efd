//! The proxy's own logins, how many connections it opens, and how long it waits.

use std::{fs, os::unix::fs::PermissionsExt, thread, time::Duration};

use rig::{Fault, Image, Launch, Layer, Manifest, Origin, Proxy, eventually, media_type, noise, output};

use crate::{
    BINARY, MIB,
    limits::{ask, get, status},
};

fn private(origin: &Origin) {
    origin.behave(|origin| (origin.bearer, origin.logins) = (true, Some(vec!["robot:hunter2".into()])));
    origin.push("app", "v1", &Image::new(&[Layer::seeded(1, 100)]));
}

fn launch(origin: &Origin, name: &str, settings: &str) -> Launch {
    let config = format!("log_level = 'debug'\n[[upstream]]\nname = '{name}'\nurl = '{}'\n{settings}", origin.url());
    Launch::new(BINARY, &[]).config(&config)
}

#[test]
fn a_password_comes_from_a_variable_and_a_wrong_one_is_named_without_being_shown() {
    let origin = Origin::start();
    private(&origin);
    for (password, status) in [("hunter2", 200), ("hunter3", 403)] {
        let launch = launch(&origin, "origin.test", "username = 'robot'\npassword.env = 'PASSWORD'");
        let proxy = launch.variables([("PASSWORD", password)]).start();
        proxy.get("/v2/app/manifests/v1").expect(status);
        assert_eq!(proxy.logged("no such repository upstream=origin.test"), usize::from(status == 403));
        assert_eq!(proxy.logged("hunter") + proxy.logged("secret-token"), 0);
    }
}

#[test]
fn a_credential_program_is_asked_for_each_registry_of_a_pattern_and_again_after_a_refusal() {
    let (origin, folder) = (Origin::start(), rig::scratch());
    private(&origin);
    let file = |name: &str| folder.path().join(name);
    let script = r#"#!/bin/sh
        cd "$(dirname "$0")" && echo "$1 $(cat)" >>asked && echo "{\"Username\":\"robot\",\"Secret\":\"$(cat password)\"}""#;
    fs::write(file("program"), script).unwrap();
    fs::set_permissions(file("program"), fs::Permissions::from_mode(0o755)).unwrap();
    fs::rename(file("program"), file("docker-credential-rig")).unwrap();
    fs::write(file("password"), "hunter2").unwrap();
    fs::write(file("config.json"), r#"{"credHelpers": {"a.pool.test": "rig", "b.pool.test": "missing"}}"#).unwrap();
    let path = format!("{}:/usr/bin:/bin", folder.path().display());
    let launch = launch(&origin, "*.pool.test", &format!("docker_config = {:?}", file("config.json")));
    let proxy = launch.variables([("PATH", path)]).start();

    proxy.get("/v2/a.pool.test/app/manifests/v1").expect(200);
    proxy.get("/v2/app/manifests/v1?ns=a.pool.test").expect(200);
    origin.behave(|origin| origin.logins = Some(vec!["robot:rotated".into()]));
    fs::write(file("password"), "rotated").unwrap();
    proxy.get("/v2/a.pool.test/app/manifests/v1").expect(200);
    assert_eq!(fs::read_to_string(file("asked")).unwrap(), "get a.pool.test\n".repeat(2));

    proxy.get("/v2/b.pool.test/app/manifests/v1").expect(403);
    assert_eq!(proxy.logged("docker-credential-missing"), 1);
    proxy.get("/v2/c.pool.test/app/manifests/v1").expect(403);
    assert_eq!(proxy.get("/v2/a.b.pool.test/app/manifests/v1").refusal(), (404, "NAME_UNKNOWN".into()));
}

#[test]
fn a_signed_url_that_expires_in_mid_fill_is_renewed() {
    let (origin, blob) = (Origin::start(), noise(1, 40 * MIB));
    origin.behave(|origin| (origin.redirect, origin.url_life) = (true, Some(60)));
    let (path, proxy) = (origin.push_blob("app", &blob), launch(&origin, "origin.test", "").start());
    origin.hold_from(2 * MIB);
    thread::scope(|scope| {
        let download = scope.spawn(|| proxy.get(&path).expect(200).body);
        eventually("the fill has begun", || (origin.blob_bytes() >= 2 * MIB as u64).then_some(()));
        assert_eq!(origin.count("GET", "/v2/"), 1);
        origin.behave(|origin| origin.clock = 61);
        origin.release();
        assert!(download.join().unwrap() == blob);
    });
    assert!(origin.count("GET", "/v2/") > 1 && proxy.logged("secret-signature") == 0);
}

#[test]
fn connections_to_an_upstream_are_bounded() {
    let origin = Origin::start();
    let proxy: Proxy = launch(&origin, "origin.test", "max_connections = 8").start();
    let paths: Vec<_> = (0..20).map(|seed| origin.push_blob("app", &noise(seed, 1000))).collect();
    origin.push("app", "v1", &Image::new(&[]));
    origin.hold_from(0);
    let mut waiting = Vec::from_iter(paths.iter().map(|path| ask(&proxy, &get(path))));
    eventually("the pools for blobs are in use", || (origin.count("GET", "/blobs/") >= 6).then_some(()));
    // It was sent after them all, and has a pool of its own.
    proxy.get("/v2/app/manifests/v1").expect(200);
    assert_eq!(origin.count("GET", "/blobs/"), 6);
    origin.release();
    waiting.iter_mut().for_each(|socket| assert_eq!(status(socket), "200"));
}

#[test]
fn a_cache_that_spools_a_blob_before_it_answers_is_waited_for() {
    let (origin, blob) = (Origin::start(), noise(1, 1000));
    let path = origin.push_blob("app", &blob);
    origin.inject(|_| Some(Fault::Delay(Duration::from_secs(31))));
    let [patient, hasty] = ["", "blob_timeout = '1s'"].map(|settings| launch(&origin, "origin.test", settings).start());
    thread::scope(|scope| {
        scope.spawn(|| assert!(hasty.get(&path).expect(503).text().contains("it sent nothing for 1 s")));
        assert_eq!(patient.get(&path).expect(200).body, blob);
    });
}

#[test]
fn a_request_for_a_blob_that_is_never_answered_is_raced_by_a_second() {
    let (origin, blob, mut is_first) = (Origin::start(), noise(1, 1000), true);
    let path = origin.push_blob("app", &blob);
    origin.inject(move |_| std::mem::take(&mut is_first).then_some(Fault::Delay(Duration::from_secs(600))));
    assert_eq!(launch(&origin, "origin.test", "").start().get(&path).expect(200).body, blob);
}

#[test]
fn an_index_of_one_platform_and_an_attestation_is_warmed_and_published_for_that_platform() {
    let (origin, proxy) = crate::start(&[]);
    let [image, attestation] =
        [2 * MIB, 10].map(|size| Image::new(&[Layer::seeded(1, size)]).for_architecture("arm64"));
    let mut list = Manifest::list(media_type::INDEX, &[("arm64", &image), ("unknown", &attestation)]).json();
    list["manifests"][1]["platform"]["os"] = "unknown".into();
    [&image, &attestation].iter().for_each(|image| origin.push("app", &image.manifest.digest, image));
    origin.push_manifest("app", "v1", &Manifest::new(&list));
    assert!(output(proxy.command("warm").arg("origin.test/app:v1")).ends_with("ready\n"));
    assert!(output(proxy.command("inspect").arg("origin.test/app:v1")).starts_with("linux/arm64 "));
    let mut publish = rig::Daemon::command(BINARY);
    publish.args(["publish", "--dry-run", "--min-layer-size", "0", "origin.test/app:v1", "--upstream"]);
    assert!(output(publish.arg(format!("origin.test={}", origin.url()))).starts_with("origin.test/app@sha256:"));
}

#[test]
fn a_signed_schema_1_manifest_is_named_as_such() {
    let (origin, proxy) = crate::start(&[]);
    let signed = r#"{"schemaVersion":1,"signatures":[]}"#;
    origin
        .inject(move |_| Some(Fault::Page("application/vnd.docker.distribution.manifest.v1+prettyjws", signed.into())));
    assert_eq!(proxy.get("/v2/app/manifests/v1").expect(200).body, signed);
    let by_digest = proxy.get(&format!("/v2/app/manifests/{}", rig::digest(br#"{"schemaVersion":1}"#)));
    assert!(by_digest.expect(502).text().contains("signed schema 1"));
}
