//! Records the outcomes of an upstream's requests, for metrics and the status page.

use opentelemetry::KeyValue;
use reqwest::Response;

use super::{Error, Upstream, Upstreams, document::header};
use crate::{
    clock::Timestamp,
    oci::RegistryName,
    telemetry::{
        metrics::{METRICS, label},
        trace,
    },
};

#[derive(Clone, Default)]
pub struct Health {
    /// When the last request ended, and the cause if it failed.
    pub last: Option<(Timestamp, Option<String>)>,
    pub pulls_left: Option<u64>,
}

impl Upstream {
    pub(super) fn note(&self, answer: &Result<Response, Error>) {
        let (outcome, failure) = match answer.as_ref().map(|response| response.status().as_u16()) {
            Ok(429) => ("throttled", Some("it is throttling us".into())),
            Ok(status @ 500..) => ("error", Some(format!("it answered with status {status}"))),
            Ok(401 | 403) => ("refused", None),
            Ok(_) => ("ok", None),
            Err(error) => ("error", Some(error.to_string())),
        };
        failure.iter().for_each(trace::fail);
        // The label is the configured name or pattern. The actual name may have been chosen by a client.
        let upstream = KeyValue::new("upstream", self.config.name.to_string());
        let said = answer.iter().find_map(|response| {
            ["ratelimit-remaining", "x-ratelimit-remaining"]
                .into_iter()
                .find_map(|name| header(response.headers(), name))
        });
        let pulls_left = said.and_then(|said| said.split(';').next()?.trim().parse().ok());
        pulls_left.into_iter().for_each(|left| METRICS.rate_limit.record(left, std::slice::from_ref(&upstream)));
        METRICS.upstream_requests.add(1, &[upstream, label("outcome", outcome)]);
        let mut health = self.health.lock();
        *health = Health { last: Some((Timestamp::now(), failure)), pulls_left: pulls_left.or(health.pulls_left) };
    }
}

impl Upstreams {
    pub fn health(&self) -> Vec<(RegistryName, Health)> {
        let mut all =
            Vec::from_iter(self.made.read().iter().map(|(name, one)| (name.clone(), one.health.lock().clone())));
        all.sort_by_key(|(name, health)| (health.last.is_none(), name.to_string()));
        all
    }
}
