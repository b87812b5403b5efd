//! A record on disk: `SOCP`, a format byte, the payload's BLAKE3, then the payload.

use bytes::Bytes;

use super::Error;

const MAGIC: &[u8] = b"SOCP";
const FORMAT: u8 = 1;

pub fn wrap(payload: Bytes) -> Vec<Bytes> {
    vec![[MAGIC, &[FORMAT], blake3::hash(&payload).as_bytes()].concat().into(), payload]
}

pub fn open(record: Bytes) -> Result<Bytes, Error> {
    match record.strip_prefix(MAGIC).and_then(<[u8]>::split_first) {
        Some((&FORMAT, rest)) => match rest.split_first_chunk() {
            Some((checksum, payload)) if blake3::hash(payload) == *checksum => Ok(record.slice_ref(payload)),
            _ => Err(Error::Damaged),
        },
        Some((&format, _)) if format > FORMAT => Err(Error::Newer(format)),
        _ => Err(Error::Damaged),
    }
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
