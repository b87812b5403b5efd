//! Formats that are specific to Amazon ECR: its host names and its push events.

mod host;
mod push;

pub use self::{host::EcrHost, push::PushEvent};
