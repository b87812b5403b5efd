//! Parses the URL paths of the registry pull API.

use percent_encoding::percent_decode_str;

use super::{Object, Reference, digest::InvalidDigest, name::InvalidName};

pub enum InvalidPath {
    NoRoute,
    Digest(InvalidDigest),
    Tag(InvalidName),
}

/// Returns the repository name, which is not validated yet, and the requested object. Returns `None` for the API's
/// root, `/v2/`.
pub fn parse_path(path: &str) -> Result<Option<(&str, Object)>, InvalidPath> {
    if matches!(path, "/v2" | "/v2/") {
        return Ok(None);
    }
    let mut components = path.strip_prefix("/v2/").ok_or(InvalidPath::NoRoute)?.rsplitn(3, '/');
    let (Some(last), Some(kind), Some(name)) = (components.next(), components.next(), components.next()) else {
        return Err(InvalidPath::NoRoute);
    };
    let last = percent_decode_str(last).decode_utf8_lossy();
    let digest = || last.parse().map_err(InvalidPath::Digest);
    let object = match (kind, &*last) {
        ("blobs", _) => Object::Blob(digest()?),
        ("manifests", _) if last.contains(':') => Object::Manifest(Reference::Digest(digest()?)),
        ("manifests", tag) => Object::Manifest(Reference::Tag(tag.parse().map_err(InvalidPath::Tag)?)),
        ("referrers", _) => Object::Referrers(digest()?),
        ("tags", "list") => Object::Tags,
        _ => return Err(InvalidPath::NoRoute),
    };
    Ok(Some((name, object)))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::oci::Repository;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn nothing_that_is_accepted_can_leave_its_folder(path in "/v2/([ab_]|\\.\\.?|/|%2f){1,5}/manifests/([a.]|%2[ef]|%00){1,4}") {
            if let Ok(Some((name, Object::Manifest(tag)))) = parse_path(&path) && let Ok(name) = name.parse::<Repository>() {
                let stored = format!("{name}/{tag}");
                prop_assert_eq!(stored.split('/').count(), name.as_str().split('/').count() + 1);
                prop_assert!(stored.split('/').all(|step| !step.is_empty() && !step.starts_with('.') && !step.contains('\0')));
            }
        }
    }
}
