//! Asks for random ranges as fast as a server answers, from one thread, and checks each answer's
//! status, length and first bytes.

use std::{
    io,
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use futures_util::future::try_join_all;
use rustix::net::{RecvFlags, recv};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::{TcpSocket, TcpStream},
};

pub const CONNECTIONS: u64 = 16;
pub const READ: usize = 256 << 10;
/// Short, because a shared machine changes speed from one second to the next.
pub const DURATION: Duration = Duration::from_millis(500);

pub struct Load<'a> {
    pub address: &'a str,
    pub path: &'a str,
    /// Further header lines, each with its CRLF.
    pub headers: &'a str,
    pub blob: &'a [u8],
    pub length: usize,
    /// Has the kernel drop each body uncopied. Behind `sendfile`, nothing then touches the bytes at all.
    pub discards: bool,
}

impl Load<'_> {
    /// Answers a second.
    pub fn rate(&self) -> f64 {
        let started = Instant::now();
        self.times().len() as f64 / started.elapsed().as_secs_f64()
    }

    /// How long each answer took.
    pub fn times(&self) -> Vec<Duration> {
        let (runtime, started) =
            (tokio::runtime::Builder::new_current_thread().enable_io().build().expect("a runtime"), Instant::now());
        runtime
            .block_on(try_join_all((1..=CONNECTIONS).map(|seed| self.connection(seed, started))))
            .expect("whole answers")
            .concat()
    }

    /// Where the next random range begins.
    pub fn next_start(&self, random: &mut u64) -> usize {
        *random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (*random >> 32) as usize % (self.blob.len() - self.length)
    }

    async fn connection(&self, mut random: u64, started: Instant) -> io::Result<Vec<Duration>> {
        let (mut connection, mut times) = (Connection::open(self.address).await?, Vec::new());
        while started.elapsed() < DURATION {
            let first = self.next_start(&mut random);
            let (Self { path, address, headers, .. }, last) = (self, first + self.length - 1);
            let request =
                format!("GET {path} HTTP/1.1\r\nHost: {address}\r\n{headers}Range: bytes={first}-{last}\r\n\r\n");
            let asked_at = Instant::now();
            let answer = connection.ask(&request, self.discards).await?;
            times.push(asked_at.elapsed());
            assert_eq!((answer.status, answer.length), (206, self.length));
            assert!(self.blob[first..].starts_with(answer.start), "wrong bytes at {first}");
        }
        Ok(times)
    }
}

pub struct Connection {
    socket: TcpStream,
    head: [u8; 2048],
    body: Vec<u8>,
}

pub struct Answer<'a> {
    pub status: u16,
    pub length: usize,
    /// The status line and the headers.
    pub head: &'a [u8],
    /// What came of the body along with the headers.
    pub start: &'a [u8],
}

impl Connection {
    pub async fn open(address: &str) -> io::Result<Self> {
        Self::open_from(Ipv4Addr::UNSPECIFIED, address).await
    }

    pub async fn open_from(own: Ipv4Addr, address: &str) -> io::Result<Self> {
        let socket = TcpSocket::new_v4()?;
        socket.bind((own, 0).into())?;
        let socket = socket.connect(address.parse().map_err(io::Error::other)?).await?;
        Ok(Self { socket, head: [0; 2048], body: vec![0; READ] })
    }

    pub async fn ask(&mut self, request: &str, discards: bool) -> io::Result<Answer<'_>> {
        let Self { socket, head, body } = self;
        socket.write_all(request.as_bytes()).await?;
        let mut filled = 0;
        let (size, status, length) = loop {
            let read = socket.read(&mut head[filled..]).await?;
            assert!(read > 0, "the server hung up");
            filled += read;
            if let Some(parsed) = parse(&head[..filled]) {
                break parsed;
            }
        };
        let mut left = length - (filled - size);
        while left > 0 {
            let flags = if discards { RecvFlags::TRUNC } else { RecvFlags::empty() };
            let received = socket
                .async_io(Interest::READABLE, || Ok(recv(&*socket, &mut body[..left.min(READ)], flags)?.1))
                .await?;
            assert!(received > 0, "the server hung up");
            left -= received;
        }
        Ok(Answer { status, length, head: &head[..size], start: &head[size..filled] })
    }
}

/// The size of the headers, the status and the body's length, once the headers are complete.
pub fn parse(bytes: &[u8]) -> Option<(usize, u16, usize)> {
    let mut headers = [httparse::EMPTY_HEADER; 32];
    let mut response = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(size) = response.parse(bytes).expect("HTTP") else { return None };
    let length = response.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
    Some((
        size,
        response.code?,
        length.and_then(|length| str::from_utf8(length.value).ok()?.parse().ok()).expect("a length"),
    ))
}
