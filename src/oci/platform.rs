use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Platform {
    architecture: String,
    os: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    variant: Option<String>,
}

impl Platform {
    pub fn linux(architecture: &str) -> Self {
        let architecture = match architecture {
            "x86_64" | "x86-64" => "amd64",
            "aarch64" => "arm64",
            other => other,
        };
        Self { architecture: architecture.into(), os: "linux".into(), variant: None }
    }

    /// Without a variant of its own, it stands for all of them.
    pub fn includes(&self, other: &Self) -> bool {
        let implied = (other.architecture == "arm64").then_some("v8");
        (&self.os, &self.architecture) == (&other.os, &other.architecture)
            && self.variant.as_deref().is_none_or(|own| Some(own) == other.variant.as_deref().or(implied))
    }
}

impl FromStr for Platform {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_ascii_lowercase();
        let parts: Vec<_> = lower.split('/').collect();
        let is_word = |part: &&str| {
            !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
        };
        match parts[..] {
            ["linux", architecture, ref variant @ ..] if variant.len() < 2 && parts.iter().all(is_word) => {
                Ok(Self { variant: variant.first().map(|&variant| variant.into()), ..Self::linux(architecture) })
            }
            _ => Err(format!("{text:?} is not a platform such as linux/amd64 or linux/arm/v7")),
        }
    }
}

impl fmt::Display for Platform {
    /// An image may say anything here.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.os.escape_default(), self.architecture.escape_default())?;
        self.variant.iter().try_for_each(|variant| write!(f, "/{}", variant.escape_default()))
    }
}
