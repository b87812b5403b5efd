//! Tests the upstream client against the fake origin. Expiry is tested by advancing both the client's and the origin's
//! clock.

use std::{fs, time::Duration};

use futures_util::{StreamExt, future::join_all, stream};
use rig::{Behaviour, Fault, Image, Layer, Origin, Quirk, media_type};
use serde_json::json;

use super::*;
use crate::oci::{Digest, Object, Reference};

const LOGIN: &str = "user:pass:word";
const WITH_LOGIN: &str = "username = 'user'\npassword = 'pass:word'";

fn run(test: impl Future<Output = ()>) {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(test);
}

fn origin(behaviour: Behaviour) -> (Origin, Image) {
    let (origin, image) = (Origin::start(), Image::new(&[Layer::seeded(1, 100_000)]));
    origin.behave(|own| *own = behaviour);
    origin.push("team/app", "v1", &image);
    (origin, image)
}

fn dialect(name: &str) -> Behaviour {
    Behaviour::dialects(LOGIN).into_iter().find(|(own, _)| *own == name).unwrap().1
}

async fn remote_at(url: &str, settings: &str) -> Remote {
    let config = toml::from_str(&format!("name = 'origin.test'\nurl = '{url}'\n{settings}")).unwrap();
    Remote::new(Upstreams::new(&[config]).await.unwrap().first().unwrap(), "team/app".parse().unwrap())
}

async fn pass_time(origin: &Origin, seconds: u64) {
    origin.behave(|origin| origin.clock += seconds);
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(seconds)).await;
    tokio::time::resume();
}

fn v1() -> Reference {
    Reference::Tag("v1".parse().unwrap())
}

async fn read(remote: &Remote, layer: &Layer) -> Result<(), Error> {
    let mut body = remote.blob(&layer.digest.parse().unwrap(), 1000..2000, None, &Urgency::new(true)).await?;
    let (range, mut bytes) = (body.range.clone(), Vec::new());
    while let Some((_, piece)) = body.next().await? {
        bytes.extend(piece);
    }
    assert!(range.start <= 1000 && range.end >= 2000 && body.size == layer.bytes.len() as u64);
    assert!(bytes == layer.bytes[range.start as usize..range.end as usize]);
    Ok(())
}

#[test]
fn every_dialect_is_spoken_through_the_expiry_of_tokens_and_signed_urls() {
    for (name, behaviour) in Behaviour::dialects(LOGIN) {
        let (origin, image) = origin(behaviour.clone());
        let mut signature = image.manifest.json();
        signature["subject"] = image.manifest.descriptor();
        let signature = rig::Manifest::new(&signature);
        origin.push_manifest("team/app", &signature.digest, &signature);
        let digest: Digest = image.manifest.digest.parse().unwrap();
        run(async {
            let remote = remote_at(&origin.url(), WITH_LOGIN).await;
            for seconds in [0, 30, 400, 3000, 86_400] {
                pass_time(&origin, seconds).await;
                let asked = async {
                    assert_eq!(remote.tag_digest(&"v1".parse().unwrap()).await?, Some(digest), "{name}");
                    let manifest = remote.manifest(&v1()).await?;
                    assert_eq!((manifest.digest, &*manifest.media_type), (digest, media_type::MANIFEST), "{name}");
                    assert_eq!(remote.tags().await?, ["v1"], "{name}");
                    let referrers = remote.referrers(&digest).await?;
                    assert_eq!(referrers.map(|listed| listed.len()), behaviour.referrers_api.then_some(1), "{name}");
                    read(&remote, &image.layers[0]).await
                };
                asked.await.unwrap_or_else(|error| panic!("{name}, after {seconds} s: {error}"));
            }
            if behaviour.logins.is_some() {
                for credential in [None, Some(Credential::new("user", "wrong"))] {
                    let verdict = remote.admits(credential, &Object::Manifest(v1()), Vec::new()).await;
                    assert!(matches!(verdict, Err(Error::Denied(_))), "{name}: {verdict:?}");
                }
            }
            let blob = Object::Blob(image.layers[0].digest.parse().unwrap());
            remote.admits(Some(Credential::from_pair(LOGIN)), &blob, Vec::new()).await.expect(name);
        });
        let elsewhere = origin.requests().into_iter().filter(|seen| seen.header("host") != Some(origin.address()));
        for seen in elsewhere {
            assert!(!seen.header("authorization").unwrap_or_default().starts_with("Basic"), "{name}: {seen:?}");
        }
    }
}

#[test]
fn a_crowd_shares_one_token_and_one_signed_url_and_a_token_is_renewed_before_it_is_refused() {
    let (origin, image) = origin(dialect("Docker Hub"));
    run(async {
        let remote = remote_at(&origin.url(), WITH_LOGIN).await;
        read(&remote, &image.layers[0]).await.unwrap();
        for (seconds, tokens) in [(200, 1), (90, 2)] {
            pass_time(&origin, seconds).await;
            let heads = origin.count("HEAD", "/manifests/");
            let crowd =
                (0..20).map(async |_| remote.has_manifest(&v1()).await.and(read(&remote, &image.layers[0]).await));
            assert!(join_all(crowd).await.iter().all(Result::is_ok));
            assert_eq!((origin.count("GET", "/token"), origin.count("HEAD", "/manifests/") - heads), (tokens, 20));
        }
        assert_eq!(origin.count("GET", "/v2/team/app/blobs/"), 2, "a challenge, and one redirect");
    });
}

#[test]
fn retry_after_holds_back_the_requests_that_it_concerns() {
    let (origin, _) = origin(Behaviour::default());
    origin.inject(|seen| (seen.method == "GET").then_some(Fault::Throttle(120)));
    run(async {
        let remote = remote_at(&origin.url(), "").await;
        for _ in 0..3 {
            assert!(remote.manifest(&v1()).await.unwrap_err().is_outage());
        }
        remote.has_manifest(&v1()).await.unwrap();
        assert_eq!(origin.count("GET", ""), 1);
        origin.inject(|_| None);
        pass_time(&origin, 121).await;
        remote.manifest(&v1()).await.unwrap();
    });
}

#[test]
fn credentials_come_from_files_that_may_change() {
    let (origin, _) =
        origin(Behaviour { logins: Some(vec![LOGIN.into(), "<token>:refresh".into()]), ..dialect("ACR") });
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("secret");
    let docker = |key: &str, entry| json!({ "auths": { key: entry } }).to_string();
    for (settings, right) in [
        ("username = 'user'\npassword.file", "\u{feff}pass:word\r\n".into()),
        ("identity_token.file", "refresh\n".into()),
        ("docker_config", docker("origin.test", json!({ "auth": "dXNlcjpwYXNzOndvcmQ=" }))),
        ("docker_config", docker("https://Origin.test/v1/", json!({ "username": "user", "password": "pass:word" }))),
        ("docker_config", docker("origin.test", json!({ "auth": "MDA6", "identitytoken": "refresh" }))),
    ] {
        fs::write(&path, docker("other.test", json!({ "auth": "dXNlcjpwYXNzOndvcmQ=" }))).unwrap();
        run(async {
            let remote = remote_at(&origin.url(), &format!("{settings} = {path:?}")).await;
            assert!(matches!(remote.manifest(&v1()).await, Err(Error::Denied(_))), "{settings}");
            fs::write(&path, &right).unwrap();
            remote.manifest(&v1()).await.expect(&right);
        });
    }
}

#[test]
fn a_token_service_on_another_host_gets_credentials_only_if_it_is_listed() {
    let service = Origin::at("127.0.0.2:0");
    service.behave(|service| service.logins = Some(vec![LOGIN.into()]));
    let quirks = vec![Quirk::Realm(format!("{}/token", service.url()).leak())];
    let (origin, _) = origin(Behaviour { quirks, ..dialect("Docker Hub") });
    run(async {
        assert!(matches!(remote_at(&origin.url(), WITH_LOGIN).await.manifest(&v1()).await, Err(Error::Denied(_))));
        assert!(
            service.count("GET", "/token") > 0
                && service.requests().iter().all(|seen| seen.header("authorization").is_none())
        );
        let listed = remote_at(&origin.url(), &format!("{WITH_LOGIN}\ntoken_hosts = ['127.0.0.2']")).await;
        listed.manifest(&v1()).await.unwrap();
    });
}

/// The origin is its own outbound proxy here, so that it is not on loopback as far as the guard knows.
#[test]
fn an_outbound_proxy_is_used_and_a_far_upstream_cannot_redirect_to_loopback() {
    let (origin, image) = origin(dialect("Docker Hub"));
    run(async {
        let settings = format!("{WITH_LOGIN}\nproxy = 'http://gate:keeper@{}'", origin.address());
        let remote = remote_at("http://registry.invalid", &settings).await;
        remote.manifest(&v1()).await.unwrap();
        let error = read(&remote, &image.layers[0]).await.unwrap_err().to_string();
        assert!(error.contains("loopback") && !error.contains("signature"), "{error}");
    });
    for seen in origin.requests() {
        assert_eq!(
            (seen.target.as_deref(), seen.header("proxy-authorization")),
            (Some("registry.invalid"), Some("Basic Z2F0ZTprZWVwZXI="))
        );
    }
}

#[test]
fn invented_names_under_a_pattern_are_forgotten_and_one_in_use_is_not() {
    run(async {
        let upstreams = Upstreams::new(&["*.registry.invalid".parse().unwrap()]).await.unwrap();
        let named = |nth: usize| upstreams.named(&format!("n{nth}.registry.invalid").parse().unwrap()).unwrap();
        let in_use = named(0);
        (1..10_000).for_each(|nth| drop(named(nth)));
        assert!(upstreams.made.read().len() <= 4 * MAX_UPSTREAMS && Arc::ptr_eq(&in_use, &named(0)));
        assert_eq!(named(7).api.as_str(), "https://n7.registry.invalid/v2/");
    });
}

#[test]
fn a_url_with_a_prefix_names_it_in_paths_and_scopes_and_logs_in_to_its_ecr() {
    let (origin, image) = origin(dialect("GitLab"));
    origin.push("hub/team/app", "v1", &image);
    run(async {
        remote_at(&format!("{}/v2/hub/", origin.url()), WITH_LOGIN).await.manifest(&v1()).await.unwrap();
        assert!(origin.count("GET", "/v2/hub/team/app/manifests/v1") > 0);
    });
    let config: UpstreamConfig =
        "docker.io=https://123456789012.dkr.ecr.eu-west-1.amazonaws.com/v2/hub".parse().unwrap();
    assert!(config.ecr(&"docker.io".parse().unwrap()).is_some());
}

#[test]
fn an_upload_that_is_accepted_before_its_end_has_failed() {
    run(async {
        let accept = async || (reqwest::StatusCode::ACCEPTED, [("location", "/v2/team/app/blobs/uploads/1")]);
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let remote = remote_at(&format!("http://{}", listener.local_addr().unwrap()), "").await;
        let (registry, pusher) = (axum::serve(listener, axum::Router::new().fallback(accept)), Pusher::new(&remote));
        let unending = stream::iter(["begun".into()]).chain(stream::pending());
        let error = tokio::select! {
            upload = pusher.stream_blob(unending) => upload.err().unwrap(),
            ended = registry => panic!("{ended:?}"),
        };
        assert!(error.is_retryable() && error.to_string().contains("before its end"), "{error}");
    });
}
