//! The stored record of a credential's access to a repository, in the `passthrough` mode.

use serde::{Deserialize, Serialize};

use crate::{base::clock::Timestamp, oci::Digest};

/// The most images that a grant lists. A node pulls a few images of a repository with one password, but a robot account
/// may pull thousands.
const MAX_IMAGES: usize = 1024;

/// What an upstream has said about one credential in one repository, and what was pulled with it.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    pub confirmed_at: Timestamp,
    pub refused_at: Timestamp,
    /// The images that were pulled, with the newest last.
    pub images: Vec<Digest>,
}

impl Grant {
    pub fn is_refused(&self) -> bool {
        self.refused_at > self.confirmed_at
    }

    /// Merges in what another process has recorded.
    pub fn merge(&mut self, other: &Self) {
        self.confirmed_at = self.confirmed_at.max(other.confirmed_at);
        self.refused_at = self.refused_at.max(other.refused_at);
        other.images.iter().for_each(|&image| self.add(image));
    }

    pub fn add(&mut self, image: Digest) {
        if !self.images.contains(&image) {
            self.images.push(image);
            self.images.drain(..self.images.len().saturating_sub(MAX_IMAGES));
        }
    }
}
