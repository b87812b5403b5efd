//! Hands a blob to hyper piece by piece, within a budget for the memory that unsent pieces hold.
//!
//! A piece is normally a view of a cached chunk. It keeps that whole chunk in memory until the client has read it, even
//! if the cache evicts the chunk meanwhile. Once the budget is used up, an answer goes on with small copies instead, one
//! at a time. That is slower, but nobody is refused because others have stopped reading.

use std::{net::IpAddr, sync::Arc};

use bytes::Bytes;
use futures_util::{Stream, stream};
use tokio::sync::Semaphore;

use crate::{
    api::{listener::Guarded, quota::Quota},
    cache::{self, CHUNK, Reader},
};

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
            return Ok(self.reader.next().await?.map(|piece| Guarded::piece(piece, permit)));
        }
        let turn = self.small_turn.get_or_insert_with(|| Semaphore::new(1).into()).clone().acquire_owned().await;
        Ok(Box::pin(self.reader.next_copy(SMALL_PIECE)).await?.map(|piece| Guarded::piece(piece, turn)))
    }

    pub fn into_stream(self) -> impl Stream<Item = Result<Bytes, cache::Error>> + Send + 'static {
        stream::try_unfold(self, async |mut pieces| Ok(pieces.next().await?.map(|piece| (piece, pieces))))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::{
        cache::{Priority, Wanted},
        oci::Digest,
        testing::{Bench, MIB},
    };

    #[test]
    fn beyond_its_share_of_the_budget_an_answer_holds_one_small_piece() {
        Bench::with("", async |bench| {
            let bytes = rig::noise(1, 4 * MIB);
            bench.origin.push_blob("app", &bytes);
            let blob = bench.cache.find(&bench.remote, Digest::of(&bytes), Wanted::Size).await.unwrap();
            blob.clone().read_all().await.unwrap();
            let budget = Budget::new(2 * CHUNK);
            let answer =
                |host| budget.pieces(blob.clone().read(0..blob.size(), Priority::Client), [10, 0, 0, host].into());
            let mut stalled = answer(1);
            let held = [stalled.next().await, stalled.next().await].map(|piece| piece.unwrap().unwrap());
            assert_eq!(held.each_ref().map(Bytes::len), [MIB, SMALL_PIECE]);
            assert!(tokio::time::timeout(Duration::from_millis(100), stalled.next()).await.is_err());
            assert_eq!(answer(2).next().await.unwrap().unwrap().len(), MIB);
            drop(held);
            assert!(stalled.next().await.unwrap().unwrap() == bytes[MIB + SMALL_PIECE..2 * MIB]);
        });
    }
}
