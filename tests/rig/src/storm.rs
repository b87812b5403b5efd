//! A fault run: clients check every byte from three replicas while faults come at random. A seed fixes the
//! faults, their order and each client's choices, though not how the threads interleave.

mod clients;
mod faults;

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::Path,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread,
    time::Duration,
};

use parking_lot::{Mutex, RwLock};

use self::{clients::Target, faults::Volume};
use crate::{Balancer, Fault, Image, Launch, Layer, Network, Origin, Proxy, S3, eventually, files};

const MIB: usize = 1 << 20;
/// The last is smaller than a layer.
const CACHE_SIZES: [usize; 3] = [60 * MIB, 60 * MIB, 3 * MIB];
const CLIENTS: u64 = 4;
/// So that there are always fills and builds to disturb.
const NEW_IMAGE_EVERY: usize = 20;

/// SplitMix64.
struct Dice(u64);

impl Dice {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) as usize % bound.max(1)
    }
}

/// What the clients share.
#[derive(Default)]
struct World {
    /// Each with the index that has been announced for it.
    images: RwLock<Vec<(Image, Option<String>)>>,
    targets: RwLock<Vec<Target>>,
    checked: AtomicU64,
    failed: AtomicU64,
    wrongs: Mutex<Vec<String>>,
    is_over: AtomicBool,
}

struct Replica {
    proxy: Proxy,
    /// To the bucket.
    wire: Balancer,
    volume: Volume,
}

pub struct Storm<'a> {
    pub binary: &'a Path,
    pub seed: u64,
    pub faults: usize,
    /// How many clients stall at once.
    pub mob: usize,
}

pub struct Survived {
    /// Answers that were completed and right, and those that failed honestly.
    pub checked: u64,
    pub failed: u64,
    /// Descriptors, tasks and MiB of the replica that is never killed: at the start, and at the end.
    pub at_rest: [[u64; 3]; 2],
}

struct Scene<'a> {
    replicas: Vec<Replica>,
    origin: &'a Origin,
    s3: &'a S3,
    /// Answers 503 to everything.
    sick: Origin,
    world: &'a World,
    dice: Dice,
    mob: usize,
}

impl Storm<'_> {
    /// Panics unless every promise holds. It takes the calling thread into namespaces of its own.
    pub fn run(&self) -> Survived {
        let network = Network::enter();
        faults::own_mounts();
        let (s3, origin, sick, world) = (S3::start(&network), Origin::start(), Origin::start(), World::default());
        sick.inject(|_| Some(Fault::Status(503)));
        let upstream = format!("origin.test={}", origin.url());
        let launch =
            Launch::new(self.binary, &["--upstream", &upstream, "--min-layer-size", "1MiB", "--span-size", "256KiB"]);
        let replica = |nth: usize| {
            let (wire, size) = (Balancer::start("127.0.0.1:0", &[&s3.address]), CACHE_SIZES[nth].to_string());
            let own = launch.clone().variables([("SOCI_PROXY_CACHE_SIZE", &*size), ("SOCI_PROXY_MEMORY_SIZE", "8MiB")]);
            let mut proxy = s3.replica_through(&wire.address, own.variables(faults::clock(nth))).start();
            proxy.stop();
            let volume = Volume::mount(proxy.cache_dir());
            proxy.restart(&[]);
            Replica { proxy, wire, volume }
        };
        let replicas = Vec::from_iter((0..CACHE_SIZES.len()).map(replica));
        world.targets.write().extend(replicas.iter().map(|replica| Target::of(&replica.proxy)));
        let mut scene =
            Scene { replicas, origin: &origin, s3: &s3, sick, world: &world, dice: Dice(self.seed), mob: self.mob };
        let before = usage(&scene.replicas[0].proxy);

        scene.push_image();
        thread::scope(|scope| {
            let _over = Over(&world);
            for nth in 1..=CLIENTS {
                let (world, dice) = (&world, Dice(self.seed ^ nth << 32));
                scope.spawn(move || clients::pull(world, dice));
            }
            for nth in (1..=self.faults).take_while(|_| world.wrongs.lock().is_empty()) {
                eprintln!("fault {nth}: {}", scene.strike());
                scene.replicas.iter_mut().for_each(|replica| replica.proxy.daemon.until("the run ends", |_| Some(())));
                if nth.is_multiple_of(NEW_IMAGE_EVERY) {
                    scene.push_image();
                }
            }
        });
        assert!(world.wrongs.lock().is_empty(), "seed {}: {:#?}", self.seed, world.wrongs.lock());

        let newcomer = s3.replica(launch).start();
        for proxy in scene.replicas.iter().map(|replica| &replica.proxy).chain([&newcomer]) {
            clients::all_is_served(&world, &Target::of(proxy));
            assert_eq!(proxy.logged("panicked"), 0, "seed {}", self.seed);
        }
        for (Replica { proxy, .. }, limit) in scene.replicas.iter().zip(CACHE_SIZES) {
            let sizes = || {
                files(&proxy.cache_dir().join("chunks"))
                    .into_iter()
                    .filter_map(|file| Some(file.metadata().ok()?.blocks() * 512))
            };
            eventually("the disk is within its limit", || (sizes().sum::<u64>() <= limit as u64).then_some(()));
        }
        // Pools keep some idle connections, each with its task.
        let is_at_rest = |now: &[u64; 3]| {
            now.iter().zip(before).zip([64, 64, 200]).all(|((now, before), slack)| *now <= before + slack)
        };
        let after = (0..150)
            .map(|_| usage(&scene.replicas[0].proxy))
            .inspect(|_| thread::sleep(Duration::from_secs(1)))
            .find(is_at_rest);
        let after =
            after.unwrap_or_else(|| panic!("not at rest: {:?}, from {before:?}", usage(&scene.replicas[0].proxy)));
        scene.replicas.iter_mut().for_each(|replica| replica.proxy.daemon.kill());
        scene.replicas.iter().for_each(|replica| replica.volume.unmount());
        Survived { checked: world.checked.load(Relaxed), failed: world.failed.load(Relaxed), at_rest: [before, after] }
    }
}

impl Scene<'_> {
    fn push_image(&mut self) {
        let nth = self.world.images.read().len() as u64;
        let image = Image::new(&[
            Layer::seeded(nth / 4, 2 * MIB),
            Layer::seeded(1000 + nth, 4 * MIB + self.dice.below(6 * MIB)),
        ]);
        self.origin.push("app", clients::TAG, &image);
        self.world.images.write().push((image, None));
    }
}

/// Ends the clients, also in a panic.
struct Over<'a>(&'a World);

impl Drop for Over<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, Relaxed);
    }
}

fn usage(proxy: &Proxy) -> [u64; 3] {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", proxy.daemon.pid())).expect("its descriptors").count();
    [descriptors as u64, proxy.metric("soci_proxy_tasks") as u64, proxy.daemon.memory("RssAnon") as u64]
}
