//! Learns a limit from 429s. It may be on the rate or on the calls at once, and a 429 does not say which.
//!
//! The refusals of calls that were in flight together are one *episode*. Between two episodes the provider gave all
//! that it would, so what it accepted then is its rate. The limit is then raised again, slowly at first.

use fanfold_common::time::Millis;

use crate::scheduler::queue_state::Call;

/// The pace is set a little above the measured rate, which is too low if an allowance went unused during the pause.
const RATE_GAIN: f64 = 1.02;
/// Under a limit on calls at once, the pace must leave room to refill a free place soon.
const WINDOW_GAIN: f64 = 1.25;
/// An episode with few refusals cuts the rate no deeper, since the queue may have been idle for part of its span.
const DEEPEST_CUT: f64 = 0.5;
/// A limit that has grown so much with no 429 is gone.
const GROWTH_TO_FORGET: f64 = 64.0;
const FEWEST_CALLS_A_ROUND: f64 = 8.0;
const MANY_REFUSALS: u64 = 64;
const ROUNDS_OF_REST: f64 = 20.0;
const MOST_CONFIRMATIONS: f64 = 5.0;
const SHORTEST_ROUND_MS: f64 = 200.0;

pub struct Congestion {
    limit: Limit,
    /// How long it has gone with no 429. A round is the longest of a call, a pause and a few calls' time.
    rounds: f64,
    /// How many episodes in a row have shown about the same limit on calls at once.
    confirmations: f64,
    episode: Episode,
    /// The most calls in flight that an answered call made, since the episode began.
    peak: usize,
    latency_ms: Option<f64>,
}

#[derive(Clone, Copy, Default)]
struct Limit {
    rpm: Option<f64>,
    at_once: Option<f64>,
}

#[derive(Default)]
struct Episode {
    is_first: bool,
    began_ms: Millis,
    /// A refusal of this call, or of a later one, begins the next episode.
    next_call: u64,
    pause_ms: Millis,
    /// How things stood before it.
    limit: Limit,
    peak: usize,
    is_within_window: bool,
    sent: u64,
    span_ms: Millis,
    refused: u64,
    /// Two lower bounds on the calls that the provider had in hand: those in flight when it began less its refusals,
    /// and the fewest that any refused call found before it.
    in_flight: usize,
    fewest_others: usize,
}

impl Episode {
    fn new(call: Call, in_flight: usize, next_call: u64, now: Millis) -> Self {
        Self { began_ms: now, next_call, in_flight: in_flight + 1, fewest_others: call.others, ..Self::default() }
    }
}

impl Congestion {
    pub fn new(call: Call, in_flight: usize, next_call: u64, now: Millis) -> Self {
        let episode = Episode { is_first: true, ..Episode::new(call, in_flight, next_call, now) };
        Self { limit: Limit::default(), rounds: 0.0, confirmations: 0.0, episode, peak: 0, latency_ms: None }
    }

    /// A first episode may come from a burst alone, so its limit is doubted sooner.
    fn growth(&self) -> f64 {
        match self.limit.at_once {
            _ if self.episode.is_first => 1.25_f64.powf(self.rounds),
            // Nothing makes up for a pause under this kind of limit, so it is tried less often each time that it holds.
            Some(_) => 1.0 + ((self.rounds - ROUNDS_OF_REST * self.confirmations).max(0.0) / 12.0).powi(4),
            None => 1.0 + self.rounds * 0.005 + (self.rounds / 24.0).powi(4),
        }
    }

    pub fn has_passed(&self) -> bool {
        self.growth() > GROWTH_TO_FORGET
    }

    pub fn window(&self) -> Option<usize> {
        self.limit.at_once.map(|at_once| ((at_once * self.growth()) as usize).max(1))
    }

    pub fn rpm(&self) -> Option<f64> {
        self.base_rpm().map(|rpm| rpm * self.growth())
    }

    fn base_rpm(&self) -> Option<f64> {
        let sustained = self.limit.at_once.zip(self.latency_ms).map(|(at_once, ms)| at_once * 60_000.0 / ms);
        self.limit.rpm.or(sustained.map(|rpm| rpm * WINDOW_GAIN.powf(1.0 + self.confirmations)))
    }

    pub fn found_rpm(&self) -> Option<u64> {
        self.limit.rpm.map(|rpm| ((rpm / RATE_GAIN) as u64).max(1))
    }

    pub fn answered(&mut self, call: Call, latency_ms: f64) {
        self.peak = self.peak.max(call.others + 1);
        self.latency_ms = Some(latency_ms);
        let round_ms = latency_ms.max(self.episode.pause_ms as f64).max(SHORTEST_ROUND_MS);
        let calls_a_round = self.rpm().unwrap_or(0.0) * round_ms / 60_000.0;
        self.rounds += 1.0 / calls_a_round.max(FEWEST_CALLS_A_ROUND);
    }

    pub fn refused(&mut self, call: Call, in_flight: usize, next_call: u64, pause_ms: Millis, now: Millis) {
        if call.number >= self.episode.next_call {
            let holds = self.limit.at_once.is_some_and(|limit| in_flight as f64 <= limit * 1.1 + 1.0);
            let is_within_window = self.limit.at_once.is_some_and(|limit| self.window() == Some(limit as usize));
            self.confirmations = if holds { (self.confirmations + 1.0).min(MOST_CONFIRMATIONS) } else { 0.0 };
            self.episode = Episode {
                limit: Limit { rpm: self.rpm(), at_once: self.window().map(|window| window as f64) },
                peak: std::mem::take(&mut self.peak),
                is_within_window,
                sent: next_call - self.episode.next_call,
                span_ms: now.saturating_sub(self.episode.began_ms).max(1),
                ..Episode::new(call, in_flight, next_call, now)
            };
            self.rounds = 0.0;
        }
        self.episode.pause_ms = pause_ms;
        self.episode.refused += 1;
        self.episode.fewest_others = self.episode.fewest_others.min(call.others);
        self.limit = self.limit_after_episode();
    }

    fn limit_after_episode(&self) -> Limit {
        let Episode { is_first, limit: before, peak, sent, span_ms, refused, in_flight, fewest_others, .. } =
            self.episode;
        let in_hand = in_flight.saturating_sub(refused as usize).max(fewest_others);
        // A limit on calls at once refuses only when as many are in flight as ever, and never within what it has allowed.
        if is_first || !self.episode.is_within_window && in_hand > 0 && in_hand as f64 >= 0.9 * peak as f64 {
            // Calls that were refused by the dozen came far too fast, whatever the kind of limit.
            let share = if refused > MANY_REFUSALS { 0.25 } else { 1.0 };
            return Limit { rpm: None, at_once: Some((in_hand as f64 * share).max(1.0).floor()) };
        }
        let accepted = sent.saturating_sub(refused);
        let measured = accepted as f64 * 60_000.0 / span_ms as f64 * RATE_GAIN;
        let lowest_share = DEEPEST_CUT * accepted as f64 / sent as f64;
        match before.rpm {
            _ if accepted == 0 => Limit { rpm: before.rpm.filter(|_| before.at_once.is_none()), ..before },
            Some(rpm) => Limit { rpm: Some(measured.clamp(rpm * lowest_share, rpm)), at_once: None },
            None => Limit { rpm: Some(measured), at_once: None },
        }
    }
}
