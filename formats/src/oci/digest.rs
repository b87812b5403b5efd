//! Content digests (SHA-256 and SHA-512): parsing, formatting and hashing.

use std::{fmt, str::FromStr};

use aws_lc_rs::digest::{Algorithm, Context, SHA256, SHA512};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Digest {
    Sha256([u8; 32]),
    Sha512([u8; 64]),
}

#[derive(Debug, thiserror::Error)]
#[error("a digest is sha256: and 64 lower-case hex digits, or sha512: and 128")]
pub struct InvalidDigest;

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        let mut hasher = Hasher::sha256();
        hasher.update(bytes);
        hasher.finish()
    }

    /// A hasher of the same algorithm, for checking content against this digest.
    pub fn hasher(&self) -> Hasher {
        match self {
            Self::Sha256(_) => Hasher::new(&SHA256),
            Self::Sha512(_) => Hasher::new(&SHA512),
        }
    }

    pub fn matches(&self, bytes: &[u8]) -> bool {
        let mut hasher = self.hasher();
        hasher.update(bytes);
        hasher.finish() == *self
    }

    /// Returns the chain ID of the layer with this diff ID, on top of the layers with the chain ID `below`.
    pub fn chained_on(&self, below: Self) -> Self {
        Self::of(format!("{below} {self}").as_bytes())
    }

    /// The first twelve hex digits, for display.
    pub fn short(&self) -> String {
        self.to_string()[7..19].into()
    }

    /// `sha256-<hex>`: the form for file names, and for the tag that lists referrers.
    pub fn dashed(&self) -> String {
        self.to_string().replace(':', "-")
    }

    /// Reads the form that [`Digest::dashed`] writes.
    pub fn from_dashed(text: &str) -> Option<Self> {
        text.contains('-').then(|| text.replacen('-', ":", 1).parse().ok())?
    }
}

impl FromStr for Digest {
    type Err = InvalidDigest;

    fn from_str(text: &str) -> Result<Self, InvalidDigest> {
        fn decode<const N: usize>(hex: &str) -> Result<[u8; N], InvalidDigest> {
            let mut bytes = [0; N];
            let lower_case = !hex.bytes().any(|digit| digit.is_ascii_uppercase());
            (lower_case && hex::decode_to_slice(hex, &mut bytes).is_ok()).then_some(bytes).ok_or(InvalidDigest)
        }
        match text.split_once(':') {
            Some(("sha256", hex)) => decode(hex).map(Self::Sha256),
            Some(("sha512", hex)) => decode(hex).map(Self::Sha512),
            _ => Err(InvalidDigest),
        }
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, bytes) = match self {
            Self::Sha256(bytes) => ("sha256:", &bytes[..]),
            Self::Sha512(bytes) => ("sha512:", &bytes[..]),
        };
        let digits = &mut [0; 128][..2 * bytes.len()];
        hex::encode_to_slice(bytes, digits).map_err(|_| fmt::Error)?;
        f.write_str(name)?;
        f.write_str(str::from_utf8(digits).map_err(|_| fmt::Error)?)
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl TryFrom<String> for Digest {
    type Error = InvalidDigest;

    fn try_from(text: String) -> Result<Self, InvalidDigest> {
        text.parse()
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

#[derive(Clone)]
pub struct Hasher(Context);

impl Hasher {
    fn new(algorithm: &'static Algorithm) -> Self {
        Self(Context::new(algorithm))
    }

    pub fn sha256() -> Self {
        Self::new(&SHA256)
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn finish(self) -> Digest {
        let sum = self.0.finish();
        match sum.as_ref().try_into() {
            Ok(bytes) => Digest::Sha256(bytes),
            Err(_) => Digest::Sha512(sum.as_ref().try_into().expect("SHA-512 is the only other algorithm")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EMPTY_OBJECT: &str = "sha256:44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a";

    #[test]
    fn text_and_content_agree() {
        assert_eq!(Digest::of(b"{}").to_string(), EMPTY_OBJECT);
        assert!(EMPTY_OBJECT.parse::<Digest>().unwrap().matches(b"{}"));
        let of_nothing = "sha512:cf83e1357eefb8bdf1542850d66d8007d620e4050b5715dc83f4a921d36ce9ce\
                          47d0d13c5d85f2b0ff8318d2877eec2f63b931bd47417a81a538327af927da3e";
        let digest: Digest = of_nothing.parse().unwrap();
        assert!(digest.matches(b"") && !digest.matches(b"x"));
        assert_eq!(digest.to_string(), of_nothing);
    }

    #[test]
    fn malformed_digests_are_refused() {
        let upper = EMPTY_OBJECT.replace('f', "F");
        let other = EMPTY_OBJECT.replace("sha256", "md5");
        for text in ["", "sha256:", &EMPTY_OBJECT[..70], &upper, &other, &EMPTY_OBJECT.replace("256", "512")] {
            assert!(text.parse::<Digest>().is_err(), "{text}");
        }
    }
}
