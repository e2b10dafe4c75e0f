//! How a step's items are timed, retried and limited.

use std::sync::Arc;
use std::time::Duration;

/// What applies to a step's items, including what it takes from the steps around it.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub timeout: Option<Duration>,
    pub deadline: Option<Duration>,
    pub retry: Option<Retry>,
    /// Whether kept runs may answer, if the workflow says.
    pub cache: Option<bool>,
    pub dedupes: bool,
    /// Positions in the program's `gates`.
    pub gates: Arc<[u32]>,
    /// Whether a failure here ends in a `fallback`, and so counts as a success that `resume` keeps.
    pub falls_back: bool,
    /// Whether its row may succeed in spite of a failure here, by a `fallback` or by `on_error: continue`.
    pub hides_failure: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Retry {
    pub attempts: u32,
    pub backoff: Duration,
    pub max_backoff: Duration,
    /// Whether an answer that is cut off is asked for with more room, as it is unless the step sets `max_tokens`.
    pub may_add_room: bool,
}

impl Retry {
    pub fn times(attempts: u32) -> Self {
        Self { attempts, backoff: Duration::from_secs(1), max_backoff: Duration::from_secs(60), may_add_room: false }
    }

    /// The most to wait after attempt `number` has failed.
    pub fn longest_wait(&self, number: u32) -> Duration {
        self.backoff.saturating_mul(2_u32.saturating_pow(number - 1)).min(self.max_backoff)
    }
}
