//! Reads the PROXY protocol v2 header, in which a load balancer passes on its client's address.

use std::io;

use ppp::v2::{Addresses, Command, Header, PROTOCOL_PREFIX};
use tokio::{io::AsyncReadExt, net::TcpStream};

use crate::api::access::Peer;

const FIXED: usize = 16;
/// The type of AWS's TLV field, and the subtype that holds a PrivateLink endpoint's ID.
const AWS: (u8, u8) = (0xEA, 0x01);

/// Reads exactly the header, and updates `peer` from it. A balancer's own health check leaves `peer` unchanged.
pub async fn read(socket: &mut TcpStream, peer: &mut Peer) -> io::Result<()> {
    let mut bytes = vec![0; FIXED];
    socket.read_exact(&mut bytes).await?;
    if !bytes.starts_with(PROTOCOL_PREFIX) {
        return Err(io::Error::other("it is in proxy_protocol_from, but sent no PROXY protocol v2 header"));
    }
    bytes.resize(FIXED + usize::from(u16::from_be_bytes([bytes[14], bytes[15]])), 0);
    socket.read_exact(&mut bytes[FIXED..]).await?;
    let header = Header::try_from(&bytes[..]).map_err(io::Error::other)?;
    let port;
    (peer.address, port) = match (header.command, header.addresses) {
        (Command::Proxy, Addresses::IPv4(ends)) => (ends.source_address.into(), ends.destination_port),
        (Command::Proxy, Addresses::IPv6(ends)) => (ends.source_address.to_canonical(), ends.destination_port),
        _ => return Ok(()),
    };
    // A network load balancer that terminates TLS does not say so, so the port is the only sign.
    peer.is_tls = port == 443;
    let ours =
        header.tlvs().map_while(Result::ok).find(|field| field.kind == AWS.0 && field.value.first() == Some(&AWS.1));
    peer.endpoint = ours.map(|field| String::from_utf8_lossy(&field.value[1..]).into());
    Ok(())
}
