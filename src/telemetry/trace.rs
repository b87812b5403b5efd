//! Creates tracing spans. A request starts or continues a trace, and all the work that it causes descends from its
//! span, even work that other requests share. No child spans are made for a request that is not sampled.

use std::sync::OnceLock;

use axum::http::{HeaderMap, HeaderValue};
use opentelemetry::{
    Context, KeyValue,
    context::{FutureExt, WithContext},
    propagation::{Extractor, TextMapPropagator},
    trace::{SpanKind, Status, TraceContextExt, Tracer, TracerProvider},
};
use opentelemetry_sdk::{
    propagation::TraceContextPropagator,
    trace::{SdkTracer, SdkTracerProvider},
};

static TRACER: OnceLock<SdkTracer> = OnceLock::new();

pub(super) fn start(provider: &SdkTracerProvider) {
    TRACER.get_or_init(|| provider.tracer("soci-proxy"));
}

struct Headers<'a>(&'a HeaderMap);

impl Extractor for Headers<'_> {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key)?.to_str().ok()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys().map(|name| name.as_str()).collect()
    }
}

pub fn request<F>(name: &'static str, headers: &HeaderMap, work: F) -> WithContext<F> {
    let context = TRACER.get().map(|tracer| {
        let parent = TraceContextPropagator::new().extract_with_context(&Context::new(), &Headers(headers));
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

/// Makes the current span the parent of the spans in `work`, without keeping it open. This is for spawned work.
pub fn inherit<F>(work: F) -> WithContext<F> {
    work.with_context(Context::map_current(|parent| {
        Context::new().with_remote_span_context(parent.span().span_context().clone())
    }))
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

/// Returns the `traceparent` header that continues the current trace, if that is sampled.
pub fn parent_header() -> Option<HeaderValue> {
    let own = Context::map_current(|context| context.span().span_context().clone());
    own.is_sampled().then(|| format!("00-{}-{}-01", own.trace_id(), own.span_id()).try_into().ok())?
}
