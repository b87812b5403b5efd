//! Notices a client that has stopped reading one HTTP/2 stream. The kernel cannot, as it does for HTTP/1: the
//! connection itself is read, and the answer only waits for flow control, holding its memory and its share.

use std::{
    mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use hyper::body::{Frame, SizeHint};
use parking_lot::Mutex;
use tokio::time::sleep;

/// A piece of an answer, and something that is dropped once it has been written.
pub struct Held<T>(Bytes, T);

impl<T: Send + 'static> Held<T> {
    pub fn piece(bytes: Bytes, held: T) -> Bytes {
        Bytes::from_owner(Self(bytes, held))
    }
}

impl<T> AsRef<[u8]> for Held<T> {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

type Mark = Arc<()>;

/// One connection's pieces that are not written yet. Each holds the mark of the period in which it was made.
#[derive(Clone, Default)]
pub struct Unread(Arc<Mutex<Mark>>);

impl Unread {
    pub fn track(&self, body: Body) -> Body {
        Body::new(Tracked(body, self.clone()))
    }

    /// Returns once a piece has waited for `patience`, or for up to twice that.
    pub async fn stalled(&self, patience: Duration) -> Mark {
        loop {
            let earlier = mem::take(&mut *self.0.lock());
            sleep(patience).await;
            if Arc::strong_count(&earlier) > 1 {
                return earlier;
            }
        }
    }

    /// Returns if that piece waits for another `patience`, or a later one stalls too.
    pub async fn stalled_again(&self, mark: Mark, patience: Duration) {
        sleep(patience).await;
        if Arc::strong_count(&mark) == 1 {
            self.stalled(patience).await;
        }
    }
}

struct Tracked(Body, Unread);

impl HttpBody for Tracked {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = Pin::new(&mut self.0).poll_frame(cx);
        frame.map_ok(|frame| frame.map_data(|piece| Held::piece(piece, self.1.0.lock().clone())))
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::StreamExt;
    use tokio::time::timeout;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_client_that_reads_on_after_a_stall_is_not_given_up() {
        let (unread, patience) = (Unread::default(), Duration::from_secs(1));
        for reads_on in [true, false] {
            let piece = unread.track("piece".into()).into_data_stream().next().await;
            let mark = unread.stalled(patience).await;
            let _held = piece.filter(|_| !reads_on);
            assert_eq!(timeout(10 * patience, unread.stalled_again(mark, patience)).await.is_err(), reads_on);
        }
    }
}
