//! Detects a client that has stopped reading one HTTP/2 stream. The kernel detects that for HTTP/1, but cannot here:
//! the client still reads the connection, while the response waits for flow control and holds its memory and permit.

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

/// A piece of a response, together with a value that is dropped once the piece has been written.
pub struct Guarded<T>(Bytes, T);

impl<T: Send + 'static> Guarded<T> {
    pub fn piece(bytes: Bytes, held: T) -> Bytes {
        Bytes::from_owner(Self(bytes, held))
    }
}

impl<T> AsRef<[u8]> for Guarded<T> {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

type Epoch = Arc<()>;

/// Tracks the pieces that one connection has not written yet. Each piece holds a clone of the epoch in which it was
/// made, so an epoch's reference count shows whether any piece of it is still waiting.
#[derive(Clone, Default)]
pub struct Unread(Arc<Mutex<Epoch>>);

impl Unread {
    pub fn track(&self, body: Body) -> Body {
        Body::new(Tracked(body, self.clone()))
    }

    /// Returns once a piece has waited for at least `patience`. It can take up to twice that long to notice.
    pub async fn stalled(&self, patience: Duration) -> Epoch {
        loop {
            let earlier = mem::take(&mut *self.0.lock());
            sleep(patience).await;
            if Arc::strong_count(&earlier) > 1 {
                return earlier;
            }
        }
    }

    /// Returns if a piece of this `epoch` waits for another `patience`, or if a later piece stalls too.
    pub async fn stalled_again(&self, epoch: Epoch, patience: Duration) {
        sleep(patience).await;
        if Arc::strong_count(&epoch) == 1 {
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
        frame.map_ok(|frame| frame.map_data(|piece| Guarded::piece(piece, self.1.0.lock().clone())))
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
            let epoch = unread.stalled(patience).await;
            let _held = piece.filter(|_| !reads_on);
            assert_eq!(timeout(10 * patience, unread.stalled_again(epoch, patience)).await.is_err(), reads_on);
        }
    }
}
