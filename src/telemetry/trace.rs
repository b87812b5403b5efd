//! Creates tracing spans. A request starts or continues a trace, and all the work that it causes descends from its
//! span, even work that other requests share. No child spans are made for a request that is not sampled.

use std::sync::OnceLock;

use axum::http::HeaderMap;
use opentelemetry::{
    Context, KeyValue,
    context::{FutureExt, WithContext},
    propagation::TextMapPropagator,
    trace::{SpanKind, Status, TraceContextExt, Tracer, TracerProvider},
};
use opentelemetry_http::{HeaderExtractor, HeaderInjector};
use opentelemetry_sdk::{
    propagation::TraceContextPropagator,
    trace::{SdkTracer, SdkTracerProvider},
};

static TRACER: OnceLock<SdkTracer> = OnceLock::new();

pub(super) fn start(provider: &SdkTracerProvider) {
    TRACER.get_or_init(|| provider.tracer("soci-proxy"));
}

pub fn request<F>(name: &'static str, headers: &HeaderMap, work: F) -> WithContext<F> {
    let context = TRACER.get().map(|tracer| {
        let parent = TraceContextPropagator::new().extract_with_context(&Context::new(), &HeaderExtractor(headers));
        parent.with_span(tracer.span_builder(name).with_kind(SpanKind::Server).start_with_context(tracer, &parent))
    });
    work.with_context(context.unwrap_or_default())
}

/// Runs `work` in a child of the current span, even if `work` is then spawned.
pub fn child<F>(name: &'static str, work: F) -> WithContext<F> {
    let context = Context::map_current(|parent| {
        let tracer = TRACER.get().filter(|_| parent.span().span_context().is_sampled())?;
        Some(parent.with_span(tracer.start_with_context(name, parent)))
    });
    work.with_context(context.unwrap_or_default())
}

pub fn describe<const N: usize>(attributes: impl FnOnce() -> [(&'static str, String); N]) {
    Context::map_current(|context| {
        if context.span().is_recording() {
            context.span().set_attributes(attributes().map(|(key, value)| KeyValue::new(key, value)));
        }
    });
}

pub fn fail(cause: &impl ToString) {
    Context::map_current(|context| context.span().set_status(Status::error(cause.to_string())));
}

/// Has a request continue the current trace, if that is sampled.
pub fn propagate(headers: &mut HeaderMap) {
    if Context::map_current(|context| context.span().span_context().is_sampled()) {
        TraceContextPropagator::new().inject(&mut HeaderInjector(headers));
        // The state is a client's own text, which is not for upstreams to see.
        headers.remove("tracestate");
    }
}
