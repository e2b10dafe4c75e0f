//! Every Redis key. They share one hash tag, because a report touches the namespace's keys and a run's at once.

use fanfold_common::ids::{RunId, RunKey};
use fanfold_common::run::Page;

pub struct Keys {
    prefix: String,
    /// String, with an expiry: the leading candidate, its epoch and its protocol.
    pub leader: String,
    /// Hash: which Redis process the last leader saw, and until when admissions wait after it changed.
    pub server: String,
    /// Hash: the time by which workers' leases run, and the length of the leader's.
    pub clock: String,
    /// Stream of notices for the leader.
    pub inbox: String,
    /// Hash of cohorts of admissions. Only the leader writes it.
    pub admissions: String,
    /// Hash of token to the worker that owns it. A token leaves it when it is reported.
    pub owners: String,
    /// Set of the tokens whose owners have said that they have started.
    pub started: String,
    /// Set of tokens that their owners should stop.
    pub to_stop: String,
    /// Sorted set of workers, by the end of their leases.
    pub leases: String,
    /// Sorted set of the workers that have left, by when to forget them.
    pub departed: String,
    /// Hash of worker to its registration.
    pub offers: String,
    /// String: what a new leader inherits of the queues.
    pub queues: String,
    /// String: the live cap.
    pub cap: String,
    /// Set of the replies that the intake owes.
    pub replies: String,
    /// Sorted set of every run's listing, all with one score.
    pub runs: String,
    /// Hash of run key to an upload that has not been submitted.
    pub uploads: String,
    /// Set of the run ids that a new leader must load.
    pub active: String,
    /// Set of the ids of paused runs.
    pub paused: String,
    /// Hash of run id to how many leaders in a row have died before they had caught up with it.
    pub deaths: String,
    /// Sorted set of run ids, by when they ended.
    pub ended: String,
    /// Sorted set of the keys of runs that have pointers, by when they last recorded one.
    pub with_pointers: String,
    /// Pub/sub channel of the runs that have changed.
    pub run_channel: String,
    /// Pub/sub channel that announces a stop or a new leader. It is apart, so that workers are not woken by every run.
    pub stop_channel: String,
}

impl Keys {
    pub fn new(namespace: &str) -> Self {
        let prefix = format!("fanfold:{{{namespace}}}");
        let key = |name: &str| format!("{prefix}:{name}");
        Self {
            leader: key("leader"),
            server: key("server"),
            clock: key("clock"),
            inbox: key("inbox"),
            admissions: key("admissions"),
            owners: key("holders"),
            started: key("started"),
            to_stop: key("to_stop"),
            leases: key("leases"),
            departed: key("departed"),
            offers: key("offers"),
            queues: key("holds"),
            cap: key("cap"),
            replies: key("replies"),
            runs: key("runs"),
            uploads: key("uploads"),
            active: key("active"),
            paused: key("paused"),
            deaths: key("deaths"),
            ended: key("ended"),
            with_pointers: key("with_pointers"),
            run_channel: key("run_bell"),
            stop_channel: key("stop_bell"),
            prefix,
        }
    }

    /// Hash of `key`, `revision`, `spec`, `controls` and `status`.
    pub fn run(&self, id: &RunId) -> String {
        format!("{}:run:{id}", self.prefix)
    }

    /// String: the pinned workflow. It exists exactly as long as the run does, so writes check it.
    pub fn bundle(&self, run: RunKey) -> String {
        format!("{}:bundle:{run}", self.prefix)
    }

    /// List of input rows.
    pub fn inputs(&self, run: RunKey) -> String {
        format!("{}:inputs:{run}", self.prefix)
    }

    /// Hash of the answers that the run may still reuse, and of the outcomes that its equal items share.
    pub fn cache(&self, run: RunKey) -> String {
        format!("{}:stock:{run}", self.prefix)
    }

    /// List of chunks of pointers, by which later runs find its answers.
    pub fn pointers(&self, run: RunKey) -> String {
        format!("{}:pointers:{run}", self.prefix)
    }

    /// Hash of path to slot.
    pub fn slots(&self, run: RunKey, page: Page) -> String {
        format!("{}:slots:{run}:{}", self.prefix, page.0)
    }

    /// Hash of row number to its result.
    pub fn results(&self, run: RunKey) -> String {
        format!("{}:results:{run}", self.prefix)
    }

    /// List of chunks of JSON lines.
    pub fn events(&self, run: RunKey) -> String {
        format!("{}:events:{run}", self.prefix)
    }
}
