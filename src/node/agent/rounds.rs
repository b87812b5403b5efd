//! Paces work that is tried again and again, and logs each new cause of its failure once.

use std::time::Duration;

use tokio::time::sleep;
use tracing::warn;

use crate::node::Error;

pub struct Rounds {
    /// What a round does, worded to follow "the agent cannot" in a log line.
    name: &'static str,
    retry: Duration,
    complaint: Option<String>,
}

impl Rounds {
    pub fn new(name: &'static str, retry: Duration) -> Self {
        Self { name, retry, complaint: None }
    }

    /// Returns whether the round has succeeded. If it has not, this returns when the next one is due.
    pub async fn is_done(&mut self, outcome: Result<(), Error>) -> bool {
        let cause = outcome.err().map(|error| error.to_string());
        if let Some(cause) = &cause {
            if self.complaint.as_ref() != Some(cause) {
                warn!("the agent cannot {}, and will try again: {cause}", self.name);
            }
            sleep(self.retry).await;
        }
        self.complaint = cause;
        self.complaint.is_none()
    }
}
