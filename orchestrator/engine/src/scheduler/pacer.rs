use fanfold_common::time::Millis;

type Nanos = u128;

const MILLI: Nanos = 1_000_000;
/// A timer fires a little late. This much of the lost time is made up, so that the rate is reached without bursts.
pub const CATCH_UP_MS: Millis = 5;
/// What is given back is saved up to this much, and so bounds a burst.
const MOST_SAVED: Nanos = 1000 * MILLI;

/// Spreads a limit for each minute evenly: whatever is taken must be waited out before more is.
#[derive(Default)]
pub struct Pacer {
    next: Nanos,
    saved: Nanos,
}

fn time_for(amount: u64, per_minute: f64) -> Nanos {
    (amount as f64 * 60_000.0 * MILLI as f64 / per_minute).ceil() as Nanos
}

impl Pacer {
    pub fn opening_at(at: Millis) -> Self {
        Self { next: Nanos::from(at) * MILLI, saved: 0 }
    }

    pub fn opens_at(&self) -> Millis {
        self.next.div_ceil(MILLI) as Millis
    }

    /// Up to `burst_ms` of the time for which it has stood idle is made up.
    pub fn take(&mut self, amount: u64, per_minute: f64, burst_ms: Millis, now: Millis) {
        let time = time_for(amount, per_minute);
        let from_savings = time.min(self.saved);
        self.saved -= from_savings;
        self.next = self.next.max(Nanos::from(now.saturating_sub(burst_ms)) * MILLI) + time - from_savings;
    }

    /// Time that has been waited out already is saved, or a generous `max_tokens` would waste most of the limit.
    pub fn give_back(&mut self, amount: u64, per_minute: f64, now: Millis) {
        let time = time_for(amount, per_minute);
        let not_yet_waited = self.next.saturating_sub(Nanos::from(now) * MILLI).min(time);
        self.next -= not_yet_waited;
        self.saved = (self.saved + time - not_yet_waited).min(MOST_SAVED.max(time));
    }
}
