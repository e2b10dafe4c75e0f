use std::num::NonZeroU32;

use fanfold_common::clock::Millis;
use fanfold_common::store::Offer;

use super::Obstacle;

const NANOS_PER_MILLI: u128 = 1_000_000;
/// A timer fires a little late. This much of the lost time is made up, so that the rate is reached without bursts.
const CATCH_UP_MS: Millis = 5;
const FIRST_HOLD_MS: Millis = 1000;
const LONGEST_GUESSED_HOLD_MS: Millis = 60_000;
const LONGEST_HOLD_MS: Millis = 3_600_000;

/// What the whole fleet can take from one queue.
#[derive(Default)]
pub struct Supply {
    pub(super) waiting: usize,
    held: usize,
    /// The sum of the live workers' slots.
    room: usize,
    /// Where workers' configurations differ, the strictest.
    concurrency: Option<NonZeroU32>,
    rpm: Option<NonZeroU32>,
    next_start_ns: u128,
    throttle: Option<Throttle>,
}

struct Throttle {
    until: Millis,
    /// The last hold that was guessed, for want of a usable `Retry-After`.
    guess: Millis,
    /// The first 429 since the last success.
    since: Option<Millis>,
}

impl Supply {
    pub(super) fn withdraw_offers(&mut self) {
        (self.room, self.concurrency, self.rpm) = (0, None, None);
    }

    pub(super) fn add(&mut self, offer: &Offer) {
        self.room += offer.slots as usize;
        self.concurrency = self.concurrency.into_iter().chain(offer.concurrency).min();
        self.rpm = self.rpm.into_iter().chain(offer.rpm).min();
    }

    pub(super) fn is_in_use(&self) -> bool {
        self.room + self.waiting + self.held > 0 || self.throttle.is_some()
    }

    pub(super) fn obstacle(&self, now: Millis) -> Option<Obstacle> {
        if self.room == 0 {
            return Some(Obstacle::NoWorker);
        }
        if self.throttle.as_ref().is_some_and(|throttle| now < throttle.until) {
            return Some(Obstacle::Throttled);
        }
        (self.concurrency.filter(|most| self.held >= most.get() as usize).map(Obstacle::QueueConcurrency))
            .or(self.rpm.filter(|_| u128::from(now) * NANOS_PER_MILLI < self.next_start_ns).map(Obstacle::Rpm))
            .or((self.held >= self.room).then_some(Obstacle::WorkersFull))
    }

    pub(super) fn opens_at(&self) -> Millis {
        let paced = self.next_start_ns.div_ceil(NANOS_PER_MILLI) as Millis;
        self.throttle.as_ref().map_or(paced, |throttle| throttle.until.max(paced))
    }

    pub(super) fn hold(&mut self, now: Millis) {
        self.held += 1;
        if let Some(rpm) = self.rpm {
            let earliest = u128::from(now.saturating_sub(CATCH_UP_MS)) * NANOS_PER_MILLI;
            self.next_start_ns =
                self.next_start_ns.max(earliest) + (60_000 * NANOS_PER_MILLI).div_ceil(rpm.get().into());
        }
    }

    pub(super) fn release(&mut self) {
        self.held -= 1;
    }

    /// Holds the queue back after a 429 that came at `at`.
    pub fn throttle(&mut self, at: Millis, retry_after: Option<Millis>) {
        let throttle = self.throttle.get_or_insert(Throttle { until: 0, guess: 0, since: None });
        // A queue that has been idle since its last hold starts with a clean record.
        if at > throttle.until + LONGEST_GUESSED_HOLD_MS {
            (throttle.guess, throttle.since) = (0, None);
        }
        throttle.since.get_or_insert(at);
        let wait = retry_after.filter(|wait| *wait <= LONGEST_HOLD_MS).unwrap_or_else(|| {
            // The other calls that were in flight are refused too, and must not double it again.
            if at >= throttle.until || throttle.guess == 0 {
                throttle.guess = (throttle.guess * 2).clamp(FIRST_HOLD_MS, LONGEST_GUESSED_HOLD_MS);
            }
            throttle.guess
        });
        throttle.until = throttle.until.max(at + wait);
    }

    /// How long the queue has met nothing but 429s.
    pub fn throttled_for(&self, now: Millis) -> Millis {
        self.throttle.as_ref().and_then(|throttle| throttle.since).map_or(0, |since| now.saturating_sub(since))
    }

    /// After a success, or a `resume`. A hold that has begun still runs its course.
    pub fn forgive(&mut self, now: Millis) {
        self.throttle.take_if(|throttle| throttle.until <= now);
        if let Some(throttle) = &mut self.throttle {
            (throttle.guess, throttle.since) = (0, None);
        }
    }
}
