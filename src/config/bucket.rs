//! Parses the `bucket` setting.

use std::{fmt, str::FromStr};

use serde_with::{DeserializeFromStr, SerializeDisplay};

/// A bucket and a key prefix, written as `s3://NAME/PREFIX`.
#[derive(Clone, Debug, PartialEq, DeserializeFromStr, SerializeDisplay)]
pub struct BucketUrl {
    pub name: String,
    /// The prefix is either empty or ends in `/`.
    pub prefix: String,
}

impl FromStr for BucketUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = || format!("{text:?} is not a bucket such as s3://name/prefix");
        let (_, rest) =
            text.trim().split_once("://").filter(|(scheme, _)| scheme.eq_ignore_ascii_case("s3")).ok_or_else(wrong)?;
        let mut components = rest.split('/').filter(|component| !component.is_empty());
        let is_plain = |component: &str| {
            !matches!(component, "." | "..")
                && component.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-=".contains(&byte))
        };
        let name = components.clone().all(is_plain).then(|| components.next()).flatten().ok_or_else(wrong)?;
        Ok(Self {
            name: name.to_ascii_lowercase(),
            prefix: components.flat_map(|component| [component, "/"]).collect(),
        })
    }
}

impl fmt::Display for BucketUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "s3://{}/{}", self.name, self.prefix)
    }
}
