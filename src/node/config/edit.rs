//! Edits a TOML document while keeping its other settings, its order and its comments.

use toml_edit::{ArrayOfTables, DocumentMut, Item, Table, TableLike, Value};

/// A table's path, a key and its value.
pub type Setting<'a> = (Vec<&'a str>, &'a str, Value);

pub fn get<'a>(document: &'a DocumentMut, path: &[&str]) -> Option<&'a Item> {
    path.iter().try_fold(document.as_item(), |item, key| item.get(key))
}

/// Returns the table at `path`, and creates it if it is missing.
pub fn table<'a>(document: &'a mut DocumentMut, path: &[&str]) -> Result<&'a mut dyn TableLike, String> {
    path.iter().try_fold(document.as_table_mut() as &mut dyn TableLike, |table, key| {
        if !table.contains_key(key) {
            let mut new = Table::new();
            new.set_implicit(true);
            table.insert(key, new.into());
        }
        table.get_mut(key).and_then(Item::as_table_like_mut).ok_or_else(|| format!("{key} is not a table"))
    })
}

/// Like `table`, but does not create a missing table.
pub fn existing<'a>(document: &'a mut DocumentMut, path: &[&str]) -> Option<&'a mut dyn TableLike> {
    get(document, path)?;
    table(document, path).ok()
}

pub fn set(document: &mut DocumentMut, path: &[&str], key: &str, value: impl Into<Value>) -> Result<(), String> {
    let table = table(document, path)?;
    match table.get_mut(key) {
        Some(item) => replace(item, value.into()),
        None => drop(table.insert(key, toml_edit::value(value))),
    }
    Ok(())
}

pub fn replace(item: &mut Item, mut value: Value) {
    if let Some(old) = item.as_value() {
        *value.decor_mut() = old.decor().clone();
    }
    *item = value.into();
}

pub fn entry<const N: usize>(fields: [(&str, Value); N]) -> Table {
    fields.into_iter().collect()
}

/// Inserts `entry` at the front of an array of tables, whether that is written inline or as `[[key]]` sections.
pub fn prepend(document: &mut DocumentMut, path: &[&str], key: &str, mut entry: Table) -> Result<(), String> {
    match table(document, path)?.get_mut(key) {
        Some(Item::ArrayOfTables(entries)) => {
            entry.set_position(entries.get(0).and_then(Table::position));
            *entries = [entry].into_iter().chain(entries.clone()).collect();
        }
        Some(Item::Value(Value::Array(entries))) => entries.insert(0, entry.into_inline_table()),
        Some(_) => return Err(format!("{key} is not an array")),
        None => drop(table(document, path)?.insert(key, ArrayOfTables::from_iter([entry]).into())),
    }
    Ok(())
}

/// Moves the table `key` before the other tables in `parent`.
pub fn put_first(document: &mut DocumentMut, parent: &str, key: &str) {
    let Some(tables) = document.get_mut(parent).and_then(Item::as_table_mut) else { return };
    let first = tables.iter().filter_map(|(_, item)| item.as_table()?.position()).min();
    if let Some(table) = tables.get_mut(key).and_then(Item::as_table_mut) {
        table.set_position(first);
    }
    tables.sort_values_by(|one, _, other, _| (one != key).cmp(&(other != key)));
}
