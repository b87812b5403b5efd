//! Exports metrics for Prometheus to scrape, and sends metrics and traces over OTLP as the `OTEL_*` variables say.
//! Exporters have their own threads and bounded queues, so a dead collector causes nothing worse than lost data.

use std::{env, time::Duration};

use opentelemetry::{KeyValue, global};
use opentelemetry_otlp::{MetricExporter, Protocol, SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::{Resource, metrics::SdkMeterProvider, trace::SdkTracerProvider};

use crate::base::net::{Proxies, trust};

/// How long the process waits at exit for queued data to be exported.
const LAST_EXPORT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Export {
    pub prometheus: prometheus::Registry,
    providers: (Option<SdkMeterProvider>, Option<SdkTracerProvider>),
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_ascii_lowercase()).filter(|value| !value.is_empty())
}

fn setting(signal: &str, name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_{signal}_{name}")).or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

/// The exporter's own client would send to `HTTP_PROXY` even for a collector on this host.
fn client_for(signal: &str) -> Result<reqwest::blocking::Client, String> {
    let timeout = setting(signal, "TIMEOUT").and_then(|millis| millis.parse().ok()).map(Duration::from_millis);
    reqwest::blocking::Client::builder()
        .timeout(timeout.unwrap_or(opentelemetry_otlp::OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT))
        .proxy(Proxies::from_env().into())
        .tls_backend_preconfigured(trust::client(Vec::new()).with_no_client_auth())
        .build()
        .map_err(|error| format!("cannot export over OTLP: {error}"))
}

/// Returns the OTLP protocol for a signal, or `None` if the signal is not to be sent. That is the default when no
/// endpoint is set, so the proxy contacts no collector unless it is asked to.
fn protocol_for(signal: &str) -> Result<Option<Protocol>, String> {
    let is_sent = match variable(&format!("OTEL_{signal}_EXPORTER")) {
        Some(exporters) => exporters.split(',').any(|exporter| exporter.trim() == "otlp"),
        None => setting(signal, "ENDPOINT").is_some(),
    };
    match setting(signal, "PROTOCOL").as_deref() {
        _ if !is_sent => Ok(None),
        None | Some("http/protobuf") => Ok(Some(Protocol::HttpBinary)),
        Some("http/json") => Ok(Some(Protocol::HttpJson)),
        Some(other) => {
            Err(format!("the OTLP protocol {other:?} is not supported: use http/protobuf, at a collector's port 4318"))
        }
    }
}

impl Export {
    /// Starts the exporters. Call this before any instrument is used, and outside the async runtime.
    pub fn start() -> Result<Self, String> {
        let mut export = Self::default();
        if variable("OTEL_SDK_DISABLED").as_deref() == Some("true") {
            return Ok(export);
        }
        let is_named = variable("OTEL_SERVICE_NAME").is_some()
            || variable("OTEL_RESOURCE_ATTRIBUTES").is_some_and(|given| given.contains("service.name="));
        let name = (!is_named).then(|| KeyValue::new("service.name", "soci-proxy"));
        let version = KeyValue::new("service.version", env!("CARGO_PKG_VERSION"));
        let instance = KeyValue::new("service.instance.id", super::metrics::host_name());
        let resource = Resource::builder().with_attributes(name.into_iter().chain([version, instance])).build();
        let unusable = |error| format!("cannot export over OTLP: {error}");

        let scraped = opentelemetry_prometheus::exporter().with_registry(export.prometheus.clone());
        let scraped = scraped.scope_info_enabled(false).build().map_err(|error| error.to_string())?;
        let mut meters = SdkMeterProvider::builder().with_resource(resource.clone()).with_reader(scraped);
        if let Some(protocol) = protocol_for("METRICS")? {
            let exporter = MetricExporter::builder().with_http().with_http_client(client_for("METRICS")?);
            meters = meters.with_periodic_exporter(exporter.with_protocol(protocol).build().map_err(unusable)?);
        }
        global::set_meter_provider(export.providers.0.insert(meters.build()).clone());
        if let Some(protocol) = protocol_for("TRACES")? {
            let exporter = SpanExporter::builder().with_http().with_http_client(client_for("TRACES")?);
            let exporter = exporter.with_protocol(protocol).build().map_err(unusable)?;
            let tracers = SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(exporter).build();
            super::trace::start(export.providers.1.insert(tracers));
        }
        Ok(export)
    }

    pub fn finish(self) {
        let ((meters, tracers), (done, wait)) = (self.providers, std::sync::mpsc::channel());
        std::thread::spawn(move || {
            done.send((tracers.map(|tracers| tracers.shutdown()), meters.map(|meters| meters.shutdown())))
        });
        let _ = wait.recv_timeout(LAST_EXPORT);
    }
}
