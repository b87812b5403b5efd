//! A slot passes one chunk from the task that fetches it to the readers that wait for it.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use tokio::sync::watch;

use super::{Chunk, Error, Tier};
use crate::upstream::{Remote, Urgency};

pub struct Slot {
    state: watch::Sender<SlotState>,
    length: usize,
    /// The urgency of the fill that is to complete this slot.
    pub urgency: Urgency,
    for_client: AtomicBool,
}

enum SlotState {
    Arriving(Vec<u8>),
    /// All bytes have arrived, and are being checked.
    Arrived,
    Ended(Ending),
}

#[derive(Clone)]
pub enum Ending {
    Done(Chunk, Tier),
    /// The disk did not have the chunk after all, or the fill was cancelled.
    Missed,
    /// The fill through this repository failed. A fill through another repository may still succeed.
    Failed(Error, Remote),
}

pub enum FillProgress {
    /// Unchecked bytes from the offset asked for.
    Partial(Bytes),
    Ended(Ending),
}

impl Slot {
    pub fn new(length: usize, urgency: Urgency) -> Arc<Self> {
        let state = watch::Sender::new(SlotState::Arriving(Vec::new()));
        Arc::new(Self { state, length, urgency, for_client: AtomicBool::new(false) })
    }

    /// Marks the chunk as wanted by a client. Chunks that only the indexer reads stay out of the memory tier, where
    /// they would evict everything else.
    pub fn mark_for_client(&self) {
        self.for_client.store(true, Relaxed);
    }

    pub fn is_for_client(&self) -> bool {
        self.for_client.load(Relaxed)
    }

    /// Returns the number of bytes that have arrived, or `None` if all of them have or the slot has ended.
    pub fn arrived(&self) -> Option<usize> {
        match &*self.state.borrow() {
            SlotState::Arriving(bytes) => Some(bytes.len()),
            _ => None,
        }
    }

    /// Appends the bytes of `piece` that the slot needs next, so that two fills may write the same slot. The fill that
    /// completes the slot gets the chunk back, and must end the slot.
    pub fn write(&self, offset: usize, piece: &[u8]) -> Option<Bytes> {
        let mut complete = None;
        self.state.send_if_modified(|state| {
            let SlotState::Arriving(bytes) = state else { return false };
            let Some(new) = bytes.len().checked_sub(offset).and_then(|known| piece.get(known..)) else { return false };
            bytes.reserve_exact(self.length - bytes.len());
            bytes.extend_from_slice(new);
            if bytes.len() < self.length {
                return true;
            }
            complete = Some(mem::take(bytes).into());
            *state = SlotState::Arrived;
            false
        });
        complete
    }

    /// Claims the slot for a fill that already has the whole chunk. If this returns true, that fill must end the slot.
    pub fn take_over(&self) -> bool {
        let mut is_ours = false;
        self.state.send_if_modified(|state| {
            is_ours = matches!(state, SlotState::Arriving(_));
            if is_ours {
                *state = SlotState::Arrived;
            }
            false
        });
        is_ours
    }

    pub fn end(&self, ending: Ending) {
        self.state.send_replace(SlotState::Ended(ending));
    }

    pub async fn ended(&self) -> Ending {
        loop {
            if let FillProgress::Ended(ending) = self.progress(usize::MAX, usize::MAX).await {
                return ending;
            }
        }
    }

    /// Waits for the byte at `from`, and gives what there is of `from..to`.
    pub async fn progress(&self, from: usize, to: usize) -> FillProgress {
        let mut changes = self.state.subscribe();
        loop {
            match &*changes.borrow_and_update() {
                SlotState::Arriving(bytes) if bytes.len() > from => {
                    return FillProgress::Partial(Bytes::copy_from_slice(&bytes[from..to.min(bytes.len())]));
                }
                SlotState::Ended(ending) => return FillProgress::Ended(ending.clone()),
                _ => {}
            }
            changes.changed().await.expect("this slot holds the sender");
        }
    }
}
