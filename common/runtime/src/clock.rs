use std::time::{Duration, SystemTime};

use fanfold_common::time::{Millis, millis};
use tokio::time::Instant;

/// Unix time that never steps back, and that follows Tokio's clock when a test pauses it.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    origin: Instant,
    unix_at_origin: Duration,
}

impl Clock {
    pub fn system() -> Self {
        Self::starting_at(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
    }

    pub fn starting_at(unix_at_origin: Duration) -> Self {
        Self { origin: Instant::now(), unix_at_origin }
    }

    pub fn now(&self) -> Millis {
        millis(self.unix_at_origin + self.origin.elapsed())
    }
}
