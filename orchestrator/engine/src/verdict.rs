//! What a filled slot means for its item. A report and a slot read back after a takeover are judged alike.

use std::ops::RangeInclusive;

use fanfold_common::failure::{Code, Failure};
use fanfold_common::run::{Controls, Spec};
use fanfold_common::signals::Trouble;
use fanfold_common::slot::{Attempt, Outcome, Slot};
use fanfold_common::time::{Millis, millis};
use fanfold_language::data;
use fanfold_language::data::Value;
use fanfold_language::policy::Retry;
use fanfold_language::program::Step;

/// An item that has lost this many workers runs apart from others like it.
pub const SUSPECT_LOSSES: u32 = 2;
const FATAL_LOSSES: u32 = 4;
const LONGEST_RETRY_AFTER_MS: Millis = 3_600_000;

pub enum Verdict {
    Succeeded(Value),
    Failed(Failure),
    Again {
        next: Attempt,
        cause: Failure,
        after: After,
    },
    /// It was stopped, so it runs as this attempt if it is still wanted.
    Stopped(Attempt),
    /// The slot answers another action, or holds a failure that `resume` has set aside.
    Stale,
}

pub enum After {
    /// The item waits for a time that is drawn from this range.
    Wait(RangeInclusive<Millis>),
    /// The whole queue waits, for this long if the service said.
    Throttle(Option<Millis>),
    Resume,
    /// It waits until other items show whose fault a 403 is.
    Evidence,
}

/// Whether a failure costs nothing if it turns out to be part of an outage. An item that is allowed one attempt is sent
/// again only if its request surely had no effect.
pub fn may_be_excused(slot: &Slot, retry: &Retry, spec: &Spec) -> bool {
    match (&slot.outcome, slot.signals.trouble) {
        (Outcome::Forbidden(_), _) => spec.is_from_intake(),
        (_, Some(Trouble::Unreachable | Trouble::RateLimited { .. })) => spec.is_unattended(),
        (_, Some(Trouble::Failing { .. } | Trouble::Unavailable { .. })) => spec.is_unattended() && retry.attempts > 1,
        (_, None) => false,
    }
}

/// `current` is the attempt that the item would make next.
pub fn judge(slot: Slot, current: &Attempt, retry: &Retry, step: &Step, controls: &Controls) -> Verdict {
    let made = slot.attempt;
    if made.action != current.action {
        return Verdict::Stale;
    }
    let keeps_fallback = step.policy.falls_back && made.generation >= controls.redo_fallbacks_before_in(&step.label);
    match of_slot(slot, retry) {
        verdict if made.generation == controls.generation => verdict,
        verdict @ Verdict::Succeeded(_) => verdict,
        verdict @ Verdict::Failed(_) if keeps_fallback => verdict,
        _ => Verdict::Stale,
    }
}

pub fn of_slot(Slot { outcome, attempt: made, signals, .. }: Slot, retry: &Retry) -> Verdict {
    match outcome {
        // The same request would most likely be cut off again, so it gets more room once and is then given up.
        Outcome::Retryable { failure, .. } if signals.is_cut_off && retry.may_add_room => {
            if made.has_more_room || made.number >= retry.attempts {
                return Verdict::Failed(failure);
            }
            let next = Attempt { number: made.number + 1, has_more_room: true, ..made };
            Verdict::Again { next, cause: failure, after: After::Wait(0..=0) }
        }
        // JSON can be well formed and still unusable, as with half of a surrogate pair.
        Outcome::Succeeded(json) => data::parse_stored(json.get()).map_or_else(Verdict::Failed, Verdict::Succeeded),
        Outcome::Retryable { failure, retry_after_ms } if made.number < retry.attempts => {
            let longest = millis(retry.longest_wait(made.number));
            let asked = retry_after_ms.unwrap_or(0).min(LONGEST_RETRY_AFTER_MS);
            let after = After::Wait(longest.div_ceil(2).max(asked)..=longest.max(asked));
            Verdict::Again { next: Attempt { number: made.number + 1, ..made }, cause: failure, after }
        }
        Outcome::Failed(failure) | Outcome::Retryable { failure, .. } => Verdict::Failed(failure),
        Outcome::Throttled { failure, retry_after_ms } => {
            Verdict::Again { next: made, cause: failure, after: After::Throttle(retry_after_ms) }
        }
        Outcome::Blocked(failure) => Verdict::Again { next: made, cause: failure, after: After::Resume },
        Outcome::Forbidden(failure) => Verdict::Again { next: made, cause: failure, after: After::Evidence },
        Outcome::Stopped => Verdict::Stopped(made),
        Outcome::Lost if made.losses + 1 < FATAL_LOSSES => {
            let cause = Failure::new(Code::WorkerLost, "its worker stopped answering");
            Verdict::Again { next: Attempt { losses: made.losses + 1, ..made }, cause, after: After::Wait(0..=0) }
        }
        Outcome::Lost => {
            let message =
                format!("{FATAL_LOSSES} workers died while running it; check its use of memory and the workers' logs");
            Verdict::Failed(Failure::new(Code::WorkerLost, message))
        }
    }
}
