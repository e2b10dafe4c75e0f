//! Looks for the number of calls in flight beyond which throughput stops rising.
//!
//! Throughput is that number divided by the latency, so each number is judged by the median latency of a sample of
//! calls that began while it was all in use.

use std::ops::Range;

use fanfold_common::limits::{DEFAULT_CAP, DEFAULT_QUEUE_CONCURRENCY};
use fanfold_common::time::Millis;

use crate::scheduler::queue_state::Call;

const SMALLEST: usize = DEFAULT_QUEUE_CONCURRENCY as usize;
const LARGEST: usize = DEFAULT_CAP as usize;
const SMALLEST_SAMPLE: u64 = 32;
/// A larger window is kept if it raises throughput by this factor, and a smaller one if it keeps this share of it.
const WORTHWHILE_GAIN: f64 = 1.2;
const BEARABLE_LOSS: f64 = 0.9;
/// First answers that come this close together show that the server has room to spare.
const EVEN_SPREAD: f64 = 1.2;
/// If calls this slow are only waiting in line, a longer line would run into the default `timeout` of ten minutes.
const LONGEST_SAFE_LATENCY_MS: Millis = 150_000;
const LONGEST_REST: u32 = 32;

pub struct Search {
    window: usize,
    /// During a trial, the window before it and the calls a millisecond that it gave.
    before: Option<(usize, f64)>,
    tries_smaller: bool,
    /// How many samples to let pass before the next trial, and after the next one that fails.
    rest: u32,
    next_rest: u32,
    sample: Sample,
}

#[derive(Default)]
struct Sample {
    calls: Range<u64>,
    failed: u64,
    answered: u64,
    quickest_ms: Millis,
}

impl Default for Search {
    fn default() -> Self {
        // The first calls all begin at once, so they need not wait for the window to fill.
        Self { sample: Sample { calls: 0..SMALLEST_SAMPLE, ..Sample::default() }, ..Self::starting_at(SMALLEST) }
    }
}

impl Sample {
    fn includes(&self, call: Call) -> bool {
        self.calls.contains(&call.number)
    }

    fn size(&self) -> u64 {
        self.calls.end - self.calls.start
    }
}

impl Search {
    pub fn starting_at(window: usize) -> Self {
        let window = window.clamp(SMALLEST, LARGEST);
        Self { window, before: None, tries_smaller: false, rest: 0, next_rest: 0, sample: Sample::default() }
    }

    pub fn window(&self) -> usize {
        self.window
    }

    pub fn admitted(&mut self, call: Call) {
        let is_no_burst = self.sample.calls.start == 0 && (call.others as u64) < call.number;
        if is_no_burst && self.sample.includes(call) {
            self.sample = Sample::default();
        }
        if (self.window * 7 / 8..self.window).contains(&call.others) && self.sample.calls.is_empty() {
            self.sample.calls = call.number..call.number + SMALLEST_SAMPLE.max(self.window as u64 / 2);
        }
    }

    pub fn failed(&mut self, call: Call) {
        self.sample.failed += u64::from(self.sample.includes(call));
        if self.sample.failed > self.sample.size() / 2 {
            self.sample = Sample::default();
        }
    }

    pub fn answered(&mut self, call: Call, latency_ms: Millis, stated_rpm: Option<u64>) {
        if !self.sample.includes(call) {
            return;
        }
        self.sample.answered += 1;
        if self.sample.answered == 1 {
            self.sample.quickest_ms = latency_ms;
        }
        // The sample's calls began together, so the one that completes half of them has the median latency.
        if 2 * self.sample.answered >= self.sample.size() - self.sample.failed {
            let sample = std::mem::take(&mut self.sample);
            let is_even = sample.calls.start == 0 && latency_ms as f64 <= EVEN_SPREAD * sample.quickest_ms as f64;
            let needed = stated_rpm.map_or(0, |rpm| (2 * rpm * latency_ms / 60_000) as usize);
            let factor = match latency_ms {
                LONGEST_SAFE_LATENCY_MS.. if !is_even => 1,
                _ if is_even => 4,
                _ => 2,
            };
            let larger = needed.max(self.window * factor);
            self.judge(self.window as f64 / latency_ms as f64, larger);
        }
    }

    fn judge(&mut self, throughput: f64, larger: usize) {
        if let Some((window, earlier)) = self.before.take() {
            let enough = if self.window > window { WORTHWHILE_GAIN } else { BEARABLE_LOSS };
            if throughput < earlier * enough {
                self.tries_smaller = self.window > window && throughput < earlier / BEARABLE_LOSS;
                self.window = window;
                self.rest = self.next_rest;
                self.next_rest = (2 * self.next_rest).clamp(1, LONGEST_REST);
                return;
            }
            self.next_rest = 0;
        }
        if self.rest > 0 {
            self.rest -= 1;
            return;
        }
        self.tries_smaller = self.window == LARGEST || self.tries_smaller && self.window > SMALLEST;
        self.before = Some((self.window, throughput));
        self.window = if self.tries_smaller { self.window / 2 } else { larger }.clamp(SMALLEST, LARGEST);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_of_very_slow_calls_is_not_made_longer() {
        for (each_ms, window) in [(1000, 64), (15_000, 32)] {
            let mut search = Search::default();
            let calls = Vec::from_iter((0..32).map(|number| Call {
                number,
                admitted_ms: 0,
                others: number as usize,
                waits: false,
            }));
            calls.iter().for_each(|call| search.admitted(*call));
            calls.iter().for_each(|call| search.answered(*call, (call.number + 1) * each_ms, None));
            assert_eq!(search.window(), window);
        }
    }
}
