//! The envelope that frames a stored record, or a chunk in the bucket, so that damage can be detected. It consists of
//! the magic `SOCP`, a format byte, the BLAKE3 hash of the payload, and then the payload.

use bytes::Bytes;

/// Why an envelope could not be opened.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("the envelope is damaged")]
    Damaged,
    #[error("the envelope has format {0}, which this version does not know")]
    Newer(u8),
}

const MAGIC: &[u8] = b"SOCP";
const FORMAT: u8 = 1;
/// The highest format number that is reserved for later versions. A higher format byte counts as damage, so the record
/// may be repaired.
const LAST_FORMAT: u8 = 15;

pub const HEADER: usize = MAGIC.len() + 1 + blake3::OUT_LEN;

pub fn header(checksum: &blake3::Hash) -> Bytes {
    [MAGIC, &[FORMAT], checksum.as_bytes()].concat().into()
}

pub fn wrap(payload: Bytes) -> Vec<Bytes> {
    vec![header(&blake3::hash(&payload)), payload]
}

/// Returns the payload checksum that is recorded in `header`.
pub fn checksum(header: &[u8]) -> Result<blake3::Hash, Error> {
    match header.strip_prefix(MAGIC).and_then(<[u8]>::split_first) {
        Some((&FORMAT, rest)) => rest.first_chunk().copied().map(blake3::Hash::from).ok_or(Error::Damaged),
        Some((&format, _)) if (FORMAT..=LAST_FORMAT).contains(&format) => Err(Error::Newer(format)),
        _ => Err(Error::Damaged),
    }
}

/// Fails if `start`, the first bytes of a record, shows that the record has a newer format than this version knows.
/// Call this before replacing or removing a record.
pub fn refuse_newer(start: &[u8]) -> Result<(), Error> {
    match checksum(start) {
        Err(newer @ Error::Newer(_)) => Err(newer),
        _ => Ok(()),
    }
}

pub fn open(record: Bytes) -> Result<Bytes, Error> {
    let (checksum, payload) = (checksum(&record)?, record.slice(HEADER..));
    if blake3::hash(&payload) == checksum { Ok(payload) } else { Err(Error::Damaged) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_flipped_or_shortened_record_opens() {
        let record = wrap("payload".into()).concat();
        assert_eq!(open(record.clone().into()).unwrap(), "payload");
        for at in 0..record.len() {
            let mut flipped = record.clone();
            flipped[at] ^= 1;
            assert!(open(flipped.into()).is_err() && open(record[..at].to_vec().into()).is_err(), "byte {at}");
        }
    }
}
