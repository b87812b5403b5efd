//! Decides when a node fetches a layer from a signed URL and not from us, and finds that URL.

use std::{sync::Arc, time::Duration};

use crate::{
    cache::{RepoBlob, Saturation},
    config::{Config, Redirect, Rules},
    flight::Flights,
    lru::{Lru, lru},
    oci::{Digest, RepositoryId},
    upstream::{self, Remote},
};

/// An upstream's URL does not say when it expires, so it is tested again after this time.
const URL_REUSED_FOR: Duration = Duration::from_secs(10);
/// A smaller blob, such as a config, is not worth the client's extra round trip.
const SMALLEST: u64 = 1 << 20;

pub struct Redirects {
    rules: Rules,
    /// False if no rule ever redirects, which spares every blob request the matching of rules.
    is_possible: bool,
    saturation: Arc<Saturation>,
    lasts: Duration,
    urls: Lru<(RepositoryId, Digest), Option<String>>,
    lookups: Flights<(RepositoryId, Digest), Option<String>>,
}

impl Redirects {
    pub fn new(config: &Config, saturation: Arc<Saturation>) -> Arc<Self> {
        Arc::new(Self {
            rules: config.rules.clone(),
            is_possible: config.rules.may_redirect(),
            saturation,
            lasts: config.redirect_ttl,
            urls: lru(10_000).time_to_live(URL_REUSED_FOR.min(config.redirect_ttl / 4)).build(),
            lookups: Flights::default(),
        })
    }

    pub fn are_wanted(&self, repository: &RepositoryId, blob: &RepoBlob) -> bool {
        self.is_possible
            && !blob.is_generated()
            && blob.size() >= SMALLEST
            && match self.rules.of(repository).redirect {
                Redirect::Never => false,
                Redirect::Saturated => self.saturation.is_saturated(),
                Redirect::Always => true,
            }
    }

    /// Returns the upstream's signed URL, or else the bucket's. Set `afresh` for a node whose URL may just have
    /// expired.
    pub async fn signed_url(&self, remote: &Remote, blob: &RepoBlob, afresh: bool) -> Option<String> {
        let name = (remote.id().clone(), blob.digest());
        if let Some(url) = self.urls.get(&name).filter(|_| !afresh) {
            return url;
        }
        let (from, blob, urls, lasts) = (remote.clone(), blob.clone(), self.urls.clone(), self.lasts);
        let lookup = self.lookups.join(name.clone(), async move {
            let theirs = if blob.copy_of().is_some() { Ok(None) } else { from.briefly(from.signed_url(&name.1)).await };
            let url = match theirs {
                Ok(Some(url)) => Some(url),
                Ok(None) | Err::<_, upstream::Error>(_) => blob.bucket_url(lasts).await,
            };
            urls.insert(name, url.clone());
            url
        });
        tokio::time::timeout(Duration::from_secs(1), lookup).await.ok()?
    }
}
