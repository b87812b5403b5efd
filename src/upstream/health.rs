//! Records the outcomes of an upstream's requests, for metrics and the status page.
//!
//! Each kind of request has its own state, because an upstream may answer one kind and fail another. Docker Hub, for
//! example, throttles requests for manifests while it still resolves tags.

use std::{collections::BTreeMap, time::Duration};

use opentelemetry::KeyValue;
use reqwest::{Method, Request, Response, header::RANGE};
use serde::{Deserialize, Serialize};

use super::{Error, Upstream, Upstreams, document::header};
use crate::{
    base::clock::Timestamp,
    telemetry::{
        metrics::{METRICS, label},
        trace,
    },
};

/// A cut download is taken up again and then succeeds, so it is shown for this long whatever follows.
const CUT_SHOWN_FOR: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum RequestKind {
    Login,
    Manifests,
    Tags,
    Layers,
    Bodies,
    Other,
}

impl RequestKind {
    pub fn of(request: &Request) -> Self {
        match request.url().path().rsplit('/').nth(1) {
            Some("manifests") if request.method() == Method::HEAD => Self::Tags,
            Some("manifests") => Self::Manifests,
            folder if folder == Some("blobs") || request.headers().contains_key(RANGE) => Self::Layers,
            _ => Self::Other,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Manifests => "requests for manifests",
            Self::Tags => "checks of tags",
            Self::Layers => "requests for layers",
            Self::Login | Self::Bodies | Self::Other => "requests for tokens and lists",
        }
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum UpstreamState {
    NotAsked,
    Answering,
    Throttled,
    Refused,
    Failing,
}

impl UpstreamState {
    pub fn name(self) -> &'static str {
        match self {
            Self::NotAsked => "Not asked yet",
            Self::Answering => "Answering",
            Self::Throttled => "Throttled",
            Self::Refused => "Refused",
            Self::Failing => "Failing",
        }
    }
}

#[derive(Default)]
pub(super) struct UpstreamHealth {
    asked_at: Option<Timestamp>,
    troubles: BTreeMap<RequestKind, (Timestamp, UpstreamState, String)>,
    pulls_left: Option<u64>,
}

/// How an upstream has lately treated this replica.
#[derive(Serialize, Deserialize)]
pub struct UpstreamReport {
    pub name: String,
    pub state: UpstreamState,
    pub cause: Option<String>,
    /// The seconds since the request that showed this state.
    pub seen_seconds_ago: Option<u64>,
    pub pulls_left: Option<u64>,
}

impl Upstream {
    pub(super) fn note(&self, kind: RequestKind, answer: &Result<Response, Error>) {
        let (what, status) = (kind.name(), answer.as_ref().map(|response| response.status().as_u16()));
        let (outcome, trouble) = match status {
            Ok(429) => ("throttled", Some((UpstreamState::Throttled, format!("it answers {what} with status 429")))),
            // Some registries give this status for the referrers API, which they lack.
            Ok(501) => ("error", None),
            Ok(status @ 500..) => {
                ("error", Some((UpstreamState::Failing, format!("it answers {what} with status {status}"))))
            }
            Ok(401 | 403) => ("refused", None),
            Ok(_) => ("ok", None),
            Err(error) => ("error", Some((UpstreamState::Failing, format!("{what} fail, because {error}")))),
        };
        trouble.iter().for_each(|(_, cause)| trace::fail(cause));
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
        let (mut health, now) = (self.health.lock(), Timestamp::now());
        (health.asked_at, health.pulls_left) = (Some(now), pulls_left.or(health.pulls_left));
        match trouble {
            Some((state, cause)) => drop(health.troubles.insert(kind, (now, state, cause))),
            // A challenge or a redirect does not show how the request will end.
            None if matches!(status, Ok(200..300 | 404)) => {
                health
                    .troubles
                    .retain(|&own, _| own != kind && (own != RequestKind::Other || kind != RequestKind::Manifests));
            }
            None => {}
        }
    }

    /// Notes whether a request with the proxy's own credentials was refused, and why.
    pub(super) fn note_login(&self, refusal: Option<String>) {
        let troubles = &mut self.health.lock().troubles;
        match refusal {
            Some(cause) => troubles.insert(RequestKind::Login, (Timestamp::now(), UpstreamState::Refused, cause)),
            None => troubles.remove(&RequestKind::Login),
        };
    }

    pub(super) fn note_cut(&self, error: &Error) {
        let cause = format!("its answers are cut short, because {error}");
        self.health.lock().troubles.insert(RequestKind::Bodies, (Timestamp::now(), UpstreamState::Failing, cause));
    }

    fn report(&self) -> UpstreamReport {
        let (health, name) = (self.health.lock(), self.name.to_string());
        let mut troubles =
            health.troubles.iter().filter(|(kind, own)| **kind != RequestKind::Bodies || own.0.age() < CUT_SHOWN_FOR);
        let (at, state, cause) = match (troubles.next(), health.asked_at) {
            (Some((_, (at, state, cause))), _) => (Some(*at), *state, Some(cause.clone())),
            (None, at) => (at, if at.is_some() { UpstreamState::Answering } else { UpstreamState::NotAsked }, None),
        };
        let seen_seconds_ago = at.map(|at| at.age().as_secs());
        UpstreamReport { name, state, cause, seen_seconds_ago, pulls_left: health.pulls_left }
    }
}

impl Upstreams {
    /// Reports on every upstream. Those in trouble come first, and those that have not been asked come last.
    pub fn health(&self) -> Vec<UpstreamReport> {
        let mut all = Vec::from_iter(self.made.read().values().map(|upstream| upstream.report()));
        all.sort_by_key(|own| (own.cause.is_none(), own.state == UpstreamState::NotAsked, own.name.clone()));
        all
    }
}
