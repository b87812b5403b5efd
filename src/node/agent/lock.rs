//! Keeps a pull from holding up the node's other containers.
//!
//! containerd holds a read lock while it waits for the answer to `Prepare`. Its garbage collector asks for that lock whenever a
//! container or an image has been deleted. From then on no container can be created or deleted until the answer comes.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::node::{Error, containerd::Runtime, host::AGENT};

/// A pull may keep other containers waiting for this long.
const LONGEST_HOLD: Duration = Duration::from_secs(10);
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// Returns the result of `work`, or `None` if the wait for it has kept the containerd at `socket` from other snapshots.
pub async fn unless_it_holds_up<T>(socket: &str, work: impl Future<Output = T>) -> Option<T> {
    let look = || async {
        sleep(LOOK_EVERY).await;
        // This call needs the same lock, and changes nothing, since no snapshot has an empty name.
        Ok::<_, Error>(Runtime::connect(socket).await?.remove_snapshot(AGENT, "").await)
    };
    let watch = async { while timeout(LOOK_EVERY + LONGEST_HOLD, look()).await.is_ok() {} };
    tokio::select! {
        result = work => Some(result),
        () = Box::pin(watch) => None,
    }
}
