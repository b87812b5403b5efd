//! Asks for random ranges as fast as a server answers, from one thread, and checks each answer's
//! status, length and first bytes.

use std::{
    io,
    time::{Duration, Instant},
};

use futures_util::future::try_join_all;
use rustix::net::{RecvFlags, recv};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::TcpStream,
};

const CONNECTIONS: u64 = 16;
const READ: usize = 256 << 10;
/// Short, because a shared machine changes speed from one second to the next.
const DURATION: Duration = Duration::from_millis(500);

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
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().expect("a runtime");
        let started = Instant::now();
        let counts = runtime.block_on(try_join_all((1..=CONNECTIONS).map(|seed| self.connection(seed, started))));
        counts.expect("whole answers").iter().sum::<u32>() as f64 / started.elapsed().as_secs_f64()
    }

    async fn connection(&self, mut random: u64, started: Instant) -> io::Result<u32> {
        let (mut socket, mut buffer, mut count) = (TcpStream::connect(self.address).await?, vec![0; READ], 0);
        while started.elapsed() < DURATION {
            random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let first = (random >> 32) as usize % (self.blob.len() - self.length);
            let (Self { path, address, headers, .. }, last) = (self, first + self.length - 1);
            let request =
                format!("GET {path} HTTP/1.1\r\nHost: {address}\r\n{headers}Range: bytes={first}-{last}\r\n\r\n");
            socket.write_all(request.as_bytes()).await?;

            let mut filled = 0;
            let body = loop {
                let read = socket.read(&mut buffer[filled..2048]).await?;
                assert!(read > 0, "the server hung up");
                filled += read;
                if let Some(head) = self.check_head(&buffer[..filled]) {
                    break &buffer[head..filled];
                }
            };
            assert!(self.blob[first..].starts_with(body), "wrong bytes at {first}");
            let mut left = self.length - body.len();
            while left > 0 {
                let flags = if self.discards { RecvFlags::TRUNC } else { RecvFlags::empty() };
                let receive = || Ok(recv(&socket, &mut buffer[..left.min(READ)], flags)?.1);
                let received = socket.async_io(Interest::READABLE, receive).await?;
                assert!(received > 0, "the server hung up");
                left -= received;
            }
            count += 1;
        }
        Ok(count)
    }

    /// Its length, once it is complete.
    fn check_head(&self, bytes: &[u8]) -> Option<usize> {
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut response = httparse::Response::new(&mut headers);
        let httparse::Status::Complete(size) = response.parse(bytes).expect("HTTP") else { return None };
        let length = response.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
        assert_eq!(
            (response.code, length.map(|length| length.value)),
            (Some(206), Some(self.length.to_string().as_bytes()))
        );
        Some(size)
    }
}
