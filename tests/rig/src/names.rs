//! A DNS server and a company's proxy, for the test's own network.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket},
    thread,
    time::Duration,
};

use crate::Network;

/// No test lasts this long, so the servers' threads end by themselves.
const IDLE: Duration = Duration::from_secs(1200);

/// Answers on port 53 of [`Network::HOST`] with these names' addresses. No other name exists.
pub fn serve_names(_: &Network, names: &'static [(&str, &str)]) {
    let socket = UdpSocket::bind((Network::HOST, 53)).expect("the port is free");
    socket.set_read_timeout(Some(IDLE)).expect("a timeout");
    thread::spawn(move || {
        let mut query = [0; 1500];
        while let Ok((length, client)) = socket.recv_from(&mut query) {
            // The question follows a header of 12 bytes: a name that ends in a zero, its type and its class.
            let Some(end) = query[..length].iter().skip(12).position(|&byte| byte == 0).map(|at| 12 + at) else {
                continue;
            };
            let encoded = |name: &str| {
                Vec::from_iter(name.split('.').flat_map(|label| [label.len() as u8].into_iter().chain(label.bytes())))
            };
            let known = names.iter().find(|(name, _)| encoded(name) == query[12..end]);
            let address =
                known.filter(|_| query[end + 2] == 1).map(|(_, own)| own.parse::<Ipv4Addr>().expect("an address"));
            let header =
                [0x85, if known.is_some() { 0x80 } else { 0x83 }, 0, 1, 0, address.is_some().into(), 0, 0, 0, 0];
            let record = address.map(|own| [&[0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4][..], &own.octets()].concat());
            let _ = socket
                .send_to(&[&query[..2], &header, &query[12..end + 5], &record.unwrap_or_default()].concat(), client);
        }
    });
}

/// Returns the URL of a proxy that tunnels every `CONNECT` to `target`.
pub fn serve_tunnel(_: &Network, target: String) -> String {
    let listener = TcpListener::bind((Network::HOST, 0)).expect("a port");
    let url = format!("http://{}", listener.local_addr().expect("its address"));
    let tunnel = move |mut client: TcpStream, target: String| {
        let mut asked = BufReader::new(client.try_clone()?);
        asked.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).for_each(drop);
        let mut server = TcpStream::connect(target)?;
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        let mut to_server = server.try_clone()?;
        thread::spawn(move || io::copy(&mut asked, &mut to_server));
        io::copy(&mut server, &mut client)
    };
    thread::spawn(move || {
        for (client, target) in listener.incoming().flatten().zip(std::iter::repeat_n(target, 10_000)) {
            thread::spawn(move || tunnel(client, target));
        }
    });
    url
}
