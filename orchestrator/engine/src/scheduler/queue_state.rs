use std::sync::Arc;

use fanfold_common::action::QueueName;
use fanfold_common::ids::Fingerprint;
use fanfold_common::records::{Limits, Offer, QueuePause};
use fanfold_common::time::Millis;
use fanfold_common::waiting::Obstacle;

use super::pacer::Pacer;

/// A 429 costs no attempt, so `Retry-After: 0` would otherwise make a busy loop.
const SHORTEST_PAUSE_MS: Millis = 100;
const FIRST_PAUSE_MS: Millis = 1000;
const LONGEST_GUESSED_PAUSE_MS: Millis = 60_000;
const LONGEST_PAUSE_MS: Millis = 3_600_000;

/// What the whole fleet can take from one queue.
#[derive(Default)]
pub struct QueueState {
    pub(super) waiting: usize,
    pub(super) permits: usize,
    /// The sum of the live workers' slots.
    room: usize,
    pub limits: Limits,
    /// The model, or the handler's version.
    pub version: Option<Arc<str>>,
    /// Nothing is reused while this holds, since nobody knows which version would have run the item.
    pub has_mixed_versions: bool,
    /// Those of the live workers, which may each have a server of their own.
    pub fingerprints: Arc<[Fingerprint]>,
    requests: Pacer,
    tokens: Pacer,
    throttle: Option<Throttle>,
}

struct Throttle {
    until: Millis,
    /// The last pause that was guessed, for want of a usable `Retry-After`.
    guess: Millis,
    /// The first 429 since the last success.
    since: Option<Millis>,
}

impl QueueState {
    pub(super) fn withdraw_offers(&mut self) {
        (self.room, self.limits, self.version, self.has_mixed_versions, self.fingerprints) = Default::default();
    }

    pub(super) fn add(&mut self, offer: &Offer) {
        self.has_mixed_versions |= self.room > 0 && self.version != offer.version;
        self.version = offer.version.clone();
        if let Some(new) = offer.fingerprint.filter(|new| offer.slots > 0 && !self.fingerprints.contains(new)) {
            self.fingerprints = self.fingerprints.iter().copied().chain([new]).collect();
        }
        self.room += offer.slots as usize;
        self.limits = self.limits.strictest(offer.limits);
    }

    pub fn is_offered(&self) -> bool {
        self.room > 0
    }

    /// How many more could start now, if there were workers enough.
    pub(super) fn startable(&self, now: Millis) -> usize {
        let is_throttled = self.throttle.as_ref().is_some_and(|throttle| now < throttle.until);
        let unpaced =
            self.limits.concurrency.map_or(usize::MAX, |most| (most.get() as usize).saturating_sub(self.permits));
        // A paced queue needs room for its next item, and no more.
        if is_throttled || now < self.opens_at() {
            unpaced.min(usize::from(!is_throttled || self.permits == 0))
        } else {
            unpaced
        }
    }

    pub(super) fn is_in_use(&self) -> bool {
        self.room + self.waiting + self.permits > 0 || self.throttle.is_some() || self.limits != Limits::default()
    }

    pub(super) fn obstacle(&self, now: Millis) -> Option<Obstacle> {
        if self.room == 0 {
            return Some(Obstacle::NoWorker);
        }
        if self.throttle.as_ref().is_some_and(|throttle| now < throttle.until) {
            return Some(Obstacle::Throttled);
        }
        let Limits { concurrency, rpm, tpm, .. } = self.limits;
        (concurrency.filter(|most| self.permits >= most.get() as usize).map(Obstacle::QueueConcurrency))
            .or(tpm.filter(|_| now < self.tokens.opens_at()).map(Obstacle::Tpm))
            .or(rpm.filter(|_| now < self.requests.opens_at()).map(Obstacle::Rpm))
            .or((self.permits >= self.room).then_some(Obstacle::WorkersFull))
    }

    pub(super) fn opens_at(&self) -> Millis {
        let paced = self.requests.opens_at().max(self.tokens.opens_at());
        self.throttle.as_ref().map_or(paced, |throttle| throttle.until.max(paced))
    }

    pub(super) fn acquire(&mut self, tokens: u64, now: Millis) {
        self.permits += 1;
        self.limits.rpm.into_iter().for_each(|rpm| self.requests.take(1, rpm.into(), now));
        self.limits.tpm.into_iter().for_each(|tpm| self.tokens.take(tokens, tpm, now));
    }

    /// Replaces the tokens that were reserved for a call with those that it used.
    pub fn reconcile(&mut self, reserved: u64, used: u64, now: Millis) {
        match self.limits.tpm {
            Some(tpm) if used > reserved => self.tokens.take((used - reserved).min(tpm.get()), tpm, now),
            Some(tpm) => self.tokens.give_back(reserved - used, tpm, now),
            None => {}
        }
    }

    /// Absent if it would be over before another leader could take over.
    pub(super) fn lasting_pause(&self, queue: &QueueName, now: Millis) -> Option<QueuePause> {
        (self.opens_at() > now + SHORTEST_PAUSE_MS).then(|| QueuePause {
            queue: queue.clone(),
            throttled_until: self.throttle.as_ref().map_or(0, |throttle| throttle.until),
            requests_until: self.requests.opens_at(),
            tokens_until: self.tokens.opens_at(),
        })
    }

    pub fn inherit_pause(&mut self, pause: &QueuePause) {
        self.throttle = Some(Throttle { until: pause.throttled_until, guess: 0, since: None });
        self.requests = Pacer::opening_at(pause.requests_until);
        self.tokens = Pacer::opening_at(pause.tokens_until);
    }

    pub(super) fn release(&mut self) {
        self.permits -= 1;
    }

    /// Pauses the queue after a 429 that came at `at`.
    pub fn throttle(&mut self, at: Millis, retry_after: Option<Millis>) {
        let throttle = self.throttle.get_or_insert(Throttle { until: 0, guess: 0, since: None });
        // A queue that has been idle since its last pause starts with a clean record.
        if at > throttle.until + LONGEST_GUESSED_PAUSE_MS {
            throttle.guess = 0;
            throttle.since = None;
        }
        throttle.since.get_or_insert(at);
        let wait = retry_after.filter(|wait| *wait <= LONGEST_PAUSE_MS).unwrap_or_else(|| {
            // The other calls that were in flight are refused too, and must not double it again.
            if at >= throttle.until || throttle.guess == 0 {
                throttle.guess = (throttle.guess * 2).clamp(FIRST_PAUSE_MS, LONGEST_GUESSED_PAUSE_MS);
            }
            throttle.guess
        });
        throttle.until = throttle.until.max(at + wait.max(SHORTEST_PAUSE_MS));
    }

    /// How long the queue has met nothing but 429s.
    pub fn throttled_for(&self, now: Millis) -> Millis {
        self.throttle.as_ref().and_then(|throttle| throttle.since).map_or(0, |since| now.saturating_sub(since))
    }

    /// After a success, or a `resume`. A pause that has begun still runs its course.
    pub fn reset_throttle(&mut self, now: Millis) {
        self.throttle.take_if(|throttle| throttle.until <= now);
        if let Some(throttle) = &mut self.throttle {
            throttle.guess = 0;
            throttle.since = None;
        }
    }
}
