//! Why a run that is running has items that do not start.

use std::fmt;
use std::num::{NonZeroU32, NonZeroU64};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::action::QueueName;
use crate::limits::DEFAULT_QUEUE_CONCURRENCY;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WaitReason {
    Obstacle(Obstacle, QueueName),
    /// With the cause that a worker gave.
    Withdrawn(QueueName, Arc<str>),
    BackingOff,
    ManyFailures,
    NoLeader,
    Handover,
    QuietPeriod,
    IncompatibleWorkers,
    StoreFull,
    LeaderFull,
    SlowTemplate,
    /// With the broker's error.
    BrokerOutage(String),
}

impl WaitReason {
    /// Whether the wait may last until somebody mends something.
    pub fn needs_attention(&self) -> bool {
        matches!(
            self,
            Self::Obstacle(Obstacle::NoWorker | Obstacle::Outage(_), _)
                | Self::Withdrawn(..)
                | Self::IncompatibleWorkers
                | Self::StoreFull
                | Self::BrokerOutage(_)
        )
    }
}

impl fmt::Display for WaitReason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Obstacle(obstacle, queue) => return f.write_str(&obstacle.explain(queue)),
            Self::Withdrawn(queue, cause) => {
                return write!(f, "its workers have withdrawn {queue}, and try it again now and then: {cause}");
            }
            Self::BackingOff => "items are waiting to be retried",
            Self::ManyFailures => "many items have failed, so it waits to see if one succeeds",
            Self::NoLeader => "no orchestrator is running; start `fanfold orchestrator`",
            Self::Handover => "the orchestrator is handing over",
            Self::QuietPeriod => {
                "Redis has restarted or failed over, or the namespace has moved, so nothing starts until workers have \
                 stopped what it may have forgotten"
            }
            Self::IncompatibleWorkers => {
                "the workers and the orchestrator are of releases that do not work together; upgrade the older ones"
            }
            Self::StoreFull => {
                "Redis is near its `maxmemory`, so it waits for room; delete old runs or raise the limit"
            }
            Self::LeaderFull => "other runs fill the orchestrator's `memory_limit`, so it waits until some have ended",
            Self::SlowTemplate => "one of its templates is taking long",
            Self::BrokerOutage(error) => error,
        })
    }
}

/// What keeps a queue's items waiting. They are listed by how much they need a person's attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Obstacle {
    NoWorker,
    Outage(OutageKind),
    Budget,
    BudgetMargin,
    Throttled,
    Suspect,
    Cap(usize),
    Jobs(NonZeroU32),
    QueueConcurrency(NonZeroU32),
    Tpm(NonZeroU64),
    Rpm(NonZeroU32),
    FoundRate,
    FoundConcurrency,
    DefaultConcurrency,
    StepConcurrency(NonZeroU32),
    WorkersFull,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OutageKind {
    /// It refuses the key, the account or the model.
    Refusing,
    Unreachable,
    Unavailable,
    Failing,
    AskedToWait,
}

impl OutageKind {
    fn explain(self) -> &'static str {
        match self {
            Self::Refusing => "it refuses every call; check its key, quota and settings",
            Self::Unreachable => "it cannot be reached",
            Self::Unavailable => "it says that it is overloaded or out of service",
            Self::Failing => "different items fail alike, and none succeeds",
            Self::AskedToWait => "it has asked for a wait",
        }
    }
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
            (Self::Outage(kind), _) => {
                format!("{queue} is down ({}); its items wait, and go on once a probe succeeds", kind.explain())
            }
            (Self::FoundRate, _) => format!("{queue} is paced to the rate that it was found to allow"),
            (Self::FoundConcurrency, _) => format!("{queue} has as many calls at once as it was found to take"),
            (Self::DefaultConcurrency, _) => {
                format!(
                    "{queue} is at the default of {DEFAULT_QUEUE_CONCURRENCY} at once; set a `concurrency` for more"
                )
            }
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
