//! The pause of a whole queue after a 429.

use std::ops::RangeInclusive;

use fanfold_common::time::Millis;

/// A 429 costs no attempt, so `Retry-After: 0` would otherwise make a busy loop.
pub const SHORTEST_PAUSE_MS: Millis = 100;
const FORGET_AFTER_MS: Millis = 60_000;
pub const LONGEST_PAUSE_MS: Millis = 3_600_000;

#[derive(Default)]
pub struct Throttle {
    pub until: Millis,
    /// The last pause that was guessed, for want of a usable `Retry-After`.
    guess: Millis,
    /// The first 429 since the last answer.
    since: Option<Millis>,
    /// How many pauses there have been since the last answer.
    pauses: u32,
}

impl Throttle {
    pub fn until(until: Millis) -> Self {
        Self { until, ..Self::default() }
    }

    /// Takes a 429 that came at `at`, and returns the length of the pause.
    pub fn refused(&mut self, at: Millis, retry_after: Option<Millis>, guesses: RangeInclusive<Millis>) -> Millis {
        // A queue that has been idle since its last pause starts with a clean record.
        if at > self.until + FORGET_AFTER_MS {
            self.reset();
        }
        // The other calls that were in flight are refused too, and must not double the pause again.
        if at >= self.until || self.since.is_none() {
            self.pauses += 1;
            self.guess = (self.guess * 2).clamp(*guesses.start(), *guesses.end());
        }
        self.since.get_or_insert(at);
        let wait = retry_after.filter(|wait| *wait <= LONGEST_PAUSE_MS).unwrap_or(self.guess).max(SHORTEST_PAUSE_MS);
        self.until = self.until.max(at + wait);
        wait
    }

    /// Whether it has met only 429s for so long that one call at a time should try again.
    pub fn is_lasting(&self) -> bool {
        self.pauses >= 2
    }

    /// How long the queue has met nothing but 429s.
    pub fn lasted(&self, now: Millis) -> Millis {
        self.since.map_or(0, |since| now.saturating_sub(since))
    }

    /// After an answer. A pause that has begun still runs its course.
    pub fn reset(&mut self) {
        *self = Self::until(self.until);
    }
}
