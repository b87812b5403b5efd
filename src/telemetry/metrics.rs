//! Defines the proxy's metrics. No label holds a repository, a digest or anything else that a client chooses.

use std::sync::{
    LazyLock,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use opentelemetry::{
    KeyValue, global,
    metrics::{Counter, Gauge, Histogram, Meter, UpDownCounter},
};

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

/// Bytes sent to clients, for each of [`TIERS`]. These are plain atomics, because every response adds to them and the
/// status page reads them.
pub static SENT: [AtomicU64; 4] = [const { AtomicU64::new(0) }; 4];
/// Bytes that cache fills fetched from each of [`TIERS`].
pub static FETCHED: [AtomicU64; 4] = [const { AtomicU64::new(0) }; 4];
/// The part of [`SENT`] that the proxy has generated, such as zTOCs.
pub static SENT_OF_INDEXES: AtomicU64 = AtomicU64::new(0);
/// The bytes for which clients were sent to a signed URL.
pub static REDIRECTED: AtomicU64 = AtomicU64::new(0);
pub const TIERS: [&str; 4] = ["memory", "disk", "bucket", "upstream"];

pub struct Metrics {
    pub first_byte: Histogram<f64>,
    pub cut_answers: Counter<u64>,
    pub copies_made_again: Counter<u64>,
    pub redirected: Counter<u64>,
    pub redirect_failures: Counter<u64>,
    pub upstream_requests: Counter<u64>,
    pub rate_limit: Gauge<u64>,
    pub bucket_requests: Counter<u64>,
    pub bucket_bypassed: Counter<u64>,
    pub evicted: Counter<u64>,
    pub build_time: Histogram<f64>,
    pub starts: Counter<u64>,
    pub start_time: Histogram<f64>,
    pub index_wait: Histogram<f64>,
    waiting: UpDownCounter<i64>,
}

fn meter() -> Meter {
    global::meter("soci-proxy")
}

pub fn label(key: &'static str, value: &'static str) -> KeyValue {
    KeyValue::new(key, value)
}

impl Metrics {
    fn new() -> Self {
        let meter = meter();
        let counter = |name, about| meter.u64_counter(name).with_description(about);
        let seconds = |name, about, bounds: &[f64]| {
            meter.f64_histogram(name).with_description(about).with_unit("s").with_boundaries(bounds.into()).build()
        };
        for (name, about, totals) in [
            ("soci_proxy.sent", "Blob bytes sent to clients, by the tier that had them", &SENT),
            ("soci_proxy.fetched", "Blob bytes fetched, by their source", &FETCHED),
        ] {
            let bytes = meter.u64_observable_counter(name).with_description(about).with_unit("By");
            bytes
                .with_callback(move |seen| {
                    TIERS
                        .iter()
                        .zip(totals)
                        .for_each(|(tier, total)| seen.observe(total.load(Relaxed), &[label("tier", tier)]));
                })
                .build();
        }
        let metrics = Self {
            first_byte: seconds(
                "soci_proxy.first_byte",
                "From a request to its status and first bytes",
                &[0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0],
            ),
            start_time: seconds(
                "soci_proxy.start.duration",
                "From a node's first request for an image until its reads fell quiet, by mode",
                &[1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 60.0, 120.0, 300.0, 600.0, 1200.0],
            ),
            index_wait: seconds(
                "soci_proxy.start.index_wait",
                "The part of a lazy start that the node waited for the index",
                &[0.1, 0.5, 2.0, 5.0, 15.0, 30.0, 60.0, 120.0, 300.0, 600.0],
            ),
            cut_answers: counter("soci_proxy.cut_answers", "Answers that failed after their status was sent").build(),
            copies_made_again: counter("soci_proxy.copies_made_again", "Passes that made a lost gzip copy again")
                .build(),
            redirected: counter("soci_proxy.redirected", "Bytes for which nodes were sent to a signed URL")
                .with_unit("By")
                .build(),
            redirect_failures: counter("soci_proxy.redirect_failures", "Mounts that could not use a signed URL")
                .build(),
            upstream_requests: counter("soci_proxy.upstream.requests", "Requests to upstreams, by outcome").build(),
            rate_limit: meter
                .u64_gauge("soci_proxy.upstream.rate_limit_remaining")
                .with_description("Pulls that an upstream last said were left")
                .build(),
            bucket_requests: counter("soci_proxy.bucket.requests", "Requests to the bucket, by outcome").build(),
            bucket_bypassed: counter("soci_proxy.bucket.bypassed", "Bytes for which the bucket was not waited for")
                .with_unit("By")
                .build(),
            evicted: counter("soci_proxy.cache.evicted", "Bytes evicted from a tier").with_unit("By").build(),
            build_time: seconds(
                "soci_proxy.build.duration",
                "The time of a layer's build, by outcome",
                &[1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 600.0],
            ),
            starts: counter("soci_proxy.starts", "Pulls of an image by a node: lazy or full").build(),
            waiting: meter
                .i64_up_down_counter("soci_proxy.waiting_nodes")
                .with_description("Nodes waiting for an index")
                .build(),
        };
        // These series start at zero, because Prometheus's `increase` misses the event with which a series first
        // appears.
        metrics.cut_answers.add(0, &[]);
        metrics.copies_made_again.add(0, &[]);
        metrics.redirect_failures.add(0, &[]);
        metrics.waiting.add(0, &[]);
        ["lazy", "full"].iter().for_each(|mode| metrics.starts.add(0, &[label("mode", mode)]));
        TIERS[..2].iter().for_each(|tier| metrics.evicted.add(0, &[label("tier", tier)]));
        metrics
    }
}

/// Registers a gauge that calls `read` at each collection. Each pair that `read` returns is one series: a value of the
/// label `key`, and its measurement.
pub fn observe<const N: usize>(
    (name, unit, about): (&'static str, &'static str, &'static str),
    key: &'static str,
    read: impl Fn() -> [(&'static str, u64); N] + Send + Sync + 'static,
) {
    LazyLock::force(&METRICS);
    let meter = meter();
    let gauge = meter.u64_observable_gauge(name).with_unit(unit).with_description(about);
    gauge
        .with_callback(move |seen| read().into_iter().for_each(|(value, now)| seen.observe(now, &[label(key, value)])))
        .build();
}

/// Counts a node as waiting for an index until it is dropped.
pub struct Waiting(());

impl Waiting {
    pub fn begin() -> Self {
        METRICS.waiting.add(1, &[]);
        Self(())
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        METRICS.waiting.add(-1, &[]);
    }
}

/// This replica's name.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}
