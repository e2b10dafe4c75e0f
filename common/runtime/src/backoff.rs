//! Paces the attempts to reach a server, and logs an outage once rather than at every attempt.

use std::fmt::Display;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder, Retryable};

/// The jitter adds up to as much again.
const WAITS: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(10))
    .with_max_delay(Duration::from_millis(500))
    .with_jitter()
    .without_max_times();

/// Repeats a request that is safe to repeat, for as long as `may_pass` says that its error may go away.
pub async fn retry<T, E: Display, F: Future<Output = Result<T, E>>>(
    request: impl FnMut() -> F,
    may_pass: impl FnMut(&E) -> bool,
) -> Result<T, E> {
    let mut logged = String::new();
    request.retry(WAITS).when(may_pass).notify(|error, _| log_if_new(error.to_string(), &mut logged)).await
}

pub async fn until_answered<T, E: Display, F: Future<Output = Result<T, E>>>(request: impl FnMut() -> F) -> T {
    retry(request, |_| true).await.unwrap_or_else(|_| unreachable!("every error is retried"))
}

/// For a loop that holds a connection, and so is more than one request.
#[derive(Default)]
pub struct Backoff {
    waits: Option<ExponentialBackoff>,
    logged: String,
}

impl Backoff {
    pub async fn after(&mut self, error: impl Display) {
        log_if_new(error.to_string(), &mut self.logged);
        let wait = self.waits.get_or_insert_with(|| WAITS.build()).next();
        tokio::time::sleep(wait.unwrap_or_default()).await;
    }

    pub fn reset(&mut self) {
        *self = Self::default();
    }
}

fn log_if_new(error: String, logged: &mut String) {
    if error != *logged {
        tracing::warn!("{error}; trying again");
        *logged = error;
    }
}
