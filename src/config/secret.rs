//! Secrets in the config, which are kept out of error messages and debug output.

use std::{env, fmt, io, path::PathBuf};

use serde::{Deserialize, Deserializer, de::Error};
use toml::Value;

/// A secret, written as `"text"`, `{ env = "NAME" }` or `{ file = "path" }`. Surrounding whitespace is ignored.
#[derive(Clone, PartialEq)]
pub enum Secret {
    Text(String),
    File(PathBuf),
}

impl Secret {
    /// A file is read each time, so a change takes effect at once.
    pub async fn read(&self) -> io::Result<String> {
        let text = match self {
            Self::Text(text) => text.clone(),
            Self::File(path) => tokio::fs::read_to_string(path).await?,
        };
        match text.trim_start_matches('\u{feff}').trim() {
            "" => Err(io::Error::other("it is empty")),
            secret => Ok(secret.into()),
        }
    }

    pub(super) fn path(&mut self) -> Option<&mut PathBuf> {
        if let Self::File(path) = self { Some(path) } else { None }
    }
}

impl<'de> Deserialize<'de> for Secret {
    /// This is not derived, because serde's own errors would quote the secret.
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(from)?;
        let only = |key| value.as_table().filter(|table| table.len() == 1)?.get(key)?.as_str();
        let text: String = match (value.as_str(), only("env"), only("file")) {
            (Some(text), ..) => text.into(),
            (_, Some(name), _) => {
                env::var(name).map_err(|_| Error::custom(format!("the variable {name:?} is not set")))?
            }
            (.., Some(path)) => return Ok(Self::File(path.into())),
            _ => return Err(Error::custom(r#"expected "text", { file = "path" } or { env = "NAME" }"#)),
        };
        text.parse().map_err(Error::custom)
    }
}

impl std::str::FromStr for Secret {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.trim().is_empty() { Err("it is empty") } else { Ok(Self::Text(text.into())) }
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(_) => f.write_str("<secret>"),
            Self::File(path) => path.fmt(f),
        }
    }
}
