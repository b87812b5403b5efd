//! Fifty simulated nodes run a start of three minutes together. The stock snapshotters among them fetch in the background.

use std::{
    collections::BTreeSet,
    thread,
    time::{Duration, Instant},
};

use rig::{Image, Layer, Lazy, Proxy, archive, media_type, noise};

use crate::{
    bench::Bench,
    report::{Report, Target},
};

const NODES: usize = 50;
/// With the usual spans, the layer would have 40 GiB.
const SPAN: usize = 64 << 10;
const SPANS: usize = 10_240;
/// The node acts once in each tick, as the background fetch does with the settings from `node-config`.
const TICK: Duration = Duration::from_millis(100);
const TICKS: usize = 1800;
const RESTING: usize = 300;

/// The span that the container needs at this tick. It pauses for 40 s, as a compiler might make it.
fn needed_at(tick: usize) -> Option<usize> {
    (!(700..1100).contains(&tick)).then_some((tick * 7919 + 5000) % SPANS)
}

/// Returns the spans that the container had to wait for.
fn node(proxy: &Proxy, repository: &str, image: &Image, key: Option<String>) -> BTreeSet<usize> {
    let (node, layer) = (Lazy::new(proxy, repository, key.as_deref()), &image.layers[0]);
    let reports = key.is_some() && node.offer(image)["wants_pages"] == true;
    if key.is_none() {
        node.index(image);
    }
    let began = Instant::now();
    let (mount, mut had, mut waited_for) = (node.mount(layer), BTreeSet::new(), BTreeSet::new());
    let read = |span: usize| drop(mount.read(span * SPAN..(span + 1) * SPAN));
    // It stays for 15 s after its start, so that its agent can report its end.
    for tick in 0..TICKS + 150 {
        thread::sleep((began + TICK * tick as u32).saturating_duration_since(Instant::now()));
        if let Some(span) = needed_at(tick).filter(|&span| tick < TICKS && had.insert(span)) {
            read(span);
            waited_for.insert(span);
        }
        tick.checked_sub(RESTING).filter(|&span| key.is_none() && had.insert(span)).into_iter().for_each(read);
        if reports && tick % 50 == 0 {
            let parts =
                (0..=tick.min(TICKS - 1)).filter_map(needed_at).map(|span| span * SPAN + 512..span * SPAN + 4608);
            node.report_pages(layer, &Vec::from_iter(parts), tick > TICKS);
        }
    }
    waited_for
}

pub fn measure(bench: &Bench, report: &mut Report) {
    let plain = archive(&[("file", &noise(1, SPANS * SPAN))]);
    let image = Image::new(&[Layer::new(media_type::TAR, plain.clone().into(), &plain)]);
    // Each gang has a group of its own, so that neither borrows the other's profile.
    let rules = "[[rule]]\nrepositories = ['*/agents']\nprofile_group = 'agents'";
    let proxy = bench.launch(&["--span-size", "64KiB"]).config(rules).start();
    for repository in ["agents", "bare"] {
        bench.origin.push(repository, "v1", &image);
        assert!(Lazy::new(&proxy, repository, None).prefetch(&image).is_empty());
    }
    let (proxy, image) = (&proxy, &image);
    let [_, waited_for] = thread::scope(|scope| {
        let gangs = ["agents", "bare"].map(|repository| {
            let key = move |nth| (repository == "agents").then(|| format!("node{nth}"));
            Vec::from_iter((0..NODES).map(|nth| scope.spawn(move || node(proxy, repository, image, key(nth)))))
        });
        gangs.map(|gang| BTreeSet::from_iter(gang.into_iter().flat_map(|node| node.join().expect("a whole start"))))
    });
    let needed = BTreeSet::from_iter((0..TICKS).filter_map(needed_at));
    for (measure, repository, (peer, read), target) in [
        (
            "50 nodes on a start of three minutes: the next node's prefetch",
            "agents",
            ("All that they read", &needed),
            Target::AtLeast(0.95),
        ),
        ("The same, with no agents", "bare", ("What they waited for", &waited_for), Target::AtLeast(0.95)),
        ("The same", "bare", ("All that they read", &needed), Target::None),
    ] {
        let prefetch = BTreeSet::from_iter(Lazy::new(proxy, repository, None).prefetch(image));
        let covered = prefetch.intersection(read).count();
        let ours = format!("{covered} of its {} spans", prefetch.len());
        report.add(measure, ours, format!("{peer}: {}", read.len()), covered as f64 / read.len() as f64, target);
    }
}
