//! Serves the proxy's own program, which is also the agent, to nodes whose user data has no other place to get it.

use std::{env::consts::ARCH, io};

use axum::{body::Body, http::StatusCode, response::Response};
use bytes::BytesMut;
use futures_util::stream;
use oci_spec::distribution::ErrorCode;
use tokio::{fs::File, io::AsyncReadExt};

use crate::api::{pull::blob, refusal::Refusal};

const PIECE: usize = 256 << 10;

/// `architecture` is what `uname -m` prints on the node.
pub async fn send(architecture: &str) -> Result<Response, Refusal> {
    if architecture != ARCH {
        let message = format!("this proxy's program is for {ARCH}: give node-config an --agent-url for other nodes");
        return Err(Refusal::new(StatusCode::NOT_FOUND, ErrorCode::BlobUnknown, message));
    }
    let unreadable = |cause| Refusal::overloaded(&format!("the proxy cannot read its own program: {cause}"));
    let file = File::open("/proc/self/exe").await.map_err(unreadable)?;
    let mut response = blob::headers(file.metadata().await.map_err(unreadable)?.len(), None);
    *response.body_mut() = Body::from_stream(stream::try_unfold(file, async |mut file| {
        let mut piece = BytesMut::with_capacity(PIECE);
        io::Result::Ok((file.read_buf(&mut piece).await? > 0).then(|| (piece.freeze(), file)))
    }));
    Ok(response)
}
