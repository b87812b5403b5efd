//! Keeps the end of a pod with a user namespace from breaking the other containers of its image.
//!
//! The snapshotter mounts each lazy layer once more for such a pod. When it unmounts that, it closes the layer for
//! everyone, and their reads fail. It unmounts only what is in the mount table, and a container that has started no
//! longer needs the entry. So the entry is taken out at that moment, which the kernel announces.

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

    /// It ends when the table has changed.
    async fn round(&mut self, _: &Agent) -> Result<(), Error> {
        blocking(|| {
            let unwatched = |cause: io::Error| format!("{MOUNT_TABLE}: {cause}");
            // Changes count from here, so none is missed while the table is read.
            let table = File::open(MOUNT_TABLE).map_err(unwatched)?;
            for place in Mounts::read()?.remapped_layers() {
                // It fails only if the container has ended meanwhile, and the snapshotter was first.
                let _ = unmount(place, UnmountFlags::DETACH);
            }
            let changed = retry_on_intr(|| poll(&mut [PollFd::new(&table, PollFlags::PRI)], None));
            Ok(changed.map(drop).map_err(|cause| unwatched(cause.into()))?)
        })
        .await
    }
}
