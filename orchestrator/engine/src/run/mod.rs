//! One run in the leader's memory: it feeds rows to the planner, and takes the planner's items through their attempts.

mod admit;
mod dedupe;
mod failing_steps;
mod forbidden;
mod items;
mod lifecycle;
mod memory;
mod outages;
mod outcomes;
mod reuse;
mod rows;
mod spending;
mod status;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use fanfold_common::action::QueueName;
use fanfold_common::failure::Failure;
use fanfold_common::limits::ROW_BYTES;
use fanfold_common::money::{Overruns, Usage};
use fanfold_common::records::RunUpdate;
use fanfold_common::run::{Controls, DesiredState, Origin, Page, Row, RowResult, Run, Spec, State, Status};
use fanfold_common::time::Millis;
use fanfold_common::{Json, to_json};
use fanfold_language::data::Value;
use fanfold_language::rows::RowReader;
use fanfold_language::{Program, data};
use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use self::dedupe::Equals;
use self::failing_steps::FailingSteps;
use self::forbidden::Forbidden;
use self::lifecycle::Items;
use self::memory::Holding;
pub use self::memory::{SMALL_RUN_BYTES, too_large};
use self::outages::Setback;
pub use self::rows::StoredRows;
use self::rows::{FAILURE_STREAK, Rows};
use super::Context;
use super::planner::{Effect, Planner};
use super::scheduler::RunLimits;
use crate::ended::Ended;
use crate::node::NodeId;
use crate::renderer::Renderer;

/// How many items a batch plans beyond what could run, so that rows which must wait do not hold back later ones.
const ITEMS_AHEAD: usize = 4096;
/// These bound the leader's memory, and what its successor must read, while rows rest between attempts or hang.
const OPEN_ROWS_AHEAD: usize = 16_384;
const MOST_OPEN_PAGES: usize = 1024;
/// A row's result is in memory this many times on its way to the store.
const COPIES_WRITTEN: usize = 3;
const LONGEST_TEMPLATE_MS: Millis = 10 * 60_000;

/// Why a run has stopped planning for now.
#[derive(Clone, PartialEq)]
pub enum Planning {
    Done,
    OutOfTime,
    Needs(Range<usize>),
}

pub struct LiveRun {
    pub spec: Arc<Spec>,
    pub controls: Controls,
    program: Arc<Program>,
    reader: RowReader,
    rows: Rows,
    planner: Planner,
    items: Items,
    pub holding: Holding,
    failing_steps: FailingSteps,
    forbidden: Forbidden,
    equals: Equals,
    setbacks: IndexMap<NodeId, Setback, FxBuildHasher>,
    /// The queues from which it has a result.
    answered_queues: Vec<QueueName>,
    pub spent: Usage,
    pub overruns: BTreeMap<Arc<str>, Overruns>,
    /// When it last admitted a call under its budget.
    last_call_ms: Millis,
    /// Whether it is still catching up with an earlier leader, who recorded the events of all that.
    is_replaying: bool,
    /// Whether the last turn ended in the middle of a row's planning.
    was_cut_short: bool,
    /// Since when a slow template has held it up.
    rendering_since: Option<Millis>,
    /// How many rows had ended when this leader took it up.
    rows_at_start: usize,
    /// Whether a stored result has answered an item since the status was last written.
    has_reused: bool,
    state: State,
    /// Why it paused or failed.
    reason: Option<String>,
    /// The status in the store, and when it was written there.
    stored: (Status, Option<Millis>),
    update: RunUpdate,
}

impl LiveRun {
    pub fn new(
        Run { spec, controls, status }: Run,
        program: Arc<Program>,
        renderer: Box<dyn Renderer>,
        context: &mut Context,
    ) -> Self {
        let reader = RowReader::of(program.clone(), &spec);
        let rows = Rows::new(spec.rows, status.paging.clone());
        let mut unaccounted = status.reserved;
        unaccounted -= context.scheduler.reserved_by(spec.key);
        let mut run = Self {
            update: RunUpdate {
                clear_events: status.paging.next_row == 0 && status.generation > 0,
                ..RunUpdate::of(&spec)
            },
            planner: Planner::new(program.clone(), renderer),
            holding: Holding::default(),
            rendering_since: None,
            rows_at_start: status.tally.rows(),
            items: Items::default(),
            failing_steps: FailingSteps::new(status.paging.closed.clone()),
            forbidden: Forbidden::default(),
            equals: Equals::default(),
            setbacks: IndexMap::default(),
            answered_queues: Vec::new(),
            spent: Usage { cost: status.spent.cost + unaccounted, ..status.spent },
            overruns: status.overruns.clone(),
            last_call_ms: context.now,
            is_replaying: rows.is_replaying(),
            was_cut_short: false,
            has_reused: false,
            state: status.state,
            reason: status.reason.clone().filter(|_| status.state != State::Running),
            stored: (status, None),
            controls: controls.clone(),
            spec: Arc::new(spec),
            program,
            reader,
            rows,
        };
        if run.state.has_ended() {
            context.admissions.stop_runs(|key| key == run.spec.key);
        }
        run.update_controls(controls, context);
        run
    }

    /// Takes new controls of the same generation.
    pub fn update_controls(&mut self, controls: Controls, context: &mut Context) {
        let group = if let Origin::Intake(queue) = &self.spec.origin {
            Some((queue.clone(), self.spec.created_ms))
        } else {
            None
        };
        let limits = RunLimits {
            group,
            is_batch: self.spec.batch.is_some(),
            priority: controls.priority,
            jobs: controls.jobs,
            gates: self.program.gates.as_slice().into(),
        };
        context.scheduler.set_limits(self.spec.key, limits);
        self.controls = controls;
        self.begin_turn(context.now);
        match self.controls.desired {
            DesiredState::Run => {}
            DesiredState::Pause => self.pause("someone asked it to pause".into()),
            DesiredState::Cancel if self.state.has_ended() => {}
            DesiredState::Cancel => {
                for id in self.items.ids() {
                    let path = self.planner.node(id).map(|node| node.place.path.clone()).unwrap_or_default();
                    self.drop_item(id, &path, context);
                }
                self.reason = None;
                self.end(State::Cancelled, context);
            }
        }
    }

    pub fn begin_turn(&mut self, now: Millis) {
        self.planner.events.now = now;
        self.planner.events.is_on = self.controls.events && !self.is_replaying;
    }

    pub fn is_planning(&self) -> bool {
        self.planner.is_busy() && self.can_plan()
    }

    pub fn is_rendering(&self) -> bool {
        self.planner.renderer.is_waiting()
    }

    pub fn has_ended_new_rows(&self) -> bool {
        self.rows.tally().rows() > self.rows_at_start
    }

    fn can_plan(&self) -> bool {
        !self.is_rendering() && !self.holding.is_too_large
    }

    /// Whether nothing but the scheduler and the budget holds its items back.
    fn can_go_on(&self, context: &Context) -> bool {
        self.can_plan() && self.has_room_in_store(context)
    }

    fn is_running(&self) -> bool {
        self.state == State::Running
    }

    /// Failures come sooner than answers, so a run that looks hopeless first waits for what it has running.
    fn may_admit(&self) -> bool {
        self.is_running() && !self.failing_steps.forbid_more() && !self.forbidden.forbid_more()
    }

    /// Starts nothing more. What is running goes on, and may still finish the run.
    pub fn pause(&mut self, reason: String) {
        if self.is_running() {
            self.state = State::Paused;
            self.reason = Some(reason);
        }
    }

    fn end(&mut self, state: State, context: &mut Context) {
        self.state = state;
        if context.scheduler.permits_of(self.spec.key) > 0 {
            context.admissions.stop_runs(|run| run == self.spec.key);
        }
    }

    pub fn load(&mut self, stored: StoredRows, context: &mut Context) {
        self.rows.load(stored);
        self.count_memory(context);
    }

    /// Plans until there is nothing to plan or `is_out_of_time`.
    pub fn plan(&mut self, context: &mut Context, is_out_of_time: impl Fn() -> bool) -> Planning {
        self.planner.renderer.begin_turn();
        self.time_templates(context.now);
        let planning = if self.state.has_ended() { Planning::Done } else { self.work(context, is_out_of_time) };
        self.count_memory(context);
        if !self.state.has_ended() {
            self.choose_rows(context);
        }
        self.was_cut_short = self.planner.is_busy();
        self.is_replaying &= self.was_cut_short || self.rows.is_replaying();
        self.begin_turn(context.now);
        let has_nothing_to_wait_for = self.rows.have_all_ended()
            || self.failing_steps.forbid_more() && self.items.counts().admitted == 0 && !self.is_replaying;
        if !self.state.has_ended() && has_nothing_to_wait_for {
            match self.failing_steps.reason_to_pause() {
                Some(reason) => self.pause(reason),
                None => self.conclude(context),
            }
        }
        // A task that is still to do may fail the step around a waiting item, or bring a more urgent one.
        context.scheduler.set_open(self.spec.key, self.may_admit() && !self.was_cut_short && self.can_go_on(context));
        planning
    }

    fn time_templates(&mut self, now: Millis) {
        self.rendering_since = self.is_rendering().then(|| self.rendering_since.unwrap_or(now));
        if self.rendering_since.is_some_and(|since| now > since + LONGEST_TEMPLATE_MS) {
            let minutes = LONGEST_TEMPLATE_MS / 60_000;
            self.pause(format!("a template has run for over {minutes} minutes; move that work to a step"));
        }
    }

    fn work(&mut self, context: &mut Context, is_out_of_time: impl Fn() -> bool) -> Planning {
        self.planner.most_open_elements = context.scheduler.cap() + 2 * ITEMS_AHEAD;
        self.fire_timers(context);
        self.choose_rows(context);
        loop {
            if !self.can_plan() {
                return Planning::Done;
            } else if self.planner.is_busy() {
                self.planner.advance();
            } else if !self.wants_a_row(context) {
                if !self.judge_setbacks(context) && !self.judge_forbidden(context) {
                    return Planning::Done;
                }
            } else if self.was_cut_short {
                // The turn ends between rows for once, so that the items planned so far can be admitted.
                return Planning::OutOfTime;
            } else {
                self.is_replaying &= self.rows.is_replaying();
                self.begin_turn(context.now);
                self.reserve_input(context);
                match self.rows.start() {
                    Some((row, input)) => self.start_row(row, &input),
                    None => return self.rows.to_load().map_or(Planning::Done, Planning::Needs),
                }
            }
            self.act_on_effects(context);
            self.count_memory(context);
            if is_out_of_time() {
                return Planning::OutOfTime;
            }
        }
    }

    fn wants_a_row(&self, context: &Context) -> bool {
        // A deadline runs from when its item is planned, so such rows wait unplanned until they could run.
        let room = match self.program.features.has_deadlines {
            true => context.scheduler.room_in_each(self.program.queues.iter()),
            false => context.scheduler.cap(),
        };
        let cap = self.controls.jobs.map_or(room, |jobs| room.min(jobs.get() as usize));
        let counts = self.items.counts();
        let has_room = counts.all - counts.backing_off - (counts.parked - self.setbacks.len())
            < cap + if self.program.features.has_deadlines { 0 } else { ITEMS_AHEAD }
            && self.planner.open_rows() < self.rows_that_fit(context).min(cap + OPEN_ROWS_AHEAD)
            && self.has_room_in_store(context)
            && self.rows.open_pages() <= cap / Page::ROWS + MOST_OPEN_PAGES;
        !self.waits_for_memory(context)
            && (self.rows.is_replaying() || has_room && self.is_running() && self.rows.has_unstarted())
    }

    fn start_row(&mut self, row: usize, input: &Json) {
        if self.program.features.has_findable_answers {
            self.rows.set_content(row, Row::content_of(input, &self.spec));
        }
        let (path, input) = self.reader.stored(row, input);
        self.planner.start_row(row, path, input);
    }

    fn act_on_effects(&mut self, context: &mut Context) {
        while let Some(effect) = self.planner.effects.pop_front() {
            match effect {
                Effect::Ready(id) => self.item_ready(id, context),
                Effect::Dropped(id, path) => self.drop_item(id, &path, context),
                Effect::RowEnded(row, ended) => self.end_row(row, &ended, context),
                Effect::FellBack(row) => self.rows.note_fallback(row, self.spec.batch.is_some()),
                Effect::Trimmed(..) => {}
            }
        }
    }

    fn end_row(&mut self, row: usize, ended: &Ended, context: &mut Context) {
        let bytes = data::bytes(&ended.value());
        if bytes <= ROW_BYTES && COPIES_WRITTEN * bytes > context.leader_room.for_one_run() {
            return self.pause_for_size(too_large(COPIES_WRITTEN * bytes, &context.leader_room));
        }
        context.store_room.note_result(bytes);
        self.holding.setbacks_in_a_row = 0;
        let result = match ended {
            Ended::Failed(_) => RowResult { value: None, errors: ended.errors().to_vec() },
            _ => match written(&ended.value()) {
                Ok(value) => RowResult { value: Some(value), errors: ended.errors().to_vec() },
                Err(failure) => RowResult { value: None, errors: vec![failure.at(&"output".into())] },
            },
        };
        if let Some(page) = self.rows.page(Page::of(row)).filter(|_| self.spec.batch.is_some()) {
            result.errors.iter().for_each(|error| page.tally.add_error(error));
        }
        let is_a_streak = self.rows.end(row, &result);
        match result.errors.first() {
            Some(last) if is_a_streak => {
                self.pause(format!("{FAILURE_STREAK} rows in a row have failed, such as {last}"))
            }
            Some(error) if self.spec.batch.is_none() && result.value.is_none() => self.reason = Some(error.to_string()),
            _ => {}
        }
        self.update.results.push((row, result));
    }

    fn conclude(&mut self, context: &mut Context) {
        let tally = self.rows.tally();
        let state = match tally.rows() {
            rows if tally.rows_succeeded == rows => State::Succeeded,
            rows if tally.rows_failed == rows => State::Failed,
            _ => State::Partial,
        };
        self.reason.take_if(|_| self.spec.batch.is_some() || state != State::Failed);
        self.end(state, context);
    }
}

fn written(value: &Value) -> Result<Json, Failure> {
    let json = (data::bytes(value) <= ROW_BYTES).then(|| to_json(value)).filter(|json| json.get().len() <= ROW_BYTES);
    json.ok_or_else(|| data::too_large("the result", ROW_BYTES))
}
