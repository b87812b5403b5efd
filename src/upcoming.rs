//! Warms the images that are about to run: those in `warm_images`, and those of the cluster's pending `pods`.

mod pods;

use std::{sync::Arc, time::Duration};

use tokio::{sync::Semaphore, time::sleep};
use tracing::{info, warn};

pub use self::pods::watch_pods;
use crate::{
    fault::{Classify, Fault},
    manifests::Images,
    oci::{Platform, Reference},
    ops::{Error, Warmer},
    upstream::{Remote, Upstreams},
};

const AT_ONCE: usize = 4;
/// The listed images are warmed again after this time, which follows their tags and keeps them from retention.
const LIST_AGAIN_AFTER: Duration = Duration::from_secs(600);
/// The pauses in seconds before each further try, after a failure that may pass.
const PAUSES: [u64; 3] = [5, 15, 40];

pub struct Upcoming {
    images: Arc<Images>,
    upstreams: Arc<Upstreams>,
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
    async fn warm(&self, remote: &Remote, reference: &Reference, platforms: &[Platform], wanted_by: &str) {
        let mut pauses = PAUSES.into_iter();
        loop {
            let warming = async {
                let _turn = self.turns.acquire().await;
                let source = self.images.original(remote, reference).await?;
                self.warmer.warm(remote, reference, &source, platforms).await?;
                Ok::<_, Error>(source.digest)
            };
            match (Box::pin(warming).await, pauses.next()) {
                (Ok(manifest), _) => {
                    return info!(repository = %remote, %reference, %manifest, wanted_by, "warmed an image");
                }
                (Err(error), Some(pause)) if error.fault() == Fault::Unavailable => {
                    sleep(Duration::from_secs(pause)).await
                }
                (Err(error), _) => {
                    return warn!(repository = %remote, %reference, %error, wanted_by, "cannot warm an image");
                }
            }
        }
    }
}
