//! Starts background tasks, and decides what happens when one panics. Clippy forbids `tokio::spawn` elsewhere.
//!
//! A task that runs for the life of the process belongs to the [`Supervisor`]. A short job, such as a fill or an
//! upload, belongs to the slot, flight or claim that records it as under way. Such a job releases that record when it
//! is dropped, so the next request that needs the job starts it again.

use std::{
    panic::{AssertUnwindSafe, resume_unwind},
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures_util::FutureExt;
use opentelemetry::{
    Context,
    context::{FutureExt as _, WithContext},
    trace::TraceContextExt,
};
use tokio::{
    sync::oneshot,
    task::{JoinHandle, JoinSet},
    time::sleep,
};
use tracing::error;

/// This pause keeps a task that always panics from filling the log.
const RESTART_AFTER: Duration = Duration::from_secs(1);
const NICENESS: i32 = 10;

/// Runs `work`, and gives `None` if it panics. The panic hook has already printed the place and the message.
fn logging_panics<F: Future>(task: &'static str, work: F) -> impl Future<Output = Option<F::Output>> {
    let log = move |_| error!(task, "a background task panicked");
    AssertUnwindSafe(work).catch_unwind().map(move |outcome| outcome.map_err(log).ok())
}

/// Starts a short job that goes on when its caller leaves. Like the call of [`unblock`], it is boxed so that tokio's
/// task is not compiled again for each caller.
#[expect(clippy::disallowed_methods, reason = "this is the one place that may call it")]
pub fn start_job<F>(job: &'static str, work: F) -> JoinHandle<Option<F::Output>>
where
    F: Future<Output: Send> + Send + 'static,
{
    tokio::spawn(logging_panics(job, work.boxed()))
}

/// Makes the current span the parent of the spans in `work`, without keeping it open. This is for spawned work.
pub fn in_this_trace<F>(work: F) -> WithContext<F> {
    let parent = Context::map_current(|current| current.span().span_context().clone());
    work.with_context(Context::new().with_remote_span_context(parent))
}

/// Runs a call that blocks on another thread. If the call panics, so does the caller.
pub async fn unblock<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> T {
    let call: Box<dyn FnOnce() -> T + Send> = Box::new(call);
    match tokio::task::spawn_blocking(call).await.map_err(|error| error.try_into_panic()) {
        Ok(value) => value,
        Err(Ok(panic)) => resume_unwind(panic),
        // The runtime is shutting down, and will drop this task too.
        Err(Err(_)) => std::future::pending().await,
    }
}

/// Runs `work` on a thread of its own at a lower priority, so that serving comes first when the CPU is busy. A thread of
/// the blocking pool could not get its priority back. The result is `None` if the thread cannot start, or panics.
pub fn in_background<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> impl Future<Output = Option<T>> {
    let (report, outcome) = oneshot::channel();
    let _ = std::thread::Builder::new().name("indexer".into()).spawn(move || {
        // On Linux this applies to the calling thread alone, and to those that it starts.
        let _ = rustix::process::nice(NICENESS);
        let _ = report.send(work());
    });
    outcome.map(Result::ok)
}

/// Completes when a supervised task has ended. Dropping it leaves the task running.
pub type Ended = oneshot::Receiver<()>;

/// Owns the long-running tasks. Dropping it ends them.
#[derive(Default)]
pub struct Supervisor {
    tasks: JoinSet<()>,
    health: TaskHealth,
}

/// Tells the health checks whether an essential task has panicked.
#[derive(Clone, Default)]
pub struct TaskHealth(Arc<OnceLock<&'static str>>);

impl TaskHealth {
    pub fn failed_task(&self) -> Option<&'static str> {
        self.0.get().copied()
    }
}

impl Supervisor {
    pub fn health(&self) -> TaskHealth {
        self.health.clone()
    }

    /// Runs `work` on `service` until it returns, and starts it again each time that it panics.
    pub fn restarting<S, F>(&mut self, task: &'static str, service: S, work: impl Fn(S) -> F + Send + 'static) -> Ended
    where
        S: Clone + Send + 'static,
        F: Future<Output = ()> + Send,
    {
        self.spawn(async move {
            while logging_panics(task, work(service.clone())).await.is_none() {
                sleep(RESTART_AFTER).await;
            }
        })
    }

    /// Runs a task that cannot be started again, such as a listener. If it panics, the health checks fail.
    pub fn essential(&mut self, task: &'static str, work: impl Future<Output = ()> + Send + 'static) -> Ended {
        let health = self.health();
        self.spawn(async move {
            if logging_panics(task, work).await.is_none() {
                health.0.get_or_init(|| task);
            }
        })
    }

    fn spawn(&mut self, work: impl Future<Output = ()> + Send + 'static) -> Ended {
        let (ended, has_ended) = oneshot::channel();
        self.tasks.spawn(work.map(|()| _ = ended.send(())).boxed());
        has_ended
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_task_is_started_again_until_it_returns() {
        let (mut supervisor, starts) = (Supervisor::default(), Arc::new(AtomicU32::new(0)));
        supervisor.restarting("flaky", starts.clone(), async |starts| assert!(starts.fetch_add(1, Relaxed) >= 2));
        sleep(10 * RESTART_AFTER).await;
        assert_eq!((starts.load(Relaxed), supervisor.health().failed_task()), (3, None));
    }

    #[tokio::test]
    async fn only_a_panic_of_an_essential_task_fails_the_health_checks() {
        let mut supervisor = Supervisor::default();
        supervisor.essential("drained", async {}).await.unwrap();
        assert_eq!(start_job("job", async { panic!("on purpose") }).await.unwrap(), None::<()>);
        assert_eq!(supervisor.health().failed_task(), None);
        supervisor.essential("listener", unblock(|| panic!("on purpose"))).await.unwrap();
        assert_eq!(supervisor.health().failed_task(), Some("listener"));
    }
}
