//! Applies what the followed starts show to the profiles: their traces as they fall quiet, and their agents' reports.

use std::sync::Arc;

use tracing::{info, warn};

use super::{
    Error, Learning,
    followed::{FollowedStart, StudyProgress},
    profile::Profile,
    ranges::total,
    study::{HARMLESS, Reading, Study, is_nearly_all},
};
use crate::{
    base::clock::Timestamp,
    oci::{Digest, RepositoryId},
    soci::Pages,
    starts::mounts::LONGEST,
    store,
    upstream::Remote,
    ztoc,
};

/// A start is learnt each time that it has read nothing for this long. This and the next two are in milliseconds.
const QUIET: u64 = 4_000;
/// A start is over when it has read nothing for this long.
const OVER: u64 = 60_000;
/// An agent has this long for its last report.
const LAST_REPORT: u64 = 30_000;
/// Each report may lead to a new cut, so an agent is asked this often at most, and once more at the end.
const EARLY_REPORTS: u32 = 2;

impl Learning {
    /// Does whatever is due for one start. It gives the start up if a later round could do no better.
    pub(super) async fn advance(self: &Arc<Self>, remote: &Remote, start: &FollowedStart) -> Result<(), Error> {
        let Err(error) = Box::pin(self.try_to_advance(remote, start)).await else { return Ok(()) };
        let is_lost = matches!(error, Error::Indexer(ztoc::Error::Store(store::Error::Damaged)));
        if !is_lost && Timestamp::now().since(start.began) <= LONGEST + LAST_REPORT {
            return Err(error);
        }
        warn!(repository = %remote, %error, "a start cannot be learnt, and is no longer followed");
        self.stop_following(remote, start).await
    }

    async fn stop_following(&self, remote: &Remote, start: &FollowedStart) -> Result<(), Error> {
        self.change_followed(remote.id(), |starts| starts.0.retain(|own| own.id != start.id)).await.map(drop)
    }

    async fn try_to_advance(self: &Arc<Self>, remote: &Remote, start: &FollowedStart) -> Result<(), Error> {
        let (id, now, mut progress) = (remote.id(), Timestamp::now(), start.progress);
        if let Some(closed_at) = progress.closed_at {
            if !start.wants_pages() || now.0 > closed_at.0 + LAST_REPORT {
                self.finish(remote, start).await?;
            }
            return Ok(());
        }
        let (study, age) = (self.study(id, start).await?, now.0.saturating_sub(start.began.0));
        let (quiet, is_too_old) = (age.saturating_sub(study.last_read()), age > LONGEST);
        if quiet < QUIET && !is_too_old {
            return Ok(());
        }
        let is_over = is_too_old || (quiet >= OVER && study.expected_end().is_none_or(|end| age >= end));
        if study.demanded() > progress.taught {
            let is_news = self.teach(remote, start, &study).await?;
            progress.taught = study.demanded();
            progress.asked += u32::from(is_news && start.has_agent() && progress.asked < EARLY_REPORTS);
        }
        if !progress.is_judged && (is_over || study.expected_end().is_some_and(|end| age >= end + QUIET)) {
            self.judge(remote, start, &study).await?;
            progress.is_judged = true;
        }
        if is_over {
            let asks = start.has_agent() && (progress.asked > 0 || self.lacks_pages(id, start).await?);
            (progress.asked, progress.closed_at) = (progress.asked + u32::from(asks), Some(now));
        }
        if progress != start.progress {
            let change = |own: &mut StudyProgress| {
                if own.closed_at.is_none() {
                    *own = StudyProgress { answered: own.answered, ..progress };
                }
            };
            self.change_followed(id, |starts| starts.change(start.id, change)).await?;
        }
        Ok(())
    }

    async fn study<'a>(&self, repository: &RepositoryId, start: &'a FollowedStart) -> Result<Study<'a>, Error> {
        let mut readings = Vec::new();
        for (&layer, trace) in &start.traces {
            let mut layouts = Vec::new();
            for &ztoc in &trace.told.ztocs {
                layouts.push(self.layout(repository, ztoc).await?);
            }
            readings.extend(Reading::of(layer, trace, layouts, start.has_agent()));
        }
        Ok(Study::of(start, readings))
    }

    /// Returns whether the node's agent could now tell us more.
    async fn teach(self: &Arc<Self>, remote: &Remote, start: &FollowedStart, study: &Study<'_>) -> Result<bool, Error> {
        let (id, span_size, mut files) = (remote.id(), self.span_size(remote.id()), Vec::new());
        for reading in &study.readings {
            files.push(self.files(id, reading.layer).await?);
        }
        if study.is_scan(&files) {
            info!(repository = %remote, "a node has read nearly every file, so its reads are not learnt");
            return Ok(true);
        }
        let mut changed = Vec::new();
        for (reading, files) in study.readings.iter().zip(files) {
            let lesson = study.lesson(reading, &files);
            let learn = |profile: &mut Profile| {
                profile.count(start.id, Timestamp::now());
                profile.learn(&lesson, span_size);
                if !start.has_agent() {
                    profile.narrow(span_size);
                }
            };
            changed.push((reading.layer, self.change_and_log(remote, reading.layer, learn).await?));
        }
        self.share(remote, changed.iter().map(|(layer, _)| *layer).collect()).await?;
        Ok(changed.iter().any(|(_, has_grown)| *has_grown))
    }

    async fn judge(self: &Arc<Self>, remote: &Remote, start: &FollowedStart, study: &Study<'_>) -> Result<(), Error> {
        let mut layers = Vec::new();
        for reading in study.readings.iter().filter(|reading| !start.traces[&reading.layer].told.hot.is_empty()) {
            let trial = study.trial(reading);
            let judge = |profile: &mut Profile| {
                profile.count(start.id, Timestamp::now());
                trial.iter().for_each(|trial| profile.judge(trial));
            };
            self.change_and_log(remote, reading.layer, judge).await?;
            layers.push(reading.layer);
        }
        self.share(remote, layers).await
    }

    async fn lacks_pages(&self, repository: &RepositoryId, start: &FollowedStart) -> Result<bool, Error> {
        for &layer in start.traces.keys() {
            let profile = self.profile(repository, layer).await?;
            if total(profile.coarse.iter()) > total(&profile.hot) / 4
                || (profile.pages.is_empty() && !profile.hot.is_empty())
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Stops following a start. If no agent has reported its pages, trials narrow what it taught.
    async fn finish(self: &Arc<Self>, remote: &Remote, start: &FollowedStart) -> Result<(), Error> {
        let span_size = self.span_size(remote.id());
        for &layer in start.traces.keys() {
            if !self.profile(remote.id(), layer).await?.coarse.is_empty() {
                self.change_and_log(remote, layer, |profile| profile.narrow(span_size)).await?;
                self.recut(remote, layer);
            }
        }
        self.stop_following(remote, start).await
    }

    /// Returns whether the profile has grown.
    async fn change_and_log(
        &self,
        remote: &Remote,
        layer: Digest,
        mut change: impl FnMut(&mut Profile),
    ) -> Result<bool, Error> {
        let mut before = (0, 0);
        let noting = |profile: &mut Profile| {
            before = (profile.generation, total(&profile.hot));
            change(profile);
        };
        let after = self.change_profile(remote.id(), layer, noting).await?;
        let (generation, bytes) = (after.generation, total(&after.hot));
        if generation != before.0 {
            info!(repository = %remote, %layer, generation, bytes, "learnt what a start reads");
        }
        Ok(bytes > before.1)
    }

    /// Has the layers cut to their profiles, and offers those to other layers.
    async fn share(self: &Arc<Self>, remote: &Remote, layers: Vec<Digest>) -> Result<(), Error> {
        layers.iter().for_each(|&layer| self.recut(remote, layer));
        self.offer(remote, &layers).await
    }

    /// Lists the layers whose pages this node's agent should report now. `None` means that it need not ask again.
    pub async fn pages_wanted(&self, repository: &RepositoryId, node: u64) -> Result<Option<Vec<Digest>>, Error> {
        let starts = self.followed(repository).await?;
        let wanted = starts.of_node(node).filter(|start| start.wants_pages()).flat_map(|start| start.traces.keys());
        Ok(starts.of_node(node).next().map(|_| wanted.copied().collect()))
    }

    /// Takes a report that [`Learning::pages_wanted`] has asked for. Anything else in it is ignored.
    pub async fn take_pages(self: &Arc<Self>, remote: &Remote, node: u64, pages: Pages) -> Result<(), Error> {
        let (id, span_size) = (remote.id(), self.span_size(remote.id()));
        let starts = self.followed(id).await?;
        for start in Vec::from_iter(starts.of_node(node).filter(|start| start.wants_pages())) {
            let (mut placed, mut counts) = (Vec::new(), Vec::new());
            for (&layer, read) in pages.layers.iter().filter(|(layer, _)| start.traces.contains_key(layer)) {
                let files = self.files(id, layer).await?;
                counts.push((files.count(), read.len()));
                placed.push((layer, files.place(read)));
            }
            let bytes: u64 = placed.iter().map(|(_, ranges)| total(ranges)).fold(0, u64::saturating_add);
            if bytes > HARMLESS as u64 * span_size && is_nearly_all(&counts, 200, 5000) {
                placed.clear();
            }
            for (layer, ranges) in placed.iter().filter(|(_, ranges)| !ranges.is_empty()) {
                let refine = |profile: &mut Profile| {
                    profile.count(start.id, Timestamp::now());
                    profile.refine(ranges, start.id, start.address, span_size);
                };
                self.change_and_log(remote, *layer, refine).await?;
            }
            self.change_followed(id, |starts| starts.change(start.id, |own| own.answered = start.progress.asked))
                .await?;
            self.share(remote, placed.into_iter().map(|(layer, _)| layer).collect()).await?;
        }
        Ok(())
    }
}
