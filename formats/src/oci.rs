//! Types for the names, digests and documents of the OCI specs. Names and digests are validated once, when they are
//! parsed here, so their values are safe to use in a URL, a file name, a header or a log.

mod ambiguity;
mod config;
mod digest;
mod edit;
mod image_name;
mod manifest;
mod name;
mod path;
mod platform;

pub(crate) use ambiguity::fields as unambiguous_fields;
pub use config::ImageConfig;
pub use digest::{Digest, Hasher, InvalidDigest};
pub(crate) use edit::{annotate, point_at};
pub use image_name::ImageName;
pub use manifest::{Descriptor, Image, Manifest, Referrer, ReferrerList, media_type};
pub use name::{InvalidName, Object, Reference, RegistryName, Repository, RepositoryId, Tag};
pub use path::{InvalidPath, parse_path};
pub use platform::Platform;
