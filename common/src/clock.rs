use std::time::{Duration, SystemTime};

use tokio::time::Instant;

/// Unix time in milliseconds.
pub type Millis = u64;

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

/// Saturates far enough below the maximum that times can be added without overflow.
pub fn millis(duration: Duration) -> Millis {
    duration.as_millis().min(1 << 50) as Millis
}
