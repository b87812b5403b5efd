//! Warms the images that are about to run: those in `warm_images`, and those of the cluster's pending pods.

use std::{sync::Arc, time::Duration};

use backon::{ExponentialBuilder, Retryable};
use tokio::{sync::Semaphore, time::sleep};
use tracing::{info, warn};

use crate::{
    base::fault::{Classify, Fault},
    manifests::Images,
    oci::{Platform, Reference},
    ops::{Error, Warmer},
    upstream::{Remote, Upstreams},
};

const AT_ONCE: usize = 4;
/// The listed images are warmed again after this time, which follows their tags and keeps them from retention.
const LIST_AGAIN_AFTER: Duration = Duration::from_secs(600);
/// After a failure that may pass, an image is tried again after 5, 15 and 45 s.
const RETRIES: ExponentialBuilder =
    ExponentialBuilder::new().with_min_delay(Duration::from_secs(5)).with_factor(3.0).with_max_times(3);

pub struct Upcoming {
    images: Arc<Images>,
    pub(super) upstreams: Arc<Upstreams>,
    warmer: Arc<Warmer>,
    turns: Semaphore,
}

impl Upcoming {
    pub fn new(images: Arc<Images>, upstreams: Arc<Upstreams>, warmer: Arc<Warmer>) -> Arc<Self> {
        Arc::new(Self { images, upstreams, warmer, turns: Semaphore::new(AT_ONCE) })
    }

    pub async fn keep_warm(self: Arc<Self>, listed: Vec<String>) {
        loop {
            let one = async |image: &String| match self.upstreams.locate(image) {
                Ok((remote, reference)) => self.warm(&remote, &reference, &[], "warm_images").await,
                Err(cause) => warn!("an image in warm_images cannot be warmed: {cause}"),
            };
            futures_util::future::join_all(listed.iter().map(|image| Box::pin(one(image)))).await;
            sleep(LIST_AGAIN_AFTER).await;
        }
    }

    /// `wanted_by` says in the log why the image is warmed.
    pub(super) async fn warm(&self, remote: &Remote, reference: &Reference, platforms: &[Platform], wanted_by: &str) {
        let warming = || async {
            let _turn = self.turns.acquire().await;
            let source = self.images.original(remote, reference).await?;
            self.warmer.warm(remote, reference, &source, platforms).await?;
            Ok::<_, Error>(source.digest)
        };
        match Box::pin(warming.retry(RETRIES).when(|error| error.fault() == Fault::Unavailable)).await {
            Ok(manifest) => info!(repository = %remote, %reference, %manifest, wanted_by, "warmed an image"),
            Err(error) => warn!(repository = %remote, %reference, %error, wanted_by, "cannot warm an image"),
        }
    }
}
