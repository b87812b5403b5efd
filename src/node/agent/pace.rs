//! Decides when pulls may be finished, so that this work yields to the containers that are starting.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

/// A start has gone quiet after one part in this many of `finish_after` without a read: 5 s by default.
const QUIET_SHARE: u32 = 12;
/// On a node where something is always starting, a layer yields for no more than this many times `finish_after`.
const MOST_YIELDS: u32 = 5;
const LOOK_EVERY: Duration = Duration::from_millis(100);

pub struct StartPace {
    finish_after: Duration,
    /// Whether the agent is being removed, and so has no starts to yield to.
    pub is_leaving: bool,
    times: Mutex<PaceTimes>,
    pub hurried: Notify,
}

struct PaceTimes {
    started_at: Instant,
    active_at: Instant,
    hurried_at: Option<Instant>,
}

impl StartPace {
    /// After a reboot the node's containers start again, so the agent's own start counts as one.
    pub fn new(finish_after: Duration, is_leaving: bool) -> Arc<Self> {
        let times = PaceTimes { started_at: Instant::now(), active_at: Instant::now(), hurried_at: None };
        Arc::new(Self { finish_after, is_leaving, times: times.into(), hurried: Notify::new() })
    }

    pub fn note_start(&self) {
        let times = &mut *self.times.lock();
        (times.started_at, times.active_at) = (Instant::now(), Instant::now());
    }

    /// Notes a read from an unfinished layer, or any other work that a start waits for.
    pub fn note_activity(&self) {
        self.times.lock().active_at = Instant::now();
    }

    /// Lets every layer that is lazy now be finished at once.
    pub fn hurry(&self) {
        self.times.lock().hurried_at = Some(Instant::now());
    }

    fn is_turn_of(&self, began: Instant) -> bool {
        let PaceTimes { started_at, active_at, hurried_at } = *self.times.lock();
        let is_starting =
            started_at.elapsed() < self.finish_after && active_at.elapsed() < self.finish_after / QUIET_SHARE;
        !is_starting
            || self.is_leaving
            || hurried_at >= Some(began)
            || began.elapsed() > self.finish_after * MOST_YIELDS
    }

    /// Returns when the next step may be taken for a layer that has been lazy since `began`.
    pub async fn turn(&self, began: Instant) {
        while !self.is_turn_of(began) {
            sleep(LOOK_EVERY).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the seconds until a new layer's turn, while `each_second` is called with the seconds so far.
    async fn wait(each_second: impl Fn(&StartPace, u64)) -> u64 {
        let (pace, began) = (StartPace::new(Duration::from_secs(60), false), Instant::now());
        let node = async {
            for second in 1.. {
                sleep(Duration::from_secs(1)).await;
                each_second(&pace, second);
            }
        };
        tokio::select! { () = pace.turn(began) => began.elapsed().as_secs(), () = node => unreachable!() }
    }

    #[tokio::test(start_paused = true)]
    async fn a_layer_waits_for_quiet_but_not_for_ever() {
        assert_eq!(
            wait(|pace, second| if second <= 10 {
                pace.note_activity()
            })
            .await,
            15
        );
        assert_eq!(wait(|pace, _| pace.note_activity()).await, 60);
        assert_eq!(wait(|pace, _| pace.note_start()).await, 300);
        assert_eq!(wait(|pace, _| pace.hurry()).await, 1);
    }
}
