//! All that runs on a containerd host. Each module here uses only those that are listed after it.
//!
//! - `daemonset` is what the chart's pods run, and `ctr` runs an image by hand.
//! - `doctor` checks a host, and `config` sets one up and undoes that.
//! - `agent` is the snapshotter.
//! - `containerd` speaks containerd's API, and `host` reads the host's files, units and mounts.

pub mod daemonset;

pub mod ctr;

pub mod doctor;

pub mod config;

pub mod agent;

mod containerd;

mod host;

use std::{fmt::Display, io, sync::Arc};

pub use self::host::services::reload_units;
use crate::upstream;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// Nothing has failed, but the host or the request is not as it must be.
    #[error("{0}")]
    Unfit(String),
    #[error("{doing}: {cause}")]
    Failed { doing: String, cause: Arc<dyn std::error::Error + Send + Sync> },
    /// This is a status that containerd has given, or that it is to be given.
    #[error("{message}")]
    Call { code: tonic::Code, message: String },
    #[error(transparent)]
    Upstream(#[from] upstream::Error),
}

impl Error {
    fn is_disk_full(&self) -> bool {
        let Self::Failed { cause, .. } = self else { return false };
        let kind = cause.downcast_ref::<io::Error>().map(io::Error::kind);
        matches!(kind, Some(io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded))
    }
}

impl<T: Into<String>> From<T> for Error {
    fn from(fact: T) -> Self {
        Self::Unfit(fact.into())
    }
}

trait Doing<T> {
    /// Keeps the error as the cause of one that says what could not be done.
    fn doing(self, doing: impl Display) -> Result<T, Error>;
}

impl<T, E: std::error::Error + Send + Sync + 'static> Doing<T> for Result<T, E> {
    fn doing(self, doing: impl Display) -> Result<T, Error> {
        self.map_err(|cause| Error::Failed { doing: doing.to_string(), cause: Arc::new(cause) })
    }
}

/// Messages for the operator that accompany a result.
pub type Notes = Vec<String>;
