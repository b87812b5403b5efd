//! Every way in, and clients that leave early.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    thread,
    time::Duration,
};

use rig::{Client, Image, Launch, Layer, Origin, Proxy, eventually, noise};

use crate::{BINARY, MIB, start};

fn status_line(proxy: &Proxy, request: &str) -> String {
    let (mut socket, mut answer) = (TcpStream::connect(&proxy.address).unwrap(), [0; 12]);
    write!(socket, "{request} HTTP/1.1\r\nHost: origin.test\r\n\r\n").unwrap();
    socket.read_exact(&mut answer).unwrap();
    answer.escape_ascii().to_string()
}

#[test]
fn every_way_reaches_the_same_cache_and_index() {
    let (first, origin, image) = (Origin::start(), Origin::start(), Image::new(&[Layer::seeded(1, 11 * MIB)]));
    let [first_name, name] =
        [("first.test", &first), ("origin.test", &origin)].map(|(name, at)| format!("{name}={}", at.url()));
    let proxy = Proxy::start(BINARY, &["--upstream", &first_name, "--upstream", &name]);
    // A pull-through cache has repositories that are named like registries.
    origin.push("first.test/app", "v1", &image);
    let forward = reqwest::Proxy::http(format!("http://{}", proxy.address)).unwrap();
    let index = proxy.soci_indexes("origin.test/first.test/app", &image.manifest.digest);
    for client in [
        proxy.with("host", "Origin.test"),
        proxy.with("host", "origin.test:443"),
        Client::build("http://origin.test:80".into(), |http| http.proxy(forward)),
    ] {
        assert_eq!(client.soci_indexes("first.test/app", &image.manifest.digest), index);
        client.range(&format!("/v2/first.test/app/blobs/{}", image.layers[0].digest), "0-1").expect(206);
    }
    proxy.get("/v2/first.test/app/manifests/v1?ns=origin.test").expect(200);
    origin.push("app", "v1", &image);
    proxy.with("host", "origin.test:5000").get("/v2/app/manifests/v1").expect(200);
    assert!(first.requests().is_empty() && origin.blob_bytes() < image.size() + 10_000);
}

#[test]
fn it_is_never_an_open_proxy() {
    let ((origin, proxy), stranger) = (start(&[]), Origin::start());
    for path in ["/v2/", "/v2/token", "/v2/app/manifests/v1", "/v2/origin.test/app/manifests/v1", "/"] {
        assert_eq!(status_line(&proxy, &format!("GET {}{path}", stranger.url())), "HTTP/1.1 403");
    }
    for target in [stranger.address(), "origin.test:443"] {
        assert_eq!(status_line(&proxy, &format!("CONNECT {target}")), "HTTP/1.1 405");
    }
    assert!(stranger.requests().is_empty() && origin.requests().is_empty());
}

#[test]
fn an_upstream_that_leads_back_here_is_named() {
    let address = TcpListener::bind("127.0.0.3:0").unwrap().local_addr().unwrap().to_string();
    let proxy = Proxy::start(BINARY, &["--listen", &address, "--upstream", &format!("origin.test=http://{address}")]);
    proxy.get("/v2/app/manifests/v1").expect(503);
    assert!(proxy.logged("leads back to this proxy") > 0);
}

#[test]
fn read_ahead_that_is_still_queued_is_called_off_when_its_node_leaves() {
    let (origin, blob) = (Origin::start(), noise(1, 200 * MIB));
    let config = format!("[[upstream]]\nname = 'origin.test'\nurl = '{}'\nmax_connections = 4", origin.url());
    let (proxy, path) = (Launch::new(BINARY, &[]).config(&config).start(), origin.push_blob("app", &blob));
    origin.hold_from(MIB);
    drop(proxy.with("range", "bytes=0-").open(&path));
    eventually("read-ahead has begun", || (origin.requests().len() > 1).then_some(()));
    thread::sleep(Duration::from_secs(2));
    let begun = origin.requests().len();
    origin.release();
    proxy.range(&path, &format!("{}-", blob.len() - 1)).expect(206);
    thread::sleep(Duration::from_millis(500));
    assert_eq!(origin.requests().len(), begun + 1);
    assert!(proxy.get(&path).body == blob && origin.blob_bytes() == blob.len() as u64);
}
