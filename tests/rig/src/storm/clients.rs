//! An answer may fail. It may not be wrong, deny what was announced, or never come.

use std::{
    collections::HashSet,
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use reqwest::Method;
use serde_json::Value;

use super::{Dice, World};
use crate::{Client, Layer, Proxy, digest, eventually, media_type};

pub const TAG: &str = "moving";

/// One process.
#[derive(Clone)]
pub struct Target {
    client: Client,
    /// Layers that it has served whole, and so has checked against their digests.
    verified: Arc<Mutex<HashSet<String>>>,
}

enum Outcome {
    Failed(String),
    Wrong(String),
}

type Checked<T> = Result<T, Outcome>;

fn unless(is_right: bool, what: impl FnOnce() -> String) -> Checked<()> {
    if is_right { Ok(()) } else { Err(Outcome::Wrong(what())) }
}

impl Target {
    pub fn of(proxy: &Proxy) -> Self {
        Self { client: Client::clone(proxy), verified: Arc::default() }
    }

    /// With the link to the next page.
    fn get(&self, path: &str, range: Option<&Range<usize>>) -> Checked<(Bytes, Option<String>)> {
        let request = self.client.request(Method::GET, path);
        let request = range.into_iter().fold(request, |request, range| {
            request.header("range", format!("bytes={}-{}", range.start, range.end - 1))
        });
        let said = |what: &dyn std::fmt::Debug| format!("{}{path} {range:?}: {what:?}", self.client.base());
        let broken = |error: reqwest::Error| {
            if error.is_timeout() { Outcome::Wrong(said(&"it hung")) } else { Outcome::Failed(said(&error)) }
        };
        let response = request.send().map_err(broken)?;
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        let answer = crate::Answer { status, headers, body: response.bytes().map_err(broken)? };
        match status {
            200 | 206 => Ok((answer.body.clone(), answer.next_page())),
            // An upstream that lied about a size can put a range outside the blob.
            416 | 500.. => Err(Outcome::Failed(said(&answer.body))),
            _ => Err(Outcome::Wrong(said(&answer.body))),
        }
    }

    fn by_digest(&self, kind: &str, wanted: &str) -> Checked<Bytes> {
        let (body, _) = self.get(&format!("/v2/app/{kind}/{wanted}"), None)?;
        unless(digest(&body) == wanted, || format!("wrong bytes for {wanted}")).map(|()| body)
    }

    fn whole(&self, layer: &Layer) -> Checked<()> {
        self.by_digest("blobs", &layer.digest)?;
        self.verified.lock().insert(layer.digest.clone());
        Ok(())
    }

    fn range(&self, layer: &Layer, range: Range<usize>) -> Checked<()> {
        let is_verified = self.verified.lock().contains(&layer.digest);
        let (body, _) = self.get(&format!("/v2/app/blobs/{}", layer.digest), Some(&range))?;
        unless(!is_verified || body == layer.bytes[range.clone()], || {
            format!("wrong bytes in {range:?} of {}", layer.digest)
        })
    }

    fn tag(&self, world: &World) -> Checked<()> {
        let (body, _) = self.get(&format!("/v2/app/manifests/{TAG}"), None)?;
        thread::sleep(Duration::from_millis(20));
        unless(world.images.read().iter().any(|(image, _)| image.manifest.bytes == body), || {
            "a manifest that was never pushed".into()
        })
    }

    /// All that a node fetches before it mounts.
    fn index(&self, world: &World, nth: usize) -> Checked<()> {
        let (image, before) = world.images.read()[nth].clone();
        let mut path = format!("/v2/app/referrers/{}?artifactType={}", image.manifest.digest, media_type::SOCI_INDEX);
        let json = |body: &[u8]| serde_json::from_slice::<Value>(body).unwrap_or_default();
        let listed = loop {
            match self.get(&path, None)? {
                (_, Some(_)) if world.is_over.load(Relaxed) => return Err(Outcome::Failed("still building".into())),
                (_, Some(next)) => path = next,
                (page, None) => break json(&page)["manifests"][0]["digest"].as_str().map(String::from),
            }
        };
        unless(before.is_none() || listed == before, || format!("{before:?} was announced, and then {listed:?}"))?;
        let listed = listed.ok_or_else(|| Outcome::Failed("no index yet".into()))?;
        world.images.write()[nth].1 = Some(listed.clone());
        let index = json(&self.by_digest("manifests", &listed)?);
        let mut parts = index["layers"].as_array().into_iter().flatten().chain([&index["config"]]);
        parts.try_for_each(|part| self.by_digest("blobs", part["digest"].as_str().unwrap_or_default()).map(drop))
    }
}

pub fn pull(world: &World, mut dice: Dice) {
    while !world.is_over.load(Relaxed) {
        let target = world.targets.read()[dice.below(super::CACHE_SIZES.len())].clone();
        let count = world.images.read().len();
        let nth = if dice.below(2) == 0 { count - 1 } else { dice.below(count) };
        let layer = world.images.read()[nth].0.layers[dice.below(2)].clone();
        let start = dice.below(layer.bytes.len());
        let outcome = match dice.below(10) {
            0 | 1 => target.whole(&layer),
            2 | 3 => target.index(world, nth),
            4 => target.tag(world),
            _ => target.range(&layer, start..layer.bytes.len().min(start + 1 + dice.below(3 << 19))),
        };
        match outcome {
            Ok(()) => drop(world.checked.fetch_add(1, Relaxed)),
            Err(Outcome::Failed(_)) => drop(world.failed.fetch_add(1, Relaxed)),
            Err(Outcome::Wrong(what)) => world.wrongs.lock().push(what),
        }
        thread::sleep(Duration::from_millis(10));
    }
}

/// Once the faults have ended, with no repair by hand.
pub fn all_is_served(world: &World, target: &Target) {
    let images = world.images.read().clone();
    for (nth, (image, _)) in images.iter().enumerate() {
        let check = || {
            image
                .layers
                .iter()
                .try_for_each(|layer| target.whole(layer).and_then(|()| target.range(layer, 1..layer.bytes.len())))?;
            target.index(world, nth)
        };
        eventually("everything is served again", || match check() {
            Ok(()) => Some(()),
            Err(Outcome::Wrong(what)) => panic!("{what}"),
            Err(Outcome::Failed(what)) => {
                eprintln!("not yet: {what}");
                thread::sleep(Duration::from_millis(500));
                None
            }
        });
    }
}
