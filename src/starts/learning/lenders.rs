//! Gives a layer that no node has started yet the profile of earlier layers that have the same files.
//!
//! The layers with a profile are listed, each with hashes of its hottest files. A profile shows which files a
//! repository has and how they are used, so one list holds only repositories whose readers may know that of each other.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures_util::future::{join_all, try_join_all};
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::{
    Error, LayerKey, Learning, Learnt,
    files::{LayerFiles, is_read_whole, tail},
    profile::{KnownReads, Profile},
    ranges::{in_order_of, inside, length, needed_for, set_of, total},
};
use crate::{
    base::{clock::Timestamp, lru::Lru},
    config::AccessMode,
    oci::{Digest, Repository, RepositoryId},
    soci::{FileParts, IndexedLayer},
    store::{Cached, Key, Store},
    upstream::Remote,
};

/// A lender is listed with this many of its files.
const SKETCH: usize = 16;
const MAX_LENDERS: usize = 1024;
/// A layer borrows from this many lenders at most. It needs several if its files used to be in several layers.
const MOST_BORROWED: usize = 3;
/// Before a layer's files are known, this many lenders are taken to be likely.
const MOST_LIKELY: usize = 3;
/// Another repository lends up to this many spans on the word of one address. Prefetching them takes about 2 s.
const UNPROVEN_LOAN: u64 = 128;
/// An unchanged entry is written again after this time, which keeps it from expiring.
const RENEW_AFTER: Duration = Duration::from_secs(3600);

#[derive(Clone, Serialize, Deserialize)]
struct Lender {
    repository: Repository,
    layer: Digest,
    is_proven: bool,
    /// The layer's size, by which its successor is recognised before its files are known.
    #[serde(default)]
    size: u64,
    /// For each of the hottest files, its [`mark`] and its hot bytes.
    sketch: Vec<(u64, u64)>,
    at: Timestamp,
}

pub struct Lending {
    lists: Cached<Vec<Lender>>,
    /// For a layer that found no lender, the time of the newest entry then.
    searched: Lru<LayerKey, Timestamp>,
}

impl Lending {
    pub fn new(store: Arc<Store>) -> Self {
        let lists = Cached::new(store, Lru::new(64).time_to_live(super::PROFILE_HELD_FOR));
        Self { lists, searched: Lru::new(100_000) }
    }
}

/// Stands for a file in a sketch. The size is left out for a file that matches at any size.
fn mark(path: &str, size: Option<u64>) -> u64 {
    let hash = blake3::Hasher::new().update(&size.unwrap_or(0).to_le_bytes()).update(tail(path).as_bytes()).finalize();
    hash.as_bytes().first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes))
}

fn sketch(mut files: Vec<FileParts>) -> Vec<(u64, u64)> {
    files.sort_by_cached_key(|file| Reverse(file.bytes()));
    let entry = |file: &FileParts| (mark(&file.path, (!is_read_whole(file)).then_some(file.size)), file.bytes());
    files.iter().take(SKETCH).map(entry).collect()
}

/// Chooses the lenders for a layer with these files. The layer's own repository comes first, then proven profiles, then
/// the closest match. A further lender is taken only for other files.
fn choose<'a>(lenders: &'a [Lender], own: &Repository, files: &LayerFiles) -> Vec<&'a Lender> {
    let marks = files.iter().flat_map(|file| [None, Some(length(&file.data))].map(|size| mark(&file.path, size)));
    let (marks, mut taken) = (HashSet::<_>::from_iter(marks), HashSet::new());
    let matching = |lender: &'a Lender| lender.sketch.iter().filter(|(mark, _)| marks.contains(mark));
    let quarters = |lender: &'a Lender| {
        let all: u64 = lender.sketch.iter().map(|(_, bytes)| bytes).sum();
        (matching(lender).map(|(_, bytes)| bytes).sum::<u64>() * 4 + all / 8) / all.max(1)
    };
    let mut close = Vec::from_iter(lenders.iter().filter(|lender| quarters(lender) > 0));
    close.sort_by_cached_key(|lender| {
        Reverse((lender.repository == *own, lender.is_proven, quarters(lender), lender.at))
    });
    close.retain(|lender| {
        let is_other = matching(lender).all(|(mark, _)| !taken.contains(mark));
        taken.extend(matching(lender).map(|(mark, _)| *mark).filter(|_| is_other));
        is_other
    });
    close.truncate(MOST_BORROWED);
    close
}

/// Makes the profile of a layer with these files from parts of files in other layers.
fn placed(files: &LayerFiles, [hot, pages, coarse]: [&[FileParts]; 3], span_size: u64) -> Profile {
    let read = files.place(hot);
    let needed = needed_for(&read, span_size);
    let mut profile = Profile::given(in_order_of(&read, &needed), inside(&files.place(pages), &needed));
    profile.coarse = set_of(&files.place(coarse));
    profile
}

impl Learning {
    /// With `access = "open"`, whoever reads one repository of an upstream may read them all. Otherwise only a rule
    /// can say so.
    fn lenders_key(&self, remote: &Remote) -> Key {
        let is_open = remote.config().access.unwrap_or_default() == AccessMode::Open;
        let group = match self.rules.of(remote.id()).profile_group {
            Some(group) => format!("group {group}"),
            None if is_open => "upstream".into(),
            None => format!("repository {}", remote.repository()),
        };
        Key::Lenders(remote.registry().clone(), blake3::hash(group.as_bytes()))
    }

    /// Lists these layers as lenders, or takes them off the list if their profiles are empty.
    pub(super) async fn offer(&self, remote: &Remote, layers: &[Digest]) -> Result<(), Error> {
        let (key, mut offers) = (self.lenders_key(remote), Vec::new());
        for &layer in layers {
            let profile = self.profile(remote.id(), layer).await?;
            let sketch = sketch(self.files(remote.id(), layer).await?.parts_of(&profile.hot));
            let (repository, is_proven) = (remote.repository().clone(), profile.is_proven());
            let size = self.uniform(remote.id(), layer).await.map_or(0, |(_, built)| built.layer_size);
            offers.push(Lender { repository, layer, is_proven, size, sketch, at: Timestamp::now() });
        }
        let change = |lenders: &mut Vec<Lender>| {
            for offer in &offers {
                let is_same = |own: &Lender| (&own.repository, own.layer) == (&offer.repository, offer.layer);
                let is_current = |own: &Lender| {
                    (own.is_proven, own.size, &own.sketch) == (offer.is_proven, offer.size, &offer.sketch)
                        && own.at.age() < RENEW_AFTER
                };
                if !lenders.iter().any(|own| is_same(own) && is_current(own)) {
                    lenders.retain(|own| !is_same(own));
                    lenders.extend((!offer.sketch.is_empty()).then(|| offer.clone()));
                }
            }
            while lenders.len() > MAX_LENDERS {
                make_room(lenders);
            }
        };
        if !offers.is_empty() {
            self.lending.lists.update(key, change).await?;
        }
        Ok(())
    }

    /// Returns the lenders that are within a factor of two of this size: the own repository's first, and then the closest.
    pub(super) async fn likely_lenders(&self, remote: &Remote, size: u64) -> Result<Vec<LayerKey>, Error> {
        let lenders = self.lending.lists.get_or_default(self.lenders_key(remote)).await?;
        let mut close = Vec::from_iter(lenders.iter().filter(|own| own.size.abs_diff(size) <= own.size.min(size)));
        close.sort_by_key(|own| (own.repository != *remote.repository(), own.size.abs_diff(size), Reverse(own.at)));
        let key = |own: &Lender| (RepositoryId::new(remote.registry(), &own.repository), own.layer);
        Ok(close.into_iter().take(MOST_LIKELY).map(key).collect())
    }

    /// Lets each layer of a new image borrow a profile, and returns when they have their packs.
    pub async fn borrow_and_pack(self: &Arc<Self>, remote: &Remote, layers: &[IndexedLayer]) {
        // The cuts are only for the stock snapshotter, and must not slow down the node that is waiting.
        self.recuts.note_start();
        self.borrow(remote, layers, None).await;
        join_all(layers.iter().map(|layer| self.pack_now(remote, layer.layer.digest))).await;
    }

    /// Lets each layer borrow a profile, if it has none. Their spans are then cut: before this returns if `image` is
    /// given, for which nodes wait, and otherwise later. A failure costs only speed.
    pub async fn borrow(self: &Arc<Self>, remote: &Remote, layers: &[IndexedLayer], image: Option<Digest>) {
        if self.budget(remote.id()) == 0 {
            return;
        }
        let _ranked = image.map(|image| self.indexer.rank_as(image, layers));
        let one = async |layer: Digest| {
            if self.borrow_for(remote, layer).await? && image.is_some() {
                return self.cut_now(remote, layer).await;
            }
            self.recut(remote, layer);
            Ok(())
        };
        let outcomes = join_all(layers.iter().map(|layer| Box::pin(one(layer.layer.digest)))).await;
        if let Some(error) = outcomes.into_iter().find_map(Result::err).filter(|_| image.is_some()) {
            warn!(repository = %remote, %error, "a layer could not borrow a profile");
        }
    }

    /// Returns whether the layer has borrowed a profile just now.
    async fn borrow_for(&self, remote: &Remote, layer: Digest) -> Result<bool, Error> {
        let (id, name, span_size) = (remote.id(), (remote.id().clone(), layer), self.span_size(remote.id()));
        if !self.profile(id, layer).await?.may_borrow() {
            return Ok(false);
        }
        let lenders = self.lending.lists.get_or_default(self.lenders_key(remote)).await?;
        let Some(newest) =
            lenders.iter().map(|lender| lender.at).max().filter(|&at| Some(at) != self.lending.searched.get(&name))
        else {
            return Ok(false);
        };
        let (files, mut lent, mut profiles) = (self.files(id, layer).await?, [const { Vec::new() }; 3], Vec::new());
        let mut runs = Vec::new();
        for lender in choose(&lenders, remote.repository(), &files) {
            let from = RepositoryId::new(remote.registry(), &lender.repository);
            let profile = self.profile(&from, lender.layer).await?;
            if from == *id || profile.is_proven() || total(&profile.hot) <= UNPROVEN_LOAN * span_size {
                let theirs = self.files(&from, lender.layer).await?;
                lent[0].extend(theirs.parts_of(&profile.hot));
                lent[1].extend(theirs.parts_of(profile.pages.iter()));
                lent[2].extend(theirs.parts_of(profile.coarse.iter()));
                runs.extend(files.carry(&theirs, &profile.reads.packed()));
                profiles.push(profile);
            }
        }
        let mut guess = placed(&files, lent.each_ref().map(Vec::as_slice), span_size);
        guess.reads = KnownReads::borrowed(&runs);
        if guess.hot.is_empty() {
            self.lending.searched.insert(name, newest);
            return Ok(false);
        }
        let lenders = Vec::from_iter(profiles.iter().map(Arc::as_ref));
        self.change_profile(id, layer, |profile| profile.borrow(guess.clone(), &lenders)).await?;
        info!(repository = %remote, %layer, bytes = total(&guess.hot), "a new layer has borrowed a profile");
        Ok(true)
    }

    /// Gives the layers what a proxy has learnt of them, or else of their files in other layers, and cuts their spans.
    pub async fn adopt(
        &self,
        remote: &Remote,
        layers: &[Digest],
        learnt: &HashMap<Digest, Learnt>,
    ) -> Result<(), Error> {
        let mut others = Vec::from_iter(learnt.iter().filter(|(own, _)| !layers.contains(own)));
        others.sort_by_key(|(digest, _)| **digest);
        let hot = Vec::from_iter(others.iter().flat_map(|(_, learnt)| learnt.files.clone()));
        let pages = Vec::from_iter(others.iter().flat_map(|(_, learnt)| learnt.pages.clone()));
        let one = async |layer: Digest| {
            let files = self.files(remote.id(), layer).await?;
            let given = match learnt.get(&layer) {
                Some(own) => Profile::given(own.hot.clone(), files.place(&own.pages)),
                None => placed(&files, [&hot, &pages, &[]], self.span_size(remote.id())),
            };
            self.change_packs(remote, layer, |profile| *profile = given.clone()).await?;
            self.cut_now(remote, layer).await
        };
        try_join_all(layers.iter().map(|&layer| Box::pin(one(layer)))).await.map(drop)
    }
}

/// Drops the oldest entry of the repository that has the most, so that one repository cannot push the others out.
fn make_room(lenders: &mut Vec<Lender>) {
    let mut counts = HashMap::<_, usize>::new();
    lenders.iter().for_each(|lender| *counts.entry(&lender.repository).or_default() += 1);
    let worst = (0..lenders.len())
        .max_by_key(|&nth| (counts[&lenders[nth].repository], !lenders[nth].is_proven, Reverse(lenders[nth].at)));
    worst.map(|nth| lenders.remove(nth));
}
