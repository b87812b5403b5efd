//! Past a limit, the answer is quick and clear, and others are still served.

use std::{
    io::{Read, Write},
    net::TcpStream,
    time::Duration,
};

use rig::{Client, Daemon, Image, Layer, Origin, Proxy, eventually, gzip, noise};

use crate::{BINARY, MIB, index::covered, referrers::soci_path};

/// It indexes every layer, under a cap on memory and time. The allocator reserves memory a GiB at a time.
fn start(more: &[&str]) -> (Origin, Proxy) {
    let origin = Origin::start();
    let proxy = origin.launch(BINARY, &[&["--min-layer-size", "0"], more].concat()).start();
    proxy.daemon.cap(2_000_000_000, 120);
    (origin, proxy)
}

pub fn get(path: &str) -> String {
    format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n")
}

pub fn ask(proxy: &Proxy, request: &str) -> TcpStream {
    let mut socket = TcpStream::connect(&proxy.address).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    let _ = socket.write_all(request.as_bytes());
    socket
}

pub fn status(socket: &mut TcpStream) -> String {
    let mut line = [0; 12];
    socket.read_exact(&mut line).unwrap();
    line[9..].escape_ascii().to_string()
}

/// With `--max-answers 2`, a client has one answer at a time. This returns once the proxy has let go of it.
pub fn until_the_answer_has_ended(origin: &Origin, proxy: &Proxy) {
    let path = origin.push_blob("other", &noise(0, 10));
    eventually("the answer has ended", || (proxy.get(&path).status == 200).then_some(()));
}

pub fn from_another_address(proxy: &Proxy) -> Client {
    Client::build(proxy.base().into(), |http| http.tls_certs_only([]).local_address(Some([127, 0, 0, 2].into())))
}

#[test]
fn a_client_that_stalls_its_answers_gets_half_of_them_and_loses_those_in_time() {
    let (origin, proxy) = start(&["--max-answers", "8", "--client-timeout", "10s"]);
    let path = origin.push_blob("app", &noise(1, 40 * MIB));
    let mut stalled = [(); 6].map(|()| {
        let mut socket = ask(&proxy, &get(&path));
        (status(&mut socket), socket)
    });
    assert_eq!(stalled.each_ref().map(|(status, _)| &**status), ["200", "200", "200", "200", "503", "503"]);
    from_another_address(&proxy).range(&path, "0-9").expect(206);
    eventually("they are dropped", || (proxy.range(&path, "0-9").status == 206).then_some(()));
    eventually("the client is told", || stalled[0].1.write_all(b"x").err());
}

#[test]
fn an_http2_stream_that_is_not_read_loses_its_place_although_its_connection_is_busy() {
    let (origin, proxy) = start(&["--max-answers", "2", "--client-timeout", "3s"]);
    let path = origin.push_blob("app", &noise(1, 8 * MIB));
    let http2 = Client::build(proxy.base().into(), |http| {
        http.tls_certs_only([]).http2_prior_knowledge().http2_initial_stream_window_size(1000)
    });
    for range in ["0-", "0-9999"] {
        let _unread = eventually("there is a place", || {
            Some(http2.with("range", &format!("bytes={range}")).open(&path)).filter(|answer| answer.status() == 206)
        });
        proxy.range(&path, "0-9").expect(503);
        eventually("it is dropped", || {
            assert_eq!(http2.get("/v2/").expect(200).header("content-length"), "2");
            (proxy.range(&path, "0-9").status == 206).then_some(())
        });
    }
}

#[test]
fn nodes_past_the_limit_of_those_waiting_are_told_so_while_others_are_served() {
    let ((origin, proxy), image) = (start(&["--max-connections", "200"]), Image::new(&[Layer::seeded(1, 2 * MIB)]));
    let path = origin.push_blob("app", &noise(2, 100));
    origin.push("app", "v1", &image);
    origin.hold_from(MIB);
    let mut waiting = [(); 50].map(|()| ask(&proxy, &get("/v2/app/manifests/v1-soci")));
    eventually("they wait", || (proxy.metric("soci_proxy_waiting_nodes") == 50.0).then_some(()));

    let refused = proxy.get(&soci_path(&image)).expect(503);
    assert!(refused.json().to_string().contains("too many requests") && refused.header("retry-after") == "1");
    proxy.get(&path).expect(200);
    from_another_address(&proxy).get("/v2/app/manifests/v1").expect(200);
    origin.release();
    waiting.iter_mut().for_each(|socket| assert_eq!(status(socket), "200"));
    assert_eq!(covered(&proxy, &image).len(), 1);
}

fn of_many_layers(seed: u64, layers: u64) -> Image {
    Image::new(&Vec::from_iter((0..layers).map(|nth| Layer::seeded(10_000 * seed + nth, 10))))
}

#[test]
fn an_image_of_too_many_layers_is_served_without_an_index() {
    let ((origin, proxy), image) = (start(&[]), of_many_layers(1, 1001));
    origin.push("app", "v1", &image);
    assert!(covered(&proxy, &image).is_empty());
    assert!(proxy.logged("over 1,000 layers") == 1 && origin.blob_bytes() <= image.config.len() as u64);
    proxy.get("/v2/app/manifests/v1").expect(200);
}

#[test]
fn a_full_queue_of_builds_turns_large_images_away_and_still_takes_small_ones() {
    let (origin, proxy) = start(&[]);
    let (large, small) = ([1, 2, 3, 4, 5, 6, 7, 8].map(|seed| of_many_layers(seed, 1000)), of_many_layers(9, 2));
    for image in large.iter().chain([&small]) {
        origin.push("app", &image.manifest.digest, image);
        proxy.get(&format!("/v2/app/manifests/{}", image.manifest.digest)).expect(200);
        proxy.get(&format!("/v2/app/blobs/{}", rig::digest(&image.config))).expect(200);
    }
    origin.hold_from(0);
    let is_waiting = |image| proxy.get(&soci_path(image)).expect(200).next_page().is_some();
    std::thread::scope(|scope| large.iter().for_each(|image| drop(scope.spawn(|| is_waiting(image)))));
    eventually("one is turned away", || (proxy.logged("too many layers are waiting") == 1).then_some(()));
    assert!(is_waiting(&small));
    origin.release();
    assert_eq!((covered(&proxy, &small).len(), proxy.logged("has a SOCI index")), (2, 1));
}

#[test]
fn connections_past_the_limit_are_told_so_until_there_is_room() {
    let (_origin, proxy) = start(&["--max-connections", "6"]);
    let open = [(); 4].map(|()| {
        let mut socket = ask(&proxy, &get("/v2/"));
        (status(&mut socket), socket)
    });
    assert_eq!(open.each_ref().map(|(status, _)| &**status), ["200", "200", "200", "503"]);
    from_another_address(&proxy).get("/v2/").expect(200);
    drop(open);
    eventually("there is room again", || (Client::new(&proxy.address).get("/v2/").status == 200).then_some(()));
}

#[test]
fn silent_connections_are_closed() {
    let (_origin, proxy) = start(&["--client-timeout", "1s"]);
    let mut silent = ["", "PRI * HT", "GET /v2/ HTTP/1.1\r\nHo"].map(|start| ask(&proxy, start));
    silent.iter_mut().for_each(|socket| assert!(socket.read_to_end(&mut Vec::new()).is_ok()));
}

#[test]
fn podman_gets_its_thousand_ranges_and_a_400_beyond() {
    let (origin, proxy) = start(&[]);
    let path = origin.push_blob("app", &noise(1, MIB));
    let ranges = |count| Vec::from_iter((0..count).map(|nth| format!("{0}-{0}", 10 * nth))).join(",");
    assert_eq!([1024, 1025].map(|count| proxy.range(&path, &ranges(count)).status), [206, 400]);
}

#[test]
fn headers_that_are_too_many_or_too_long_are_refused() {
    let (_origin, proxy) = start(&[]);
    let answer = |headers: String| status(&mut ask(&proxy, &format!("GET /v2/ HTTP/1.1\r\n{headers}\r\n")));
    assert_eq!(answer("X: y\r\n".repeat(101)), "431");
    // Headers just over the limit are complete by the time that hyper checks their size, so it lets them pass.
    for (size, expected) in [(407 << 10, "200"), (408 << 10, "431"), (500_000, "431")] {
        assert_eq!(answer(format!("X: {}\r\n", "y".repeat(size))), expected, "{size}");
    }
}

/// Why `layer` gets no zTOC, under a cap on memory and time.
fn refusal_of(layer: &[u8]) -> String {
    let (folder, mut command) = (rig::scratch(), Daemon::command("prlimit"));
    std::fs::write(folder.path().join("layer"), layer).unwrap();
    command.args(["--data=3000000000", "--cpu=240", BINARY, "ztoc", "layer", "--output", "ztoc"]).current_dir(&folder);
    String::from_utf8(command.output().unwrap().stderr).unwrap()
}

#[test]
fn a_layer_of_ten_million_entries_is_refused() {
    let said = refusal_of(&gzip(&rig::archive(&[("empty", b"")])[..512].repeat(10_000)).repeat(1000));
    assert!(said.contains("over three million entries"), "{said}");
}

#[test]
fn a_layer_of_a_terabyte_of_zeros_is_refused() {
    let mut header = tar::Header::new_gnu();
    header.set_path("zeros").unwrap();
    header.set_size(1 << 40);
    header.set_cksum();
    let said = refusal_of(&[&gzip(header.as_bytes())[..], &gzip(&vec![0; 64 * MIB]).repeat(400)].concat());
    assert!(said.contains("expands over 200 times"), "{said}");
}

#[test]
fn zeros_after_the_end_of_the_archive_count_as_expansion() {
    let archive = gzip(&rig::archive(&[("file", b"x")]));
    let said = refusal_of(&[&archive[..], &gzip(&vec![0; 64 * MIB]).repeat(400)].concat());
    assert!(said.contains("expands over 200 times"), "{said}");
}
