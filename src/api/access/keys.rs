//! Derives keys from the proxy's secret, and uses them to fingerprint credentials, encrypt tokens and sign mount URLs.
//!
//! A token is its holder's credential and an expiry time, encrypted. The proxy therefore stores neither, and any
//! process that uses the same store can decrypt a token.

use std::time::Duration;

use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};

use crate::{
    base::clock::Timestamp,
    store::{self, Key, Store},
    upstream::Credential,
};

pub type Fingerprint = blake3::Hash;

pub struct Keys {
    fingerprints: [u8; 32],
    tokens: LessSafeKey,
    signatures: [u8; 32],
}

impl Keys {
    fn from_secret(secret: &[u8]) -> Self {
        let tokens = UnboundKey::new(&AES_256_GCM_SIV, &blake3::derive_key("soci-proxy tokens", secret));
        let tokens = LessSafeKey::new(tokens.expect("the key has 32 bytes"));
        let [fingerprints, signatures] =
            ["soci-proxy fingerprints", "soci-proxy signatures"].map(|purpose| blake3::derive_key(purpose, secret));
        Self { fingerprints, tokens, signatures }
    }

    pub fn random() -> Self {
        Self::from_secret(&random::<32>())
    }

    /// Loads the keys from the region's secret. The first process to ask for the secret creates it.
    pub async fn load(store: &Store) -> Result<Self, store::Error> {
        let first = |secret: &mut Option<[u8; 32]>| *secret = secret.or_else(|| Some(random()));
        let secret = match store.update(&Key::Secret, first).await {
            Ok(secret) => secret,
            Err(error) => Some(store.get_json_or_miss(&Key::Secret).await.ok_or(error)?),
        };
        Ok(secret.map_or_else(Self::random, |secret| Self::from_secret(&secret)))
    }

    /// Returns a keyed hash of a credential. `None` stands for an anonymous client.
    pub fn fingerprint(&self, credential: Option<&Credential>) -> Fingerprint {
        blake3::keyed_hash(&self.fingerprints, credential.map_or("", Credential::pair).as_bytes())
    }

    pub fn sign(&self, message: &[u8]) -> [u8; 32] {
        blake3::keyed_hash(&self.signatures, message).into()
    }

    pub fn seal(&self, credential: Option<&Credential>, lasts: Duration) -> String {
        let (nonce, expiry) = (random::<NONCE_LEN>(), Timestamp::now().after(lasts));
        let mut sealed = [&expiry.0.to_le_bytes(), credential.map_or("", Credential::pair).as_bytes()].concat();
        let nonce_once = Nonce::assume_unique_for_key(nonce);
        self.tokens.seal_in_place_append_tag(nonce_once, Aad::empty(), &mut sealed).expect("the text is short");
        BASE64_URL_SAFE_NO_PAD.encode([&nonce[..], &sealed].concat())
    }

    /// Decrypts a token, and returns its credential and remaining lifetime. Returns `None` if the token has expired or
    /// is not one of ours.
    pub fn open(&self, token: &str) -> Option<(Option<Credential>, Duration)> {
        let mut bytes = BASE64_URL_SAFE_NO_PAD.decode(token).ok()?;
        let (nonce, sealed) = bytes.split_first_chunk_mut()?;
        let opened = self.tokens.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), sealed).ok()?;
        let (expiry, pair) = opened.split_first_chunk()?;
        let credential = Some(str::from_utf8(pair).ok()?).filter(|pair| !pair.is_empty()).map(Credential::from_pair);
        Some((credential, Timestamp(u64::from_le_bytes(*expiry)).left()?))
    }
}

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).expect("the system gives random bytes");
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_opens_only_unchanged_in_time_and_under_its_own_secret() {
        let (keys, credential) = (Keys::random(), Credential::new("user", "pass:word"));
        let token = keys.seal(Some(&credential), Duration::from_secs(60));
        assert!(keys.open(&token).unwrap().0 == Some(credential.clone()));
        assert!(Keys::random().open(&token).is_none());
        assert!(keys.open(&keys.seal(Some(&credential), Duration::ZERO)).is_none());
        for at in 0..token.len() {
            let other = if &token[at..=at] == "A" { "Q" } else { "A" };
            assert!(
                keys.open(&[&token[..at], other, &token[at + 1..]].concat()).is_none()
                    && keys.open(&token[..at]).is_none()
            );
        }
    }
}
