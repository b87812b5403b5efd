//! What the AWS clients share.

use std::{error::Error, iter};

/// An error with its causes, which is where the SDK puts all that is of use.
pub fn describe(error: &(dyn Error + 'static)) -> String {
    let causes = iter::successors(error.source(), |&cause| cause.source()).map(ToString::to_string);
    let mut causes: Vec<_> = causes.filter(|cause| !cause.starts_with("Error {")).collect();
    causes.dedup();
    if causes.is_empty() { error.to_string() } else { causes.join(": ") }.escape_debug().collect()
}
