//! A thousand simulated nodes start one image at once and then fetch the rest, from three replicas whose networks are the
//! limit. The image and every rate are a hundredth of PyTorch's, so the times are those of the real fleet.

use std::{cell::Cell, io, time::Duration};

use futures_util::future::{Either, select, try_join_all};
use rig::{Image, Launch, Layer, Lazy, Origin, Proxy, eventually, media_type};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::{
    bench::Bench,
    generator::Connection,
    report::{Report, Target},
};

const NODES: usize = 1000;
const REPLICAS: usize = 3;
const REPLICA_RATE: f64 = 0.39e9 / 100.0;
const SPAN: usize = 256 << 10;
/// Of PyTorch's 3,130 MB, a learned start prefetches 183 and has 80 of zTOCs. The empty files make a zTOC of that share.
const SPANS: usize = 119;
const HOT: [usize; 7] = [100, 30, 71, 45, 112, 58, 86];
const EMPTY_FILES: usize = 5700;
/// The background fetch rests after the mount, and then takes a hundredth of 20 MB/s.
const RESTS: Duration = Duration::from_secs(30);
const STEP: Duration = Duration::from_millis(1300);
/// The peer's run ends once it has taken this many times as long as ours.
const LONGEST_RATIO: f64 = 3.3;

pub fn measure(bench: &Bench, report: &mut Report) {
    let names = Vec::from_iter((0..EMPTY_FILES).map(|nth| format!("lib/{nth}")));
    let weights = rig::noise(1, SPANS * SPAN - 512 * (EMPTY_FILES + 4));
    let files = Vec::from_iter(names.iter().map(|name| (name.as_str(), &[][..])).chain([("weights", &weights[..])]));
    let plain = rig::archive(&files);
    let (origin, image) = (Origin::start(), Image::new(&[Layer::new(media_type::TAR, plain.clone().into(), &plain)]));
    origin.push("app", "v1", &image);
    origin.behave(|origin| (origin.redirect, origin.latency) = (true, Duration::from_millis(40)));

    let (ours, _) = rush(bench, &origin, &image, "redirect = 'background'\nsaturated_at = '3MB'", 1200.0);
    let (theirs, started) = rush(bench, &origin, &image, "saturated_at = '10MB'", LONGEST_RATIO * ours);
    let cut = if started < NODES { format!(", when only {started} had started") } else { String::new() };
    let peer = format!("With no redirects, and saturated_at = 1GB: {theirs:.0} s{cut}");
    let measure = "The slowest start of 1,000 simulated nodes on three replicas of 0.39 GB/s, with no error";
    report.add(measure, format!("{ours:.0} s"), peer, theirs / ours, Target::AtLeast(3.0));
}

/// Returns the seconds until every node has started or `limit` is reached, and how many have started.
fn rush(bench: &Bench, origin: &Origin, image: &Image, settings: &str, limit: f64) -> (f64, usize) {
    let config = format!(
        "span_size = '256KiB'\n{settings}\n[[upstream]]\nname = 'origin.test'\nurl = '{}'\nmetered = false",
        origin.url()
    );
    let replicas =
        [(); REPLICAS].map(|()| Replica::taught(Launch::new(&bench.binary, &[]).config(&config).start(), image));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
    let (started, began) = (Cell::new(0), Instant::now());
    let node = async |nth: usize| {
        let mut node = Node { replica: &replicas[nth % REPLICAS], key: nth, proxy: None, storage: None };
        let mount = node.start(image).await?;
        started.set(started.get() + 1);
        sleep(RESTS).await;
        for span in (0..SPANS - 1).filter(|span| !HOT.contains(span)) {
            let next = Instant::now() + STEP;
            node.read(&mount, span).await?;
            sleep_until(next).await;
        }
        std::future::pending::<io::Result<()>>().await
    };
    let all_have_started = async {
        while started.get() < NODES {
            sleep(Duration::from_millis(100)).await;
        }
    };
    let run = select(Box::pin(try_join_all((0..NODES).map(node))), Box::pin(all_have_started));
    if let Ok(Either::Left((Err(error), _))) =
        runtime.block_on(async { timeout(Duration::from_secs_f64(limit), run).await })
    {
        panic!("a node had an error: {error}");
    }
    (began.elapsed().as_secs_f64(), started.get())
}

struct Replica {
    proxy: Proxy,
    /// When the network will have carried all that has been put on it.
    busy_until: Cell<Instant>,
    /// The zTOC's path.
    ztoc: String,
}

impl Replica {
    fn taught(proxy: Proxy, image: &Image) -> Self {
        let node = Lazy::new(&proxy, "app", None);
        let index = proxy.get(&format!("/v2/app/manifests/{}", node.index(image).as_str().expect("a digest"))).json();
        eprintln!("  the zTOC has {} bytes", index["layers"][0]["size"]);
        let mount = node.mount(&image.layers[0]);
        HOT.iter().for_each(|span| drop(mount.read(span * SPAN..(span + 1) * SPAN)));
        eventually("the start is learnt", || (node.prefetch(image).len() == HOT.len()).then_some(()));
        let ztoc = format!("/v2/app/blobs/{}", index["layers"][0]["digest"].as_str().expect("a digest"));
        Self { proxy, busy_until: Cell::new(Instant::now()), ztoc }
    }

    /// Waits while the replica's network carries an answer. Answers share it fairly, as TCP connections do.
    async fn carry(&self, mut bytes: usize) {
        while bytes > 0 {
            let slice = bytes.min(64 << 10);
            let done = self.busy_until.get().max(Instant::now()) + Duration::from_secs_f64(slice as f64 / REPLICA_RATE);
            self.busy_until.set(done);
            sleep_until(done).await;
            bytes -= slice;
        }
    }
}

struct Node<'a> {
    replica: &'a Replica,
    key: usize,
    proxy: Option<Connection>,
    storage: Option<Connection>,
}

impl Node<'_> {
    /// Returns the mount URL. A start reads the same spans whether it is told to prefetch them or not.
    async fn start(&mut self, image: &Image) -> io::Result<String> {
        let filter = media_type::SOCI_INDEX.replace('+', "%2B");
        let mut page = Some(format!("/v2/app/referrers/{}?artifactType={filter}", image.manifest.digest));
        while let Some(path) = page {
            page = self
                .get(&path, "", "link")
                .await?
                .and_then(|link| Some(link.strip_prefix('<')?.split_once('>')?.0.into()));
        }
        self.get(&self.replica.ztoc, "", "").await?;
        let layer = format!("/v2/app/blobs/{}", image.layers[0].digest);
        let query =
            self.get(&layer, "Range: bytes=0-1\r\n", "location").await?.ok_or(io::Error::other("no mount URL"))?;
        let mount = layer + &query;
        for span in HOT {
            self.read(&mount, span).await?;
        }
        Ok(mount)
    }

    async fn read(&mut self, mount: &str, span: usize) -> io::Result<()> {
        let range = format!("Range: bytes={}-{}\r\n", span * SPAN, (span + 1) * SPAN - 1);
        let Some(url) = self.get(mount, &range, "location").await? else { return Ok(()) };
        let (address, path) = url.trim_start_matches("http://").split_once('/').ok_or(io::Error::other("no URL"))?;
        let storage = match &mut self.storage {
            Some(open) => open,
            closed => closed.insert(Connection::open(address).await?),
        };
        let answer = storage.ask(&format!("GET /{path} HTTP/1.1\r\nHost: {address}\r\n{range}\r\n"), true).await?;
        if (answer.status, answer.length) == (206, SPAN) {
            Ok(())
        } else {
            Err(io::Error::other("a signed URL failed"))
        }
    }

    /// Asks the replica, and returns the `wanted` header of its answer.
    async fn get(&mut self, path: &str, more: &str, wanted: &str) -> io::Result<Option<String>> {
        let proxy = match &mut self.proxy {
            Some(open) => open,
            closed => closed.insert(
                Connection::open_from([127, 0, 1, (self.key % 250) as u8].into(), &self.replica.proxy.address).await?,
            ),
        };
        let who = format!("User-Agent: soci-snapshotter\r\nProxy-Authorization: {}", self.key);
        let answer = proxy.ask(&format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n{who}\r\n{more}\r\n"), true).await?;
        if answer.status >= 400 {
            return Err(io::Error::other(format!("status {} for {path}", answer.status)));
        }
        let head = String::from_utf8_lossy(answer.head);
        let found = head.lines().find_map(|line| line.strip_prefix(wanted)?.strip_prefix(": ")).map(String::from);
        // Pages and redirects are not scaled down, and would not wait for a turn on a real network.
        let (length, answered_at) = (if answer.length < 4096 { 0 } else { answer.length }, Instant::now());
        self.replica.carry(length).await;
        // The proxy closes a connection that has been idle for two minutes.
        self.proxy.take_if(|_| answered_at.elapsed() > Duration::from_secs(60));
        Ok(found)
    }
}
