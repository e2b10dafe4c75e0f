//! The limits that a provider states in its headers, and how it counts tokens against them.

use fanfold_common::found_limit::FoundLimit;
use fanfold_common::limits::DEFAULT_QUEUE_CONCURRENCY;
use fanfold_common::money::Usage;
use fanfold_common::signals::Signals;
use fanfold_common::time::Millis;

use crate::scheduler::pacer::Pacer;
use crate::scheduler::queue_state::Call;

/// The provider's clock and ours differ a little, and so do the times that calls take to arrive.
const USABLE_SHARE: f64 = 0.99;
const SHORTEST_BURST_MS: Millis = 8;
/// Even a provider that counts by the second saves up this much.
const USUAL_BURST_MS: Millis = 800;
const LONGEST_BURST_MS: Millis = 6000;
/// A provider may go on counting a burst for this long.
const BURST_REMEMBERED_MS: Millis = 2000;

#[derive(Default)]
pub struct Stated {
    requests: Allowance,
    tokens: Allowance,
    counting: Counting,
    /// When it first answered 429. From then on calls are evenly paced, with no bursts.
    first_refusal_ms: Option<Millis>,
}

/// What a provider counts for a call. Its headers can only show that it counts less than was thought.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Counting {
    Usage,
    LargerOfPromptAndMaxTokens,
    #[default]
    PromptAndMaxTokens,
}

#[derive(Default)]
struct Allowance {
    per_minute: Option<u64>,
    pacer: Pacer,
    /// What was sent before the limit was known.
    unpaced: u64,
}

impl Allowance {
    fn rate(&self) -> Option<f64> {
        self.per_minute.map(|limit| limit as f64 * USABLE_SHARE)
    }

    /// Until a 429 shows that bursts are not allowed, a small fan-out starts all at once.
    fn take(&mut self, amount: u64, usual_amount: u64, first_refusal_ms: Option<Millis>, now: Millis) {
        let Some(rate) = self.rate() else { return self.unpaced += amount };
        let fan_out_ms = (f64::from(DEFAULT_QUEUE_CONCURRENCY) * usual_amount as f64 * 60_000.0 / rate) as Millis;
        let burst_ms = if first_refusal_ms.is_some() { 0 } else { fan_out_ms.max(USUAL_BURST_MS) };
        self.pacer.take(amount, rate, burst_ms.clamp(SHORTEST_BURST_MS, LONGEST_BURST_MS), now);
    }

    fn set(&mut self, per_minute: u64, usual_amount: u64, sent_ms: Millis) {
        self.per_minute = Some(per_minute);
        let unpaced = std::mem::take(&mut self.unpaced).min(u64::from(DEFAULT_QUEUE_CONCURRENCY) * usual_amount);
        if unpaced > 0 {
            self.take(unpaced.min(per_minute / 2), usual_amount, None, sent_ms);
        }
    }
}

impl Stated {
    pub fn limit(&self) -> FoundLimit {
        FoundLimit { at_once: None, rpm: self.requests.per_minute, tpm: self.tokens.per_minute }
    }

    pub fn opens_at(&self) -> Millis {
        self.requests.pacer.opens_at().max(self.tokens.pacer.opens_at())
    }

    pub fn admitted(&mut self, tokens: u64, now: Millis) {
        self.requests.take(1, 1, self.first_refusal_ms, now);
        self.tokens.take(tokens.min(self.tokens.per_minute.unwrap_or(u64::MAX)), tokens, self.first_refusal_ms, now);
    }

    pub fn read(&mut self, signals: &Signals, call: Call, reserved: Usage) {
        if let Some(rpm) = signals.rpm {
            self.requests.set(rpm.get(), 1, call.admitted_ms);
        }
        if let Some(tpm) = signals.tpm {
            self.tokens.set(tpm.get(), reserved.tokens(), call.admitted_ms);
        }
        // The prompt's length is only an estimate, so half of it is allowed for error.
        let Usage { input_tokens: prompt, output_tokens: max_tokens, .. } = reserved;
        match signals.tokens_counted {
            Some(counted) if counted < max_tokens * 9 / 10 => self.counting = Counting::Usage,
            Some(counted) if counted < max_tokens + prompt / 2 => {
                self.counting = self.counting.min(Counting::LargerOfPromptAndMaxTokens)
            }
            _ => {}
        }
    }

    /// Returns the tokens that the provider has counted. One that states no limit is taken to count real usage.
    pub fn reconcile(&mut self, reserved: Usage, used: Usage, now: Millis) -> u64 {
        let Some(rate) = self.tokens.rate() else { return used.tokens() };
        let counted = match self.counting {
            _ if used.tokens() == 0 => 0,
            Counting::Usage => used.tokens(),
            Counting::LargerOfPromptAndMaxTokens => used.input_tokens.max(reserved.output_tokens),
            Counting::PromptAndMaxTokens => used.input_tokens + reserved.output_tokens,
        };
        match counted.checked_sub(reserved.tokens()) {
            Some(more) => self.tokens.take(more.min(rate as u64), counted, self.first_refusal_ms, now),
            None if counted > 0 => self.tokens.pacer.give_back(reserved.tokens() - counted, rate, now),
            None => {}
        }
        counted
    }

    /// A call in or just after a burst says nothing against the stated limit.
    pub fn explains_refusal(&mut self, call: Call, now: Millis) -> bool {
        !self.limit().is_empty() && call.admitted_ms <= *self.first_refusal_ms.get_or_insert(now) + BURST_REMEMBERED_MS
    }
}
