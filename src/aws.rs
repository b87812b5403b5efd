//! Helpers that the AWS clients share.

use std::{error::Error, iter};

/// Formats an error with its causes, because the SDK puts the useful details there.
pub fn describe(error: &(dyn Error + 'static)) -> String {
    let causes = iter::successors(error.source(), |&cause| cause.source()).map(ToString::to_string);
    let mut causes: Vec<_> = causes.filter(|cause| !cause.starts_with("Error {")).collect();
    causes.dedup();
    if causes.is_empty() { error.to_string() } else { causes.join(": ") }.escape_debug().collect()
}
