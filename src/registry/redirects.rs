//! Signed URLs, at which nodes fetch layers without passing through us.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Registry, recent};
use crate::{
    cache::Linked,
    config::{Config, Redirect},
    flight::Flights,
    oci::Digest,
    telemetry::metrics::SENT,
    upstream::{self, Remote},
};

/// An upstream's URL does not say when it stops working, so it is tried again this often.
const URL_REUSED_FOR: Duration = Duration::from_secs(10);
const RATE_OVER: Duration = Duration::from_millis(500);
/// A config is not worth another round trip.
const SMALLEST: u64 = 1 << 20;

pub struct Redirects {
    is_possible: bool,
    lasts: Duration,
    urls: moka::sync::Cache<(Remote, Digest), Option<String>>,
    lookups: Flights<(Remote, Digest), Option<String>>,
    saturated_at: f64,
    /// When it began, the bytes that had been sent by then, and whether the last one had too many.
    window: Mutex<(Instant, u64, bool)>,
}

impl Redirects {
    pub fn new(config: &Config) -> Self {
        Self {
            is_possible: config.rules.may_redirect(),
            lasts: config.redirect_ttl,
            urls: recent(10_000).time_to_live(URL_REUSED_FOR.min(config.redirect_ttl / 4)).build(),
            lookups: Flights::default(),
            saturated_at: config.saturated_at as f64,
            window: Mutex::new((Instant::now(), 0, false)),
        }
    }

    pub fn is_saturated(&self) -> bool {
        let (since, before, was_saturated) = &mut *self.window.lock();
        let sent: u64 = SENT.iter().map(|tier| tier.load(Relaxed)).sum();
        let is_over = (sent - *before) as f64 > self.saturated_at * since.elapsed().max(RATE_OVER).as_secs_f64();
        if since.elapsed() > RATE_OVER {
            (*since, *before, *was_saturated) = (Instant::now(), sent, is_over);
        }
        *was_saturated || is_over
    }
}

impl Registry {
    pub fn wants_to_redirect(&self, remote: &Remote, blob: &Linked) -> bool {
        self.redirects.is_possible
            && !blob.is_generated()
            && blob.size() >= SMALLEST
            && match self.rule(remote).redirect {
                Redirect::Never => false,
                Redirect::Saturated => self.redirects.is_saturated(),
                Redirect::Always => true,
            }
    }

    /// The upstream's, or else the bucket's. `afresh` is for a node whose last one may just have expired.
    pub async fn signed_url(&self, remote: &Remote, digest: Digest, blob: &Linked, afresh: bool) -> Option<String> {
        let (name, redirects) = ((remote.key(), digest), &self.redirects);
        if let Some(url) = redirects.urls.get(&name).filter(|_| !afresh) {
            return url;
        }
        let (from, blob, urls, lasts) = (remote.clone(), blob.clone(), redirects.urls.clone(), redirects.lasts);
        let lookup = redirects.lookups.join(name.clone(), async move {
            let url = match from.briefly(from.signed_url(&digest)).await {
                Ok(Some(url)) => Some(url),
                Ok(None) | Err::<_, upstream::Error>(_) => blob.bucket_url(lasts).await,
            };
            urls.insert(name, url.clone());
            url
        });
        tokio::time::timeout(Duration::from_secs(1), lookup).await.ok()?
    }
}
