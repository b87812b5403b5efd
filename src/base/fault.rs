//! What an error means for the caller.
//!
//! Each layer has an error type of its own, which keeps its cause. The listeners choose a status from the [`Fault`]
//! alone, so they need not know through which layers an error has come.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The upstream says that it has no such thing.
    NotFound,
    /// The upstream refuses our credentials, or we have none.
    NoAccess,
    /// An operator has denied the digest.
    Denied,
    /// The upstream's answer makes no sense.
    BadAnswer,
    /// A blob's bytes do not match its digest.
    WrongContent,
    /// Something that we stored is damaged or cannot be read.
    Damaged,
    /// The same request may succeed in a moment.
    Unavailable,
    /// The request cannot be carried out for this image, and trying again would change nothing.
    Impossible,
}

pub trait Classify: std::error::Error {
    fn fault(&self) -> Fault;
}
