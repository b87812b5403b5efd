//! Prevents the exit of a pod with a user namespace from breaking other containers of the same image.
//!
//! The snapshotter makes an extra mount of each lazy layer for such a pod. When it unmounts the extra mount, it closes
//! the layer for every container, and their reads fail. But it unmounts only what is in the mount table, and a
//! container that has started no longer needs that entry. So the agent watches the table, and detaches the extra mount
//! as soon as the container has started.

use std::time::Duration;

use rustix::mount::{UnmountFlags, unmount};

use super::{Agent, Duty, blocking};
use crate::node::{
    Error,
    mounts::{Mounts, Watch},
};

#[derive(Default)]
pub struct Remapped;

impl Duty for Remapped {
    const NAME: &str = "watch the mounts";
    const EVERY: Duration = Duration::ZERO;

    /// A round lasts until the mount table changes.
    async fn round(&mut self, _: &Agent) -> Result<(), Error> {
        blocking(|| {
            let watch = Watch::begin()?;
            for place in Mounts::read()?.remapped_layers() {
                // This fails only if the container has just exited and the snapshotter has already unmounted the layer.
                let _ = unmount(place, UnmountFlags::DETACH);
            }
            watch.until_changed()
        })
        .await
    }
}
