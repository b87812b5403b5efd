//! Searches the catalog by names, tags and digests.
//!
//! A listing of the store gives each image's name and digest. Its tags and other digests are in its entry, so the first
//! search reads every entry, and later ones read only those that have changed.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::{CatalogEntry, ImageKey};
use crate::{
    base::{clock::Timestamp, flight::Flights, tasks::unblock},
    oci::Digest,
    store::{self, Key, Prefix, Store},
};

/// A listing that takes longer than this is reused, for ten times as long as it took.
const SLOW_LISTING: Duration = Duration::from_millis(500);
/// A search waits this long for entries to be read, and then answers with what it has.
const READ_WAIT: Duration = Duration::from_secs(10);
const READS_AT_ONCE: usize = 64;
/// Digests are compared by their first twelve hex digits, which is what commands print.
const DIGITS: std::ops::RangeInclusive<usize> = 6..=12;

type Survey = Arc<Vec<(ImageKey, Timestamp)>>;

/// The words of a search, all of which an image must match.
#[derive(Clone)]
pub struct Words(Vec<String>);

impl Words {
    pub fn of(text: &str) -> Self {
        let text = text.to_lowercase();
        let words = text.split(|own: char| own.is_whitespace() || matches!(own, ':' | '@' | '"' | '\''));
        let words =
            words.map(|word| word.trim_end_matches("-soci")).filter(|word| !matches!(*word, "" | "sha256" | "sha512"));
        Self(words.take(16).map(String::from).collect())
    }

    /// Whether one of the words is the beginning of this digest.
    pub fn name(&self, digest: &Digest) -> bool {
        self.0.iter().any(|word| begins(word).is_some_and(|(number, shift)| prefix(digest) >> shift == number))
    }

    pub fn have_digest(&self) -> bool {
        self.0.iter().any(|word| begins(word).is_some())
    }
}

fn prefix(digest: &Digest) -> u64 {
    u64::from_str_radix(&digest.short(), 16).unwrap_or_default()
}

/// Reads a word as the beginning of a digest. Returns its number, and the bits of a [`prefix`] that it leaves open.
fn begins(word: &str) -> Option<(u64, usize)> {
    let digits = word.get(..word.len().min(*DIGITS.end())).filter(|digits| DIGITS.contains(&digits.len()))?;
    let is_hex = word.bytes().all(|byte| byte.is_ascii_hexdigit());
    Some((u64::from_str_radix(digits, 16).ok().filter(|_| is_hex)?, 4 * (DIGITS.end() - digits.len())))
}

struct Terms {
    written: Timestamp,
    tags: Box<str>,
    digests: Box<[u64]>,
}

#[derive(Default)]
pub struct Matches {
    /// The image that was asked for last comes first.
    pub names: Vec<ImageKey>,
    /// How many images were searched by their name and own digest alone, because their entries have not been read yet.
    pub unread: usize,
}

pub struct Search {
    store: Arc<Store>,
    listing: tokio::sync::Mutex<Option<(Survey, Instant)>>,
    terms: Mutex<HashMap<ImageKey, Terms>>,
    reading: Flights<(), ()>,
}

impl Search {
    pub fn new(store: Arc<Store>) -> Arc<Self> {
        let (listing, terms, reading) = Default::default();
        Arc::new(Self { store, listing, terms, reading })
    }

    /// If `is_exact`, an earlier listing is not reused.
    pub async fn find(self: &Arc<Self>, words: &Words, is_exact: bool) -> Result<Matches, store::Error> {
        let listing = self.list(is_exact).await?;
        if words.0.is_empty() {
            return Ok(Matches { names: listing.iter().map(|(name, _)| name.clone()).collect(), unread: 0 });
        }
        let _ = timeout(READ_WAIT, self.reading.join((), self.clone().read(listing.clone()))).await;
        let (search, words) = (self.clone(), words.clone());
        Ok(unblock(move || search.matches(&listing, &words)).await)
    }

    fn matches(&self, listing: &Survey, words: &Words) -> Matches {
        let (terms, mut matches) = (self.terms.lock(), Matches::default());
        let words = Vec::from_iter(words.0.iter().map(|word| (word.as_str(), begins(word))));
        for (name, _) in listing.iter() {
            let (text, terms) = (name.0.to_string(), terms.get(name));
            let has = |&(word, digits): &(&str, Option<(u64, usize)>)| {
                let mut digests = terms.iter().flat_map(|terms| terms.digests.iter().copied());
                text.contains(word)
                    || terms.is_some_and(|terms| terms.tags.contains(word))
                    || digits.is_some_and(|(number, shift)| {
                        prefix(&name.1) >> shift == number || digests.any(|own| own >> shift == number)
                    })
            };
            matches.unread += usize::from(terms.is_none());
            matches.names.extend(words.iter().all(has).then(|| name.clone()));
        }
        matches
    }

    async fn list(&self, is_exact: bool) -> Result<Survey, store::Error> {
        let mut kept = self.listing.lock().await;
        if let Some((listing, _)) = kept.as_ref().filter(|(_, until)| !is_exact && Instant::now() < *until) {
            return Ok(listing.clone());
        }
        let began = Instant::now();
        let name = |(key, written)| if let Key::Image(id, digest) = key { Some(((id, digest), written)) } else { None };
        let mut listing = Vec::from_iter(self.store.list(&Prefix::Images).await?.into_iter().filter_map(name));
        // The digest settles ties, so that pages do not overlap.
        listing.sort_by_key(|((_, digest), written)| (Reverse(*written), *digest));
        let (listing, took) = (Arc::new(listing), began.elapsed());
        *kept = (took > SLOW_LISTING).then(|| (listing.clone(), Instant::now() + 10 * took));
        Ok(listing)
    }

    async fn read(self: Arc<Self>, listing: Survey) {
        let changed = {
            let (mut terms, listed) =
                (self.terms.lock(), HashSet::<_>::from_iter(listing.iter().map(|(name, _)| name)));
            terms.retain(|name, _| listed.contains(name));
            // S3 gives times in whole seconds, so an entry that has just been written may have changed again.
            let is_known = |(name, written): &(ImageKey, Timestamp)| {
                terms.get(name).is_some_and(|own| own.written == *written) && written.age().as_secs() > 2
            };
            Vec::from_iter(listing.iter().filter(|own| !is_known(own)).cloned())
        };
        let search = &self;
        let read = |(name, written): (ImageKey, Timestamp)| async move {
            let key = Key::Image(name.0.clone(), name.1);
            let Some(entry) = search.store.get_json_or_miss::<CatalogEntry>(&key).await else { return };
            let tags = Vec::from_iter(entry.tags.iter().map(|tag| tag.as_str())).join(" ").to_lowercase().into();
            let digests = entry.lists.iter().chain(&entry.variants).chain(&entry.layers).map(prefix).collect();
            search.terms.lock().insert(name, Terms { written, tags, digests });
        };
        stream::iter(changed).for_each_concurrent(READS_AT_ONCE, read).await;
    }
}
