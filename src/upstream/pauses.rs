//! Honours `Retry-After` for all requests under the same rate limit, and not only for the one that received it.

use std::{
    collections::HashMap,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use reqwest::{Method, Request, Response, StatusCode, header::RETRY_AFTER};
use tokio::time::{Instant, sleep};
use url::Origin;

use super::{Credential, Error, document::header};
use crate::oci::Repository;

/// A request waits for a pause of up to this length. During a longer one it fails at once, so that a stale tag can be
/// served.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
/// Longer pauses are cut to this. Docker Hub asks for hours, but its sliding window allows requests sooner.
const LONGEST_PAUSE: Duration = Duration::from_secs(600);

/// The requests that fall under one rate limit: the same origin, credential and kind. Manifest GETs are a kind of their
/// own, because Docker Hub limits only those.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Lane(Origin, Option<blake3::Hash>, bool);

impl Lane {
    pub fn of(request: &Request, credential: Option<&Credential>) -> Self {
        let is_pull = request.method() == Method::GET && request.url().path().rsplit('/').nth(1) == Some("manifests");
        Self(request.url().origin(), credential.map(Credential::id), is_pull)
    }
}

/// A 429 pauses a whole lane. A 503 is no rate limit, and pauses only the repository that got it.
#[derive(Default)]
pub struct Pauses(Mutex<HashMap<(Lane, Option<Repository>), Instant>>);

impl Pauses {
    pub async fn wait(&self, lane: &Lane, repository: &Repository) -> Result<(), Error> {
        let until = [None, Some(repository.clone())].map(|scope| self.0.lock().get(&(lane.clone(), scope)).copied());
        let until = until.into_iter().flatten().max();
        match until.and_then(|until| until.checked_duration_since(Instant::now())) {
            Some(left) if left > LONGEST_WAIT => {
                return Err(Error::Unavailable(format!("it asked us to wait {} s more", left.as_secs())));
            }
            Some(left) => sleep(left).await,
            None => {}
        }
        Ok(())
    }

    pub fn note(&self, lane: Lane, repository: &Repository, response: &Response) {
        let scope = match response.status() {
            StatusCode::TOO_MANY_REQUESTS => None,
            StatusCode::SERVICE_UNAVAILABLE => Some(repository.clone()),
            _ => return,
        };
        let Some(text) = header(response.headers(), RETRY_AFTER) else { return };
        let until_date = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
        if let Some(pause) = text.parse().ok().map(Duration::from_secs).or_else(until_date) {
            let (mut pauses, now) = (self.0.lock(), Instant::now());
            pauses.retain(|_, until| *until > now);
            pauses.insert((lane, scope), now + pause.min(LONGEST_PAUSE));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_rate_limit_pauses_other_repositories() {
        let lane = Lane::of(&Request::new(Method::HEAD, "https://origin.test/v2/".parse().unwrap()), None);
        let [failing, other]: [Repository; 2] = ["failing", "other"].map(|name| name.parse().unwrap());
        for (status, pauses_others) in [(429, true), (503, false)] {
            let answer = axum::http::Response::builder().status(status).header(RETRY_AFTER, 60).body("").unwrap();
            let pauses = Pauses::default();
            pauses.note(lane.clone(), &failing, &answer.into());
            assert!(pauses.wait(&lane, &failing).await.is_err());
            assert_eq!(pauses.wait(&lane, &other).await.is_err(), pauses_others);
        }
    }
}
