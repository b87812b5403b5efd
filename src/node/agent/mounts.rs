//! Keeps the lazy layers, and a FUSE mount of each for as long as something may read through it. Every call here blocks.
//!
//! A layer is mounted when it is first needed. Once it is finished, its mount stays for the containers that began on it,
//! whose read-ahead goes through it. Nothing here is on the disk, so a reboot leaves only the layers themselves.

use std::{
    cell::LazyCell,
    collections::{BTreeMap, HashSet},
    fs::{self, File},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use rustix::{
    fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx},
    mount::{UnmountFlags, unmount},
};
use tracing::{error, warn};

use super::{
    fuse::{FuseServer, mount_on},
    idmap::{OwnerMaps, mount_shifted},
    keeper::{Inherited, forget, keep},
    layer::{LAZY, Layer, LayerStage, SOURCE},
    metrics::AGENT_METRICS,
    pace::StartPace,
    snapshots::{FILES, SnapshotRecord, SnapshotRecords, numbered},
    sources::Sources,
    start::Start,
};
use crate::{
    node::{
        Doing, Error,
        containerd::messages::{COMMITTED, VIEW},
        host::{mounts::Mounts, state::DataFolder},
    },
    oci::RepositoryId,
};

/// A finished layer stays mounted this long, for a container whose mount had just followed the link to it.
const LINGER: Duration = Duration::from_secs(2);
/// The names in the run folder. The last one is a file that an agent leaves when it has handed its mounts over.
const LAYERS: &str = "layers";
const MAPPED: &str = "mapped";
const JOURNALS: &str = "journals";
const CUT_OFF: &str = "cut-off";
const HANDED_OVER: &str = "handed-over";

/// A layer's snapshot, and that of the container with a user namespace whose own mount this is.
type MountName = (u64, Option<u64>);

pub struct LazyMounts {
    run: PathBuf,
    data: DataFolder,
    records: Arc<SnapshotRecords>,
    state: Mutex<MountsState>,
}

#[derive(Default)]
struct MountsState {
    layers: BTreeMap<u64, Arc<Layer>>,
    served: BTreeMap<MountName, FuseServer>,
    is_handed_over: bool,
}

/// systemd and the next agent know a connection by this name.
fn title((layer, container): MountName) -> String {
    format!("layer-{layer}{}", container.map(|own| format!("-{own}")).unwrap_or_default())
}

/// Removing the folder also ends the mount's copies in other mount namespaces.
fn detach(place: &Path) {
    while unmount(place, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).is_ok() {}
    let _ = fs::remove_dir(place);
}

fn is_mounted(place: &Path) -> bool {
    let found = statx(CWD, place, AtFlags::STATX_DONT_SYNC, StatxFlags::empty());
    found.is_ok_and(|found| found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

/// Unmounts all that a stopped agent has left in its run folder, and deletes the folder.
pub fn clear_run_folder(run: &Path) {
    numbered(&run.join(LAYERS)).for_each(|(_, place)| detach(&place));
    numbered(&run.join(MAPPED)).for_each(|(_, folder)| clear_mapped(&folder));
    let _ = fs::remove_dir_all(run);
}

fn clear_mapped(folder: &Path) {
    for (_, lower) in numbered(folder) {
        detach(&lower.join(FILES));
        let _ = fs::remove_dir(lower);
    }
    let _ = fs::remove_dir(folder);
}

impl LazyMounts {
    pub fn take_over(
        records: &Arc<SnapshotRecords>,
        sources: &Arc<Sources>,
        pace: &Arc<StartPace>,
        mut inherited: Inherited,
    ) -> Result<Arc<Self>, Error> {
        let (run, data) = (sources.settings.run.clone(), DataFolder(sources.settings.data.clone()));
        let this = Self { run, data, records: records.clone(), state: Mutex::default() };
        let (after_crash, all) = (fs::remove_file(this.run.join(HANDED_OVER)).is_err(), records.all());
        let (mut state, mut lost) = (MountsState::default(), HashSet::new());
        for (id, folder) in all.iter().map(|record| (record.id, records.folder(record.id))) {
            let Ok(source) = fs::read(folder.join(LAZY).join(SOURCE)) else { continue };
            match serde_json::from_slice(&source) {
                Ok(source) => drop(
                    state
                        .layers
                        .insert(id, Layer::new(id, folder, source, sources.clone(), pace.clone(), Start::new(false))),
                ),
                Err(error) => error!(folder = %folder.display(), %error, "a lazy layer's source is damaged"),
            }
        }
        let mapped = all.iter().filter(|record| record.info.kind != COMMITTED);
        let mapped =
            mapped.filter_map(|record| Some((Some(record.id), Some(OwnerMaps::of(&record.info.labels).ok()??))));
        for (container, owners) in mapped.chain([(None, None)]) {
            for layer in state.layers.values() {
                let name = (layer.id, container);
                if let Some(device) = inherited.remove(&title(name)) {
                    let server = FuseServer::start(
                        device,
                        layer.clone(),
                        owners.clone(),
                        (&this.place(name), &this.journal(name)),
                        after_crash,
                    );
                    state.served.insert(name, server.doing("cannot take a mount over")?);
                } else if fs::remove_file(this.journal(name)).is_ok() {
                    detach(&this.place(name));
                    lost.insert(layer.id);
                }
            }
        }
        for reader in this.readers_of(&lost) {
            warn!(
                snapshot = reader.info.name,
                "a container has lost its lazy layers, which nothing held while no agent ran"
            );
            let _ = fs::create_dir_all(this.run.join(CUT_OFF).join(reader.id.to_string()));
        }
        Ok(Arc::new(Self { state: state.into(), ..this }))
    }

    fn place(&self, (layer, container): MountName) -> PathBuf {
        self.run.join(match container {
            None => format!("{LAYERS}/{layer}"),
            Some(container) => format!("{MAPPED}/{container}/{layer}/{FILES}"),
        })
    }

    fn journal(&self, name: MountName) -> PathBuf {
        self.run.join(JOURNALS).join(title(name))
    }

    pub fn layers(&self) -> Vec<Arc<Layer>> {
        self.state.lock().layers.values().cloned().collect()
    }

    /// Mounts a new layer and links its snapshot's files to the mount. Then `record` must store that snapshot.
    pub fn add(&self, layer: &Arc<Layer>, record: impl FnOnce() -> Result<SnapshotRecord, Error>) -> Result<(), Error> {
        let (state, name) = (&mut *self.state.lock(), (layer.id, None));
        self.mount(state, name, layer, None)?;
        std::os::unix::fs::symlink(self.place(name), layer.folder.join(FILES))
            .doing("cannot link to a lazy layer's mount")?;
        record()?;
        state.layers.insert(layer.id, layer.clone());
        layer.mounted_at.send_replace(Some(self.place(name)));
        Ok(())
    }

    fn mount(
        &self,
        state: &mut MountsState,
        name: MountName,
        layer: &Arc<Layer>,
        owners: Option<&OwnerMaps>,
    ) -> Result<(), Error> {
        let place = self.place(name);
        if state.is_handed_over {
            return Err("the agent is stopping".into());
        } else if state.served.get(&name).is_some_and(|server| !server.has_ended()) {
            return Ok(());
        }
        state.served.remove(&name);
        detach(&place);
        let _ = fs::remove_file(self.journal(name));
        let server = mount_on(&place).and_then(|device| {
            keep(&title(name), &device);
            FuseServer::start(device, layer.clone(), owners.cloned(), (&place, &self.journal(name)), false)
        });
        let server = server.inspect_err(|_| detach(&place)).doing("cannot mount a lazy layer with FUSE")?;
        state.served.insert(name, server);
        Ok(())
    }

    /// The unfinished layers among these snapshots.
    pub fn unfinished(&self, chain: &[u64]) -> Vec<Arc<Layer>> {
        let layers = &self.state.lock().layers;
        chain.iter().filter_map(|id| layers.get(id)).filter(|layer| !layer.is_finished()).cloned().collect()
    }

    /// Returns the folders of the layers under a snapshot, from the top down, and whether their owners have been shifted.
    pub fn lowers(&self, record: &SnapshotRecord) -> Result<(Vec<PathBuf>, bool), Error> {
        let chain = self.records.chain(&record.info.parent);
        let lazy = self.unfinished(&chain);
        lazy.iter().try_for_each(|layer| layer.check_usable())?;
        let (state, files) = (&mut *self.state.lock(), |id: &u64| self.records.folder(*id).join(FILES));
        let Some(owners) = OwnerMaps::of(&record.info.labels)?.filter(|_| !lazy.is_empty()) else {
            lazy.iter().try_for_each(|layer| self.mount(state, (layer.id, None), layer, None))?;
            let folders = Vec::from_iter(chain.iter().map(files));
            // Only a layer whose source is damaged has a link that leads nowhere, or to an empty folder.
            let is_lost = |(id, folder): (&u64, &PathBuf)| !state.layers.contains_key(id) && folder.is_symlink();
            return match chain.iter().zip(&folders).any(is_lost) {
                true => Err("the record of an unfinished layer is damaged: remove the image, and pull it again".into()),
                false => Ok((folders, false)),
            };
        };
        let mut namespace = None;
        for id in &chain {
            let (name, place) = ((*id, Some(record.id)), self.place((*id, Some(record.id))));
            if let Some(layer) = lazy.iter().find(|layer| layer.id == *id) {
                self.mount(state, name, layer, Some(&owners))?;
            } else if !is_mounted(&place) {
                let made = namespace
                    .take()
                    .map_or_else(|| owners.namespace(), Ok)
                    .doing("cannot make a user namespace with `unshare`")?;
                mount_shifted(&files(id), &place, namespace.insert(made)).doing("cannot make an id-mapped mount")?;
            }
        }
        Ok((chain.iter().map(|id| self.place((*id, Some(record.id)))).collect(), true))
    }

    /// The snapshots that are mounted on one of these layers, and were made while a layer was lazy.
    fn readers_of(&self, layers: &HashSet<u64>) -> Vec<SnapshotRecord> {
        if layers.is_empty() {
            return Vec::new();
        }
        let mounts = Mounts::read().unwrap_or_default();
        let tops = HashSet::<u64>::from_iter(
            mounts.roots_in(&self.data).filter_map(|root| root.folders.first()?.parse().ok()),
        );
        let mut all = self.records.all();
        all.retain(|own| own.began_lazily && (own.info.kind == VIEW || tops.contains(&own.id)));
        all.retain(|own| self.records.chain(&own.info.parent).iter().any(|id| layers.contains(id)));
        all
    }

    /// Returns the snapshots whose containers read through the agent, and those whose mounts have been lost.
    pub fn readers(&self) -> (Vec<SnapshotRecord>, Vec<SnapshotRecord>) {
        let served = self.state.lock().served.keys().map(|(layer, _)| *layer).collect();
        let cut_off = HashSet::<u64>::from_iter(numbered(&self.run.join(CUT_OFF)).map(|(id, _)| id));
        let everything =
            if cut_off.is_empty() { HashSet::new() } else { self.records.all().iter().map(|own| own.id).collect() };
        let (mut readers, mut lost) = (self.readers_of(&served), self.readers_of(&everything));
        readers.retain(|own| !cut_off.contains(&own.id));
        lost.retain(|own| cut_off.contains(&own.id));
        (readers, lost)
    }

    /// Lets go of the mounts and the layers that are no longer needed. Returns the repositories with unfinished layers.
    pub fn tidy(&self) -> HashSet<RepositoryId> {
        let MountsState { layers, served, .. } = &mut *self.state.lock();
        let recorded = self.records.ids();
        let under_lazy_containers = LazyCell::new(|| {
            let lazy = self.records.all().into_iter().filter(|own| own.began_lazily && own.info.kind != COMMITTED);
            HashSet::<u64>::from_iter(lazy.flat_map(|own| self.records.chain(&own.info.parent)))
        });
        let is_wanted = |layer: &Arc<Layer>| match &*layer.stage.borrow() {
            LayerStage::Finished(_, at) => at.elapsed() < LINGER || under_lazy_containers.contains(&layer.id),
            _ => recorded.contains(&layer.id),
        };
        for (_, place) in numbered(&self.run.join(LAYERS)).filter(|(id, _)| !layers.get(id).is_some_and(is_wanted)) {
            detach(&place);
        }
        for (name, tidy) in [(MAPPED, clear_mapped as fn(&Path)), (CUT_OFF, detach)] {
            numbered(&self.run.join(name))
                .filter(|(id, _)| !recorded.contains(id))
                .for_each(|(_, folder)| tidy(&folder));
        }
        for (name, _) in served.extract_if(.., |_, server| server.has_ended()) {
            forget(&title(name));
            let _ = fs::remove_file(self.journal(name));
        }
        layers.retain(|id, layer| {
            if !recorded.contains(id) {
                layer.is_removed.send_replace(true);
                return false;
            }
            let is_done =
                layer.is_finished() && served.range((*id, None)..(id + 1, None)).next().is_none() && !layer.has_spans();
            if is_done {
                // The source goes first, since without it the rest is never read.
                let lazy = layer.folder.join(LAZY);
                let _ = fs::remove_file(lazy.join(SOURCE)).and_then(|()| fs::remove_dir_all(lazy));
            }
            !is_done
        });
        let unfinished = || layers.values().filter(|layer| !layer.is_finished());
        AGENT_METRICS.mounts.set(served.len() as i64);
        AGENT_METRICS
            .lazy_images
            .set(HashSet::<_>::from_iter(unfinished().map(|layer| &layer.source.image)).len() as i64);
        unfinished().map(|layer| layer.source.from.id()).collect()
    }

    /// Stops taking requests. Those that have been taken are answered, or noted for the next agent.
    pub fn hand_over(&self) {
        let state = &mut *self.state.lock();
        state.is_handed_over = true;
        state.served.clear();
        let _ = File::create(self.run.join(HANDED_OVER));
    }
}
