//! What is unknown is never taken as allowed, and no client or image can make the proxy work without a bound.

use std::{fs, io::Write, net::TcpStream, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use rig::{Fault, Image, Launch, Layer, Origin, Proxy, Quirk, eventually, noise};
use serde_json::json;

use crate::{BINARY, MIB, start};

const TAG: &str = "/v2/app/manifests/v1";
const ALICE: &str = "alice:hunter2";

fn pushed(origin: &Origin) -> String {
    let image = Image::new(&[Layer::seeded(1, 100)]);
    origin.push("app", "v1", &image);
    format!("/v2/app/blobs/{}", image.layers[0].digest)
}

/// Sends a request, and reads no answer.
fn send(proxy: &Proxy, path: &str, login: &str) -> TcpStream {
    let (mut socket, login) = (TcpStream::connect(&proxy.address).unwrap(), BASE64_STANDARD.encode(login));
    write!(socket, "GET {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Basic {login}\r\n\r\n").unwrap();
    socket
}

#[test]
fn a_damaged_policy_is_replaced_by_the_last_one_known_and_never_by_an_empty_one() {
    let (origin, mut proxy) = start(&[]);
    let layer = pushed(&origin);
    proxy.order("deny", "origin.test/app:v1");
    let stop = |proxy: &Proxy| proxy.admin.post("/api/v1/stop-lazy", &json!({}));
    let decided = stop(&proxy).expect(200).json();
    let [record, copy] = ["_policy", "_local/policy"].map(|name| proxy.cache_dir().join("records").join(name));

    fs::write(&record, "damage").unwrap();
    proxy.restart(&[]);
    assert_eq!((proxy.get(TAG).status, proxy.admin.get("/readyz").status), (403, 200));
    assert_eq!(stop(&proxy).expect(200).json(), decided);
    assert!(fs::read(&record).unwrap().starts_with(b"SOCP") && proxy.logged("the last one known stays in force") == 1);

    let whole = fs::read(&record).unwrap();
    [&record, &copy].iter().for_each(|path| fs::write(path, "damage").unwrap());
    proxy.restart(&[]);
    let answers = [proxy.get(TAG), proxy.get(&layer), proxy.admin.get("/readyz"), stop(&proxy)];
    assert_eq!(answers.each_ref().map(|answer| answer.status), [503; 4]);
    assert!(
        answers.iter().chain([&proxy.admin.get("/")]).all(|answer| answer.text().contains("policy cannot be read"))
    );
    assert_eq!((fs::read(&record).unwrap(), proxy.admin.get("/healthz").status), (b"damage".into(), 200));

    fs::write(&record, whole).unwrap();
    eventually("it is ready again", || (proxy.admin.get("/readyz").status == 200).then_some(()));
    assert_eq!(proxy.admin.get("/api/v1/policy").json(), decided);
}

fn private(more: &[&str]) -> (Origin, Proxy, String) {
    let (origin, proxy) = start(&[&["--access", "passthrough"], more].concat());
    origin.behave(|origin| origin.logins = Some(vec![ALICE.into(), "lister:hunter3".into()]));
    let layer = pushed(&origin);
    (origin, proxy, layer)
}

#[test]
fn a_credential_that_may_only_list_tags_reads_no_content() {
    let (origin, proxy, layer) = private(&[]);
    origin.behave(|origin| origin.quirks = vec![Quirk::ListsOnly("lister:hunter3")]);
    [TAG, &layer].iter().for_each(|path| drop(proxy.login(ALICE).get(path).expect(200)));
    for _ in ["before a pull is refused", "after"] {
        let paths = ["/v2/app/tags/list", &layer, TAG];
        assert_eq!(paths.map(|path| proxy.login("lister:hunter3").get(path).status), [200, 401, 401]);
    }
}

#[test]
fn a_registry_that_gives_403_for_a_missing_tag_still_admits_to_the_variant() {
    let (origin, proxy, layer) = private(&["--min-layer-size", "0"]);
    origin.behave(|origin| origin.quirks = vec![Quirk::MissingTagIs403]);
    let variant = proxy.login(ALICE).get("/v2/app/manifests/v1-soci").expect(200);
    assert!(variant.text().contains("com.amazon.soci.index-digest"));
    proxy.login(ALICE).get(&layer).expect(200);
    proxy.login("alice:wrong").get("/v2/app/manifests/v1-soci").expect(401);
}

#[test]
fn a_rotated_password_is_challenged_for_a_blob_that_the_proxy_lacks() {
    let (origin, proxy, layer) = private(&[]);
    proxy.login(ALICE).get(TAG).expect(200);
    origin.behave(|origin| origin.logins = Some(vec!["alice:new".into()]));
    assert!(proxy.login(ALICE).get(&layer).expect(401).header("www-authenticate").contains("error="));
    proxy.login("alice:new").get(&layer).expect(200);
}

#[test]
fn checks_of_junk_credentials_take_no_connection_from_reads_and_end_with_their_clients() {
    let (origin, proxy, layer) = private(&[]);
    proxy.login(ALICE).get(TAG).expect(200);
    let is_junk = |seen: &rig::Seen| seen.header("authorization").is_some_and(|own| own.starts_with("Basic anVua"));
    origin.inject(move |seen| is_junk(seen).then_some(Fault::Delay(Duration::from_secs(5))));
    let junk_seen = || origin.requests().into_iter().filter(is_junk).count();
    let junk = Vec::from_iter((0..400).map(|nth| send(&proxy, &layer, &format!("junk:{nth}"))));
    eventually("they are being checked", || (junk_seen() >= 8).then_some(()));
    proxy.login(ALICE).get(&layer).expect(200);
    drop(junk);
    proxy.login("lister:hunter3").get(&layer).expect(200);
    assert!(junk_seen() < 100, "{}", junk_seen());
}

fn with_one_client(origin: &Origin, settings: &str) -> Proxy {
    let (url, hash) = (origin.url(), bcrypt::hash("hunter2", 12).unwrap());
    let config = format!(
        "access = 'clients'\n{settings}\n[[upstream]]\nname = 'origin.test'\nurl = '{url}'\n\
         [[client]]\nname = 'alice'\npassword_hash = '{hash}'\nrepositories = ['**']"
    );
    pushed(origin);
    Launch::new(BINARY, &[]).config(&config).start()
}

/// Checking them all would take minutes, and the proxy answers 503 after 28 s.
#[test]
fn wrong_passwords_whose_clients_have_hung_up_are_not_checked() {
    let origin = Origin::start();
    let proxy = with_one_client(&origin, "");
    let guesses = Vec::from_iter((0..600).map(|nth| send(&proxy, TAG, &format!("alice:{nth}"))));
    eventually("the first is refused", || (proxy.logged("decision=refused") > 0).then_some(()));
    drop(guesses);
    proxy.login(ALICE).get(TAG).expect(200);
}

#[test]
fn logins_have_a_quota_that_leaves_room_for_other_addresses() {
    let origin = Origin::start();
    let proxy = with_one_client(&origin, "max_connections = 1000");
    let _guesses = Vec::from_iter((0..400).map(|nth| send(&proxy, TAG, &format!("alice:{nth}"))));
    eventually("some are turned away", || {
        (proxy.metric(r#"soci_proxy_first_byte_seconds_count{kind="manifests",status="503""#) > 0.0).then_some(())
    });
    crate::limits::from_another_address(&proxy).login(ALICE).get(TAG).expect(200);
}

#[test]
fn records_that_crowd_out_the_layers_are_named_in_the_log_and_on_the_page() {
    let (origin, proxy) = start(&["--cache-size", "400KiB", "--min-layer-size", "0"]);
    let is_told =
        || (proxy.logged("records leave little or no room"), proxy.admin.get("/").text().contains("Records take"));
    for seed in 0..8 {
        origin.push("app", "v1", &Image::new(&[Layer::seeded(seed, 100)]));
        proxy.command("warm").arg("origin.test/app:v1").output().unwrap();
        assert!(seed > 0 || is_told() == (0, false));
    }
    assert_eq!(is_told(), (1, true));
}

#[test]
fn answers_are_whole_when_there_is_no_memory_for_them() {
    let ((origin, proxy), blob) = (start(&["--answer-memory", "0"]), noise(1, 3 * MIB + 5));
    let path = origin.push_blob("app", &blob);
    assert!(proxy.range(&path, "70000-1200000").expect(206).body == blob[70_000..=1_200_000]);
    assert!([(); 2].iter().all(|()| proxy.get(&path).body == blob));
    assert_eq!(proxy.range(&path, "0-99999,2000000-2099999").expect(206).body.len() / 1000, 200);
}
