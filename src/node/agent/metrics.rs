//! The agent's metrics. No label names an image or a node: Prometheus adds the node when it scrapes.

use axum::{Router, http::header::CONTENT_TYPE, routing::get};
use prometheus::{
    IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, TEXT_FORMAT, TextEncoder, core::Collector,
};

use crate::node::state::Usage;

pub struct Metrics {
    registry: Registry,
    healthy: IntGauge,
    findings: IntGaugeVec,
    pub dead_layers: IntGauge,
    pub lazy_images: IntGauge,
    pub images: IntCounterVec,
    pub read_ahead_bytes: IntCounter,
    snapshotter_bytes: IntGaugeVec,
    disk_bytes: IntGaugeVec,
}

impl Default for Metrics {
    fn default() -> Self {
        fn listed<C: Collector + Clone + 'static>(registry: &Registry, made: prometheus::Result<C>) -> C {
            made.and_then(|made| registry.register(Box::new(made.clone())).map(|()| made)).expect("the names are valid")
        }
        let registry = Registry::new();
        let named = |name, help| Opts::new(format!("soci_proxy_agent_{name}"), help);
        let gauge = |name, help| listed(&registry, IntGauge::with_opts(named(name, help)));
        let gauges = |name, help, label| listed(&registry, IntGaugeVec::new(named(name, help), &[label]));
        let images =
            IntCounterVec::new(named("images_total", "Images that the agent has restored or removed."), &["action"]);
        let images = listed(&registry, images);
        ["restored", "dropped", "freed"].iter().for_each(|action| images.with_label_values(&[action]).reset());
        let read_ahead =
            named("read_ahead_bytes_total", "Bytes that the agent has read into memory before containers did.");
        Self {
            read_ahead_bytes: listed(&registry, IntCounter::with_opts(read_ahead)),
            healthy: gauge("healthy", "1 if the node can start images lazily."),
            findings: gauges("finding", "1 for each of doctor's findings, warnings included.", "code"),
            dead_layers: gauge("dead_layers", "Lazy layers that no snapshotter serves."),
            lazy_images: gauge("lazy_images", "The kubelet's images that have lazy layers."),
            images,
            snapshotter_bytes: gauges(
                "snapshotter_bytes",
                "Disk space that the snapshotter uses and the kubelet cannot see.",
                "kind",
            ),
            disk_bytes: gauges("disk_bytes", "Size and free space of the snapshotter's file system.", "kind"),
            registry,
        }
    }
}

impl Metrics {
    pub fn router(&self) -> Router {
        let registry = self.registry.clone();
        let scrape = async move || {
            ([(CONTENT_TYPE, TEXT_FORMAT)], TextEncoder::new().encode_to_string(&registry.gather()).unwrap_or_default())
        };
        Router::new().route("/metrics", get(scrape))
    }

    pub fn show_health(&self, is_healthy: bool, codes: impl Iterator<Item = &'static str>) {
        self.healthy.set(is_healthy.into());
        self.findings.reset();
        codes.for_each(|code| self.findings.with_label_values(&[code]).set(1));
    }

    pub fn show_disk(&self, usage: &Usage, (size, available): (u64, u64)) {
        for (gauges, kind, bytes) in [
            (&self.snapshotter_bytes, "spans", usage.spans),
            (&self.snapshotter_bytes, "content", usage.content),
            (&self.snapshotter_bytes, "file_tables", usage.file_tables),
            (&self.disk_bytes, "size", size),
            (&self.disk_bytes, "available", available),
        ] {
            gauges.with_label_values(&[kind]).set(bytes as i64);
        }
    }
}
