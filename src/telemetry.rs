//! Logs, metrics and traces. Logs go to standard error; text from a registry or a client is logged quoted, never bare.

mod export;
pub mod metrics;
pub mod trace;

use std::{
    io::{self, IsTerminal},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tracing_subscriber::{EnvFilter, filter::ParseError};

pub use self::export::Export;

/// The log level for libraries. At more verbose levels they log URLs, signatures included.
const LIBRARIES: &str = "warn";

/// The target of audit lines, which are written at every log level.
pub const AUDIT: &str = "audit";

pub fn start_logs(level: tracing::Level, as_json: bool) -> Result<(), ParseError> {
    let logs = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_new(format!("{LIBRARIES},soci_proxy={level},{AUDIT}=info"))?)
        .with_target(false)
        .with_ansi(io::stderr().is_terminal())
        .with_writer(io::stderr)
        .log_internal_errors(false);
    if as_json {
        logs.json().flatten_event(true).init()
    } else {
        logs.init()
    }
    Ok(())
}

/// Limits a recurring fault, such as one that hits every chunk, to one log line a minute.
#[derive(Default)]
pub struct Throttle(Mutex<Option<Instant>>);

impl Throttle {
    pub fn allows(&self) -> bool {
        let mut last = self.0.lock();
        let allowed = last.is_none_or(|last| last.elapsed() > Duration::from_secs(60));
        if allowed {
            *last = Some(Instant::now());
        }
        allowed
    }
}
