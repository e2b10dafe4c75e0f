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
mod renderer;
mod replay;
mod room;
mod run;
mod scheduler;
mod scope;
mod synthesizer;
mod verdict;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use fanfold_common::action::QueueName;
use fanfold_common::ids::{RunId, RunKey, Series, Token, WorkerId};
use fanfold_common::money::Money;
use fanfold_common::records::{Admission, Commit, QueueRecord, RunUpdate};
use fanfold_common::reuse::{Taken, Wanted};
use fanfold_common::run::{DesiredState, Run, Spec, State, Status};
use fanfold_common::slot::{Outcome, Slot};
use fanfold_common::time::Millis;
use fanfold_common::waiting::WaitReason;
use fanfold_language::Program;
use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap};

pub use self::admissions::OpenAdmission;
use self::admissions::{Admissions, grant_of};
use self::node::NodeId;
use self::observation::Observation;
pub use self::renderer::Renderer;
pub use self::replay::{PlannedItem, Replay, Replayed};
use self::room::{LeaderRoom, StoreRoom};
pub use self::run::StoredRows;
use self::run::{LiveRun, Planning, too_large};
pub use self::scheduler::{AddressedOffer, Cap};
use self::scheduler::{Evidence, Scheduler};
pub use self::scope::{Scope, ScopeId};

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
    pub worker: WorkerId,
    pub body: Vec<u8>,
}

pub struct Settings {
    pub cap: Cap,
    /// If set, no worker will ever offer another queue, so a run that needs one pauses rather than waits.
    pub only_queues: Option<Vec<QueueName>>,
    pub retention: Option<Duration>,
    /// In bytes.
    pub memory_limit: usize,
}

/// Items of one run that look for earlier answers.
pub struct Lookup {
    pub run: Arc<Spec>,
    pub wanted: Vec<Wanted>,
    items: Vec<NodeId>,
}

pub struct Engine {
    context: Context,
    runs: FxHashMap<RunKey, LiveRun>,
    keys: FxHashMap<RunId, RunKey>,
    /// The runs that have changed since the last turn ended, each with what it has left to plan.
    touched: IndexMap<RunKey, Planning, FxBuildHasher>,
    /// When runs need a turn. An entry that is out of date costs only an idle turn.
    wakes: BTreeSet<(Millis, RunKey)>,
    stored_queues: Vec<QueueRecord>,
}

/// What all runs share.
struct Context {
    now: Millis,
    scheduler: Scheduler<NodeId>,
    admissions: Admissions,
    leader_room: LeaderRoom,
    store_room: StoreRoom,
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
    /// Its tokens are of `series`, and the jitter of retries is drawn from `random`.
    pub fn new(
        Settings { cap, only_queues, retention, memory_limit }: Settings,
        series: Series,
        random: fastrand::Rng,
    ) -> Self {
        let context = Context {
            now: 0,
            scheduler: Scheduler::new(cap),
            admissions: Admissions::new(series),
            leader_room: LeaderRoom { limit: memory_limit, held: 0 },
            store_room: StoreRoom::default(),
            commit: Commit::default(),
            messages: Vec::new(),
            observations: Vec::new(),
            random,
            halt: None,
            only_queues,
            retention,
        };
        Self {
            context,
            runs: FxHashMap::default(),
            keys: FxHashMap::default(),
            touched: IndexMap::default(),
            wakes: BTreeSet::new(),
            stored_queues: Vec::new(),
        }
    }

    pub fn set_time(&mut self, now: Millis) {
        self.context.now = now;
        while let Some((_, run)) = self.wakes.first().copied().filter(|(at, _)| *at <= now) {
            self.wakes.pop_first();
            self.touch(run);
        }
    }

    /// Whether a run has more to plan, with no further notice.
    pub fn is_planning(&self, id: &RunId) -> bool {
        self.keys.get(id).is_some_and(|key| self.touched.contains_key(key))
    }

    /// When the engine next needs a turn, if no notice comes first.
    pub fn next_turn(&self) -> Option<Millis> {
        let at_once = (!self.touched.is_empty()).then_some(self.context.now);
        let wake = self.wakes.first().map(|(at, _)| *at);
        [at_once, wake, self.context.scheduler.next_opening(self.context.now)].into_iter().flatten().min()
    }

    /// Takes the cap and the offers of all the live workers, and looks again at why each run waits.
    pub fn set_offers<'o>(&mut self, cap: Cap, offers: impl Iterator<Item = AddressedOffer<'o>>) {
        let Context { scheduler, observations, now, .. } = &mut self.context;
        scheduler.set_cap(cap);
        scheduler.set_offers(offers);
        let loads = scheduler.loads(*now).into_iter().map(|(queue, load)| (queue.clone(), load));
        observations.push(Observation::Loads(loads.collect()));
        scheduler.prune(*now);
        Vec::from_iter(self.runs.keys().copied()).into_iter().for_each(|run| self.touch(run));
    }

    /// Whether a run is still being planned, and has got no further than under the leader before.
    pub fn is_catching_up(&self, id: &RunId) -> bool {
        let is_behind = |key: &RunKey| {
            let run = &self.runs[key];
            (self.touched.contains_key(key) || run.is_rendering()) && !run.has_ended_new_rows()
        };
        self.keys.get(id).is_some_and(is_behind)
    }

    /// Admits nothing while there is a reason.
    pub fn set_halt(&mut self, reason: Option<WaitReason>) {
        self.context.halt = reason;
    }

    /// Counts an earlier leader's admission against the limits.
    pub fn inherit(&mut self, token: Token, admission: Admission) {
        let call = self.context.scheduler.acquire(&grant_of(&admission), 0, self.context.now);
        self.context.admissions.open(token, admission, call, None);
    }

    pub fn inherit_queues(&mut self, queues: Vec<QueueRecord>) {
        for record in queues.iter().map(|record| record.clone().as_of(self.context.now)) {
            self.context.scheduler.queue_state(&record.queue).inherit(&record);
        }
        self.stored_queues = queues;
    }

    /// Whether it is time for a new engine, with a new series.
    pub fn is_low_on_tokens(&self) -> bool {
        self.context.admissions.is_low_on_tokens()
    }

    pub fn admission(&self, token: Token) -> Option<&OpenAdmission> {
        self.context.admissions.get(token)
    }

    /// Stops the items of every run that is not in memory, such as one that was deleted.
    pub fn stop_unwanted(&mut self) {
        self.context.admissions.stop_runs(|run| !self.runs.contains_key(&run));
    }

    /// Takes what the store now has under `id`. Returns the run if it must be [started](Self::start).
    pub fn run_changed(&mut self, id: &RunId, mut stored: Option<Run>) -> Option<Run> {
        if let Some(key) = self.keys.get(id).copied() {
            self.touch(key);
            let live = self.runs.get_mut(&key)?;
            match &mut stored {
                Some(run) if run.spec.key == key && run.controls.generation == live.controls.generation => {
                    live.update_controls(run.controls.clone(), &mut self.context);
                    return None;
                }
                // What has been reported in this turn is not in the stored status yet.
                Some(run) if run.spec.key == key => {
                    run.status.spent = live.spent;
                    run.status.reserved = Money::ZERO;
                    run.status.overruns = live.overruns.clone();
                }
                _ => self.context.admissions.stop_runs(|run| run == key),
            }
            self.unload(key);
        }
        stored.filter(|run| !run.is_inactive())
    }

    pub fn start(&mut self, run: Run, program: Arc<Program>, renderer: Box<dyn Renderer>) {
        if run.spec.input_memory > self.context.leader_room.for_one_run() {
            let reason = too_large(run.spec.input_memory, &self.context.leader_room);
            return self.refuse(run, reason);
        }
        let key = run.spec.key;
        if run.status.generation > 0 && run.status.paging.next_row == 0 {
            let Context { scheduler, now, .. } = &mut self.context;
            program.queues.iter().for_each(|queue| scheduler.queue_state(queue).clear_holds(*now));
        }
        if run.spec.batch.is_some() && run.status.paging.next_row == 0 {
            self.context.scheduler.probe_now(self.context.now);
        }
        self.keys.insert(run.spec.id.clone(), key);
        self.runs.insert(key, LiveRun::new(run, program, renderer, &mut self.context));
        self.touch(key);
    }

    /// Pauses a run that this version cannot run, and leaves its data as it is.
    pub fn refuse(&mut self, Run { spec, controls, status }: Run, reason: String) {
        let status = Status { items_running: 0, is_pausing: false, waiting: None, ..status };
        let status = match controls.desired {
            DesiredState::Cancel => Status { state: State::Cancelled, ended_ms: Some(self.context.now), ..status }
                .kept_for(self.context.retention),
            DesiredState::Run | DesiredState::Pause => Status { state: State::Paused, reason: Some(reason), ..status },
        };
        self.unload(spec.key);
        self.context.commit.runs.push(RunUpdate { status: Some(status), ..RunUpdate::of(&spec) });
    }

    pub fn started(&mut self, worker: WorkerId, token: Token) {
        let Some(key) = self.admission(token).map(|open| open.admission.slot.run) else { return };
        self.touch(key);
        if let (Some(open), Some(run)) = (self.context.admissions.get(token), self.runs.get_mut(&key)) {
            open.item.into_iter().for_each(|item| run.started(item, worker, &open.admission));
        }
    }

    /// A token that is not open has been seen before, and changes nothing.
    pub fn reported(&mut self, token: Token, slot: Option<Slot>) {
        let Some(open) = self.context.admissions.close(token) else { return };
        let key = open.admission.slot.run;
        self.context.commit.closed.push(token);
        if open.may_be_stopping() {
            self.context.commit.stopped.push(token);
        }
        self.context.store_room.note_result(slot.as_ref().map_or(0, Slot::result_bytes));
        let grant = grant_of(&open.admission);
        let offered_price = self.context.scheduler.queue_state(&grant.permit.queue).offered.limits.price;
        let used = Slot::used(slot.as_ref(), grant.reserved, open.admission.attempt.price.or(offered_price));
        if open.admission.reserved.is_some() {
            self.context.observations.push(Observation::Used(grant.permit.queue.clone(), used));
        }
        let evidence = match (self.runs.get(&key), open.item, &slot) {
            (Some(run), Some(item), Some(slot)) => run.evidence_of(item, slot),
            _ => Evidence::Ignored,
        };
        self.context.scheduler.release(&grant, open.call, slot.as_ref(), evidence, self.context.now);
        self.touch(key);
        match self.runs.get_mut(&key) {
            Some(run) => {
                run.charge(&open.admission, used, slot.as_ref().is_some_and(Slot::has_answer));
                run.reported(open.item, open.admission, open.call, slot, &mut self.context);
            }
            None => self.context.scheduler.forget(key),
        }
    }

    /// Closes an admission whose report cannot be read, and pauses its run. The result slot is left as it is.
    pub fn reported_unreadable(&mut self, token: Token, reason: String) {
        let Some(OpenAdmission { admission, .. }) = self.admission(token) else { return };
        let slot = Slot::by_leader(admission.attempt, self.context.now, Outcome::Stopped);
        self.pause(admission.slot.run, reason);
        self.reported(token, Some(slot));
    }

    /// Starts nothing more of a run that is in memory.
    pub fn pause(&mut self, key: RunKey, reason: String) {
        self.touch(key);
        if let Some(run) = self.runs.get_mut(&key) {
            run.pause(reason);
        }
    }

    pub fn is_loaded(&self, key: RunKey) -> bool {
        self.runs.contains_key(&key)
    }

    /// The key of a run that is in memory.
    pub fn key_of(&self, id: &RunId) -> Option<RunKey> {
        self.keys.get(id).copied()
    }

    /// Plans what the notices have made possible. Returns the rows to [load](Self::load) before it can plan more.
    pub fn plan(&mut self, stopwatch: Stopwatch) -> Vec<(Arc<Spec>, Range<usize>)> {
        let mut wanted = Vec::new();
        for (key, planning) in &mut self.touched {
            let (Some(run), began) = (self.runs.get_mut(key), stopwatch()) else { continue };
            run.begin_turn(self.context.now);
            *planning = run.plan(&mut self.context, || stopwatch() - began > SLICE);
            if let Planning::Needs(rows) = planning {
                wanted.push((run.spec.clone(), rows.clone()));
            }
        }
        wanted
    }

    /// For each run that reuses results, the items to look up. Each lookup must be [answered](Self::found).
    pub fn lookups(&mut self) -> Vec<Lookup> {
        let lookup = |key: &RunKey| {
            let run = self.runs.get_mut(key)?;
            let (items, wanted): (Vec<_>, _) = run.take_lookups(&mut self.context).into_iter().unzip();
            (!items.is_empty()).then_some(Lookup { run: run.spec.clone(), items, wanted })
        };
        self.touched.keys().filter_map(lookup).collect()
    }

    pub fn found(&mut self, lookup: Lookup, taken: Taken) {
        if let Some(run) = self.runs.get_mut(&lookup.run.key) {
            run.found(lookup.items, taken, &mut self.context);
        }
    }

    /// Takes the first of the rows that were wanted, or all of them.
    pub fn load(&mut self, run: RunKey, stored: StoredRows) {
        if let Some(run) = self.runs.get_mut(&run) {
            run.load(stored, &mut self.context);
        }
    }

    /// Admits what may go now, and gathers all that must be stored. It follows [`plan`](Self::plan).
    pub fn end_turn(&mut self, stopwatch: Stopwatch) -> Turn {
        self.pause_largest_if_full();
        let to_stop = self.context.admissions.take_stops();
        let began = stopwatch();
        while self.context.halt.is_none()
            && let Some(choice) = self.context.scheduler.next(self.context.now)
        {
            let key = choice.run;
            let run = self.runs.get_mut(&key).expect("a run that is unloaded leaves the scheduler");
            run.admit(choice, &mut self.context);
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
            let wake = run.write_status(other_runs, &mut self.context);
            if run.is_inactive() {
                self.unload(key);
            } else if planning != Planning::Done || run.is_planning() || run.has_lookups(&self.context) {
                self.touched.insert(key, planning);
            } else {
                self.wakes.extend(wake.map(|at| (at, key)));
            }
        }
        let Context { commit, messages, observations, scheduler, now, .. } = &mut self.context;
        let queues = scheduler.records(*now);
        if queues != self.stored_queues {
            commit.queues = Some(queues.iter().map(|it| QueueRecord { written_ms: *now, ..it.clone() }).collect());
            self.stored_queues = queues;
        }
        Turn {
            commit: Commit { to_stop, ..std::mem::take(commit) },
            messages: std::mem::take(messages),
            observations: std::mem::take(observations),
        }
    }

    /// Takes back a commit that was not stored, to be part of the next.
    pub fn postpone(&mut self, commit: Commit) {
        self.context.commit = commit;
    }

    /// Gives a run a turn.
    pub fn touch(&mut self, key: RunKey) {
        if let Some(run) = self.runs.get_mut(&key) {
            run.begin_turn(self.context.now);
            self.touched.entry(key).or_insert(Planning::Done);
        }
    }

    fn unload(&mut self, key: RunKey) {
        let Some(run) = self.runs.remove(&key) else { return };
        self.keys.remove(&run.spec.id);
        self.context.leader_room.held -= run.holding.counted;
        if self.context.scheduler.permits_of(key) > 0 {
            self.context.admissions.unassign(key);
        }
        self.context.scheduler.forget(key);
    }
}

#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
