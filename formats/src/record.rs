//! The keys under which the store keeps its records, and the envelope that frames them. Both are released formats.

pub mod envelope;
mod key;

pub use self::key::{Key, Prefix, RecordKind};
