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
/// Its packs have 65 MB, so a start reads this much of each hot span, and that does not compress.
const PACKED: usize = 92 << 10;
/// The background fetch rests after the mount, and then takes a hundredth of 20 MB/s.
const RESTS: Duration = Duration::from_secs(30);
const STEP: Duration = Duration::from_millis(1300);
/// The peer's run ends once it has taken this many times as long as ours.
const LONGEST_RATIO: f64 = 3.3;

#[derive(Clone, Copy, PartialEq)]
enum Fleet {
    Agents,
    /// These stock snapshotters get their zTOCs with gzip, as they do once an image has been cut.
    Stock,
    StockWithWholeZtocs,
}

fn site() -> (Origin, Image) {
    let names = Vec::from_iter((0..EMPTY_FILES).map(|nth| format!("lib/{nth}")));
    let weights = rig::noise(1, SPANS * SPAN - 512 * (EMPTY_FILES + 4));
    let files = Vec::from_iter(names.iter().map(|name| (name.as_str(), &[][..])).chain([("weights", &weights[..])]));
    let plain = rig::archive(&files);
    let (origin, image) = (Origin::start(), Image::new(&[Layer::new(media_type::TAR, plain.clone().into(), &plain)]));
    origin.push("app", "v1", &image);
    origin.behave(|origin| (origin.redirect, origin.latency) = (true, Duration::from_millis(40)));
    (origin, image)
}

/// The replicas send all that a start needs, and redirect only the background fetch.
pub fn measure(bench: &Bench, report: &mut Report) {
    let ((origin, image), settings) = (site(), "redirect = 'background'\nsaturated_at = '100GB'");
    let [ours, theirs] =
        [Fleet::Agents, Fleet::Stock].map(|fleet| rush(bench, (&origin, &image), fleet, settings, 1200.0).0);
    let measure = "The slowest start of 1,000 simulated agents on three replicas of 0.39 GB/s";
    let peer = format!("The stock snapshotter's traffic: {theirs:.0} s");
    report.add(measure, format!("{ours:.0} s"), peer, theirs / ours, Target::AtLeast(2.0));
}

pub fn redirected(bench: &Bench, report: &mut Report) {
    let ((origin, image), fleet) = (site(), Fleet::StockWithWholeZtocs);
    let (ours, _) = rush(bench, (&origin, &image), fleet, "redirect = 'background'\nsaturated_at = '3MB'", 1200.0);
    let (theirs, started) = rush(bench, (&origin, &image), fleet, "saturated_at = '10MB'", LONGEST_RATIO * ours);
    let cut = if started < NODES { format!(", when only {started} had started") } else { String::new() };
    let peer = format!("With no redirects, and saturated_at = 1GB: {theirs:.0} s{cut}");
    let measure = "The slowest start of 1,000 simulated nodes on three replicas of 0.39 GB/s, with no error";
    report.add(measure, format!("{ours:.0} s"), peer, theirs / ours, Target::AtLeast(3.0));
}

/// Returns the seconds until every node has started or `limit` is reached, and how many have started.
fn rush(bench: &Bench, (origin, image): (&Origin, &Image), fleet: Fleet, settings: &str, limit: f64) -> (f64, usize) {
    let config = format!(
        "span_size = '256KiB'\n{settings}\n[[upstream]]\nname = 'origin.test'\nurl = '{}'\nmetered = false",
        origin.url()
    );
    let replicas =
        [(); REPLICAS].map(|()| Replica::taught(Launch::new(&bench.binary, &[]).config(&config).start(), image, fleet));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
    let (started, began) = (Cell::new(0), Instant::now());
    let node = async |nth: usize| {
        let mut node = Node { replica: &replicas[nth % REPLICAS], fleet, key: nth, proxy: None, storage: None };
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
    /// The paths of what an agent fetches, each with its `Range` header if it has one.
    for_agents: Vec<(String, String)>,
}

impl Replica {
    fn taught(proxy: Proxy, image: &Image, fleet: Fleet) -> Self {
        let node = Lazy::new(&proxy, "app", None);
        let index = proxy.get(&format!("/v2/app/manifests/{}", node.index(image).as_str().expect("a digest"))).json();
        eprintln!("  the zTOC has {} bytes", index["layers"][0]["size"]);
        let mount = node.mount(&image.layers[0]);
        HOT.iter().for_each(|span| drop(mount.read(span * SPAN..(span + 1) * SPAN)));
        eventually("the start is learnt", || (node.prefetch(image).len() == HOT.len()).then_some(()));
        let ztoc = format!("/v2/app/blobs/{}", index["layers"][0]["digest"].as_str().expect("a digest"));
        let for_agents = if fleet == Fleet::Agents { Self::pack(&proxy, image) } else { Vec::new() };
        Self { proxy, busy_until: Cell::new(Instant::now()), ztoc, for_agents }
    }

    fn pack(proxy: &Proxy, image: &Image) -> Vec<(String, String)> {
        let (agent, layer) = (Lazy::new(proxy, "app", Some("teacher")), &image.layers[0]);
        agent.offer(image);
        agent.report_pages(layer, &HOT.map(|span| span * SPAN..span * SPAN + PACKED), true);
        assert_eq!(agent.packed(image, layer).iter().map(|run| run.len()).sum::<usize>(), HOT.len() * PACKED);
        let (offered, table) = (agent.offered(&layer.digest), agent.pack_table(layer));
        let frames = table["frames"].as_array().expect("frames").iter().map(|frame| {
            let [start, end] = ["start", "end"].map(|edge| frame["stored"]["bytes"][edge].as_u64().expect("an offset"));
            (agent.path_of(&table["parts"][0]), format!("Range: bytes={start}-{}\r\n", end - 1))
        });
        ["outline", "pack"].iter().map(|name| (agent.path_of(&offered[name]), String::new())).chain(frames).collect()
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
    fleet: Fleet,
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
        let layer = format!("/v2/app/blobs/{}", image.layers[0].digest);
        if self.fleet == Fleet::Agents {
            for (path, range) in &self.replica.for_agents {
                self.get(path, range, "").await?;
            }
            return Ok(layer);
        }
        self.get(&self.replica.ztoc, if self.fleet == Fleet::Stock { "Accept-Encoding: gzip\r\n" } else { "" }, "")
            .await?;
        let query =
            self.get(&layer, "Range: bytes=0-1\r\n", "location").await?.ok_or(io::Error::other("no mount URL"))?;
        let mount = layer + &query;
        for span in HOT {
            self.read(&mount, span).await?;
        }
        Ok(mount)
    }

    async fn read(&mut self, mount: &str, span: usize) -> io::Result<()> {
        let range =
            format!("Soci-Proxy-Intent: background\r\nRange: bytes={}-{}\r\n", span * SPAN, (span + 1) * SPAN - 1);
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
        // The proxy tells stock snapshotters apart by their addresses.
        let address = [127, 1, (self.key / 250) as u8, (self.key % 250) as u8];
        let proxy = match &mut self.proxy {
            Some(open) => open,
            closed => closed.insert(Connection::open_from(address.into(), &self.replica.proxy.address).await?),
        };
        let who = match self.fleet {
            Fleet::Agents => format!("Soci-Proxy-Node: {}", self.key),
            _ => "User-Agent: soci-snapshotter".into(),
        };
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
