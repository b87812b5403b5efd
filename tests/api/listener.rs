//! Named clients, address ranges, TLS and load balancers.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    process::Stdio,
    time::{Duration, Instant},
};

use reqwest::{Method, Version};
use rig::{Authority, Client, Daemon, Image, Launch, Layer, Origin, Proxy, eventually, noise};

use crate::{BINARY, MIB, start};

const TAG: &str = "/v2/team/app/manifests/v1";

fn hash_of(password: &str) -> String {
    let mut command = Daemon::command(BINARY);
    let mut child = command.arg("hash-password").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    writeln!(child.stdin.take().unwrap(), "{password}").unwrap();
    String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap().trim().into()
}

fn with_images() -> Origin {
    let origin = Origin::start();
    ["team/app", "other/app"].iter().for_each(|name| origin.push(name, "v1", &Image::new(&[Layer::seeded(1, 100)])));
    origin
}

#[test]
fn named_clients_read_their_own_repositories_and_their_secrets_go_no_further() {
    let (origin, authority, folder) = (with_images(), Authority::default(), rig::scratch());
    let (own, token_file) = (authority.issue(&["127.0.0.1"]), folder.path().join("token"));
    fs::write(&token_file, "first-token\n").unwrap();
    let client =
        |name, proof: String| format!("[[client]]\nname = '{name}'\n{proof}\nrepositories = ['origin.test/team/**']\n");
    let config = [
        format!(
            "access = 'clients'\ntls_cert = '{}'\ntls_key = '{}'\ntls_client_ca = '{}'\n",
            own.cert,
            own.key,
            authority.path()
        ),
        format!("[[upstream]]\nname = 'origin.test'\nurl = '{}'\n", origin.url()),
        format!("[[upstream]]\nname = 'their.test'\nurl = '{}'\naccess = 'passthrough'\n", origin.url()),
        format!("[[upstream]]\nname = 'open.test'\nurl = '{}'\naccess = 'open'\n", origin.url()),
        client("ci", format!("password_hash = '{}'", hash_of("hunter2"))),
        client("fleet", format!("token.file = {token_file:?}")),
        client("node", "certificate = 'gpu.nodes.test'".into()),
    ];
    origin.behave(|origin| origin.bearer = true);
    let proxy = Launch::new(BINARY, &["--log-level", "error"]).config(&config.concat()).start();
    let (stranger, certified) = (Client::secure(&proxy.address, &authority, None), |name| {
        Client::secure(&proxy.address, &authority, Some(&authority.issue(&["some-node", name])))
    });

    let bearer = stranger.with("authorization", "Bearer first-token");
    for known in [
        stranger.login("ci:hunter2"),
        stranger.login("any:first-token"),
        bearer.clone(),
        certified("gpu.nodes.test"),
        certified("gpu.nodes.test").login("pod:secret"),
    ] {
        known.get(TAG).expect(200);
        assert_eq!(known.get("/v2/other/app/manifests/v1").refusal(), (403, "DENIED".into()));
    }
    for unknown in
        [stranger.clone(), stranger.login("ci:hunter3"), stranger.login("fleet:hunter2"), certified("cpu.nodes.test")]
    {
        assert!(
            unknown.get(TAG).expect(401).header("www-authenticate").starts_with("Bearer realm=\"https://127.0.0.1:")
        );
        unknown.get("/v2/open.test/other/app/manifests/v1").expect(200);
    }
    let impostor = Client::secure(&proxy.address, &authority, Some(&Authority::default().issue(&["gpu.nodes.test"])));
    assert!(!impostor.request(Method::GET, TAG).send().is_ok_and(|answer| answer.status() == 200));

    stranger.login("ci:hunter2").get("/v2/their.test/team/app/manifests/v1").expect(200);
    assert!(
        origin.requests().iter().all(|seen| !seen.header("authorization").unwrap_or_default().starts_with("Basic"))
    );
    for (client, decision) in [("ci", "allowed"), ("node", "refused"), ("fleet", "allowed")] {
        let is_line = |line: &str| {
            line.contains(&format!("audit client={client} ")) && line.contains(&format!("decision={decision}"))
        };
        assert!(proxy.daemon.log().lines().any(is_line), "{client}");
    }

    fs::write(&token_file, "second-token").unwrap();
    eventually("the first token is withdrawn", || (bearer.get(TAG).status == 401).then_some(()));
    stranger.login("any:second-token").get(TAG).expect(200);
}

#[test]
fn tls_speaks_both_versions_and_takes_a_new_certificate_without_dropping_a_download() {
    let (first, second) = (Authority::default(), Authority::default());
    let own = first.issue(&["127.0.0.1"]);
    let ((origin, proxy), blob) = (start(&["--tls-cert", &own.cert, "--tls-key", &own.key]), noise(1, 4 * MIB));
    let path = origin.push_blob("app", &blob);
    origin.hold_from(MIB);
    let trusted = reqwest::Certificate::from_pem(first.pem().as_bytes());
    let old_client =
        Client::build(format!("https://{}", proxy.address), |http| http.tls_certs_only(trusted).http1_only());
    let downloads = [old_client.open(&path), Client::secure(&proxy.address, &first, None).open(&path)];
    assert_eq!(downloads.each_ref().map(|download| download.version()), [Version::HTTP_11, Version::HTTP_2]);

    let renewed = second.issue(&["127.0.0.1"]);
    fs::copy(&renewed.cert, &own.cert).unwrap();
    eventually("half a renewal is noticed", || (proxy.logged("keeping the last") > 0).then_some(()));
    Client::secure(&proxy.address, &first, None).get("/v2/").expect(200);
    fs::copy(&renewed.key, &own.key).unwrap();
    eventually("the renewal is loaded", || (proxy.logged("loaded new TLS") > 0).then_some(()));
    Client::secure(&proxy.address, &second, None).get("/v2/").expect(200);

    origin.release();
    downloads.into_iter().for_each(|download| assert!(download.bytes().unwrap() == blob));
}

/// The status line of the answer, if there is one.
fn through_balancer(proxy: &Proxy, header: &[u8]) -> String {
    head_through_balancer(proxy, header).lines().next().unwrap_or_default().into()
}

fn head_through_balancer(proxy: &Proxy, header: &[u8]) -> String {
    let (mut socket, mut answer) = (TcpStream::connect(&proxy.address).unwrap(), String::new());
    let request =
        format!("HEAD {TAG} HTTP/1.1\r\nHost: localhost\r\nX-Forwarded-For: 10.1.0.9\r\nConnection: close\r\n\r\n");
    socket.write_all(&[header, request.as_bytes()].concat()).unwrap();
    let _ = socket.read_to_string(&mut answer);
    answer
}

#[test]
fn a_balancer_that_was_reached_on_port_443_is_taken_to_have_ended_tls() {
    let (origin, mut proxy) = crate::start(&["--access", "passthrough"]);
    origin.behave(|origin| origin.bearer = true);
    origin.inject(|_| Some(rig::Fault::Status(401)));
    proxy.restart(&["--proxy-protocol-from", "127.0.0.1"]);
    for (port, realm) in [(443_u16, "https://localhost/"), (80, "http://localhost/")] {
        let header =
            [&b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c"[..], &[10, 1, 0, 9, 10, 0, 0, 1, 0, 1], &port.to_be_bytes()];
        assert!(head_through_balancer(&proxy, &header.concat()).contains(realm));
    }
}

#[test]
fn only_a_listed_balancer_can_name_the_address_that_is_judged() {
    let from = |address: [u8; 4]| {
        [&b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x18"[..], &address, &[10, 0, 0, 1, 0, 1, 0, 2], b"\xea\0\x09\x01vpce-0a\n"]
            .concat()
    };
    let origin = with_images();
    let mut proxy = crate::proxy(&origin, &["--allow-from", "10.1.0.0/16"]);
    assert_eq!(through_balancer(&proxy, b""), "HTTP/1.1 403 Forbidden");
    assert_eq!(through_balancer(&proxy, &from([10, 1, 0, 9])), "HTTP/1.1 400 Bad Request");

    proxy.restart(&["--proxy-protocol-from", "127.0.0.1"]);
    assert_eq!(through_balancer(&proxy, &from([10, 1, 0, 9])), "HTTP/1.1 200 OK");
    assert_eq!(proxy.logged(r#"address=10.1.0.9 endpoint="vpce-0a\n" repository=origin.test/team/app tag=v1"#), 1);
    assert_eq!(through_balancer(&proxy, &from([10, 2, 0, 9])), "HTTP/1.1 403 Forbidden");
    assert_eq!(through_balancer(&proxy, b""), "");
    eventually("the missing header is named", || (proxy.logged("sent no PROXY protocol v2 header") == 1).then_some(()));
}

#[test]
fn a_draining_proxy_stays_until_its_last_answer_has_been_received() {
    // It is more than the client's socket takes unread, and less than the proxy's.
    let ((origin, mut proxy), layer) = (start(&[]), Layer::seeded(1, MIB / 2));
    origin.push("app", "v1", &Image::new(std::slice::from_ref(&layer)));
    let mut client = TcpStream::connect(&proxy.address).unwrap();
    write!(client, "GET /v2/app/blobs/{} HTTP/1.1\r\nHost: localhost\r\n\r\n", layer.digest).unwrap();
    client.peek(&mut [0]).unwrap();
    proxy.daemon.terminate();
    let signalled = Instant::now();
    proxy.daemon.until("its answer is read", |_| (signalled.elapsed() > Duration::from_secs(2)).then_some(()));
    let mut answer = Vec::new();
    client.read_to_end(&mut answer).unwrap();
    assert!(answer.ends_with(&layer.bytes) && proxy.daemon.exit_status().success());
}

#[test]
fn beside_tls_a_plain_client_reads_what_is_public_and_is_never_asked_for_credentials() {
    let (public, private, authority) = (with_images(), with_images(), Authority::default());
    private.behave(|origin| (origin.bearer, origin.logins) = (true, Some(vec!["pod:secret".into()])));
    let (own, other) = (authority.issue(&["127.0.0.1"]), format!("private.test={}", private.url()));
    let (cert, key, path) = (&*own.cert, &*own.key, "/v2/private.test/team/app/manifests/v1");
    let flags = ["--access", "passthrough", "--upstream", &other, "--tls-cert", cert, "--tls-key", key];
    let mut proxy = crate::proxy(&public, &[&flags[..], &["--admin-tls-cert", cert, "--admin-tls-key", key]].concat());
    assert!(proxy.request(Method::GET, TAG).send().is_err());

    proxy.restart(&["--plain-http", "anonymous"]);
    let secure = Client::secure(&proxy.address, &authority, None);
    secure.get(path).expect(401);
    secure.login("pod:secret").get(path).expect(200);
    proxy.with("x-forwarded-proto", "https").get(path).expect(401);
    for (path, status) in [("/v2/", 200), (TAG, 200), ("/v2/team/none/manifests/v1", 404)] {
        proxy.get(path).expect(status);
    }
    for (client, path) in
        [(Client::clone(&proxy), path), (proxy.login("pod:secret"), path), (Client::clone(&proxy), "/v2/token")]
    {
        let refused = client.get(path).expect(403);
        assert!(refused.text().contains("only over TLS") && refused.header("www-authenticate").is_empty());
    }
    proxy.with("host", "page.example").get(TAG).expect(403);
    let admin = Client::secure(proxy.admin.base().trim_start_matches("http://"), &authority, None);
    admin.get("/readyz").expect(200);
    proxy.admin.get("/readyz").expect(200);

    proxy.restart(&["--plain-http", "always"]);
    proxy.login("pod:secret").get(path).expect(200);
}
