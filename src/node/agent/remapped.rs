//! Prevents the exit of a pod with a user namespace from breaking other containers of the same image.
//!
//! The snapshotter makes an extra mount of each lazy layer for such a pod. When it unmounts the extra mount, it closes
//! the layer for every container, and their reads fail. But it unmounts only what is in the mount table, and a
//! container that has started no longer needs that entry. So the agent watches the table, and detaches the extra mount
//! as soon as the container has started.

use std::{fs::File, io, time::Duration};

use rustix::{
    event::{PollFd, PollFlags, poll},
    io::retry_on_intr,
    mount::{UnmountFlags, unmount},
};

use super::{Agent, Duty, blocking};
use crate::node::{
    Error,
    mounts::{MOUNT_TABLE, Mounts},
};

#[derive(Default)]
pub struct Remapped;

impl Duty for Remapped {
    const NAME: &str = "watch the mounts";
    const EVERY: Duration = Duration::ZERO;

    /// A round lasts until the mount table changes.
    async fn round(&mut self, _: &Agent) -> Result<(), Error> {
        blocking(|| {
            let unwatched = |cause: io::Error| format!("{MOUNT_TABLE}: {cause}");
            // The kernel reports changes made after this open, so none is missed while the table is read.
            let table = File::open(MOUNT_TABLE).map_err(unwatched)?;
            for place in Mounts::read()?.remapped_layers() {
                // This fails only if the container has just exited and the snapshotter has already unmounted the layer.
                let _ = unmount(place, UnmountFlags::DETACH);
            }
            let changed = retry_on_intr(|| poll(&mut [PollFd::new(&table, PollFlags::PRI)], None));
            Ok(changed.map(drop).map_err(|cause| unwatched(cause.into()))?)
        })
        .await
    }
}
