//! Hands a blob to hyper piece by piece, within a budget for the memory that unsent pieces hold.
//!
//! A piece is normally a view of a cached chunk. It keeps that whole chunk in memory until the client has read it, even
//! if the cache evicts the chunk meanwhile. Once the budget is used up, an answer goes on with small copies instead, one
//! at a time. That is slower, but nobody is refused because others have stopped reading.

use std::{net::IpAddr, sync::Arc};

use bytes::Bytes;
use futures_util::{Stream, stream};
use tokio::sync::Semaphore;

use super::{quota::Quota, unread::Held};
use crate::cache::{self, CHUNK, Reader};

const SMALL_PIECE: usize = 64 << 10;

/// Each of its permits stands for one chunk.
#[derive(Clone)]
pub struct Budget(Arc<Quota>);

impl Budget {
    pub fn new(bytes: u64) -> Self {
        Self(Quota::new((bytes / CHUNK) as usize))
    }

    pub fn pieces(&self, reader: Reader, address: IpAddr) -> Pieces {
        Pieces { reader, budget: self.clone(), address, small_turn: None }
    }
}

pub struct Pieces {
    pub reader: Reader,
    budget: Budget,
    address: IpAddr,
    /// A small piece holds the only permit of this semaphore until it has been written.
    small_turn: Option<Arc<Semaphore>>,
}

impl Pieces {
    pub async fn next(&mut self) -> Result<Option<Bytes>, cache::Error> {
        if self.reader.is_done() {
            return Ok(None);
        }
        if let Some(permit) = self.budget.0.take(self.address) {
            return Ok(self.reader.next().await?.map(|piece| Held::piece(piece, permit)));
        }
        let turn = self.small_turn.get_or_insert_with(|| Semaphore::new(1).into()).clone().acquire_owned().await;
        Ok(Box::pin(self.reader.next_copy(SMALL_PIECE)).await?.map(|piece| Held::piece(piece, turn)))
    }

    pub fn into_stream(self) -> impl Stream<Item = Result<Bytes, cache::Error>> + Send + 'static {
        stream::try_unfold(self, async |mut pieces| Ok(pieces.next().await?.map(|piece| (piece, pieces))))
    }
}
