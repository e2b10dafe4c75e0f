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
/// The measured rate is too low if the provider saved nothing during the pause. So an episode with few refusals leaves
/// at least this share of the earlier rate.
const DEEPEST_CUT: f64 = 0.7;
/// The share that is left instead if the earlier rate was kept up for several times the pause.
const SLIGHT_CUT: f64 = 0.94;
/// A limit that has grown so much with no 429 is gone.
const GROWTH_TO_FORGET: f64 = 64.0;
const FEWEST_CALLS_A_ROUND: f64 = 8.0;
/// About one in so many of the calls that seem to be in flight has a refusal on its way.
const OVERCOUNT: usize = 40;
const MANY_REFUSALS: u64 = 32;
/// Each confirmation of a limit on calls at once puts off raising it by this many rounds.
const ROUNDS_OF_REST: f64 = 20.0;
const MOST_CONFIRMATIONS: f64 = 5.0;
const SHORTEST_ROUND_MS: f64 = 400.0;

pub struct Congestion {
    limit: Limit,
    /// How long it has gone with no 429, in rounds. A round is about the time that a higher limit takes to be refused.
    rounds: f64,
    episode: Episode,
    /// The most calls in flight that an answered call made, since the episode began.
    peak: usize,
    latency_ms: Option<f64>,
    /// When the last episode in which something was accepted began.
    allowance_ended_ms: Millis,
    /// The rate between the last two of those, if there was a spell of nothing but refusals between them.
    windowed_rpm: Option<f64>,
}

#[derive(Clone, Copy, Default)]
struct Limit {
    rpm: Option<f64>,
    at_once: Option<f64>,
    /// How many episodes in a row have shown the same limit on calls at once.
    confirmations: f64,
    /// Whether a call was refused with far fewer in flight than had been allowed, which only a rate explains.
    is_surely_a_rate: bool,
    /// Whether it comes from a burst, and so may be far too low.
    is_rough: bool,
}

#[derive(Default)]
struct Episode {
    /// Whether nothing before it gives a rate: there was no episode, or only a spell of nothing but refusals.
    is_first: bool,
    began_ms: Millis,
    /// A refusal of this call, or of a later one, begins the next episode.
    next_call: u64,
    pause_ms: Millis,
    /// The limit as the last episode left it, and as it had grown since.
    last_cut: Limit,
    limit: Limit,
    peak: usize,
    is_within_window: bool,
    follows_refusals: bool,
    sent: u64,
    span_ms: Millis,
    refused: u64,
    /// Two lower bounds on the calls that the provider had in hand: those in flight when it began less its refusals,
    /// and the fewest that any refused call found before it.
    in_flight: usize,
    fewest_others: usize,
}

impl Episode {
    fn accepted_nothing(&self) -> bool {
        self.sent > 0 && self.refused >= self.sent
    }

    fn new(call: Call, in_flight: usize, next_call: u64, now: Millis) -> Self {
        Self { began_ms: now, next_call, in_flight: in_flight + 1, fewest_others: call.others, ..Self::default() }
    }
}

impl Congestion {
    pub fn new(call: Call, in_flight: usize, next_call: u64, now: Millis) -> Self {
        let episode = Episode { is_first: true, ..Episode::new(call, in_flight, next_call, now) };
        Self {
            limit: Limit::default(),
            rounds: 0.0,
            episode,
            peak: 0,
            latency_ms: None,
            allowance_ended_ms: now,
            windowed_rpm: None,
        }
    }

    fn growth(&self) -> f64 {
        match self.limit.at_once {
            _ if self.limit.is_rough => 1.25_f64.powf(self.rounds),
            // An allowance refills during a pause, but under a limit on calls at once the pause is lost time. So each
            // time that such a limit is confirmed, it is left alone for longer.
            Some(_) => 1.0 + ((self.rounds - ROUNDS_OF_REST * self.limit.confirmations).max(0.0) / 12.0).powi(4),
            None => 1.0 + self.rounds * 0.005 + (self.rounds / 24.0).powi(4),
        }
    }

    pub fn has_passed(&self) -> bool {
        self.growth() > GROWTH_TO_FORGET
    }

    pub fn has_confirmed_window(&self) -> bool {
        self.limit.confirmations > 0.0
    }

    pub fn window(&self) -> Option<usize> {
        self.limit.at_once.map(|at_once| ((at_once * self.growth()) as usize).max(1))
    }

    pub fn rpm(&self) -> Option<f64> {
        self.base_rpm().map(|rpm| rpm * self.growth())
    }

    fn base_rpm(&self) -> Option<f64> {
        let sustained = self.limit.at_once.zip(self.latency_ms).map(|(at_once, ms)| at_once * 60_000.0 / ms);
        self.limit.rpm.or(sustained.map(|rpm| rpm * WINDOW_GAIN.powf(1.0 + self.limit.confirmations)))
    }

    pub fn found_rpm(&self) -> Option<u64> {
        self.limit.rpm.map(|rpm| ((rpm / RATE_GAIN) as u64).max(1))
    }

    pub fn answered(&mut self, call: Call, latency_ms: f64) {
        self.peak = self.peak.max(call.others + 1);
        self.latency_ms = Some(latency_ms);
        // A rate that is too high is refused at once, but a wider window shows only after a call's time.
        let shortest_ms = if self.limit.rpm.is_some() { SHORTEST_ROUND_MS } else { latency_ms.max(SHORTEST_ROUND_MS) };
        let round_ms = shortest_ms.max(1.5 * self.episode.pause_ms as f64);
        let calls_a_round = self.rpm().unwrap_or(0.0) * round_ms / 60_000.0;
        self.rounds += 1.0 / calls_a_round.max(FEWEST_CALLS_A_ROUND);
    }

    pub fn refused(&mut self, call: Call, in_flight: usize, next_call: u64, pause_ms: Millis, now: Millis) {
        if call.number >= self.episode.next_call {
            self.begin_episode(Episode::new(call, in_flight, next_call, now));
        }
        self.episode.pause_ms = pause_ms;
        self.episode.refused += 1;
        self.episode.fewest_others = self.episode.fewest_others.min(call.others);
        self.limit = self.limit_after_episode();
    }

    fn begin_episode(&mut self, new: Episode) {
        let last = &self.episode;
        if !last.accepted_nothing() {
            let span_ms = last.began_ms.saturating_sub(self.allowance_ended_ms).max(1);
            let rpm = last.sent.saturating_sub(last.refused) as f64 * 60_000.0 / span_ms as f64;
            self.windowed_rpm = last.follows_refusals.then_some(rpm);
            self.allowance_ended_ms = last.began_ms;
        }
        let at_once = self.limit.at_once;
        self.episode = Episode {
            limit: Limit { rpm: self.rpm(), at_once: self.window().map(|window| window as f64), ..self.limit },
            is_first: self.limit.is_rough && at_once.is_none() && last.accepted_nothing(),
            follows_refusals: last.accepted_nothing(),
            last_cut: self.limit,
            peak: std::mem::take(&mut self.peak),
            is_within_window: at_once.is_some_and(|limit| self.window() == Some(limit as usize)),
            sent: new.next_call - last.next_call,
            span_ms: new.began_ms.saturating_sub(last.began_ms).max(1),
            ..new
        };
        self.rounds = 0.0;
    }

    fn limit_after_episode(&self) -> Limit {
        let Episode { is_first, limit: before, peak, sent, span_ms, refused, in_flight, fewest_others, .. } =
            self.episode;
        // A provider that refuses everything for a while says nothing of its limit, unless it does so again: then it
        // counts by the clock.
        if self.episode.accepted_nothing() {
            let windowed = |rpm| Limit { rpm: Some(rpm), is_surely_a_rate: true, ..Limit::default() };
            return self.windowed_rpm.map_or(self.episode.last_cut, windowed);
        }
        let in_hand = in_flight.saturating_sub(refused as usize).max(fewest_others);
        // A limit on calls at once cannot be the cause unless about as many were in flight as it has ever allowed, and
        // more than the window that was set for it.
        let is_at_peak = in_hand as f64 >= 0.85 * peak as f64 && !self.episode.is_within_window;
        if in_hand > 0 && (is_first || is_at_peak && !before.is_surely_a_rate) {
            // Calls that were refused by the dozen came far too fast, whatever the kind of limit.
            let share = if refused > MANY_REFUSALS { 0.25 } else { 1.0 };
            let is_confirmed = before.at_once.is_some_and(|window| in_hand as f64 <= window * 1.05);
            let confirmations = if is_confirmed { (before.confirmations + 1.0).min(MOST_CONFIRMATIONS) } else { 0.0 };
            return Limit {
                rpm: None,
                at_once: Some(((in_hand - in_hand / OVERCOUNT) as f64 * share).max(1.0).floor()),
                confirmations,
                is_rough: is_first || share < 1.0,
                ..Limit::default()
            };
        }
        if is_first {
            return Limit { is_rough: true, ..Limit::default() };
        }
        let accepted = (sent - refused) as f64;
        let measured = accepted * 60_000.0 / span_ms as f64 * RATE_GAIN;
        let was_kept_up = span_ms > 4 * self.episode.pause_ms.max(250) && before.at_once.is_none();
        let lowest_share = if was_kept_up { SLIGHT_CUT } else { DEEPEST_CUT } * accepted / sent as f64;
        let rpm = before.rpm.map_or(measured, |rpm| measured.clamp(rpm * lowest_share, rpm));
        let is_surely_a_rate = before.is_surely_a_rate || 2 * in_hand < peak;
        Limit { rpm: Some(rpm), is_surely_a_rate, ..Limit::default() }
    }
}
