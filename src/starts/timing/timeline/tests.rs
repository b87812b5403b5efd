//! Tests how sightings become starts. Times are in seconds.

use super::*;

fn node(host: u8) -> Node {
    Node { address: [10, 0, 0, host].into(), endpoint: None, key: None, name: None }
}

fn named(name: &str) -> Digest {
    Digest::of(name.as_bytes())
}

fn at(seconds: u64) -> Timestamp {
    Timestamp(1000 * seconds)
}

fn answer(host: u8, outcome: StartMode, time: u64, waited: u64) -> Batch {
    let answer = IndexAnswer { node: node(host), image: named("v1"), outcome, at: at(time), waited: 1000 * waited };
    Batch { answers: vec![answer], ..Batch::default() }
}

fn seen(host: u8, requested: Requested, times: &[u64], image: Option<&str>) -> Batch {
    let (mut batch, likely_image) =
        (Batch::default(), image.map(|own| LikelyImage { image: named(own), is_sure: true, is_stopped: false }));
    for &time in times {
        batch.add(node(host), requested, Activity { sent: 10, likely_image, ..Activity::at(at(time)) });
    }
    batch
}

fn mount(layer: &str, began: u64) -> Requested {
    Requested::Mount { layer: named(layer), began: at(began), size: 1000 }
}

fn download(layer: &str, began: u64) -> Requested {
    Requested::Download { layer: named(layer), began: at(began), size: Some(100), by_snapshotter: false }
}

fn merging(batch: &Batch, now: u64) -> Merge<'_> {
    let layers = [("v1", "one"), ("v2", "two")].map(|(image, top)| (named(image), vec![named("base"), named(top)]));
    Merge { batch, layers: layers.into(), nonce: crate::store::nonce(), now: at(now), is_shared: true }
}

fn merge(timeline: &mut Timeline, batch: &Batch, now: u64) -> Change {
    timeline.merge(&merging(batch, now)).unwrap()
}

#[test]
fn a_start_is_put_together_from_two_replicas_in_either_order_and_ends_at_its_first_long_pause() {
    let mut timeline = Timeline::default();
    let early = merge(&mut timeline, &seen(1, mount("base", 101), &[101, 104, 121, 140], Some("v1")), 105).left;
    assert!(timeline.is_empty() && !early.is_empty());
    merge(&mut timeline, &answer(1, StartMode::Lazy, 100, 7), 106);
    assert!(merge(&mut timeline, &early, 110).left.is_empty());
    merge(&mut timeline, &seen(1, mount("one", 102), &[102, 112], None), 115);
    assert_eq!(timeline.next_end(), Some(at(146)));
    let ended = merge(&mut timeline, &Batch::default(), 146).ended;
    let [start] = &ended[..] else { panic!("one start is over") };
    assert_eq!((start.duration(), start.index_wait, start.sent, start.needed), (Some(28_000), 7000, 60, 2000));
    assert_eq!((timeline.counts(named("v1")).lazy, timeline.next_end()), (1, None));
}

#[test]
fn a_full_pull_belongs_to_the_image_that_its_node_asked_for_and_needs_only_what_it_downloads() {
    let mut timeline = Timeline::default();
    for (host, layer, image) in
        [(1, "base", "v1"), (1, "one", "v1"), (1, "two", "v2"), (2, "base", "v2"), (2, "base", "v2")]
    {
        merge(&mut timeline, &seen(host, download(layer, 100), &[100], Some(image)), 112);
    }
    assert_eq!(["v1", "v2"].map(|image| timeline.counts(named(image)).full), [1, 3]);
    assert_eq!(Vec::from_iter(timeline.starts.iter().map(|start| start.needed)), [200, 100, 100, 100]);
}

#[test]
fn a_node_that_remembers_the_switch_is_not_blamed_for_it() {
    let mut timeline = Timeline::default();
    // containerd's replica merges before the snapshotter's does.
    let early = merge(&mut timeline, &seen(1, download("base", 101), &[101], Some("v1")), 102).left;
    merge(&mut timeline, &answer(1, StartMode::Stopped, 100, 0), 105);
    assert!(merge(&mut timeline, &early, 120).unasked.is_empty());
    assert_eq!((timeline.counts(named("v1")).full, timeline.starts[0].sent), (1, 10));
    merge(&mut timeline, &Batch::default(), 500);
    let later =
        [1, 2].map(|host| merge(&mut timeline, &seen(host, download("base", 900), &[900], Some("v1")), 912).unasked);
    assert_eq!(later, [[StartMode::Stopped], [StartMode::NotAsked]]);
}

#[test]
fn every_start_is_counted_once_and_the_record_stays_small() {
    let (mut timeline, batch) = (Timeline::default(), answer(1, StartMode::Lazy, 100, 0));
    for _ in 0..300 {
        let merge = merging(&batch, 100);
        assert!(timeline.merge(&merge).is_some() && timeline.merge(&merge).is_none());
    }
    assert_eq!(merge(&mut timeline, &Batch::default(), 500).ended.len(), MAX_OPEN_AN_ADDRESS);
    assert_eq!((timeline.counts(named("v1")).lazy, timeline.starts.len()), (300, KEPT_AN_IMAGE));
}

#[test]
fn a_start_is_not_over_while_a_download_goes_on() {
    let (mut timeline, mut begun, mut ended) =
        (Timeline::default(), answer(1, StartMode::NoIndex, 100, 0), Batch::default());
    begun.add(node(1), download("base", 101), Activity { under_way: 1, ..Activity::at(at(101)) });
    assert!(merge(&mut timeline, &begun, 500).ended.is_empty());
    let mut activity = Activity { under_way: -1, sent: 100, ..Activity::at(at(101)) };
    activity.end(at(600), false);
    ended.add(
        node(1),
        Requested::Download { layer: named("base"), began: at(101), size: None, by_snapshotter: false },
        activity,
    );
    assert_eq!(merge(&mut timeline, &ended, 700).ended[0].duration(), Some(500_000));
}

#[test]
fn a_gang_too_large_to_be_timed_is_counted_once_whether_or_not_it_asks() {
    let nodes = Vec::from_iter((0..6000).map(|nth: u32| Node { address: nth.to_be_bytes().into(), ..node(0) }));
    let likely_image = Some(LikelyImage { image: named("v1"), is_sure: true, is_stopped: false });
    for asks in [true, false] {
        let (mut timeline, mut batch, mut counted) = (Timeline::default(), Batch::default(), 0);
        for node in &nodes {
            let answer = IndexAnswer {
                node: node.clone(),
                image: named("v1"),
                outcome: StartMode::Lazy,
                at: at(100),
                waited: 0,
            };
            batch.answers.extend(asks.then_some(answer));
            batch.add(node.clone(), mount("base", 101), Activity { sent: 10, likely_image, ..Activity::at(at(101)) });
        }
        for now in (105..200).step_by(10) {
            let change = merge(&mut timeline, &batch, now);
            (counted, batch) = (counted + change.asked.len() + change.unasked.len(), change.left);
        }
        assert_eq!((counted, timeline.counts(named("v1")).lazy), (6000, 6000));
        merge(&mut timeline, &Batch::default(), 500);
        assert!(timeline.images[&named("v1")].untimed.is_empty());
    }
}
