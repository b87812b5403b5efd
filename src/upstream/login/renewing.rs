//! Caches a credential that expires. It is renewed in the background at half its lifetime, while requests go on using
//! it.

use std::{sync::Arc, time::Duration};

use futures_util::future::{BoxFuture, FutureExt};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    base::flight::{Flight, Flights},
    upstream::{Credential, Error, document::in_time},
};

/// A shorter lifetime is raised to this. An expiry in the past, from a wrong clock or an AWS emulator, would otherwise
/// cause a loop of renewals.
const SHORTEST_LIFE: Duration = Duration::from_secs(600);
/// The shortest time between renewals that refusals trigger. A refusal may concern the repository and not the
/// credential, and then every request gets one.
const BETWEEN_FORCED_RENEWALS: Duration = Duration::from_secs(30);
const AFTER_A_FAILURE: Duration = Duration::from_secs(5);

/// The credential, if the issuer has one for us, and how long it lasts.
pub type Issue = Result<(Option<Credential>, Duration), Error>;
type Current = Result<Option<Credential>, Error>;

pub struct Renewing {
    issue: Box<dyn Fn() -> BoxFuture<'static, Issue> + Send + Sync>,
    state: Mutex<RenewalState>,
    renewals: Flights<(), Current>,
}

struct RenewalState {
    current: Current,
    renew_at: Instant,
    expires_at: Instant,
    forced_at: Option<Instant>,
}

impl Renewing {
    pub fn new<F: Future<Output = Issue> + Send + 'static>(issue: impl Fn() -> F + Send + Sync + 'static) -> Arc<Self> {
        let state =
            RenewalState { current: Ok(None), renew_at: Instant::now(), expires_at: Instant::now(), forced_at: None };
        Arc::new(Self {
            issue: Box::new(move || issue().boxed()),
            state: Mutex::new(state),
            renewals: Flights::default(),
        })
    }

    pub async fn current(self: &Arc<Self>) -> Current {
        let renewal = {
            let (state, now) = (self.state.lock(), Instant::now());
            let renewal = (now >= state.renew_at).then(|| self.renew());
            match renewal {
                Some(renewal) if now >= state.expires_at => renewal,
                _ => return state.current.clone(),
            }
        };
        renewal.await
    }

    /// Reports that `credential` was refused. If a renewal is due or may be forced, this waits for it.
    pub async fn refused(self: &Arc<Self>, credential: Option<&Credential>) {
        let renewal = {
            let mut state = self.state.lock();
            if !state.current.as_ref().is_ok_and(|current| current.as_ref() == credential) {
                return;
            }
            if state.forced_at.is_none_or(|at| at.elapsed() >= BETWEEN_FORCED_RENEWALS) {
                (state.forced_at, state.renew_at) = (Some(Instant::now()), Instant::now());
            }
            if Instant::now() < state.renew_at {
                return;
            }
            self.renew()
        };
        let _ = renewal.await;
    }

    fn renew(self: &Arc<Self>) -> Flight<Current> {
        let this = self.clone();
        self.renewals.join((), async move {
            let issued = in_time((this.issue)()).await;
            let (mut state, now) = (this.state.lock(), Instant::now());
            match issued {
                Ok((credential, life)) => {
                    let life = life.max(SHORTEST_LIFE);
                    (state.current, state.renew_at, state.expires_at) = (Ok(credential), now + life / 2, now + life);
                }
                Err(error) => {
                    state.renew_at = now + AFTER_A_FAILURE;
                    if now >= state.expires_at {
                        state.current = Err(error);
                    }
                }
            }
            state.current.clone()
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    use futures_util::future::join_all;
    use tokio::time::sleep;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    /// Makes an issuer whose nth password is `n` and takes a second to issue. Calls after the first `good` ones fail.
    fn issuer(life: Duration, good: u32) -> (Arc<Renewing>, Arc<AtomicU32>) {
        let calls = Arc::new(AtomicU32::new(0));
        let counted = calls.clone();
        let issue = move || {
            let nth = counted.fetch_add(1, Relaxed) + 1;
            let issued = (nth <= good).then(|| (Some(Credential::new("AWS", &nth.to_string())), life));
            sleep(Duration::from_secs(1)).map(|()| issued.ok_or(Error::NoLogin(String::new())))
        };
        (Renewing::new(issue), calls)
    }

    async fn password(issuer: &Arc<Renewing>) -> String {
        issuer.current().await.ok().flatten().map_or("none".into(), |credential| credential.secret().into())
    }

    #[tokio::test(start_paused = true)]
    async fn it_is_renewed_at_half_its_life_and_kept_while_renewals_fail() {
        let (issuer, _) = issuer(12 * HOUR, 2);
        for (wait, expected) in [(0, "1"), (5, "1"), (2, "1"), (1, "2"), (6, "2"), (1, "2"), (5, "none")] {
            sleep(wait * HOUR).await;
            assert_eq!(password(&issuer).await, expected);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn neither_refusals_nor_an_expiry_in_the_past_cause_a_loop() {
        let (issuer, calls) = issuer(Duration::ZERO, u32::MAX);
        let first = issuer.current().await.unwrap();
        let crowd = join_all((0..20).map(async |_| (issuer.refused(first.as_ref()).await, password(&issuer).await).1));
        assert!(crowd.await.iter().all(|password| password == "2"));
        for _ in 0..20 {
            issuer.refused(issuer.current().await.unwrap().as_ref()).await;
            sleep(Duration::from_secs(1)).await;
        }
        assert_eq!(calls.load(Relaxed), 2);
    }
}
