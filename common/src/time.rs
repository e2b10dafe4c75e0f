use std::time::Duration;

/// Unix time in milliseconds.
pub type Millis = u64;

/// Saturates far enough below the maximum that times can be added without overflow.
pub fn millis(duration: Duration) -> Millis {
    duration.as_millis().min(1 << 50) as Millis
}
