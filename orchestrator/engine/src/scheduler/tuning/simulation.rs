//! The tuner against modelled providers, on simulated time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::num::NonZeroU64;

use fanfold_common::action::QueueName;
use fanfold_common::failure::{Code, Failure};
use fanfold_common::ids::Digest;
use fanfold_common::money::{Tokens, Usage};
use fanfold_common::records::Offer;
use fanfold_common::signals::Signals;
use fanfold_common::slot::{Attempt, Outcome, Slot};
use fanfold_common::time::Millis;
use fanfold_common::to_json;

use crate::scheduler::{Cap, Evidence, Patience, QueueState};

const START: Millis = 1_000_000;
const PROMPT: u64 = 200;
const MAX_TOKENS: u64 = 1024;
const ANSWER: u64 = 50;

#[derive(Clone, Copy, Debug)]
enum Limit {
    /// So many a second, from a bucket that holds so many seconds' worth.
    Requests(f64, f64),
    /// So many calls a second, each of which counts as so many tokens.
    Tokens(f64, u64),
    /// So many a second, counted afresh every so many seconds by the clock.
    FixedWindow(f64, u64),
    /// So many in any one second.
    SlidingSecond(f64),
    AtOnce(usize),
    /// Calls beyond these wait, and none is refused.
    Seats(usize),
}

#[derive(Clone, Copy, Debug)]
struct Provider {
    limit: Limit,
    latency_ms: f64,
    /// The deviation of the latency's logarithm.
    spread: f64,
    states_limit: bool,
    retry_after_ms: Option<Millis>,
    /// It refuses everything for this long at first, which is not measured.
    blackout_ms: Millis,
    /// The share of calls that it refuses for no reason.
    stray_refusals: f64,
}

#[derive(Debug)]
struct Measured {
    /// Of what the provider would have given in the time until the last call began.
    share: f64,
    refused: f64,
    peak: usize,
    mean_open: usize,
}

impl Provider {
    fn per_second(&self) -> f64 {
        match self.limit {
            Limit::Requests(rate, _) | Limit::Tokens(rate, _) => rate,
            Limit::FixedWindow(rate, _) | Limit::SlidingSecond(rate) => rate,
            Limit::AtOnce(most) | Limit::Seats(most) => most as f64 * 1000.0 / self.latency_ms,
        }
    }

    fn latency(&self, random: &mut fastrand::Rng) -> Millis {
        let normal = (0..12).map(|_| random.f64()).sum::<f64>() - 6.0;
        (self.latency_ms * (self.spread * normal - self.spread.powi(2) / 2.0).exp()) as Millis
    }

    fn signals(&self, calls_counted: f64) -> Signals {
        let per_minute = |each: u64| NonZeroU64::new((self.per_second() * 60.0) as u64 * each);
        match self.limit {
            Limit::Requests(..) | Limit::FixedWindow(..) | Limit::SlidingSecond(_) if self.states_limit => {
                Signals { rpm: per_minute(1), ..Signals::default() }
            }
            Limit::Tokens(_, each) if self.states_limit => {
                let tokens_counted = Some((calls_counted * each as f64) as u64);
                Signals { tpm: per_minute(each), tokens_counted, ..Signals::default() }
            }
            _ => Signals::default(),
        }
    }

    /// Runs about two minutes' worth of calls, and at least 1,500.
    fn measure(&self, seed: u64) -> Measured {
        let calls = ((self.per_second() * 120.0) as usize).max(1500);
        let mut random = fastrand::Rng::with_seed(seed);
        let mut queue = QueueState::offered_by_one(&Offer::new(QueueName::Provider("p".into()), 1024), Cap::Default);
        let reserved = Usage::at(None, PROMPT, MAX_TOKENS);
        let bucket = self.per_second() * if let Limit::Requests(_, seconds) = self.limit { seconds } else { 1.0 };
        let mut left = bucket.max(1.0);
        let seat_count = if let Limit::Seats(seats) = self.limit { seats } else { 0 };
        let mut seats = BinaryHeap::from(vec![Reverse(0); seat_count]);
        let mut ends = BinaryHeap::new();
        let mut made = Vec::new();
        let mut starts = Vec::new();
        let [mut accepted, mut refused, mut open, mut peak, mut open_ms] = [0; 5];
        let mut now = START;
        while accepted < calls {
            now += 1;
            open_ms += open;
            left = match self.limit {
                Limit::FixedWindow(rate, seconds) if (now - START) % (seconds * 1000) == 1 => rate * seconds as f64,
                Limit::FixedWindow(..) => left,
                Limit::SlidingSecond(rate) => {
                    rate - (starts.len() - starts.partition_point(|at| at + 1000 <= now)) as f64
                }
                _ => (left + self.per_second() / 1000.0).min(bucket.max(1.0)),
            };
            while let Some(&Reverse((_, number))) = ends.peek().filter(|Reverse((at, _))| *at <= now) {
                ends.pop();
                let (call, slot): &(_, Slot) = &made[number];
                open -= usize::from(slot.has_answer());
                queue.release(*call, Some(slot), reserved, Evidence::Counts, now);
            }
            while queue.obstacle(Patience::Waits, now).is_none() {
                let call = queue.acquire(reserved.tokens(), now);
                let fits = now > START + self.blackout_ms
                    && random.f64() >= self.stray_refusals
                    && match self.limit {
                        Limit::Requests(..) | Limit::Tokens(..) | Limit::FixedWindow(..) | Limit::SlidingSecond(_) => {
                            left >= 1.0
                        }
                        Limit::AtOnce(most) => open < most,
                        Limit::Seats(_) => true,
                    };
                let mut end = now + 30;
                let mut slot =
                    Slot::by_leader(Attempt::first(Digest::of(b""), 0), now, Outcome::Succeeded(to_json(&1)));
                if fits {
                    left -= 1.0;
                    accepted += 1;
                    starts.push(now);
                    open += 1;
                    peak = peak.max(open);
                    let seat = seats.pop();
                    end = seat.map_or(now, |Reverse(free)| now.max(free)) + self.latency(&mut random);
                    seats.extend(seat.map(|_| Reverse(end)));
                    slot.usage = Some(Tokens { input_tokens: PROMPT, output_tokens: ANSWER });
                } else {
                    refused += 1;
                    let failure = Failure::new(Code::HttpStatus, "429");
                    slot.outcome = Outcome::Throttled { failure, retry_after_ms: self.retry_after_ms };
                    slot.usage = Some(Tokens::default());
                }
                slot.signals = self.signals(bucket - left);
                ends.push(Reverse((end, made.len())));
                made.push((call, slot));
            }
        }
        let share = calls as f64 / (self.per_second() * (now - START - self.blackout_ms) as f64 / 1000.0);
        Measured {
            share,
            refused: refused as f64 / made.len() as f64,
            peak,
            mean_open: open_ms / (now - START) as usize,
        }
    }
}

fn providers(limits: &[Limit], states_limit: bool) -> Vec<Provider> {
    let mut providers = Vec::new();
    for &limit in limits {
        for latency_ms in [300.0, 1500.0] {
            for spread in [0.0, 0.8] {
                for retry_after_ms in [None, Some(1000)] {
                    providers.push(Provider {
                        limit,
                        latency_ms,
                        spread,
                        states_limit,
                        retry_after_ms,
                        blackout_ms: 0,
                        stray_refusals: 0.0,
                    });
                }
            }
        }
    }
    providers
}

fn check(providers: Vec<Provider>, is_good: impl Fn(&Provider, &Measured) -> bool) {
    let mut misses = Vec::new();
    for provider in providers {
        let is_random = provider.spread > 0.0 || provider.stray_refusals > 0.0;
        for seed in 0..if is_random { 2 } else { 1 } {
            let measured = provider.measure(seed);
            if !is_good(&provider, &measured) {
                misses.push(format!("{provider:?}, seed {seed}: {measured:.3?}"));
            }
        }
    }
    assert!(misses.is_empty(), "{}", misses.join("\n"));
}

/// Unlike a bucket, these save nothing during a pause.
const WINDOWS: [Limit; 3] = [Limit::FixedWindow(50.0, 1), Limit::FixedWindow(50.0, 5), Limit::SlidingSecond(50.0)];

const RATES: [Limit; 6] = [
    Limit::Requests(2.0, 10.0),
    Limit::Requests(20.0, 1.0),
    Limit::Requests(167.0, 1.0),
    Limit::Requests(50.0, 60.0),
    Limit::Tokens(30.0, PROMPT + MAX_TOKENS),
    Limit::Tokens(100.0, PROMPT + ANSWER),
];

#[test]
fn a_stated_limit_is_used_with_few_refusals() {
    let limits = [&RATES[..], &WINDOWS, &[Limit::Tokens(30.0, MAX_TOKENS)]].concat();
    check(providers(&limits, true), |_, measured| measured.share >= 0.95 && measured.refused < 0.01);
}

#[test]
fn a_rate_that_shows_only_in_429s_is_found() {
    check(providers(&RATES, false), |_, measured| measured.share >= 0.85 && measured.refused < 0.05);
}

#[test]
fn a_rate_that_is_counted_in_short_windows_is_found() {
    check(providers(&WINDOWS, false), |_, measured| measured.share >= 0.75 && measured.refused < 0.06);
}

#[test]
fn a_limit_on_calls_at_once_is_found() {
    let limits = [1, 4, 20, 50, 200].map(Limit::AtOnce);
    check(providers(&limits, false), |_, measured| measured.share >= 0.85 && measured.refused < 0.05);
}

#[test]
fn a_server_that_only_queues_is_kept_busy_and_not_flooded() {
    check(providers(&[4, 40, 200].map(Limit::Seats), false), |provider, measured| {
        let Limit::Seats(seats) = provider.limit else { unreachable!() };
        measured.share >= 0.8 && measured.mean_open <= (seats * 4).max(96) && (seats > 4 || measured.peak <= 128)
    });
}

#[test]
fn a_spell_of_nothing_but_429s_leaves_no_limit_behind() {
    let providers = providers(&[Limit::Requests(100.0, 1.0), Limit::AtOnce(50)], false);
    let providers = providers.into_iter().map(|provider| Provider { blackout_ms: 4000, ..provider }).collect();
    check(providers, |_, measured| measured.share >= 0.85 && measured.refused < 0.05);
}

#[test]
fn a_few_stray_429s_do_not_wear_the_rate_down() {
    let limits = [Limit::Requests(167.0, 1.0)];
    let providers = [true, false].into_iter().flat_map(|states_limit| providers(&limits, states_limit));
    let silent = providers.filter(|provider| provider.retry_after_ms.is_none());
    let straying = silent.map(|provider| Provider { stray_refusals: 0.01, ..provider }).collect();
    check(straying, |provider, measured| {
        measured.share >= if provider.states_limit { 0.9 } else { 0.5 } && measured.refused < 0.05
    });
}

#[test]
fn a_limit_from_429s_is_forgotten_once_no_item_waits() {
    let mut queue = QueueState::offered_by_one(&Offer::new(QueueName::Provider("p".into()), 1024), Cap::Set(100));
    let outcome = Outcome::Throttled { failure: Failure::new(Code::HttpStatus, "429"), retry_after_ms: None };
    let refusal = Slot::by_leader(Attempt::first(Digest::of(b""), 0), START, outcome);
    let [_, second] = [(); 2].map(|()| queue.acquire(0, START));
    queue.release(second, Some(&refusal), Usage::default(), Evidence::Counts, START);
    for (waiting, now, most) in [(1, START + 60_000, 1), (0, START + 61_000, 1), (0, START + 80_000, usize::MAX)] {
        queue.waiting = waiting;
        queue.note_demand(now);
        assert_eq!(queue.most_at_once(), most);
    }
}

/// Unless it is stated, such a limit shows only when it is used up, so each minute ends in some refusals.
#[test]
fn a_limit_for_each_minute_by_the_clock_is_used() {
    let limits = [2.0, 50.0].map(|rate| Limit::FixedWindow(rate, 60));
    check(providers(&limits, false), |_, measured| measured.share >= 0.85);
    check(providers(&limits, true), |_, measured| measured.share >= 0.95 && measured.refused < 0.01);
}
