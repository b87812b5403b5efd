//! Does what operators ask for: warming, publishing, repacking, reports, listings, the admin API's actions, and retention.

mod actions;
mod listing;
mod nodes;
mod publish;
mod push;
mod repack;
mod report;
mod retention;
mod warm;

pub use self::{
    actions::{Action, Actions, Target},
    listing::{Filter, ImageListing, ImageState, Listings, Row},
    nodes::{NodeReport, Nodes},
    publish::{Publication, Publisher},
    push::Destination,
    repack::{PassProgress, Repacker},
    report::{ImageReport, LayerReport, Reports},
    retention::Retention,
    warm::{PushQueue, Upcoming, Warmer, watch_pods},
};
use crate::{
    base::fault::{Classify, Fault},
    cache, index,
    manifests::{self, Images, PlatformImage},
    oci::{Manifest, Platform},
    policy,
    starts::learning,
    store,
    upstream::{self, Remote},
    ztoc,
};

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The request cannot be carried out, for the reason given. Trying again would change nothing.
    #[error("{0}")]
    Refused(String),
    #[error("a thread that repacks a layer could not start, or has panicked")]
    Thread,
    #[error(transparent)]
    Upstream(#[from] upstream::Error),
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error(transparent)]
    Cache(#[from] cache::Error),
    #[error(transparent)]
    Manifests(#[from] manifests::Error),
    #[error(transparent)]
    Indexer(#[from] ztoc::Error),
    #[error(transparent)]
    Learning(#[from] learning::Error),
    #[error(transparent)]
    Indexes(#[from] index::Error),
    #[error(transparent)]
    Policy(#[from] policy::Error),
}

impl Classify for Error {
    fn fault(&self) -> Fault {
        match self {
            Self::Refused(_) => Fault::Impossible,
            Self::Thread => Fault::Unavailable,
            Self::Upstream(error) => error.fault(),
            Self::Store(error) => error.fault(),
            Self::Cache(error) => error.fault(),
            Self::Manifests(error) => error.fault(),
            Self::Indexer(error) => error.fault(),
            Self::Learning(error) => error.fault(),
            Self::Indexes(error) => error.fault(),
            Self::Policy(error) => error.fault(),
        }
    }
}

/// Returns the images of `source` for `platforms`. It fails if one of the platforms has no image, or if there is none.
async fn required_images(
    images: &Images,
    remote: &Remote,
    source: &Manifest,
    platforms: &[Platform],
) -> Result<Vec<PlatformImage>, Error> {
    let images = images.of(remote, source, platforms).await?;
    match platforms.iter().find(|wanted| !images.iter().any(|image| wanted.includes(&image.platform))) {
        Some(missing) => Err(Error::Refused(format!("it has no image for {missing}"))),
        None if images.is_empty() => Err(Error::Refused("it has no image for the configured platforms".into())),
        None => Ok(images),
    }
}

#[cfg(test)]
mod tests;
