use std::num::{NonZeroU32, NonZeroU64};

use fanfold_common::action::QueueName;

/// What keeps a lane's items waiting. The first is the one that most needs a person.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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
    pub fn explain(self, queue: &QueueName) -> String {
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
