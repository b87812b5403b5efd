//! Applies the traces of the stock snapshotter's starts to the profiles, as they fall quiet.

use std::sync::Arc;

use tracing::{info, warn};

use super::{
    Error, Learning,
    followed::FollowedStart,
    profile::Profile,
    ranges::total,
    study::{Reading, Study},
};
use crate::{
    base::clock::Timestamp,
    oci::{Digest, RepositoryId},
    starts::mounts::LONGEST,
    store,
    upstream::Remote,
    ztoc,
};

/// A start is learnt each time that it has read nothing for this long. This and the next are in milliseconds.
const QUIET: u64 = 4_000;
/// A start is over when it has read nothing for this long.
const OVER: u64 = 60_000;

impl Learning {
    /// Does whatever is due for one start. It gives the start up if a later round could do no better.
    pub(super) async fn advance(self: &Arc<Self>, remote: &Remote, start: &FollowedStart) -> Result<(), Error> {
        let Err(error) = Box::pin(self.try_to_advance(remote, start)).await else { return Ok(()) };
        let is_lost = matches!(error, Error::Indexer(ztoc::Error::Store(store::Error::Damaged)));
        if !is_lost && Timestamp::now().since(start.began) <= LONGEST + OVER {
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
        let (study, age) = (self.study(id, start).await?, now.0.saturating_sub(start.began.0));
        let (quiet, is_too_old) = (age.saturating_sub(study.last_read()), age > LONGEST);
        if quiet < QUIET && !is_too_old {
            return Ok(());
        }
        let is_over = is_too_old || (quiet >= OVER && study.expected_end().is_none_or(|end| age >= end));
        if study.demanded() > progress.taught {
            self.teach(remote, start, &study).await?;
            progress.taught = study.demanded();
        }
        if !progress.is_judged && (is_over || study.expected_end().is_some_and(|end| age >= end + QUIET)) {
            self.judge(remote, start, &study).await?;
            progress.is_judged = true;
        }
        if is_over {
            return self.finish(remote, start).await;
        }
        if progress != start.progress {
            self.change_followed(id, |starts| starts.change(start.id, |own| *own = progress)).await?;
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
            readings.extend(Reading::of(layer, trace, layouts));
        }
        Ok(Study::of(start, readings))
    }

    async fn teach(self: &Arc<Self>, remote: &Remote, start: &FollowedStart, study: &Study<'_>) -> Result<(), Error> {
        let (id, span_size, mut files) = (remote.id(), self.span_size(remote.id()), Vec::new());
        for reading in &study.readings {
            files.push(self.files(id, reading.layer).await?);
        }
        if study.is_scan(&files) {
            info!(repository = %remote, "a node has read nearly every file, so its reads are not learnt");
            return Ok(());
        }
        for (reading, files) in study.readings.iter().zip(files) {
            let lesson = study.lesson(reading, &files);
            let learn = |profile: &mut Profile| {
                profile.count(start.id, Timestamp::now());
                profile.learn(&lesson, span_size);
                profile.narrow(span_size);
            };
            self.change_and_log(remote, reading.layer, learn).await?;
        }
        self.share(remote, study.readings.iter().map(|reading| reading.layer).collect()).await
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

    pub(super) async fn change_and_log(
        &self,
        remote: &Remote,
        layer: Digest,
        mut change: impl FnMut(&mut Profile),
    ) -> Result<(), Error> {
        let mut before = 0;
        let noting = |profile: &mut Profile| {
            before = profile.generation;
            change(profile);
        };
        let after = self.change_profile(remote.id(), layer, noting).await?;
        let (generation, bytes) = (after.generation, total(&after.hot));
        if generation != before {
            info!(repository = %remote, %layer, generation, bytes, "learnt what a start reads");
        }
        Ok(())
    }

    /// Has the layers cut to their profiles, and offers those to other layers.
    pub(super) async fn share(self: &Arc<Self>, remote: &Remote, layers: Vec<Digest>) -> Result<(), Error> {
        layers.iter().for_each(|&layer| self.recut(remote, layer));
        self.offer(remote, &layers).await
    }
}
