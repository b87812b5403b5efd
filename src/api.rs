//! The listeners, and who may use them. `pull` answers nodes, and `admin` answers operators.

pub mod access;
pub mod admin;
pub mod listener;
pub mod pull;
mod quota;
mod refusal;

use std::fmt::{Display, Write};

use axum::http::HeaderValue;

/// Makes a header value from a validated name, digest or number, all of which are visible ASCII.
fn text(value: impl Display) -> HeaderValue {
    // This capacity fits a digest or a range without a second allocation.
    let mut text = String::with_capacity(80);
    let _ = write!(text, "{value}");
    HeaderValue::try_from(text).expect("checked text is a valid header value")
}
