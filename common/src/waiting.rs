//! Why a run that is running has items that do not start.

use std::fmt;
use std::num::{NonZeroU32, NonZeroU64};

use serde::{Deserialize, Serialize};

use crate::action::QueueName;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WaitReason {
    Obstacle(Obstacle, QueueName),
    BackingOff,
    ManyFailures,
    NoLeader,
    Handover,
    QuietPeriod,
    /// With the broker's error.
    BrokerOutage(String),
}

impl fmt::Display for WaitReason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Obstacle(obstacle, queue) => return f.write_str(&obstacle.explain(queue)),
            Self::BackingOff => "items are waiting to be retried",
            Self::ManyFailures => "many items have failed, so it waits to see if one succeeds",
            Self::NoLeader => "no orchestrator is running; start `fanfold orchestrator`",
            Self::Handover => "the orchestrator is handing over",
            Self::QuietPeriod => {
                "Redis has restarted or failed over, so nothing starts until workers have stopped what it forgot"
            }
            Self::BrokerOutage(error) => error,
        })
    }
}

/// What keeps a queue's items waiting. They are listed by how much they need a person's attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Obstacle {
    NoWorker,
    Budget,
    BudgetMargin,
    Throttled,
    Suspect,
    Cap(usize),
    Jobs(NonZeroU32),
    QueueConcurrency(NonZeroU32),
    Tpm(NonZeroU64),
    Rpm(NonZeroU32),
    StepConcurrency(NonZeroU32),
    WorkersFull,
}

impl Obstacle {
    fn explain(self, queue: &QueueName) -> String {
        match (self, queue) {
            (Self::NoWorker, QueueName::Sleep) => "no worker is connected; start `fanfold worker`".into(),
            (Self::NoWorker, QueueName::Exec) => "no worker runs commands; start `fanfold worker --allow-exec`".into(),
            (Self::NoWorker, _) => format!(
                "no worker offers {queue}; run one with {} in its configuration",
                queue.section().unwrap_or_default()
            ),
            (Self::Budget, _) => "the calls that are running have reserved the rest of the budget".into(),
            (Self::BudgetMargin, _) => {
                format!("few calls to {queue} run at once, in case their thinking passes the budget")
            }
            (Self::Tpm(tpm), _) => format!("{queue} is paced to its `tpm` of {tpm}"),
            (Self::Throttled, _) => format!("{queue} answered 429, so its calls are held back"),
            (Self::Cap(cap), _) => format!("all {cap} slots of the cap are in use"),
            (Self::Jobs(jobs), _) => format!("the run is at its limit of -j {jobs}"),
            (Self::QueueConcurrency(most), _) => format!("{queue} is at its `concurrency` of {most}"),
            (Self::Rpm(rpm), _) => format!("{queue} is paced to its `rpm` of {rpm}"),
            (Self::StepConcurrency(most), _) => format!("a step is at its `concurrency` of {most}"),
            (Self::Suspect, _) => "items that were running when workers died are run one at a time".into(),
            (Self::WorkersFull, _) => {
                format!("every worker's slots for {queue} are in use; add workers or raise --slots")
            }
        }
    }
}
