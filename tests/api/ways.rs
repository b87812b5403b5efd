//! Every way in, and clients that leave early.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
};

use rig::{Client, Image, Launch, Layer, Origin, Proxy, noise};

use crate::{BINARY, MIB, limits::until_the_answer_has_ended, start};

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
    let proxy = Launch::new(BINARY, &["--max-answers", "2"]).config(&config).start();
    let [path, later] = [&blob, &noise(2, 40 * MIB)].map(|own| origin.push_blob("app", own));
    origin.hold_from(60 * MIB);
    // By then the read-ahead is 48 MiB, which is six requests, and blobs have three connections.
    proxy.open(&path).read_exact(&mut vec![0; 59 * MIB]).unwrap();
    until_the_answer_has_ended(&origin, &proxy);
    origin.release();
    // Its requests queue behind any that are left.
    proxy.get(&later).expect(200);
    let starts = origin
        .requests()
        .into_iter()
        .filter(|seen| seen.path == path)
        .filter_map(|seen| seen.header("range")?.strip_prefix("bytes=")?.split_once('-')?.0.parse::<usize>().ok());
    let furthest = starts.max().unwrap() / MIB;
    assert!((50..60 + 3 * 8).contains(&furthest), "{furthest}");
    assert!(proxy.get(&path).body == blob && origin.blob_bytes() == (blob.len() + 40 * MIB + 10) as u64);
}
