//! Clients that bring their own credentials for the upstream.

use std::fs;

use reqwest::Method;
use rig::{Answer, Client, Fault, Image, Layer, Manifest, Origin, Proxy, Quirk, eventually, media_type};

use crate::{MIB, files, start};

const ALICE: &str = "alice:hunter2";
const BOB: &str = "bob:hunter3";
const TAG: &str = "/v2/app/manifests/v1";

fn private(more: &[&str]) -> (Origin, Proxy, Image) {
    let (origin, proxy) = start(&[&["--access", "passthrough", "--log-level", "debug"], more].concat());
    let image = Image::new(&[Layer::seeded(1, 2 * MIB)]);
    origin.behave(|origin| origin.bearer = true);
    accept(&origin, &[ALICE, BOB]);
    origin.push("app", &image.manifest.digest, &image);
    origin.push_manifest("app", "v1", &Manifest::list(media_type::INDEX, &[("amd64", &image)]));
    (origin, proxy, image)
}

fn accept(origin: &Origin, logins: &[&str]) {
    origin.behave(|origin| origin.logins = Some(logins.iter().map(|&login| login.into()).collect()));
}

/// Pulls lazily, and gives every path by digest that a node goes on to use.
fn pull(client: &Client, image: &Image) -> Vec<String> {
    client.head(TAG).expect(200);
    let digest = &image.manifest.digest;
    let index = format!("/v2/app/manifests/{}", client.soci_indexes("app", digest)[0]["digest"].as_str().unwrap());
    let ztoc = client.get(&index).expect(200).json()["layers"][0]["digest"].as_str().unwrap().to_owned();
    let blobs = image.blobs().map(|(digest, _)| digest).chain([ztoc]).map(|digest| format!("/v2/app/blobs/{digest}"));
    let referrers = format!("/v2/app/referrers/{digest}?artifactType={}", media_type::SOCI_INDEX);
    blobs
        .chain([index, referrers, format!("/v2/app/manifests/{digest}")])
        .inspect(|path| drop(client.get(path).expect(200)))
        .collect()
}

#[test]
fn nothing_in_the_cache_is_served_to_whom_the_upstream_would_refuse() {
    let (origin, proxy, image) = private(&[]);
    let paths = [pull(&proxy.login(ALICE), &image), vec![TAG.into(), "/v2/app/tags/list".into()]].concat();
    for path in &paths {
        for stranger in
            [Client::clone(&proxy), proxy.login("alice:wrong"), proxy.with("authorization", "Bearer forged")]
        {
            let answer = stranger.get(path);
            assert_eq!(answer.refusal(), (401, "UNAUTHORIZED".into()), "{path}");
            assert!(
                answer
                    .header("www-authenticate")
                    .starts_with(&format!("Bearer realm=\"http://{}/v2/token\"", proxy.address))
            );
        }
    }
    paths.iter().rev().for_each(|path| drop(proxy.login(BOB).get(path).expect(200)));

    origin.push("public/app", "v1", &Image::new(&[]));
    proxy.get("/v2/public/app/manifests/v1").expect(200);
    paths
        .iter()
        .filter(|path| path.contains("/blobs/"))
        .for_each(|path| drop(proxy.get(&path.replace("app", "public/app")).expect(404)));

    let stored: Vec<_> = files(proxy.cache_dir()).iter().flat_map(|file| fs::read(file).unwrap_or_default()).collect();
    let kept = format!("{}{}", stored.escape_ascii(), proxy.daemon.log());
    assert!(!kept.contains("hunter") && !kept.contains("YWxpY2U6aHVudGVy") && !kept.contains("secret-token"));
    let audited = |text: &str| {
        proxy.daemon.log().lines().any(|line| line.contains("audit client=credential:") && line.contains(text))
    };
    assert!(audited(&format!("repository=origin.test/app digest={} decision=allowed", image.manifest.digest)));
    assert!(audited("tag=v1 decision=refused"));
}

#[test]
fn a_yes_is_remembered_briefly() {
    let (origin, proxy, image) = private(&[]);
    let layer = &pull(&proxy.login(ALICE), &image)[0];
    let before = origin.requests().len();
    (0..20).for_each(|_| drop(proxy.login(ALICE).range(layer, "0-9").expect(206)));
    assert_eq!(origin.requests().len(), before);
}

#[test]
fn an_expired_credential_reads_what_it_pulled_and_nothing_else_until_its_grant_lapses() {
    let (origin, mut proxy, image) = private(&["--access-ttl", "0"]);
    let paths = pull(&proxy.login(ALICE), &image);
    let other = Image::new(&[Layer::seeded(2, 100)]);
    origin.push("app", "v2", &other);
    let other_layer = format!("/v2/app/blobs/{}", other.layers[0].digest);
    ["/v2/app/manifests/v2", &other_layer].iter().for_each(|path| drop(proxy.login(BOB).get(path).expect(200)));

    accept(&origin, &[BOB]);
    proxy.stop();
    proxy.restart(&[]);
    for _ in ["before the refusal is known", "after"] {
        paths.iter().for_each(|path| drop(proxy.login(ALICE).get(path).expect(200)));
        for path in [TAG, &other_layer, &format!("/v2/app/manifests/{}", other.manifest.digest)] {
            proxy.login(ALICE).get(path).expect(401);
        }
    }
    proxy.restart(&["--access-grace", "1ms"]);
    paths.iter().for_each(|path| drop(proxy.login(ALICE).get(path).expect(401)));
}

#[test]
fn in_an_outage_a_recent_yes_stands_for_a_live_one() {
    let (origin, mut proxy, image) = private(&["--access-ttl", "0"]);
    let paths = pull(&proxy.login(ALICE), &image);
    proxy.login(BOB).get(TAG).expect(200);
    accept(&origin, &[ALICE, "carol:new"]);
    proxy.login(BOB).get(TAG).expect(401);

    origin.inject(|_| Some(Fault::Status(503)));
    proxy.restart(&[]);
    assert_ne!(proxy.login(ALICE).get(TAG).expect(200).header("warning"), "");
    for refused_or_unknown in [BOB, "carol:new"] {
        proxy.login(refused_or_unknown).get(TAG).expect(503);
    }
    proxy.restart(&["--stale-ttl", "1ms"]);
    proxy.login(ALICE).get(TAG).expect(503);
    proxy.login(ALICE).get(&paths[0]).expect(200);
}

#[test]
fn a_repository_that_turns_private_is_closed_to_strangers() {
    let (origin, proxy, image) = private(&["--access-ttl", "0"]);
    origin.behave(|origin| origin.logins = None);
    let paths = pull(&proxy, &image);
    accept(&origin, &[ALICE]);
    paths.iter().for_each(|path| drop(proxy.get(path).expect(401)));
}

#[test]
fn a_404_from_a_registry_that_hides_repositories_is_no_yes() {
    let (origin, proxy, image) = private(&[]);
    origin.behave(|origin| origin.quirks = vec![Quirk::HidesRepositories]);
    for path in pull(&proxy.login(ALICE), &image) {
        proxy.get(&path).expect(401);
        proxy.login(":").get(&path).expect(404);
    }
}

#[test]
fn tokens_come_by_get_or_post_outlive_a_restart_and_expire() {
    let (_origin, mut proxy, _) = private(&[]);
    proxy.get("/v2/").expect(401);
    let post = proxy.request(Method::POST, "/v2/token").body("grant_type=password&username=alice&password=hunter2");
    let tokens = [Answer::to(post), proxy.login(ALICE).get("/v2/token"), proxy.get("/v2/token")];
    proxy.restart(&["--token-ttl", "1s"]);
    let bearer = |answer: &Answer| {
        proxy.with("authorization", &format!("Bearer {}", answer.json()["access_token"].as_str().unwrap()))
    };
    assert_eq!(tokens.each_ref().map(|token| bearer(token).get(TAG).status), [200, 200, 401]);
    bearer(&tokens[2]).get("/v2/").expect(200);

    let brief = bearer(&proxy.login(ALICE).get("/v2/token"));

    let refusal = eventually("the token expires", || Some(brief.get(TAG)).filter(|answer| answer.status == 401));
    assert!(refusal.header("www-authenticate").ends_with("error=\"invalid_token\""));
}

#[test]
fn the_proxys_own_certificate_lets_nobody_in() {
    let (origin, authority) = (Origin::start(), rig::Authority::default());
    let issued = authority.issue(&["proxy"]);
    origin.push("app", "v1", &Image::new(&[]));
    let config = format!(
        "access = 'passthrough'\n[[upstream]]\nname = 'origin.test'\nurl = '{}'\nclient_cert = '{}'\nclient_key = '{}'",
        origin.url(),
        issued.cert,
        issued.key
    );
    let proxy = rig::Launch::new(crate::BINARY, &[]).config(&config).start();
    assert_eq!([proxy.get(TAG).status, proxy.login(BOB).get(TAG).status], [401; 2]);
}

#[test]
fn a_repository_that_is_hidden_behind_a_404_is_closed_to_strangers() {
    let ((origin, proxy), image) =
        (start(&["--access", "passthrough", "--access-ttl", "0"]), Image::new(&[Layer::seeded(1, 100)]));
    origin.push("app", "v1", &image);
    let layer = format!("/v2/app/blobs/{}", image.layers[0].digest);
    assert_eq!([proxy.get(TAG).status, proxy.get(&layer).status], [200; 2]);
    origin.delete("app");
    proxy.get(&layer).expect(401);
}

#[test]
fn a_store_that_cannot_tell_refuses_no_running_container() {
    let (origin, mut proxy, image) = private(&[]);
    let paths = pull(&proxy.login(ALICE), &image);
    accept(&origin, &[]);
    proxy.stop();
    let is_history = |file: &std::path::PathBuf| file.to_string_lossy().contains("_indexes");
    fs::write(files(proxy.cache_dir()).into_iter().find(is_history).unwrap(), b"SOCP\x02").unwrap();
    proxy.restart(&[]);
    let unknown = format!("/v2/app/blobs/{}", rig::digest(b"perhaps of a later generation"));
    assert_eq!([&paths[0], &unknown].map(|path| proxy.login(ALICE).get(path).status), [200, 503]);
}

#[test]
fn warm_and_inspect_take_a_login_only_where_the_image_stays_private() {
    let (origin, proxy, image) = private(&[]);
    let run = |proxy: &Proxy, command: &str, login: &str| {
        let ran = proxy.command(command).args(["origin.test/app:v1", "--login", login]).output().unwrap();
        (ran.status.success(), String::from_utf8(ran.stderr).unwrap())
    };
    assert!(!run(&proxy, "warm", "").0 && run(&proxy, "warm", "hunter2").1.contains("expected USER:PASSWORD"));
    assert!(run(&proxy, "warm", ALICE).0 && run(&proxy, "inspect", BOB).0);
    proxy.get(&format!("/v2/app/blobs/{}", image.layers[0].digest)).expect(401);
    assert_eq!(proxy.logged("hunter"), 0);
    let (is_warm, said) = run(&crate::proxy(&origin, &[]), "warm", ALICE);
    assert!(!is_warm && said.contains("passthrough"), "{said}");
}
