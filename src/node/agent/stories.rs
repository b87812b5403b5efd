//! Remembers when each recent pull began and why it was not lazy, until its pods have been told.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    node::Error,
    oci::{Digest, ImageName},
    upstream,
};

/// No pull takes this long, so an older one is of an image that no pod has used.
const KEPT: Duration = Duration::from_secs(6 * 3600);
/// Pods that start this soon after the first one have waited for the same pull.
const SHARED_FOR: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub enum FullPullCause {
    /// The proxy can say why it has no index.
    NoIndex,
    /// This holds whole sentences.
    Because(String),
}

impl From<&Error> for FullPullCause {
    fn from(error: &Error) -> Self {
        Self::Because(match error {
            Error::Upstream(upstream::Error::Denied(_)) => {
                "The proxy may not read it. Give the pod a pull secret and the \
                proxy the access mode passthrough, or give the proxy credentials of its own."
                    .into()
            }
            Error::Upstream(upstream::Error::NotFound) => {
                "The proxy does not find it. Check that its registry is one of the proxy's upstreams.".into()
            }
            Error::Upstream(error) if error.is_outage() => format!("The proxy could not be used: {error}."),
            error => format!("It could not be mounted lazily: {error}."),
        })
    }
}

#[derive(Clone)]
pub struct PullStory {
    pub image: ImageName,
    pub began: Instant,
    /// The first cause for which a layer was left to containerd, unless that was only the layer's size or form.
    pub cause: Option<FullPullCause>,
    /// The chain ID of the first layer that containerd asked for.
    first: String,
    until: Instant,
}

/// The pulls by their manifests' digests.
#[derive(Default)]
pub struct PullStories(Mutex<HashMap<Digest, PullStory>>);

impl PullStories {
    pub fn note_layer(&self, manifest: Digest, image: &ImageName, chain: &str) {
        let (all, began) = (&mut *self.0.lock(), Instant::now());
        all.retain(|own, story| story.until > began && (*own != manifest || story.first != chain));
        let (image, first) = (image.clone(), chain.into());
        all.entry(manifest).or_insert(PullStory { image, began, cause: None, first, until: began + KEPT });
    }

    pub fn note_cause(&self, manifest: Digest, cause: FullPullCause) {
        self.0.lock().get_mut(&manifest).map(|story| story.cause.get_or_insert(cause));
    }

    pub fn get(&self, manifest: Digest) -> Option<PullStory> {
        self.0.lock().get(&manifest).filter(|story| story.until > Instant::now()).cloned()
    }

    pub fn note_told(&self, manifest: Digest) {
        if let Some(story) = self.0.lock().get_mut(&manifest) {
            story.until = story.until.min(Instant::now() + SHARED_FOR);
        }
    }
}
