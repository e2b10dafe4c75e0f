use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Json;
use crate::failure::Failure;
use crate::ids::{AnswerId, Digest, Fingerprint, Path, RunKey, WorkerId};
use crate::money::{Price, Tokens, Usage};
use crate::run::Page;
use crate::signals::Signals;
use crate::time::Millis;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlotAddress {
    pub run: RunKey,
    pub page: Page,
    pub path: Path,
}

/// The latest attempt of an item. It says all that the leader needs to decide what happens to the item next.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Slot {
    pub attempt: Attempt,
    /// Absent when the leader gave the verdict itself, as for a deadline.
    pub worker: Option<WorkerId>,
    pub started_ms: Millis,
    pub ended_ms: Millis,
    pub outcome: Outcome,
    /// The model, or the handler's version.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version: Option<Arc<str>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fingerprint: Option<Fingerprint>,
    /// Absent if it is unknown, which is not the same as nothing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub usage: Option<Tokens>,
    /// The end of a failed response, or of a program's log.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output: Option<String>,
    #[serde(default, skip_serializing_if = "Signals::is_empty")]
    pub signals: Signals,
    /// The answer that this is a copy of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub copy_of: Option<AnswerId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    /// The hash of the rendered action. A slot answers only the action that it was filled for.
    pub action: Digest,
    /// How many times the run had been resumed.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub generation: u32,
    /// Counts from 1.
    pub number: u32,
    /// How many workers were lost while running this item, before this attempt.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub losses: u32,
    /// Tells apart the copies that `repeat` makes of one action.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub copy: u32,
    /// When the item's `deadline` ends, so that a new leader does not start it afresh.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deadline_ms: Option<Millis>,
    /// The price at which the leader admitted it. Workers come and go, and their own configurations may have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub price: Option<Price>,
    /// Which of the step's providers it goes to, counting from 0.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub choice: u32,
    /// Whether it has more room than the action's `max_tokens`, because an answer was cut off there.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_more_room: bool,
    /// Whether it was in a line when its worker was lost. With a permit to itself, another loss can be held against it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub avoids_lines: bool,
}

impl Slot {
    /// Whether a model wrote something, whether or not that was usable.
    pub fn has_answer(&self) -> bool {
        matches!(self.outcome, Outcome::Succeeded(_)) || self.usage.is_some_and(|tokens| tokens.output_tokens > 0)
    }

    pub fn took_ms(&self) -> Millis {
        self.ended_ms.saturating_sub(self.started_ms)
    }

    pub fn result_bytes(&self) -> usize {
        if let Outcome::Succeeded(json) = &self.outcome { json.get().len() } else { 0 }
    }

    pub fn memory(&self) -> usize {
        size_of::<Self>() + self.result_bytes()
    }

    /// What an admitted call used. One that was made and whose usage is unknown may have used all that was reserved.
    pub fn used(slot: Option<&Self>, reserved: Usage, price: Option<Price>) -> Usage {
        slot.map(|slot| slot.usage.map_or(reserved, |tokens| tokens.at(price))).unwrap_or_default()
    }

    pub fn by_leader(attempt: Attempt, now: Millis, outcome: Outcome) -> Self {
        Self {
            attempt,
            worker: None,
            started_ms: now,
            ended_ms: now,
            outcome,
            version: None,
            fingerprint: None,
            usage: None,
            output: None,
            signals: Signals::default(),
            copy_of: None,
        }
    }
}

impl Attempt {
    pub fn first(action: Digest, generation: u32) -> Self {
        Self {
            action,
            generation,
            number: 1,
            losses: 0,
            copy: 0,
            deadline_ms: None,
            price: None,
            choice: 0,
            has_more_room: false,
            avoids_lines: false,
        }
    }

    /// What `dedupe` matches on.
    pub fn dedupe_key(&self) -> Digest {
        Digest::of(format!("dedupe {} {}", self.action, self.copy).as_bytes())
    }

    /// What `--reuse` matches on.
    pub fn reuse_key(&self, version: Option<&str>) -> Digest {
        Digest::of(format!("{} {} {}", self.action, self.copy, version.unwrap_or_default()).as_bytes())
    }
}

fn is_zero(count: &u32) -> bool {
    *count == 0
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Succeeded(Json),
    /// Another attempt cannot help.
    Failed(Failure),
    /// Another attempt may help, if one is left.
    Retryable {
        failure: Failure,
        retry_after_ms: Option<Millis>,
    },
    /// The service asks everyone to slow down. It costs no attempt.
    Throttled {
        failure: Failure,
        retry_after_ms: Option<Millis>,
    },
    /// Something is wrong that is not this item's fault, such as a key. The run pauses.
    Blocked(Failure),
    /// A provider's 403, which may be about the account or about this item alone. Other items' fates decide.
    Forbidden(Failure),
    /// The worker's lease ran out. It costs no attempt.
    Lost,
    /// It was stopped, or lost in a line, and may have been paid for. It costs no attempt.
    Stopped,
}

impl Outcome {
    pub fn failure(&self) -> Option<&Failure> {
        match self {
            Self::Failed(failure)
            | Self::Blocked(failure)
            | Self::Forbidden(failure)
            | Self::Retryable { failure, .. }
            | Self::Throttled { failure, .. } => Some(failure),
            Self::Succeeded(_) | Self::Lost | Self::Stopped => None,
        }
    }

    pub fn retryable(failure: Failure) -> Self {
        Self::Retryable { failure, retry_after_ms: None }
    }
}
