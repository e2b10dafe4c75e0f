//! Decides an item's next event when it is planned, when a timer is due, and when it is no longer wanted.

use fanfold_common::Json;
use fanfold_common::event::EventKind;
use fanfold_common::failure::{Code, Failure};
use fanfold_common::ids::Path;
use fanfold_common::run::Page;
use fanfold_common::slot::{Attempt, Outcome, Slot, SlotAddress};
use fanfold_common::time::{Millis, millis};
use fanfold_language::queued::Rendered;

use super::LiveRun;
use super::lifecycle::{Command, Event, ItemState, Position, Timer};
use super::outcomes::Origin;
use crate::Context;
use crate::events::Source;
use crate::node::NodeId;
use crate::planner::Node;
use crate::scheduler::{Lane, Patience};
use crate::verdict::SUSPECT_LOSSES;

impl LiveRun {
    /// Moves an item to its next state, and carries out what that calls for.
    pub(super) fn apply(&mut self, id: NodeId, event: Event, context: &mut Context) {
        match self.items.transition(id, event) {
            Some(Command::Enqueue(Position { lane, order, .. })) => {
                context.scheduler.add(self.spec.key, &lane, order, id)
            }
            Some(Command::Withdraw(Position { lane, order, .. })) => {
                context.scheduler.withdraw(self.spec.key, &lane, &order)
            }
            Some(Command::Stop(token)) => context.admissions.stop(token),
            None => {}
        }
    }

    pub(super) fn node(&self, id: NodeId) -> &Node {
        self.planner.node(id).expect("an item lasts no longer than its node")
    }

    pub(super) fn address(&self, id: NodeId) -> SlotAddress {
        let place = &self.node(id).place;
        SlotAddress { run: self.spec.key, page: Page::of(place.row()), path: place.path.clone() }
    }

    /// Actions are rendered when they are needed and not kept, so that a million waiting items stay small.
    pub(super) fn render(&mut self, id: NodeId) -> Result<(Rendered, Attempt), Failure> {
        let rendered = self.node(id).render(&*self.planner.renderer)?;
        let copy = self.node(id).place.copy;
        let generation = self.controls.generation;
        let deadline_ms = self.items[id].deadline();
        let first = || (Attempt { copy, deadline_ms, ..Attempt::first(rendered.digest(), generation) }, rendered.retry);
        let (step, queued) = self.node(id).item();
        if self.items[id].request.is_none() && queued.is_findable(&step.policy) {
            self.items[id].request = Some(rendered.request());
        }
        let attempt = self.items[id].attempt.get_or_insert_with(first).0;
        Ok((rendered, attempt))
    }

    pub(super) fn item_ready(&mut self, id: NodeId, context: &mut Context) {
        if self.planner.node(id).is_some()
            && let Err(failure) = self.start_item(id, context)
        {
            match self.planner.puts_off_item(id) {
                true => self.apply(id, Event::End, context),
                false => self.complete(id, Err(failure), Some(Source::INLINE), None, context),
            }
        }
    }

    fn start_item(&mut self, id: NodeId, context: &mut Context) -> Result<(), Failure> {
        let node = self.node(id);
        let deadline = node.item().0.policy.deadline.map(|deadline| context.now + millis(deadline));
        let (queue, spares) = node.queues(&*self.planner.renderer)?;
        self.items.add(id, queue, spares);
        self.items.set_deadline(id, deadline);

        let SlotAddress { run, page, path } = self.address(id);
        // Rendering may be put off, so it comes before the slot or the admission is taken.
        if !(self.rows.has_slot(page, &path) || context.admissions.is_unassigned(run, &path) || self.looks_up(id)) {
            self.enqueue(id, context.now, context);
            self.note_if_calling(id);
            return Ok(());
        }
        let (rendered, wanted) = self.render(id)?;
        let stored = self.rows.take_slot(page, &path);
        if let Some((token, admission)) = context.admissions.assign(run, &path, id) {
            let running = admission.attempt;
            self.apply(id, Event::Admit(token), context);
            if running.action != wanted.action {
                context.admissions.stop(token);
            } else if running.generation == wanted.generation {
                self.items[id].attempt = Some((running, rendered.retry));
                self.keep_deadline_of(running, id);
            }
        } else if let Some(slot) = stored {
            if (slot.attempt.action, slot.attempt.generation) == (wanted.action, wanted.generation) {
                self.keep_deadline_of(slot.attempt, id);
            }
            self.has_reused = true;
            self.judge_slot(id, slot, Origin::Store, context);
        } else {
            self.start_afresh(id, context);
        }
        self.note_if_calling(id);
        Ok(())
    }

    fn keep_deadline_of(&mut self, earlier: Attempt, id: NodeId) {
        if let Some((stored, afresh)) = earlier.deadline_ms.zip(self.items[id].deadline()) {
            // The stored one is the later only if the clock that set it was ahead.
            self.items.set_deadline(id, Some(stored.min(afresh)));
        }
    }

    pub(super) fn start_afresh(&mut self, id: NodeId, context: &mut Context) {
        if self.looks_up(id) { self.apply(id, Event::LookUp, context) } else { self.enqueue(id, context.now, context) }
    }

    /// Has an item wait for a permit, from the time `at` on.
    pub(super) fn enqueue(&mut self, id: NodeId, at: Millis, context: &mut Context) {
        let item = &self.items[id];
        if item.deadline().is_some_and(|deadline| deadline <= context.now) && self.is_running() {
            return self.expire(id, context);
        }
        if at > context.now {
            return self.apply(id, Event::BackOff { until: at }, context);
        }
        let position = Position { lane: self.lane(id), order: self.node(id).place.order(), since: context.now };
        self.apply(id, Event::Enqueue(position), context);
    }

    fn lane(&self, id: NodeId) -> Lane {
        let item = &self.items[id];
        let patience = match self.spec.is_unattended() {
            false => Patience::SpendsAttempts,
            true if item.has_met_trouble || item.has_failed_before => Patience::WaitsAfterFailing,
            true => Patience::Waits,
        };
        // One item's failures never show that a provider is down, so a caller's last attempt goes to a spare.
        let is_last_attempt = item.attempt.is_some_and(|(attempt, retry)| attempt.number == retry.attempts);
        let skips_first = patience == Patience::SpendsAttempts && item.has_met_trouble && is_last_attempt;
        let (queue, spares) = match item.spares.split_first().filter(|_| skips_first) {
            Some((spare, rest)) => (spare.clone(), rest.iter().chain([&item.first_queue]).cloned().collect()),
            None => (item.first_queue.clone(), item.spares.clone()),
        };
        let is_suspect = item.attempt.is_some_and(|(attempt, _)| attempt.losses >= SUSPECT_LOSSES);
        let avoids_lines = item.attempt.is_some_and(|(attempt, _)| attempt.avoids_lines || attempt.losses > 0);
        Lane { queue, spares, patience, gates: self.node(id).item().0.policy.gates.clone(), is_suspect, avoids_lines }
    }

    pub(super) fn fire_timers(&mut self, context: &mut Context) {
        while self.is_running()
            && !self.planner.renderer.is_waiting()
            && let Some((timer, id)) = self.items.take_due_timer(context.now)
        {
            match (timer, self.items[id].state()) {
                // Its report decides: it may have succeeded in time, and a verdict written now could be overwritten.
                (Timer::Deadline, ItemState::Admitted { token, .. }) => context.admissions.stop(*token),
                (Timer::Deadline, _) => self.expire(id, context),
                (Timer::Retry, _) => self.enqueue(id, context.now, context),
            }
            self.act_on_effects(context);
        }
    }

    fn expire(&mut self, id: NodeId, context: &mut Context) {
        let deadline = humantime::format_duration(self.node(id).item().0.policy.deadline.unwrap_or_default());
        let failure = Failure::new(Code::Deadline, format!("it had no result within its `deadline` of {deadline}"));
        self.complete_by_leader(id, Err(failure), context);
    }

    /// Completes an item that has no permit, with no worker. The outcome goes into its result slot, under the hash of
    /// its action and in the leader's fenced commit, so that a later leader does not run the item after all.
    pub(super) fn complete_by_leader(&mut self, id: NodeId, result: Result<Json, Failure>, context: &mut Context) {
        let known = self.items[id].attempt.map(|(attempt, _)| attempt);
        let attempt = match known.map_or_else(|| self.render(id).map(|(_, attempt)| attempt), Ok) {
            Ok(attempt) => attempt,
            // Only a deadline ends an item that was never rendered, and it is due again once the wait is over.
            Err(_) if self.planner.renderer.is_waiting() => return self.items.set_deadline(id, Some(context.now)),
            Err(failure) => return self.complete(id, Err(failure), Some(Source::INLINE), None, context),
        };
        let slot = Slot::by_leader(attempt, context.now, result.map_or_else(Outcome::Failed, Outcome::Succeeded));
        self.update.slots.push((self.address(id), slot.clone()));
        self.judge_slot(id, slot, Origin::Leader, context);
    }

    pub(super) fn drop_item(&mut self, id: NodeId, path: &Path, context: &mut Context) {
        if let Some(item) = self.items.get(id)
            && let (ItemState::Admitted { worker, .. }, Some((attempt, _))) = (item.state(), item.attempt)
        {
            let source = Source { attempt: attempt.number, worker: *worker };
            self.planner.events.record(EventKind::Cancelled, path, source, None, None);
        }
        self.forget_item(id, context);
    }

    pub(super) fn forget_item(&mut self, id: NodeId, context: &mut Context) {
        self.release_equals(id, context);
        self.forbidden.remove(id);
        self.setbacks.swap_remove(&id);
        self.apply(id, Event::End, context);
    }
}
