//! Random ranges of a cached blob over TLS. Each server has one core, and the client another.

use std::{io, sync::Arc, time::Instant};

use futures_util::future::{select, try_join_all};
use rig::{Authority, Client, Network};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::{
    TlsConnector,
    client::TlsStream,
    rustls::{
        ClientConfig, RootCertStore,
        crypto::{CryptoProvider, aws_lc_rs},
        pki_types::{CertificateDer, pem::PemObject},
    },
};

use crate::{
    bench::{Bench, REPOSITORY},
    generator::{CONNECTIONS, DURATION, Load, READ, parse},
    nginx::Nginx,
    report::{Report, Target},
    warm::{BLOB, SIZES, in_turns, on_core, show},
};

type Stream = TlsStream<tokio::io::BufReader<TcpStream>>;

pub fn measure(bench: &Bench, report: &mut Report) {
    let (blob, authority) = (rig::noise(1, BLOB), Authority::default());
    let (path, own) = (bench.origin.push_blob(REPOSITORY, &blob), authority.issue(&[Network::HOST]));
    let start =
        || (bench.proxy(&["--tls-cert", &own.cert, "--tls-key", &own.key]), Nginx::secure(&bench.origin.url(), &own));
    let (proxy, nginx) = on_core(0, start);
    let servers = [&proxy.address, &nginx.address];
    servers.iter().for_each(|server| assert!(Client::secure(server, &authority, None).get(&path).body == blob));
    rustix::fs::sync();

    for (protocol, (name, length)) in ["http/1.1", "h2"].into_iter().flat_map(|own| SIZES.map(|size| (own, size))) {
        let connector = connector(&authority, protocol);
        let rate = |address: &String| {
            let load = Load { address, path: &path, headers: "", blob: &blob, length, discards: false };
            on_core(1, || rate(&load, &connector))
        };
        let [ours, theirs] = bench.medians(|| in_turns(|| servers.map(rate)));
        let (measure, peer) =
            (format!("Warm {name} ranges over TLS, {protocol}"), format!("nginx: {}", show(theirs, length)));
        report.add(&measure, show(ours, length), peer, ours / theirs, Target::AtLeast(1.2));
    }
}

/// It has the cipher that Go prefers.
fn connector(authority: &Authority, protocol: &str) -> TlsConnector {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::from_pem_file(authority.path()));
    let cipher_suites = vec![aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256];
    let builder =
        ClientConfig::builder_with_provider(CryptoProvider { cipher_suites, ..aws_lc_rs::default_provider() }.into());
    let builder = builder.with_safe_default_protocol_versions().expect("TLS 1.3");
    let mut config = builder.with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = vec![protocol.into()];
    Arc::new(config).into()
}

/// Answers a second, without the handshakes.
fn rate(load: &Load, connector: &TlsConnector) -> f64 {
    let connect = async |_| {
        let socket = TcpStream::connect(load.address).await?;
        socket.set_nodelay(true)?;
        // rustls reads 4 KiB at a time, which would make the client the slower side.
        connector
            .connect(Network::HOST.try_into().expect("an address"), tokio::io::BufReader::with_capacity(READ, socket))
            .await
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().expect("a runtime");
    let streams = runtime.block_on(try_join_all((0..CONNECTIONS).map(connect))).expect("connections");
    let started = Instant::now();
    let one = async |(stream, seed): (Stream, u64)| match stream.get_ref().1.alpn_protocol() {
        Some(b"h2") => over_http2(load, stream, seed, started).await.map_err(io::Error::other),
        _ => over_http1(load, stream, seed, started).await,
    };
    let answers = runtime.block_on(try_join_all(streams.into_iter().zip(1..).map(one))).expect("whole answers");
    answers.iter().sum::<f64>() / started.elapsed().as_secs_f64()
}

async fn over_http1(load: &Load<'_>, mut stream: Stream, mut random: u64, started: Instant) -> io::Result<f64> {
    let (Load { path, address, length, .. }, mut buffer, mut answers) = (load, vec![0; 64 << 10], 0.0);
    while started.elapsed() < DURATION {
        let first = load.next_start(&mut random);
        let request =
            format!("GET {path} HTTP/1.1\r\nHost: {address}\r\nRange: bytes={first}-{}\r\n\r\n", first + length - 1);
        stream.write_all(request.as_bytes()).await?;
        let read = stream.read(&mut buffer).await?;
        let (head, status, stated) = parse(&buffer[..read]).expect("the headers in one record");
        assert!((status, stated) == (206, *length) && load.blob[first..].starts_with(&buffer[head..read]));
        let mut left = length - (read - head);
        while left > 0 {
            let read = stream.read(&mut buffer).await?;
            assert!(read > 0, "the server hung up");
            left -= read;
        }
        answers += 1.0;
    }
    Ok(answers)
}

/// It has Go's windows, and the default frame size.
async fn over_http2(load: &Load<'_>, stream: Stream, mut random: u64, started: Instant) -> Result<f64, h2::Error> {
    let mut settings = h2::client::Builder::new();
    settings.initial_window_size(4 << 20).initial_connection_window_size(1 << 30);
    let (mut sender, connection) = settings.handshake::<_, &[u8]>(stream).await?;
    let ask = Box::pin(async move {
        let mut answers = 0.0;
        while started.elapsed() < DURATION {
            let first = load.next_start(&mut random);
            let request = http::Request::get(format!("https://{}{}", load.address, load.path));
            let request = request.header("range", format!("bytes={first}-{}", first + load.length - 1)).body(());
            sender = sender.ready().await?;
            let answer = sender.send_request(request.expect("a valid request"), true)?.0.await?;
            assert_eq!(answer.status(), 206);
            let (mut body, mut received) = (answer.into_body(), 0);
            while let Some(piece) = body.data().await.transpose()? {
                assert!(received > 0 || load.blob[first..].starts_with(&piece));
                body.flow_control().release_capacity(piece.len())?;
                received += piece.len();
            }
            assert_eq!(received, load.length);
            answers += 1.0;
        }
        Ok(answers)
    });
    match select(ask, connection).await {
        futures_util::future::Either::Left((answers, _)) => answers,
        futures_util::future::Either::Right((ended, _)) => panic!("the connection ended: {ended:?}"),
    }
}
