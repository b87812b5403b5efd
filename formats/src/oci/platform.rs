//! The operating system and the processor that an image is built for.

use std::{
    cmp::Ordering,
    fmt,
    hash::{Hash, Hasher},
    str::FromStr,
};

use oci_spec::image::{Arch, Os};
use serde::{Deserialize, Deserializer, Serialize};

/// Stored formats depend on both the order of these fields and the order in which platforms sort.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Platform {
    #[serde(deserialize_with = "read_architecture")]
    architecture: Arch,
    os: Os,
    #[serde(skip_serializing_if = "Option::is_none")]
    variant: Option<String>,
}

/// A missing OS or architecture defaults to the empty string. oci-spec's own default would be the platform of the
/// machine that the proxy runs on.
impl Default for Platform {
    fn default() -> Self {
        Self::new("".into(), "".into(), None)
    }
}

/// oci-spec 0.10 reads `armbe` as `arm64be`, which would change the digest of a variant.
pub(super) fn architecture_named(name: &str) -> Arch {
    if name == "armbe" { Arch::ARMbe } else { name.into() }
}

fn read_architecture<'de, D: Deserializer<'de>>(from: D) -> Result<Arch, D::Error> {
    String::deserialize(from).map(|name| architecture_named(&name))
}

impl Platform {
    pub(super) fn new(os: Os, architecture: Arch, variant: Option<String>) -> Self {
        Self { architecture, os, variant }
    }

    pub fn linux(architecture: &str) -> Self {
        let architecture = match architecture {
            "x86_64" | "x86-64" => Arch::Amd64,
            "aarch64" => Arch::ARM64,
            other => architecture_named(other),
        };
        Self::new(Os::Linux, architecture, None)
    }

    pub fn is_linux(&self) -> bool {
        self.os == Os::Linux
    }

    pub fn is_windows(&self) -> bool {
        self.os == Os::Windows
    }

    /// Whether asking for this platform selects `other`. A platform without a variant selects every variant.
    pub fn includes(&self, other: &Self) -> bool {
        let implied = (other.architecture == Arch::ARM64).then_some("v8");
        (&self.os, &self.architecture) == (&other.os, &other.architecture)
            && self.variant.as_deref().is_none_or(|own| Some(own) == other.variant.as_deref().or(implied))
    }

    fn names(&self) -> (String, String, Option<&str>) {
        (self.architecture.to_string(), self.os.to_string(), self.variant.as_deref())
    }
}

impl Ord for Platform {
    fn cmp(&self, other: &Self) -> Ordering {
        self.names().cmp(&other.names())
    }
}

impl PartialOrd for Platform {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for Platform {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.names().hash(state);
    }
}

impl FromStr for Platform {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_ascii_lowercase();
        let words: Vec<_> = lower.split('/').collect();
        let is_word = |word: &&str| {
            !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
        };
        match words[..] {
            ["linux", architecture, ref variant @ ..] if variant.len() < 2 && words.iter().all(is_word) => {
                Ok(Self { variant: variant.first().map(|&variant| variant.into()), ..Self::linux(architecture) })
            }
            _ => Err(format!("{text:?} is not a platform such as linux/amd64 or linux/arm/v7")),
        }
    }
}

impl fmt::Display for Platform {
    /// The names are escaped, because they come from an image and may contain any characters.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (architecture, os, variant) = self.names();
        write!(f, "{}/{}", os.escape_default(), architecture.escape_default())?;
        variant.iter().try_for_each(|variant| write!(f, "/{}", variant.escape_default()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn platforms_keep_their_names_and_sort_by_them() {
        let names = ["linux/386", "linux/amd64", "linux/arm/v7", "linux/arm64", "linux/armbe", "linux/future"];
        let platforms = names.map(|name| name.parse::<Platform>().unwrap());
        let stored: [Platform; 6] = serde_json::from_value(serde_json::json!(platforms)).unwrap();
        assert_eq!(stored.map(|platform| platform.to_string()), names);
        assert!(platforms.is_sorted());
    }
}
