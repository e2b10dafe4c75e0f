//! What a run writes to the store at the end of a turn.

use std::collections::BTreeMap;

use fanfold_common::action::QueueName;
use fanfold_common::found_limit::FoundLimit;
use fanfold_common::records::RunUpdate;
use fanfold_common::run::{State, Status};
use fanfold_common::tally::Tally;
use fanfold_common::time::Millis;
use fanfold_common::waiting::{Obstacle, WaitReason};

use super::LiveRun;
use super::reuse::can_be_looked_up;
use crate::Context;
use crate::observation::Observation;

/// Counts alone are written no more often than this, and a millisecond less often for each other run, so that writing
/// them takes a bounded share of the store. A change of state is written at once.
const STATUS_INTERVAL_MS: Millis = 25;
const MILESTONE_INTERVAL_MS: Millis = 20_000;
const MILESTONES_KEPT: usize = 6;
const LONGEST_THROTTLE_MS: Millis = 15 * 60_000;

impl LiveRun {
    /// Adds what has changed to the commit. Returns when the run next needs a turn, if nothing else gives it one.
    pub fn write_status(&mut self, other_runs: usize, context: &mut Context) -> Option<Millis> {
        self.count_memory(context);
        self.pause_if_hopeless(context);
        self.equals.forget_stored();
        let (stored, written_ms) = &self.stored;
        self.update.events = std::mem::take(&mut self.planner.events.lines);
        // Events are stored with the position that they have reached, which tells a successor what not to repeat.
        // Spending is stored as its admissions are closed, so that it is counted exactly once.
        let is_urgent = !self.is_running()
            || !self.update.events.is_empty()
            || (self.spent, context.scheduler.reserved_by(self.spec.key)) != (stored.spent, stored.reserved);
        let wake = written_ms
            .map(|at| at + STATUS_INTERVAL_MS + other_runs as Millis)
            .filter(|due| !is_urgent && *due > context.now);
        if wake.is_none() {
            let status = self.status(context);
            if status != *stored || is_urgent || written_ms.is_none() {
                if status.state != stored.state {
                    let run = self.spec.clone();
                    let state = status.state;
                    context.observations.push(Observation::RunStopped { run, state, at_ms: context.now });
                }
                self.update.notifies =
                    !self.is_running() || !self.update.events.is_empty() || status.rows_in_order > stored.rows_in_order;
                self.update.status = Some(status.clone());
                self.stored = (status, Some(context.now));
                self.has_reused = false;
            }
        }
        if !self.update.is_empty() {
            context.commit.runs.push(std::mem::replace(&mut self.update, RunUpdate::of(&self.spec)));
        }
        let timer = self.items.next_timer().filter(|_| self.is_running() && !self.is_rendering());
        wake.into_iter().chain(timer).min()
    }

    /// Whether the store says that nothing more will happen, so that the leader can unload it.
    pub fn is_inactive(&self) -> bool {
        self.stored.0.is_inactive()
    }

    fn obstacle(&self, context: &Context) -> Option<(Obstacle, QueueName)> {
        let looking_up = self.items.pending_lookups().next().filter(|item| !can_be_looked_up(item, context));
        let obstacle = looking_up
            .map(|item| (Obstacle::NoWorker, &item.first_queue))
            .or_else(|| context.scheduler.why_waiting(self.spec.key, context.now));
        obstacle.map(|(obstacle, queue)| (obstacle, queue.clone()))
    }

    fn pause_if_hopeless(&mut self, context: &mut Context) {
        let Some((obstacle, queue)) = self.obstacle(context).filter(|_| self.is_running()) else { return };
        match obstacle {
            Obstacle::NoWorker if context.only_queues.as_ref().is_some_and(|offered| !offered.contains(&queue)) => {
                self.pause(format!("{queue} is not in the configuration, or one of its secrets is not set"));
            }
            // Local mode has no other worker, and somebody is waiting.
            Obstacle::NoWorker
                if context.only_queues.is_some()
                    && let Some(cause) = context.scheduler.why_withdrawn(&queue) =>
            {
                self.pause(cause.to_string());
            }
            Obstacle::Budget if context.scheduler.permits_of(self.spec.key) == 0 => self.pause_for_budget(),
            Obstacle::Throttled
                if !self.spec.is_unattended()
                    && context.scheduler.queue_state(&queue).throttle.lasted(context.now) >= LONGEST_THROTTLE_MS =>
            {
                self.pause(format!(
                    "{queue} has answered nothing but 429 for {} minutes",
                    LONGEST_THROTTLE_MS / 60_000
                ));
            }
            _ => return,
        }
        context.scheduler.set_open(self.spec.key, false);
    }

    fn status(&self, context: &Context) -> Status {
        let stored = &self.stored.0;
        let is_behind = self.is_replaying || stored.state.has_ended();
        // A paused run becomes inactive only once all that has been reported has been worked into its rows.
        let is_pausing =
            self.state == State::Paused && self.can_plan() && (self.is_replaying || self.planner.is_busy());
        let state = if is_pausing { stored.state } else { self.state };
        let counts = self.items.counts();
        let in_line = context.scheduler.in_line_of(self.spec.key).min(counts.admitted);
        let waiting = counts.all - counts.admitted + in_line + self.planner.unplanned_items();
        let counted = if is_behind { stored.items_waiting } else { waiting };
        let tally = self.rows.tally();
        let unsure_row = self.failing_steps.first_unsure_row().filter(|_| !state.has_ended());
        Status {
            milestones: self.milestones(&tally, context.now),
            generation: self.controls.generation,
            state,
            reason: self.reason.clone().filter(|_| !self.is_running()),
            waiting: self.why_waiting(context),
            items_waiting: if state.has_ended() { 0 } else { counted },
            items_running: context.scheduler.permits_of(self.spec.key),
            is_pausing,
            tally: if is_behind && !self.rows.have_all_ended() { stored.tally.clone() } else { tally },
            spent: self.spent,
            overruns: self.overruns.clone(),
            found_limits: self.found_limits(context),
            reserved: context.scheduler.reserved_by(self.spec.key),
            failing_steps: if is_behind || stored.is_inactive() {
                stored.failing_steps.clone()
            } else {
                self.failing_steps.failing_steps()
            },
            rows_in_order: self.rows.in_order().min(unsure_row.unwrap_or(usize::MAX)).max(stored.rows_in_order),
            paging: self.rows.paging(),
            ended_ms: stored.ended_ms.or(state.has_ended().then_some(context.now)),
            expires_ms: None,
        }
        .kept_for(context.retention)
    }

    fn found_limits(&self, context: &Context) -> BTreeMap<String, FoundLimit> {
        let mut limits = self.stored.0.found_limits.clone();
        for queue in self.program.queues.iter().chain(&self.answered_queues) {
            limits.extend(context.scheduler.found_limit(queue).map(|found| (queue.to_string(), found)));
        }
        limits
    }

    /// Starts afresh while results come from the store rather than from work, which would overstate the rate.
    fn milestones(&self, tally: &Tally, now: Millis) -> Vec<(Millis, usize)> {
        let mut milestones = self.stored.0.milestones.clone();
        let done = if self.spec.batch.is_some() { tally.rows() } else { tally.items_succeeded + tally.items_failed };
        if self.has_reused {
            milestones.clear();
        }
        if milestones.last().is_none_or(|(at, done_then)| now >= at + MILESTONE_INTERVAL_MS && done > *done_then) {
            milestones.push((now, done));
            milestones.drain(..milestones.len().saturating_sub(MILESTONES_KEPT));
        }
        milestones
    }

    fn why_waiting(&self, context: &Context) -> Option<WaitReason> {
        let counts = self.items.counts();
        if !self.is_running() {
            None
        } else if context.halt.is_some() && counts.all > counts.admitted + counts.backing_off {
            context.halt.clone()
        } else if !self.has_room_in_store(context) {
            Some(WaitReason::StoreFull)
        } else if self.waits_for_memory(context) {
            Some(WaitReason::LeaderFull)
        } else if self.rendering_since.is_some() {
            Some(WaitReason::SlowTemplate)
        } else if !self.may_admit() {
            Some(WaitReason::ManyFailures)
        } else if let Some((obstacle, queue)) = self.obstacle(context) {
            Some(match context.scheduler.why_withdrawn(&queue) {
                Some(cause) => WaitReason::Withdrawn(queue, cause),
                None => WaitReason::Obstacle(obstacle, queue),
            })
        } else {
            (counts.backing_off + self.setbacks.len() > 0).then_some(WaitReason::BackingOff)
        }
    }
}
