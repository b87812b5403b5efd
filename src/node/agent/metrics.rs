//! The agent's metrics. No label names an image or a node: Prometheus adds the node when it scrapes.

use std::sync::LazyLock;

use axum::{Router, http::header::CONTENT_TYPE, routing::get};
use prometheus::{
    IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, TEXT_FORMAT, TextEncoder, core::Collector,
};

pub static AGENT_METRICS: LazyLock<AgentMetrics> = LazyLock::new(AgentMetrics::new);

pub struct AgentMetrics {
    registry: Registry,
    healthy: IntGauge,
    findings: IntGaugeVec,
    pub(super) lazy_images: IntGauge,
    pub(super) mounts: IntGauge,
    pub(super) stalled_reads: IntGauge,
    pub(super) failed_reads: IntCounter,
    pub(super) layers: IntCounterVec,
    pub(super) fetched: IntCounterVec,
}

impl AgentMetrics {
    fn new() -> Self {
        fn listed<C: Collector + Clone + 'static>(registry: &Registry, made: prometheus::Result<C>) -> C {
            made.and_then(|made| registry.register(Box::new(made.clone())).map(|()| made)).expect("the names are valid")
        }
        let registry = Registry::new();
        let named = |name, help| Opts::new(format!("soci_proxy_agent_{name}"), help);
        let gauge = |name, help| listed(&registry, IntGauge::with_opts(named(name, help)));
        let counters = |name, help, label, values: &[&str]| {
            let counters = listed(&registry, IntCounterVec::new(named(name, help), &[label]));
            values.iter().for_each(|value| counters.with_label_values(&[value]).reset());
            counters
        };
        let findings = named("finding", "1 for each of doctor's findings, warnings included.");
        let failed_reads = named("failed_reads_total", "Reads for which a container has been given an I/O error.");
        Self {
            healthy: gauge("healthy", "1 if the node can start images lazily."),
            findings: listed(&registry, IntGaugeVec::new(findings, &["code"])),
            lazy_images: gauge("lazy_images", "Images that have unfinished layers."),
            mounts: gauge("mounts", "FUSE mounts that the agent serves."),
            stalled_reads: gauge("stalled_reads", "Reads that have found no source, and are waiting for one."),
            failed_reads: listed(&registry, IntCounter::with_opts(failed_reads)),
            layers: counters(
                "layers_total",
                "Lazy layers, by what has happened to them.",
                "event",
                &["mounted", "finished", "wrong"],
            ),
            fetched: counters(
                "fetched_bytes_total",
                "Bytes of layers and indexes, by their source.",
                "source",
                &["proxy", "registry"],
            ),
            registry,
        }
    }

    pub fn router(&'static self) -> Router {
        let scrape = async || {
            let text = TextEncoder::new().encode_to_string(&self.registry.gather()).unwrap_or_default();
            ([(CONTENT_TYPE, TEXT_FORMAT)], text)
        };
        Router::new().route("/metrics", get(scrape))
    }

    pub fn show_health(&self, is_healthy: bool, codes: impl Iterator<Item = &'static str>) {
        self.healthy.set(is_healthy.into());
        self.findings.reset();
        codes.for_each(|code| self.findings.with_label_values(&[code]).set(1));
    }
}
