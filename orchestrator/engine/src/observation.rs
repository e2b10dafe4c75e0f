//! What the engine has seen in a turn, for its caller's metrics, logs and traces. None of it holds an input or a result.

use std::sync::Arc;

use fanfold_common::action::QueueName;
use fanfold_common::failure::Code;
use fanfold_common::found_limit::FoundLimit;
use fanfold_common::ids::Path;
use fanfold_common::money::Usage;
use fanfold_common::run::{Spec, State};
use fanfold_common::time::Millis;

pub enum Observation {
    /// Of every queue that is in use.
    Loads(Vec<(QueueName, Load)>),
    Admitted {
        queue: QueueName,
        waited_ms: Millis,
    },
    AttemptEnded(EndedAttempt),
    Used(QueueName, Usage),
    /// The run has ended or paused.
    RunStopped {
        run: Arc<Spec>,
        state: State,
        at_ms: Millis,
    },
}

/// How one queue stands.
#[derive(Debug, Default, PartialEq)]
pub struct Load {
    pub running: usize,
    pub waiting: usize,
    /// What could run now under every limit, given workers enough.
    pub wanted: usize,
    /// Zero unless a worker offers it.
    pub slots_per_worker: usize,
    pub is_down: bool,
    pub found: FoundLimit,
}

pub struct EndedAttempt {
    pub run: Arc<Spec>,
    /// Absent if the item failed before its queue was known.
    pub queue: Option<QueueName>,
    pub step: Arc<str>,
    pub path: Path,
    pub number: u32,
    pub outcome: AttemptOutcome,
    /// A failure's message may quote data, so only its code is given.
    pub code: Option<Code>,
}

#[derive(Clone, Copy, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum AttemptOutcome {
    Succeeded,
    Failed,
    FellBack,
    Retried,
    Throttled,
    /// It failed in an outage, and waits at no attempt.
    Deferred,
}
