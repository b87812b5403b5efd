//! Opens the server's listening sockets.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result};
use rustix::net::sockopt::set_ipv6_v6only;
use tokio::net::{TcpListener, TcpSocket};

/// The backlog is large because a fleet's nodes connect all at once. The kernel caps this at `net.core.somaxconn`.
const BACKLOG: u32 = 8192;

/// Listens on `address`. `[::]` accepts both IPv6 and IPv4, and falls back to IPv4 alone on a kernel without IPv6.
pub fn bind(mut address: SocketAddr, flag: &str) -> Result<TcpListener> {
    let mut bind = || {
        let socket = match address.is_ipv6().then(TcpSocket::new_v6) {
            Some(Ok(socket)) => set_ipv6_v6only(&socket, false).map(|()| socket)?,
            Some(Err(cause)) if !address.ip().is_unspecified() => return Err(cause),
            Some(Err(_)) => TcpSocket::new_v4().inspect(|_| address.set_ip(Ipv4Addr::UNSPECIFIED.into()))?,
            None => TcpSocket::new_v4()?,
        };
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    bind().with_context(|| format!("cannot listen on {address} ({flag})"))
}
