//! Reverts our changes to a file, and keeps the changes that others have made since.

use serde_json::{Map, Value as Json};
use toml::{Table, Value};
use toml_edit::{DocumentMut, Item, TableLike};

use super::edit;
use crate::node::{
    Error,
    host::files::{FileChange, Files},
};

/// Returns the file's text without our changes, or `None` if the file should be deleted.
pub fn undo(
    files: &Files,
    path: &str,
    FileChange { original, written }: FileChange,
    current: &str,
) -> Result<Option<String>, Error> {
    if current == written {
        return Ok(original);
    }
    let before = original.as_deref().unwrap_or_default();
    let text = if path.ends_with(".toml") {
        let mut document = files.parse_toml(path, current)?;
        let [before, written, current] =
            [before, &written, current].map(|text| text.parse::<Table>().unwrap_or_default());
        from_toml(document.as_table_mut(), &before, &written, &current);
        document.to_string()
    } else if path.ends_with(".json") {
        let mut document = files.parse_json(path, current)?;
        let [before, written] = [before, &written].map(|text| serde_json::from_str(text).unwrap_or_default());
        from_json(&mut document, &before, &written);
        format!("{:#}\n", Json::Object(document))
    } else {
        let only_in = |one: &str, other: &str, line: &str| {
            one.lines().any(|own| own == line) && other.lines().all(|own| own != line)
        };
        let was_still_ours =
            written.lines().all(|line| !only_in(&written, before, line) || current.lines().any(|own| own == line));
        let replaced = before.lines().filter(|line| was_still_ours && only_in(before, &written, line));
        current
            .lines()
            .filter(|line| !only_in(&written, before, line))
            .chain(replaced)
            .flat_map(|line| [line, "\n"])
            .collect()
    };
    Ok(Some(text).filter(|text| original.is_some() || !matches!(text.trim(), "" | "{}")))
}

fn from_toml(document: &mut dyn TableLike, before: &Table, written: &Table, current: &Table) {
    for (key, was) in before.iter().filter(|&(key, _)| !written.contains_key(key) && !current.contains_key(key)) {
        let alone = Table::from_iter([(key.clone(), was.clone())]).to_string().parse::<DocumentMut>();
        // It is put back inline, since a section would keep its position in that other document.
        let value = alone.ok().and_then(|mut alone| alone.remove(key)?.into_value().ok());
        value.map(|value| document.insert(key, value.into()));
    }
    for (key, ours) in written.iter().filter(|&(key, ours)| before.get(key) != Some(ours)) {
        let (was, Some(now), Some(item)) = (before.get(key), current.get(key), document.get_mut(key)) else { continue };
        let is_left = match (ours, now) {
            (Value::Table(ours), Value::Table(now)) => item.as_table_like_mut().is_some_and(|table| {
                from_toml(table, was.and_then(Value::as_table).unwrap_or(&Table::new()), ours, now);
                !table.is_empty()
            }),
            (Value::Array(ours), Value::Array(now))
                if was.and_then(Value::as_array).is_none_or(|was| was.iter().all(|old| ours.contains(old))) =>
            {
                let is_added = |element: &Value| {
                    ours.contains(element) && !was.and_then(Value::as_array).is_some_and(|was| was.contains(element))
                };
                for at in (0..now.len()).rev().filter(|&at| is_added(&now[at])) {
                    match item {
                        Item::ArrayOfTables(tables) => drop(tables.remove(at)),
                        Item::Value(toml_edit::Value::Array(values)) => drop(values.remove(at)),
                        _ => {}
                    }
                }
                !now.iter().all(is_added)
            }
            _ if ours != now => true,
            _ => was.and_then(|was| was.to_string().parse().ok()).map(|was| edit::replace(item, was)).is_some(),
        };
        if !is_left && was.is_none() {
            document.remove(key);
        }
    }
}

fn from_json(document: &mut Map<String, Json>, before: &Map<String, Json>, written: &Map<String, Json>) {
    for (key, ours) in written.iter().filter(|&(key, ours)| before.get(key) != Some(ours)) {
        match (document.get_mut(key), ours, before.get(key)) {
            (Some(now), _, Some(was)) if now == ours => *now = was.clone(),
            (Some(now), _, None) if now == ours => drop(document.remove(key)),
            (Some(Json::Object(now)), Json::Object(ours), was) => {
                from_json(now, was.and_then(Json::as_object).unwrap_or(&Map::new()), ours)
            }
            _ => {}
        }
    }
}
