//! The leader's logic, with no I/O and no clock of its own: notices go in, and a commit and messages come out.
//!
//! The `planner` decides which items exist, the `scheduler` which go now, and the `synthesizer` how their results
//! merge. Nothing here is stored as such. It is all rebuilt by planning again over the slots in the store.

mod admissions;
mod ended;
mod events;
mod node;
pub mod observation;
mod planner;
mod rehearsal;
mod run;
mod scheduler;
mod scope;
mod synthesizer;
mod verdict;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use fanfold_common::action::QueueName;
use fanfold_common::ids::{RunId, RunKey, Token, WorkerId};
use fanfold_common::money::Money;
use fanfold_common::records::{Admission, Commit, Hold, Offer, RunUpdate, Taken, Wanted};
use fanfold_common::run::{Page, Run, Spec, State, Status, Wish};
use fanfold_common::slot::{Outcome, Slot};
use fanfold_common::time::Millis;
use fanfold_common::waiting::WaitReason;
use fanfold_language::Program;
use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap};

use self::admissions::Admissions;
pub use self::admissions::Ticket;
use self::node::NodeId;
use self::observation::Observation;
pub use self::rehearsal::{PlannedItem, Rehearsal, Rehearsed};
pub use self::run::StoredPage;
use self::run::{LiveRun, Planning};
use self::scheduler::Scheduler;

/// How long one run may plan, and how long actions may be rendered, before the others get a turn.
const SLICE: Duration = Duration::from_millis(5);

/// Tells how much time has passed since any fixed moment.
pub type Stopwatch<'s> = &'s dyn Fn() -> Duration;

/// What one turn has decided. The commit must be stored before any message is published.
pub struct Turn {
    pub commit: Commit,
    pub messages: Vec<EncodedMessage>,
    pub observations: Vec<Observation>,
}

pub struct EncodedMessage {
    pub run: RunKey,
    pub queue: QueueName,
    pub body: Vec<u8>,
}

pub struct Settings {
    pub cap: usize,
    /// If set, no worker will ever offer another queue, so a run that needs one pauses rather than waits.
    pub only_queues: Option<Vec<QueueName>>,
    pub retention: Option<Duration>,
}

/// Items of one run that look for results in its stock.
pub struct Lookup {
    pub run: RunKey,
    pub format: u32,
    pub wanted: Vec<Wanted>,
    items: Vec<NodeId>,
}

pub struct Engine {
    desk: Desk,
    runs: FxHashMap<RunKey, LiveRun>,
    keys: FxHashMap<RunId, RunKey>,
    /// The runs that have changed since the last turn ended, each with what it has left to plan.
    touched: IndexMap<RunKey, Planning, FxBuildHasher>,
    /// When runs need a turn. An entry that is out of date costs only an idle turn.
    wakes: BTreeSet<(Millis, RunKey)>,
    stored_holds: Vec<Hold>,
}

/// What all runs share.
struct Desk {
    now: Millis,
    scheduler: Scheduler<NodeId>,
    admissions: Admissions,
    commit: Commit,
    messages: Vec<EncodedMessage>,
    observations: Vec<Observation>,
    random: fastrand::Rng,
    /// Why nothing at all is admitted.
    halt: Option<WaitReason>,
    only_queues: Option<Vec<QueueName>>,
    retention: Option<Duration>,
}

impl Engine {
    /// Tokens and the jitter of retries are drawn from `random`.
    pub fn new(Settings { cap, only_queues, retention }: Settings, random: fastrand::Rng) -> Self {
        let desk = Desk {
            now: 0,
            scheduler: Scheduler::new(cap),
            admissions: Admissions::default(),
            commit: Commit::default(),
            messages: Vec::new(),
            observations: Vec::new(),
            random,
            halt: None,
            only_queues,
            retention,
        };
        Self {
            desk,
            runs: FxHashMap::default(),
            keys: FxHashMap::default(),
            touched: IndexMap::default(),
            wakes: BTreeSet::new(),
            stored_holds: Vec::new(),
        }
    }

    pub fn set_time(&mut self, now: Millis) {
        self.desk.now = now;
        while let Some((_, run)) = self.wakes.first().copied().filter(|(at, _)| *at <= now) {
            self.wakes.pop_first();
            self.touch(run);
        }
    }

    /// Whether some run has more to plan, with no further notice.
    pub fn is_planning(&self) -> bool {
        !self.touched.is_empty()
    }

    /// When the engine next needs a turn, if no notice comes first.
    pub fn next_turn(&self) -> Option<Millis> {
        let at_once = self.is_planning().then_some(self.desk.now);
        let wake = self.wakes.first().map(|(at, _)| *at);
        [at_once, wake, self.desk.scheduler.next_opening(self.desk.now)].into_iter().flatten().min()
    }

    /// Takes the cap and the offers of all the live workers, and looks again at why each run waits.
    pub fn set_supply<'o>(&mut self, cap: usize, offers: impl Iterator<Item = &'o Offer>) {
        let Desk { scheduler, observations, now, .. } = &mut self.desk;
        scheduler.set_cap(cap);
        scheduler.set_offers(offers);
        observations
            .extend(scheduler.loads(*now).into_iter().map(|(queue, load)| Observation::Load(queue.clone(), load)));
        scheduler.prune();
        Vec::from_iter(self.runs.keys().copied()).into_iter().for_each(|run| self.touch(run));
    }

    /// Admits nothing while there is a reason.
    pub fn set_halt(&mut self, reason: Option<WaitReason>) {
        self.desk.halt = reason;
    }

    /// Counts an earlier leader's admission against the limits.
    pub fn inherit(&mut self, token: Token, admission: Admission) {
        let ticket = self.desk.admissions.open(token, admission, None);
        self.desk.scheduler.hold(
            ticket.admission.slot.run,
            &ticket.lane(),
            ticket.admission.reserved.unwrap_or_default(),
            self.desk.now,
        );
    }

    pub fn inherit_holds(&mut self, holds: Vec<Hold>) {
        holds.iter().for_each(|hold| self.desk.scheduler.supply(&hold.queue).keep_to(hold));
        self.stored_holds = holds;
    }

    pub fn admission(&self, token: Token) -> Option<&Ticket> {
        self.desk.admissions.get(token)
    }

    /// Stops the items of every run that is not in memory, such as one that was deleted.
    pub fn stop_unwanted(&mut self) {
        self.desk.admissions.stop_runs(|run| !self.runs.contains_key(&run));
    }

    /// Takes what the store now has under `id`. Returns the run if it must be [started](Self::start).
    pub fn run_changed(&mut self, id: &RunId, mut stored: Option<Run>) -> Option<Run> {
        if let Some(key) = self.keys.get(id).copied() {
            self.touch(key);
            let live = self.runs.get_mut(&key)?;
            match &mut stored {
                Some(run) if run.spec.key == key && run.controls.generation == live.controls.generation => {
                    live.steer(run.controls.clone(), &mut self.desk);
                    return None;
                }
                // What has landed in this turn is not in the stored status yet.
                Some(run) if run.spec.key == key => {
                    run.status.spent = live.spent;
                    run.status.reserved = Money::ZERO;
                    run.status.overruns = live.overruns.clone();
                }
                _ => self.desk.admissions.stop_runs(|run| run == key),
            }
            self.let_go(key);
        }
        stored.filter(|run| !run.is_at_rest())
    }

    pub fn start(&mut self, run: Run, program: Arc<Program>) {
        let key = run.spec.key;
        if run.status.generation > 0 && run.status.paging.next_row == 0 {
            self.desk.scheduler.forgive_all(self.desk.now);
        }
        self.keys.insert(run.spec.id.clone(), key);
        self.runs.insert(key, LiveRun::new(run, program, &mut self.desk));
        self.touch(key);
    }

    /// Pauses a run that this version cannot run, and leaves its data as it is.
    pub fn refuse(&mut self, Run { spec, controls, status }: Run, reason: String) {
        let status = Status { items_running: 0, is_pausing: false, waiting: None, ..status };
        let status = match controls.wish {
            Wish::Cancel => Status { state: State::Cancelled, ended_ms: Some(self.desk.now), ..status }
                .kept_for(self.desk.retention),
            Wish::Run | Wish::Pause => Status { state: State::Paused, reason: Some(reason), ..status },
        };
        self.let_go(spec.key);
        self.desk.commit.runs.push(RunUpdate { status: Some(status), ..RunUpdate::of(&spec) });
    }

    pub fn claimed(&mut self, worker: WorkerId, token: Token) {
        let Some(key) = self.admission(token).map(|ticket| ticket.admission.slot.run) else { return };
        self.touch(key);
        if let (Some(ticket), Some(run)) = (self.desk.admissions.get(token), self.runs.get_mut(&key)) {
            ticket.item.into_iter().for_each(|item| run.claimed(item, worker, &ticket.admission));
        }
    }

    /// A token that is not open has been seen before, and changes nothing.
    pub fn landed(&mut self, token: Token, slot: Option<Slot>) {
        let Some(ticket) = self.desk.admissions.close(token) else { return };
        let key = ticket.admission.slot.run;
        self.desk.commit.closed.push(token);
        self.desk.commit.stopped.extend(ticket.may_be_stopping().then_some(token));
        let reserved = ticket.admission.reserved.unwrap_or_default();
        // A call that was made and whose usage is unknown may have used all that was reserved for it.
        let supply = self.desk.scheduler.supply(&ticket.admission.permit.queue);
        let price = ticket.admission.attempt.price.or(supply.limits.price);
        let used = slot.as_ref().map(|slot| slot.usage.map_or(reserved, |tokens| tokens.at(price))).unwrap_or_default();
        if ticket.admission.reserved.is_some() {
            supply.settle(reserved.tokens(), used.tokens(), self.desk.now);
            self.desk.observations.push(Observation::Used(ticket.admission.permit.queue.clone(), used));
        }
        self.desk.scheduler.release(key, &ticket.lane(), reserved);
        self.touch(key);
        match self.runs.get_mut(&key) {
            Some(run) => {
                run.charge(&ticket.admission, used, slot.as_ref().is_some_and(Slot::has_answer));
                run.landed(ticket.item, ticket.admission, slot, &mut self.desk);
            }
            None => self.desk.scheduler.forget(key),
        }
    }

    /// Closes an admission whose report cannot be read, and pauses its run. The result slot is left as it is.
    pub fn landed_unreadable(&mut self, token: Token, reason: String) {
        let Some(Ticket { admission, .. }) = self.admission(token) else { return };
        let slot = Slot::by_leader(admission.attempt, self.desk.now, Outcome::Stopped);
        self.pause(admission.slot.run, reason);
        self.landed(token, Some(slot));
    }

    /// Starts nothing more of a run that is in memory.
    pub fn pause(&mut self, key: RunKey, reason: String) {
        self.touch(key);
        if let Some(run) = self.runs.get_mut(&key) {
            run.pause(reason);
        }
    }

    /// The key of a run that is in memory.
    pub fn key_of(&self, id: &RunId) -> Option<RunKey> {
        self.keys.get(id).copied()
    }

    /// Plans what the notices have made possible. Returns the pages to [load](Self::load) before it can plan more.
    pub fn plan(&mut self, stopwatch: Stopwatch) -> Vec<(Arc<Spec>, Page)> {
        let mut wanted = Vec::new();
        for (key, planning) in &mut self.touched {
            let (Some(run), began) = (self.runs.get_mut(key), stopwatch()) else { continue };
            run.begin_turn(self.desk.now);
            *planning = run.plan(&mut self.desk, || stopwatch() - began > SLICE);
            if let Planning::Needs(page) = planning {
                wanted.push((run.spec.clone(), *page));
            }
        }
        wanted
    }

    /// For each run that reuses results, the items to look up. Each lookup must be [answered](Self::found).
    pub fn lookups(&mut self) -> Vec<Lookup> {
        let lookup = |key: &RunKey| {
            let run = self.runs.get_mut(key)?;
            let (items, wanted): (Vec<_>, _) = run.take_seekers(&mut self.desk).into_iter().unzip();
            (!items.is_empty()).then_some(Lookup { run: *key, format: run.spec.format, items, wanted })
        };
        self.touched.keys().filter_map(lookup).collect()
    }

    pub fn found(&mut self, lookup: Lookup, taken: Taken) {
        if let Some(run) = self.runs.get_mut(&lookup.run) {
            run.found(lookup.items, taken, &mut self.desk);
        }
    }

    pub fn load(&mut self, run: RunKey, page: Page, stored: StoredPage) {
        if let Some(run) = self.runs.get_mut(&run) {
            run.load(page, stored);
        }
    }

    /// Admits what may go now, and gathers all that must be stored. It follows [`plan`](Self::plan).
    pub fn end_turn(&mut self, stopwatch: Stopwatch) -> Turn {
        let to_stop = self.desk.admissions.take_stops();
        let began = stopwatch();
        while self.desk.halt.is_none()
            && let Some((key, item)) = self.desk.scheduler.next(self.desk.now)
        {
            let run = self.runs.get_mut(&key).expect("a run that is let go leaves the scheduler");
            run.admit(item, &mut self.desk);
            let is_late = stopwatch() - began > SLICE;
            let planning = self.touched.entry(key).or_insert(Planning::Done);
            if is_late || run.is_planning() {
                *planning = Planning::OutOfTime;
            }
            if is_late {
                break;
            }
        }
        for (key, planning) in std::mem::take(&mut self.touched) {
            let other_runs = self.runs.len().saturating_sub(1);
            let Some(run) = self.runs.get_mut(&key) else { continue };
            let wake = run.report(other_runs, &mut self.desk);
            if run.is_at_rest() {
                self.let_go(key);
            } else if planning != Planning::Done || run.is_planning() || run.can_seek(&self.desk) {
                self.touched.insert(key, planning);
            } else {
                self.wakes.extend(wake.map(|at| (at, key)));
            }
        }
        let Desk { commit, messages, observations, scheduler, now, .. } = &mut self.desk;
        let holds = scheduler.holds(*now);
        if holds.iter().any(|hold| !self.stored_holds.contains(hold)) {
            commit.holds = Some(holds.clone());
            self.stored_holds = holds;
        }
        Turn {
            commit: Commit { to_stop, ..std::mem::take(commit) },
            messages: std::mem::take(messages),
            observations: std::mem::take(observations),
        }
    }

    /// Takes back a commit that was not stored, to be part of the next.
    pub fn postpone(&mut self, commit: Commit) {
        self.desk.commit = commit;
    }

    fn touch(&mut self, key: RunKey) {
        if let Some(run) = self.runs.get_mut(&key) {
            run.begin_turn(self.desk.now);
            self.touched.entry(key).or_insert(Planning::Done);
        }
    }

    fn let_go(&mut self, key: RunKey) {
        let Some(run) = self.runs.remove(&key) else { return };
        self.keys.remove(&run.spec.id);
        if self.desk.scheduler.held_by(key) > 0 {
            self.desk.admissions.orphan(key);
        }
        self.desk.scheduler.forget(key);
    }
}

#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
