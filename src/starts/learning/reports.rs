//! Chooses the starts whose agents report their pages, and applies those reports to the profiles.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures_util::{StreamExt, TryStreamExt, future::join_all, stream};
use parking_lot::Mutex;
use tracing::info;

use super::{
    Error, Learning,
    files::LayerFiles,
    profile::Profile,
    ranges::Ranges,
    study::{HARMLESS, is_nearly_all},
};
use crate::{
    base::{clock::Timestamp, lru::Lru},
    oci::{Digest, RepositoryId},
    soci::{PageRun, Pages},
    starts::Mount,
    upstream::Remote,
};

/// The nodes of a gang all read the same, so in each period a replica asks only this many for a report of an image. One
/// address gets no more than half of those places.
const ASKED_AT_ONCE: usize = 4;
const PERIOD: Duration = Duration::from_secs(10);
const LAYERS_AT_ONCE: usize = 8;

/// For each image, the addresses that have been asked in this period.
pub struct Reporters(Lru<(RepositoryId, Digest), Arc<Mutex<Vec<u64>>>>);

impl Default for Reporters {
    fn default() -> Self {
        Self(Lru::new(10_000).time_to_live(PERIOD))
    }
}

/// What a start has read of one layer. The mount is that of a valid label.
pub struct ReportedLayer {
    pub layer: Digest,
    pub mount: Mount,
    pub runs: Vec<PageRun>,
}

impl Learning {
    /// Whether the node at this address is to report what its start of the image reads.
    pub async fn wants_pages(&self, repository: &RepositoryId, image: Digest, layers: &[Digest], address: u64) -> bool {
        let profiles = join_all(layers.iter().map(|&layer| self.profile(repository, layer))).await;
        let is_open = |profile: &Arc<Profile>| profile.wants_a_report(None, Timestamp::now());
        if self.budget(repository) == 0 || !profiles.iter().flatten().any(is_open) {
            return false;
        }
        let asked = self.reporters.0.get_with((repository.clone(), image), Arc::default);
        let asked = &mut *asked.lock();
        let has_room =
            asked.len() < ASKED_AT_ONCE && asked.iter().filter(|&&own| own == address).count() < ASKED_AT_ONCE / 2;
        asked.extend(has_room.then_some(address));
        has_room
    }

    pub async fn take_pages(
        self: &Arc<Self>,
        remote: &Remote,
        reports: Vec<ReportedLayer>,
        has_ended: bool,
    ) -> Result<(), Error> {
        let (id, span_size, mut checked) = (remote.id(), self.span_size(remote.id()), Vec::new());
        for mut report in reports.into_iter().filter(|_| self.budget(id) > 0) {
            let Some((_, uniform)) = self.uniform(id, report.layer).await else { continue };
            let size = self.layout(id, uniform.ztoc).await?.map_or(0, |layout| layout.archive_size());
            report.runs.retain(|run| run.1 > 0 && run.bytes().end <= size);
            report.runs.truncate(Pages::MAX_RUNS);
            checked.push((self.files(id, report.layer).await?, report));
        }
        let is_scan = is_scan(&checked, span_size);
        if is_scan {
            info!(repository = %remote, "a node has read nearly every file, so its reads are not learnt");
        }
        let learn = |(files, report): (Arc<LayerFiles>, ReportedLayer)| {
            let (this, remote) = (self.clone(), remote.clone());
            async move {
                let ReportedLayer { layer, mount, runs } = report;
                let learn = |profile: &mut Profile| match is_scan {
                    true => profile.withdraw(&mount, &files, span_size, Timestamp::now()),
                    false => profile.take_report((&mount, &runs, has_ended), &files, span_size, Timestamp::now()),
                };
                this.change_and_log(&remote, layer, learn).await?;
                this.pack_later(&remote, layer);
                Ok::<_, Error>(layer)
            }
        };
        self.recuts.note_start();
        let layers = stream::iter(checked).map(learn).buffer_unordered(LAYERS_AT_ONCE).try_collect().await?;
        self.share(remote, layers).await
    }
}

fn is_scan(reports: &[(Arc<LayerFiles>, ReportedLayer)], span_size: u64) -> bool {
    let count = |(files, report): &(Arc<LayerFiles>, ReportedLayer)| {
        // The runs are merged first, so that a report which repeats a long one takes no longer to judge.
        let read = Ranges::from_iter(report.runs.iter().map(PageRun::bytes));
        (files.count(), BTreeSet::from_iter(read.iter().flat_map(|run| files.overlapping(run))).len())
    };
    let bytes = reports.iter().flat_map(|(_, report)| &report.runs).fold(0, |sum, run| run.1.saturating_add(sum));
    bytes > HARMLESS as u64 * span_size && is_nearly_all(&Vec::from_iter(reports.iter().map(count)), 200, 5000)
}
