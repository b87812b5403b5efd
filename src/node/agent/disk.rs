//! Frees disk space. It deletes the files that the snapshotter leaves behind, and removes unused lazy images before the
//! disk is so full that the kubelet evicts pods.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap},
    fs::{self, File},
    io::BufReader,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use tracing::info;

use super::{Agent, Duty, blocking};
use crate::{
    base::clock::Timestamp,
    node::{
        Error, SNAPSHOTTER_SOCKET,
        inventory::{Image, Inventory},
        removal::forget,
        runtime::Runtime,
        snapshots::{SOCI, Snapshots},
        state::{State, entries},
    },
    oci, soci,
};

/// Images are removed until usage is this many percentage points below the threshold, so that cleanup does not start
/// again at once.
const MARGIN: u64 = 5;
/// A file or an image that is younger than this may belong to a pull that is under way.
const SETTLED_AFTER: Duration = Duration::from_secs(60);
/// The most bytes of zTOCs to keep for removed images, newest first. They are also limited to 1% of the disk. The
/// snapshotter remembers an image's index until it restarts, so if a removed image is pulled again and its zTOCs are
/// gone, the image is downloaded in full.
const SPARE_ZTOCS: u64 = 1 << 30;
const MAX_INDEX: u64 = 4 << 20;

#[derive(Default)]
pub struct Disk {
    /// When a container was last seen using each image, keyed by the image's title.
    used_at: HashMap<String, Timestamp>,
}

impl Duty for Disk {
    const NAME: &str = "free disk space";
    /// The background fetch writes about 0.4 GiB in this time.
    const EVERY: Duration = Duration::from_secs(10);
    const RETRY: Duration = Self::EVERY;

    async fn round(&mut self, agent: &Agent) -> Result<(), Error> {
        let (threshold, state) = (agent.settings.free_disk_above, &agent.state);
        let own = state.clone();
        let own = blocking(move || own.empty_trash().map(|()| own)).await?;
        let snapshots = Snapshots::list(&Runtime::connect(SNAPSHOTTER_SOCKET).await?, SOCI).await?.unwrap_or_default();
        let mounted =
            BTreeSet::from_iter(snapshots.iter().filter_map(|snapshot| snapshot.lazy_layer().map(String::from)));
        let spare = if is_fuller_than(state, threshold)? { 0 } else { SPARE_ZTOCS.min(state.capacity()?.0 / 100) };
        let usage = blocking(move || {
            own.blobs().iter().for_each(|blobs| sweep(blobs, &mounted, spare));
            Ok(own.usage())
        });
        agent.metrics.show_disk(&usage.await?, state.capacity()?);
        self.free_images(agent).await
    }
}

impl Disk {
    async fn free_images(&mut self, agent: &Agent) -> Result<(), Error> {
        let (threshold, containerd) = (agent.settings.free_disk_above, agent.containerd().await?);
        let inventory = Inventory::take(&containerd).await?;
        let lazy = Vec::from_iter(inventory.images.iter().filter(|image| inventory.is_lazy(image)));
        agent.metrics.lazy_images.set(lazy.len() as i64);
        let last_use = |image: &Image| match inventory.is_used(image) {
            true => Timestamp::now(),
            false => self.used_at.get(&image.title()).map_or(image.pulled_at, |&at| at.max(image.pulled_at)),
        };
        self.used_at = lazy.iter().map(|image| (image.title(), last_use(image))).collect();
        if !is_fuller_than(&agent.state, threshold)? {
            return Ok(());
        }
        let mut unused = lazy;
        unused.retain(|image| !image.is_pinned && self.used_at[&image.title()].age() > SETTLED_AFTER);
        unused.sort_by_cached_key(|image| self.used_at[&image.title()]);
        for image in unused {
            if !is_fuller_than(&agent.state, threshold.saturating_sub(MARGIN))? {
                break;
            }
            forget(&containerd, image).await?;
            containerd.collect_garbage().await?;
            info!(image = image.title(), "removed an unused image, since the disk is over {threshold}% full");
            agent.metrics.images.with_label_values(&["freed"]).inc();
        }
        Ok(())
    }
}

/// Blocks that are reserved for root count as used, as they do for the kubelet.
fn is_fuller_than(state: &State, percent: u64) -> Result<bool, Error> {
    state.capacity().map(|(size, available)| size.saturating_sub(available) > size / 100 * percent)
}

/// Cleans the snapshotter's content store. Layer blobs are deleted, because the snapshotter needs them only while it
/// unpacks them. The zTOCs of layers that are not `mounted` are deleted too, except for the newest `spare` bytes.
fn sweep(blobs: &Path, mounted: &BTreeSet<String>, mut spare: u64) {
    let found = entries(blobs).filter_map(|entry| {
        let file = entry.metadata().ok()?;
        Some((format!("sha256:{}", entry.file_name().display()), entry.path(), file.len(), file.modified().ok()?))
    });
    let mut files: Vec<(String, PathBuf, u64, SystemTime)> = found.collect();
    files.sort_by_key(|&(.., written_at)| Reverse(written_at));
    // Maps each index, and each blob that an index lists, to whether a mounted layer needs it.
    let mut needed = HashMap::<String, bool>::new();
    for (digest, path, ..) in files.iter().filter(|&&(_, _, size, _)| size <= MAX_INDEX) {
        let index =
            File::open(path).ok().and_then(|file| serde_json::from_reader::<_, oci::Image>(BufReader::new(file)).ok());
        for entry in index.iter().flat_map(|index| &index.layers) {
            let is_needed = soci::layer_of(entry).is_some_and(|layer| mounted.contains(&layer.to_string()));
            for blob in [entry.digest.to_string(), digest.clone()] {
                *needed.entry(blob).or_default() |= is_needed;
            }
        }
    }
    for (digest, path, size, written_at) in files {
        let is_kept = match needed.get(&digest) {
            Some(true) => true,
            Some(false) => spare.checked_sub(size).map(|left| spare = left).is_some(),
            None => false,
        };
        if !is_kept && written_at.elapsed().is_ok_and(|age| age > SETTLED_AFTER) {
            let _ = fs::remove_file(path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::oci::{Descriptor, Digest};

    #[test]
    fn a_sweep_keeps_what_mounts_need_what_is_new_and_spare_ztocs_that_fit() {
        let [mounted, removed] = ["mounted", "removed"].map(|name| soci::IndexedLayer {
            layer: Descriptor::new("gzip", Digest::of(format!("the {name} layer").as_bytes()), 1),
            ztoc: Digest::of(name.as_bytes()),
            ztoc_size: 7,
            span_size: 1,
            spans_from: None,
            uses_xattrs: false,
            prefetch: None,
            copy: None,
        });
        let index = soci::index(None, &[mounted.clone(), removed]).bytes;
        let files = [(&index[..], 300), (b"mounted", 300), (b"removed", 300), (b"old blob", 300), (b"new blob", 0)];
        for (spare, kept) in [(7, [true, true, true, false, true]), (6, [true, true, false, false, true])] {
            let folder = tempfile::tempdir().unwrap();
            let paths = files.map(|(bytes, age)| {
                let path = folder.path().join(&Digest::of(bytes).to_string()[7..]);
                fs::write(&path, bytes).unwrap();
                File::open(&path).unwrap().set_modified(SystemTime::now() - Duration::from_secs(age)).unwrap();
                path
            });
            sweep(folder.path(), &[mounted.layer.digest.to_string()].into(), spare);
            assert_eq!(paths.map(|path| path.exists()), kept);
        }
    }
}
