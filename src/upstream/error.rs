//! The ways in which a request to an upstream can fail.

use std::{error::Error as _, iter};

use reqwest::StatusCode;

use crate::base::fault::{Classify, Fault};

/// No variant holds a URL, because it may be signed. Nor does any hold free text that the upstream wrote.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("the upstream does not have it")]
    NotFound,
    #[error(
        "the upstream refused with status {0}: the credentials are missing, wrong or expired, or there is no such repository"
    )]
    Denied(StatusCode),
    /// The upstream is a soci-proxy.
    #[error("the proxy's operator has denied it")]
    Barred,
    #[error("the proxy has no credentials for the upstream: {0}")]
    NoLogin(String),
    #[error("the upstream is unavailable: {0}")]
    Unavailable(String),
    #[error("the upstream's answer is unusable: {0}")]
    Unusable(String),
    #[error("the upstream rejected the request with status {0}")]
    Rejected(StatusCode),
}

impl Error {
    pub fn is_retryable(&self) -> bool {
        matches!(self, Self::Unavailable(_))
    }

    /// Whether the upstream gave no usable answer, in which case an older answer may be used instead.
    pub fn is_outage(&self) -> bool {
        matches!(self, Self::Unavailable(_) | Self::Unusable(_) | Self::NoLogin(_))
    }

    /// Whether this is the status that some registries give for a missing tag, as an S3 bucket does for a missing key.
    pub fn may_mean_absent(&self) -> bool {
        matches!(self, Self::Denied(StatusCode::FORBIDDEN))
    }

    pub(super) fn unusable(cause: impl ToString) -> Self {
        Self::Unusable(cause.to_string())
    }

    pub(super) fn overdue() -> Self {
        Self::Unavailable("it has not answered yet".into())
    }

    pub(super) fn from_status(status: StatusCode) -> Self {
        match status.as_u16() {
            404 => Self::NotFound,
            401 | 403 => Self::Denied(status),
            501 => Self::Rejected(status),
            408 | 429 | 500.. => Self::Unavailable(format!("status {status}")),
            _ => Self::Rejected(status),
        }
    }
}

impl Classify for Error {
    fn fault(&self) -> Fault {
        match self {
            Self::NotFound => Fault::NotFound,
            Self::Denied(_) | Self::NoLogin(_) => Fault::NoAccess,
            Self::Barred => Fault::Denied,
            Self::Unavailable(_) => Fault::Unavailable,
            Self::Unusable(_) | Self::Rejected(_) => Fault::BadAnswer,
        }
    }
}

impl From<reqwest::Error> for Error {
    fn from(error: reqwest::Error) -> Self {
        Self::Unavailable(describe(error))
    }
}

pub fn describe(error: reqwest::Error) -> String {
    let error = error.without_url();
    let root = iter::successors(error.source(), |&cause| cause.source()).last();
    root.map_or_else(|| error.to_string(), |root| format!("{error}: {root}"))
}
