use std::{fs, path::Path};

use super::{Error, Settings};

/// An error names the line and the key, but does not quote the line, which may hold a secret.
pub fn read(path: &Path) -> Result<Settings, Error> {
    let text = fs::read_to_string(path).map_err(|cause| Error::Unreadable { path: path.into(), cause })?;
    let invalid = |error: toml::de::Error, key: Option<String>| {
        let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start.min(text.len()))];
        let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
        let key = key.or_else(|| Some(text.lines().nth(line - 1)?.split_once('=')?.0.trim().to_owned()));
        let key = key.map(|key| format!("{}: ", key.escape_debug())).unwrap_or_default();
        Error::Invalid { path: path.into(), line, key, cause: error.message().to_owned() }
    };
    let document = toml::Deserializer::parse(&text).map_err(|error| invalid(error, None))?;
    serde_path_to_error::deserialize(document).map_err(|error| {
        let key = error.path().to_string();
        invalid(error.into_inner(), Some(key))
    })
}
