//! The words of the OCI specs as types. Text is checked once, here, so a value of any of them is safe
//! in a URL, a file name, a header or a log.

mod digest;
mod image_name;
mod manifest;
mod name;
mod path;
mod platform;

pub use digest::{Digest, Hasher};
pub use image_name::ImageName;
pub use manifest::{Descriptor, Image, ImageConfig, Manifest, Referrer, ReferrerList, media_type};
pub use name::{Object, Reference, RegistryName, Repository, Tag};
pub use path::{InvalidPath, parse_path};
pub use platform::Platform;
