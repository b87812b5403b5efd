//! Reads the pages that a start will need as soon as their layer is mounted, so that the container finds them in memory.
//!
//! Each of a container's reads waits for the snapshotter, one after another, even if the span has been prefetched. The
//! pages are listed in the layer's prefetch artifact, which the snapshotter has stored on the node.

use std::{
    cmp::Reverse,
    collections::HashSet,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::sync::Semaphore;

use super::{Agent, Duty, blocking};
use crate::{
    base::tasks,
    node::{
        Error,
        mounts::{Mounts, Watch, layer_in},
        page_cache,
        state::entries,
    },
    oci::Digest,
    soci::{FileParts, Pages, ReadAhead as Listed},
};

static LAYERS_AT_ONCE: Semaphore = Semaphore::const_new(8);
/// One layer may fill one part in this many of the memory that is available.
const MEMORY_SHARE: u64 = 4;

#[derive(Default)]
pub struct ReadAhead {
    /// The lazy layers that were mounted in the last round. Those of the first round are older than the agent.
    mounted: Option<HashSet<String>>,
}

impl Duty for ReadAhead {
    const NAME: &str = "watch for new layers";
    const EVERY: Duration = Duration::ZERO;

    /// A round lasts until the mount table changes.
    async fn round(&mut self, agent: &Agent) -> Result<(), Error> {
        let (watch, mounted) =
            blocking(|| Ok((Watch::begin()?, HashSet::from_iter(Mounts::read()?.own_layers().cloned())))).await?;
        for place in self.mounted.iter().flat_map(|earlier| mounted.difference(earlier)) {
            let place = String::clone(place);
            let (stores, counter) = (agent.content_stores.clone(), agent.metrics.read_ahead_bytes.clone());
            tasks::start_job("the reading ahead of a layer", async move {
                let _turn = LAYERS_AT_ONCE.acquire().await;
                // A failure costs only speed. Its usual cause is that the layer has been unmounted.
                counter.inc_by(tasks::unblock(move || read_ahead(&place, &stores)).await.unwrap_or(0));
            });
        }
        self.mounted = Some(mounted);
        blocking(|| watch.until_changed()).await
    }
}

fn read_ahead(place: &str, stores: &[PathBuf]) -> io::Result<u64> {
    let Some(pages) = pages_of(layer_in(place)?, stores) else { return Ok(0) };
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    page_cache::read_ahead(Path::new(place), &pages, system.available_memory() / MEMORY_SHARE)
}

/// Finds the newest prefetch artifact that lists pages of this layer.
fn pages_of(layer: Digest, stores: &[PathBuf]) -> Option<Vec<FileParts>> {
    let blobs = stores.iter().flat_map(|store| entries(store)).filter_map(|entry| {
        let found = entry.metadata().ok().filter(|found| found.len() <= Pages::MAX_BYTES as u64)?;
        Some((Reverse(found.modified().ok()?), entry.path()))
    });
    let (mut blobs, prefix) = (Vec::from_iter(blobs), Listed::prefix(layer));
    blobs.sort();
    let mut head = vec![0; prefix.len()];
    let mut is_ours = |path: &Path| {
        File::open(path).and_then(|mut file| file.read_exact(&mut head)).is_ok() && head == prefix.as_bytes()
    };
    let (_, path) = blobs.iter().find(|(_, path)| is_ours(path))?;
    serde_json::from_slice::<Listed>(&fs::read(path).ok()?).ok().map(|listed| listed.pages)
}
