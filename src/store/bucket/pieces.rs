//! The body of an upload whose pieces need not be copied into one buffer.

use std::{
    convert::Infallible,
    pin::Pin,
    task::{Context, Poll},
    vec,
};

use aws_sdk_s3::primitives::{ByteStream, SdkBody};
use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};

pub fn joined(pieces: Vec<Bytes>) -> ByteStream {
    SdkBody::retryable(move || SdkBody::from_body_1_x(JoinedBody(pieces.clone().into_iter()))).into()
}

struct JoinedBody(vec::IntoIter<Bytes>);

impl Body for JoinedBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(self.0.next().map(|piece| Ok(Frame::data(piece))))
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.0.as_slice().iter().map(|piece| piece.len() as u64).sum())
    }
}
