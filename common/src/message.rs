use serde::{Deserialize, Serialize};

use crate::Json;
use crate::action::QueueName;
use crate::ids::{Digest, Token};
use crate::slot::{Attempt, SlotAddress};
use crate::time::Millis;
use crate::trace::TraceParent;

/// The one AMQP message of one admitted item. Every format keeps these fields, so that a worker which cannot read the
/// action can still say so.
#[derive(Debug, Serialize, Deserialize)]
pub struct Message {
    pub format: u32,
    pub token: Token,
    pub queue: QueueName,
    /// Absent if the item has a permit to itself, and so starts at once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<Line>,
    pub slot: SlotAddress,
    pub attempt: Attempt,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout_ms: Option<Millis>,
    /// Whether the leader wants to hear when it starts, for a `started` event.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub announce: bool,
    /// What was wrong with the last answer, for a model that is asked again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub correction: Option<String>,
    pub action: Json,
    /// The attempt's span, which a worker makes from the message's header.
    #[serde(skip)]
    pub trace: Option<TraceParent>,
}

/// How long an item may wait in a line before it is handed back.
pub const LONGEST_WAIT_IN_LINE_MS: Millis = 100;

/// Items at one worker that count against the same limits and share some permits. They start in the order of their
/// tokens, each as soon as fewer of them are running than its `width`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Line {
    /// The token of its first item.
    pub id: Token,
    /// It never falls from one item to the next.
    pub width: u32,
}

impl Message {
    pub const FORMAT: u32 = 1;

    /// The same for every attempt of an item, and different for any other item or action.
    pub fn idempotency_key(&self) -> Digest {
        Digest::of(format!("{} {} {}", self.slot.run, self.slot.path, self.attempt.action).as_bytes())
    }
}
