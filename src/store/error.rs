//! The ways in which the cache folder and the bucket can fail.

use std::{io, sync::Arc};

use crate::{
    base::fault::{Classify, Fault},
    record::envelope,
};

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("the cache folder failed: {0}")]
    Io(Arc<io::Error>),
    #[error("the bucket cannot be used: {0}")]
    Bucket(String),
    #[error("a stored record is damaged")]
    Damaged,
    #[error("a stored record has format {0}, from a later version of soci-proxy")]
    Newer(u8),
    /// The checksum holds, so the record is as its writer meant it. That may be another version.
    #[error("a stored record is intact, but this version of soci-proxy cannot read it")]
    Unreadable,
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Io(Arc::new(error))
    }
}

impl From<envelope::Error> for Error {
    fn from(error: envelope::Error) -> Self {
        match error {
            envelope::Error::Damaged => Self::Damaged,
            envelope::Error::Newer(format) => Self::Newer(format),
        }
    }
}

impl Classify for Error {
    fn fault(&self) -> Fault {
        match self {
            Self::Io(_) | Self::Damaged => Fault::Damaged,
            Self::Bucket(_) | Self::Newer(_) | Self::Unreadable => Fault::Unavailable,
        }
    }
}

/// Chooses the error to report when both the store and the upstream have failed to give something.
///
/// That is the upstream's error, unless the upstream says "not found" while the store cannot be read. The thing may
/// then be one that we generated, and a client would take a 404 as final.
pub fn unless_unknown<E: Classify + From<Error>>(theirs: E, ours: Option<Error>) -> E {
    match ours {
        Some(ours) if theirs.fault() == Fault::NotFound && !matches!(ours, Error::Damaged) => ours.into(),
        _ => theirs,
    }
}
