//! Past a limit, the answer is quick and clear, and others are still served.

use std::{
    io::{Read, Write},
    net::TcpStream,
    time::Duration,
};

use rig::{Client, Daemon, Proxy, eventually, gzip, noise};

use crate::{BINARY, MIB, start};

fn ask(proxy: &Proxy, request: &str) -> TcpStream {
    let mut socket = TcpStream::connect(&proxy.address).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    let _ = socket.write_all(request.as_bytes());
    socket
}

fn status(socket: &mut TcpStream) -> String {
    let mut line = [0; 12];
    socket.read_exact(&mut line).unwrap();
    line[9..].escape_ascii().to_string()
}

fn from_another_address(proxy: &Proxy) -> Client {
    Client::build(proxy.base().into(), |http| http.tls_certs_only([]).local_address(Some([127, 0, 0, 2].into())))
}

#[test]
fn a_client_that_stalls_its_answers_gets_half_of_them_and_loses_those_in_time() {
    let (origin, proxy) = start(&["--max-answers", "8", "--client-timeout", "5s"]);
    let path = origin.push_blob("app", &noise(1, 40 * MIB));
    let mut stalled = [(); 6].map(|()| {
        let mut socket = ask(&proxy, &format!("GET {path} HTTP/1.1\r\nHost: proxy\r\n\r\n"));
        (status(&mut socket), socket)
    });
    assert_eq!(stalled.each_ref().map(|(status, _)| &**status), ["200", "200", "200", "200", "503", "503"]);
    from_another_address(&proxy).range(&path, "0-9").expect(206);
    eventually("they are dropped", || (proxy.range(&path, "0-9").status == 206).then_some(()));
    eventually("the client is told", || stalled[0].1.write_all(b"x").err());
}

#[test]
fn connections_past_the_limit_are_told_so_and_silent_ones_are_closed() {
    let (_origin, proxy) = start(&["--max-connections", "6", "--client-timeout", "3s"]);
    let mut silent = ["", "PRI * HT", "GET /v2/ HTTP/1.1\r\nHo"].map(|start| ask(&proxy, start));
    // For the proxy to have accepted them.
    std::thread::sleep(Duration::from_millis(500));
    eventually("the fourth is turned away", || {
        (status(&mut ask(&proxy, "GET /v2/ HTTP/1.1\r\nHost: x\r\n\r\n")) == "503").then_some(())
    });
    from_another_address(&proxy).get("/v2/").expect(200);
    silent.iter_mut().for_each(|socket| assert!(socket.read_to_end(&mut Vec::new()).is_ok()));
    eventually("there is room again", || (Client::new(&proxy.address).get("/v2/").status == 200).then_some(()));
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
    for headers in ["X: y\r\n".repeat(101), format!("X: {}\r\n", "y".repeat(500_000))] {
        assert_eq!(status(&mut ask(&proxy, &format!("GET /v2/ HTTP/1.1\r\n{headers}\r\n"))), "431");
    }
}

#[test]
fn a_layer_of_a_terabyte_of_zeros_is_refused_under_a_cap_on_memory_and_time() {
    let (folder, mut header) = (rig::scratch(), tar::Header::new_gnu());
    header.set_path("zeros").unwrap();
    header.set_size(1 << 40);
    header.set_cksum();
    let layer = [&gzip(header.as_bytes())[..], &gzip(&vec![0; 64 * MIB]).repeat(400)].concat();
    std::fs::write(folder.path().join("layer"), layer).unwrap();
    let mut command = Daemon::command("prlimit");
    command.args(["--data=2000000000", "--cpu=120", BINARY, "ztoc", "layer", "--output", "ztoc"]).current_dir(&folder);
    let said = String::from_utf8(command.output().unwrap().stderr).unwrap();
    assert!(said.contains("expands over 200 times"), "{said}");
}
