//! Parses PAX records. A record is `<length> <key>=<value>\n`, where the length includes its own digits and the value
//! may contain any bytes.

use std::collections::BTreeMap;

use super::header::Header;

pub type Records = BTreeMap<Vec<u8>, Vec<u8>>;

const MALFORMED: &str = "a PAX record is malformed";

pub fn parse(mut block: &[u8]) -> Result<Records, &'static str> {
    let mut records = Records::new();
    while !block.is_empty() {
        let (key, value) = next_record(&mut block).ok_or(MALFORMED)?;
        records.insert(key.to_vec(), value.to_vec());
    }
    Ok(records)
}

fn next_record<'a>(block: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let (digits, _) = split(block, b' ')?;
    let record = block.split_off(..usize::try_from(integer(digits)?).ok()?)?;
    let (key, value) = split(record.get(digits.len() + 1..)?.strip_suffix(b"\n")?, b'=')?;
    let without_nul = if matches!(key, b"path" | b"linkpath" | b"uname" | b"gname") { value } else { key };
    (!key.is_empty() && !without_nul.contains(&0)).then_some((key, value))
}

/// Overrides the header's fields with the PAX records. A record with an empty value leaves its field unchanged.
pub fn apply(records: &Records, header: &mut Header) -> Result<(), &'static str> {
    for (key, value) in records.iter().filter(|(_, value)| !value.is_empty()) {
        match &key[..] {
            b"path" => header.name.clone_from(value),
            b"linkpath" => header.link.clone_from(value),
            b"uname" => header.user.clone_from(value),
            b"gname" => header.group.clone_from(value),
            b"uid" => header.uid = integer(value).ok_or(MALFORMED)?,
            b"gid" => header.gid = integer(value).ok_or(MALFORMED)?,
            b"size" => header.size = integer(value).ok_or(MALFORMED)?,
            b"mtime" => header.modified = time(value).ok_or(MALFORMED)?,
            b"atime" | b"ctime" if time(value).is_none() => return Err(MALFORMED),
            _ => {}
        }
    }
    Ok(())
}

fn split(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = bytes.iter().position(|&byte| byte == separator)?;
    Some((&bytes[..at], &bytes[at + 1..]))
}

fn integer(digits: &[u8]) -> Option<i64> {
    str::from_utf8(digits).ok()?.parse().ok()
}

/// Parses a time into seconds and nanoseconds. Fractional digits after the ninth are dropped, not rounded.
fn time(value: &[u8]) -> Option<(i64, i32)> {
    let (seconds, fraction) = split(value, b'.').unwrap_or((value, b""));
    fraction.iter().all(u8::is_ascii_digit).then_some(())?;
    let nanoseconds =
        fraction.iter().chain(&[b'0'; 9]).take(9).fold(0, |sum, digit| sum * 10 + i32::from(digit - b'0'));
    Some((integer(seconds)?, if value.starts_with(b"-") { -nanoseconds } else { nanoseconds }))
}
