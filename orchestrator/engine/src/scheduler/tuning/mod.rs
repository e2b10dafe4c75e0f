//! Finds how fast a queue may go. Three things bound it: the limits that its provider states (`stated`), the rate or
//! the concurrency at which it answers 429 (`congestion`), and the concurrency beyond which calls only wait (`search`).

mod congestion;
mod search;
#[cfg(test)]
mod simulation;
mod stated;

use fanfold_common::found_limit::FoundLimit;
use fanfold_common::limits::DEFAULT_QUEUE_CONCURRENCY;
use fanfold_common::money::Usage;
use fanfold_common::signals::Signals;
use fanfold_common::time::Millis;
use fanfold_common::waiting::Obstacle;

use self::congestion::Congestion;
use self::search::Search;
use self::stated::Stated;
use super::pacer::{CATCH_UP_MS, Pacer};
use super::queue_state::Call;

/// How much each answer moves the mean latency, once there have been many.
const LATENCY_WEIGHT: f64 = 1.0 / 64.0;
/// New room is filled at this multiple of the rate that it can sustain, so that a rate limit is met by a few calls
/// and not by a burst.
const RAMP_GAIN: f64 = 2.0;

/// Some providers refuse a few calls at any rate. Up to this share of them is no reason to slow down.
const STRAY_SHARE: f64 = 0.015;
const MOST_STRAY_REFUSALS: f64 = 8.0;
/// With fewer calls in flight, a pause costs little.
const FEWEST_CALLS_BESIDE_A_STRAY: usize = 16;
/// With no item waiting, 429s would show only how much was asked for, so what they showed is soon forgotten.
const FORGET_AFTER_IDLE_MS: Millis = 10_000;

#[derive(Default)]
pub struct Tuner {
    search: Search,
    stated: Stated,
    congestion: Option<Congestion>,
    pace: Pacer,
    answers: u64,
    /// Each 429 that is taken for a stray one adds 1, and each answer takes off `STRAY_SHARE`.
    stray_refusals: f64,
    last_refused: Option<u64>,
    last_wanted_ms: Millis,
    latency_ms: f64,
    /// Whether the search bounds the calls in flight. It does not where the user has set a number.
    pub is_searching: bool,
}

impl Tuner {
    /// For a queue that may have calls in flight already.
    pub fn starting_from(found: FoundLimit) -> Self {
        Self { search: Search::starting_at(found.at_once.unwrap_or(0) as usize), ..Self::default() }
    }

    pub fn most_at_once(&self) -> Option<usize> {
        let searched = self.is_searching.then(|| self.search.window());
        searched.into_iter().chain(self.congestion.as_ref().and_then(Congestion::window)).min()
    }

    /// Whether the server has stated a limit, or shown one by its 429s.
    pub fn has_a_limit(&self) -> bool {
        self.congestion.is_some() || !self.stated.limit().is_empty()
    }

    /// The time for three calls at the rate that 429s have shown.
    pub fn useful_pause_ms(&self) -> Millis {
        self.congestion.as_ref().and_then(Congestion::rpm).map_or(0, |rpm| (3.0 * 60_000.0 / rpm) as Millis)
    }

    pub fn opens_at(&self) -> Millis {
        self.pace.opens_at().max(self.stated.opens_at())
    }

    pub fn obstacle(&self, in_flight: usize, now: Millis) -> Option<Obstacle> {
        if self.most_at_once().is_some_and(|most| in_flight >= most) {
            Some(Obstacle::FoundConcurrency)
        } else {
            (now < self.opens_at()).then_some(Obstacle::FoundRate)
        }
    }

    pub fn found(&self) -> FoundLimit {
        let stated = self.stated.limit();
        // Two digits are as many as the estimate is good for, and each change of it is stored.
        let shown = self.congestion.as_ref().and_then(Congestion::found_rpm).map(|rpm| {
            let unit = 10_u64.pow(rpm.ilog10().saturating_sub(1));
            rpm / unit * unit
        });
        FoundLimit {
            at_once: self.most_at_once().filter(|_| self.answers > 0).map(|most| most as u64),
            rpm: stated.rpm.into_iter().chain(shown).min(),
            tpm: stated.tpm,
        }
    }

    pub fn admitted(&mut self, call: Call, tokens: u64) {
        self.search.admitted(call);
        self.stated.admitted(tokens, call.admitted_ms);
        let is_ramping = self.is_searching && self.answers > 0 && call.others >= DEFAULT_QUEUE_CONCURRENCY as usize;
        let ramp = is_ramping.then(|| RAMP_GAIN * self.search.window() as f64 * 60_000.0 / self.latency_ms);
        if let Some(rpm) = self.congestion.as_ref().and_then(Congestion::rpm).or(ramp) {
            self.pace.take(1, rpm, CATCH_UP_MS, call.admitted_ms);
        }
    }

    pub fn read(&mut self, signals: &Signals, call: Call, reserved: Usage) {
        self.stated.read(signals, call, reserved);
    }

    /// The tokens that the provider counts for a call, as far as is known.
    pub fn reconcile(&mut self, reserved: Usage, used: Usage, now: Millis) -> u64 {
        self.stated.reconcile(reserved, used, now)
    }

    pub fn answered(&mut self, call: Call, now: Millis) {
        let latency_ms = now.saturating_sub(call.admitted_ms) + 1;
        self.answers += 1;
        self.stray_refusals = (self.stray_refusals - STRAY_SHARE).max(0.0);
        self.latency_ms += (latency_ms as f64 - self.latency_ms) * LATENCY_WEIGHT.max(1.0 / self.answers as f64);
        if self.is_searching {
            self.search.answered(call, latency_ms, self.stated.limit().rpm);
        }
        if let Some(congestion) = &mut self.congestion {
            congestion.answered(call, self.latency_ms);
        }
        self.congestion.take_if(|congestion| congestion.has_passed());
    }

    /// Returns whether a 429 is rare enough to be taken for a stray one, and counts it. Two in a row are not.
    pub fn allows_stray_refusal(&mut self, call: Call) -> bool {
        let follows_another =
            self.last_refused.replace(call.number).is_some_and(|last| last.abs_diff(call.number) == 1);
        let is_busy = self.answers > 0 && call.others >= FEWEST_CALLS_BESIDE_A_STRAY;
        let is_at_a_known_limit = self.congestion.as_ref().is_some_and(Congestion::has_confirmed_window);
        let allows =
            is_busy && !is_at_a_known_limit && !follows_another && self.stray_refusals + 1.0 <= MOST_STRAY_REFUSALS;
        self.stray_refusals += f64::from(u8::from(allows));
        allows
    }

    pub fn note_waiting(&mut self, now: Millis) {
        self.last_wanted_ms = now;
    }

    pub fn note_idle(&mut self, now: Millis) {
        if now > self.last_wanted_ms + FORGET_AFTER_IDLE_MS && self.congestion.take().is_some() {
            self.pace = Pacer::default();
        }
    }

    /// After a 429. `in_flight` leaves this call out, and `next_call` is the number that the next will get.
    pub fn refused(&mut self, call: Call, in_flight: usize, next_call: u64, pause_ms: Millis, now: Millis) {
        self.search.failed(call);
        if self.stated.explains_refusal(call, now) {
            return;
        }
        let congestion = self.congestion.get_or_insert_with(|| Congestion::new(call, in_flight, next_call, now));
        congestion.refused(call, in_flight, next_call, pause_ms, now);
    }

    /// After a call that gave no answer to time.
    pub fn failed(&mut self, call: Call) {
        self.search.failed(call);
    }
}
