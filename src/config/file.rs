//! Reads the config file, and reports a mistake with its line and key.

use std::{fs, ops::Range, path::Path};

use toml::de::{DeTable, DeValue};

use super::{Error, Mistake, Settings};

/// An error names the line and the key, but does not quote the line, which may hold a secret.
pub fn read(path: &Path) -> Result<Settings, Error> {
    let text = fs::read_to_string(path).map_err(|cause| Error::Unreadable { path: path.into(), cause })?;
    let invalid = |span: Option<Range<usize>>, key: Option<String>, cause: &str| {
        let before = &text.as_bytes()[..span.map_or(0, |span| span.start.min(text.len()))];
        let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
        let key = key.or_else(|| Some(text.lines().nth(line - 1)?.split_once('=')?.0.trim().to_owned()));
        // A line that does not parse may be a piece of a pasted secret, so a long key is not shown.
        let key = key.filter(|key| key.len() < 40).map(|key| format!("{}: ", key.escape_debug())).unwrap_or_default();
        Error::Invalid { path: path.into(), line, key, cause: cause.into() }
    };
    let document = DeTable::parse(&text).map_err(|error| invalid(error.span(), None, error.message()))?;
    let mut settings: Settings = serde_path_to_error::deserialize(toml::Deserializer::from(document.clone()))
        .map_err(|error| invalid(error.inner().span(), Some(error.path().to_string()), error.inner().message()))?;
    settings.settle(path.parent().unwrap_or(path)).map_err(|Mistake { key, cause }| {
        invalid(span_of(&DeValue::Table(document.into_inner()), &key), Some(key), &cause)
    })?;
    Ok(settings)
}

fn span_of(mut value: &DeValue<'_>, key: &str) -> Option<Range<usize>> {
    let mut span = None;
    for step in key.split(['.', '[', ']']).filter(|step| !step.is_empty()) {
        let Some(inner) = step.parse().map_or_else(|_| value.get(step), |nth: usize| value.get(nth)) else { break };
        (value, span) = (inner.get_ref(), Some(inner.span()));
    }
    span
}
