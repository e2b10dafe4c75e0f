//! What a reported or stored slot means for its item: a result, a failure or another attempt.

use fanfold_common::action::{Demand, QueueName};
use fanfold_common::event::EventKind;
use fanfold_common::failure::{Code, Failure};
use fanfold_common::records::Admission;
use fanfold_common::run::Page;
use fanfold_common::slot::{Attempt, Outcome, Slot, SlotAddress};
use fanfold_common::tally::StepTally;
use fanfold_common::time::Millis;
use fanfold_language::data::Value;

use super::LiveRun;
use super::failing_steps::{Failed, StepKey};
use super::forbidden::Waiting;
use super::lifecycle::Event;
use crate::Context;
use crate::events::Source;
use crate::node::NodeId;
use crate::observation::{AttemptOutcome, EndedAttempt, Observation};
use crate::scheduler::Call;
use crate::verdict::{After, Verdict, judge, may_be_excused};

/// Where a slot comes from.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Worker(Call),
    /// The leader has just filled it.
    Leader,
    /// Its events were recorded, and its waits began, when it was filled.
    Store,
}

impl LiveRun {
    pub fn reported(
        &mut self,
        item: Option<NodeId>,
        admission: Admission,
        call: Call,
        slot: Option<Slot>,
        context: &mut Context,
    ) {
        self.holding.note_result(slot.as_ref().map_or(0, Slot::result_bytes));
        let address = admission.slot;
        let origin = Origin::Worker(call);
        match (item.filter(|id| self.items.contains(*id)), slot) {
            (Some(id), slot) => {
                self.apply(id, Event::Report, context);
                match slot {
                    Some(slot) => self.judge_slot(id, slot, origin, context),
                    None => self.enqueue(id, context.now, context),
                }
                self.act_on_effects(context);
            }
            // Its item may be planned later, in a page that was read before this was reported.
            (None, Some(slot)) if item.is_none() => self.rows.keep_slot(address.page, address.path, slot),
            (None, _) => {}
        }
    }

    pub(super) fn judge_slot(&mut self, id: NodeId, slot: Slot, origin: Origin, context: &mut Context) {
        let (current, retry) = self.items[id].attempt.expect("an action is rendered before its slot is judged");
        let is_same_action = slot.attempt.action == current.action;
        if is_same_action {
            self.items[id].attempt = Some((Attempt { choice: slot.attempt.choice, ..current }, retry));
        }
        let may_be_excused = is_same_action && may_be_excused(&slot, &retry, &self.spec);
        if may_be_excused && slot.attempt.generation == current.generation {
            self.items[id].attempt = Some((slot.attempt, retry));
            return self.await_blame(id, slot, origin, context);
        }
        self.items[id].has_met_trouble |= slot.signals.trouble.is_some();
        let admitted_ms = if let Origin::Worker(call) = origin { Some(call.admitted_ms) } else { None };
        let source = (origin != Origin::Store).then_some(Source { attempt: slot.attempt.number, worker: slot.worker });
        let ended_ms = if source.is_some() { context.now } else { slot.ended_ms.min(context.now) };
        let took_ms = slot.worker.map(|_| slot.took_ms());
        let failed_slot = (is_same_action && !matches!(slot.outcome, Outcome::Succeeded(_))).then(|| slot.clone());
        let verdict = match may_be_excused {
            true => Verdict::Stale,
            false => judge(slot, &current, &retry, self.node(id).item().0, &self.controls),
        };
        if let Verdict::Stale = verdict {
            let outcome = failed_slot.as_ref().filter(|_| !may_be_excused).map(|slot| &slot.outcome);
            self.items[id].has_failed_before =
                matches!(outcome, Some(Outcome::Failed(_) | Outcome::Retryable { .. } | Outcome::Forbidden(_)));
        }
        if let Some(failed_slot) = failed_slot.filter(|_| !matches!(verdict, Verdict::Failed(_))) {
            self.keep_for_show(id, failed_slot);
        }
        match verdict {
            Verdict::Succeeded(value) => {
                let queue = self.items[id].queue();
                if !self.answered_queues.contains(queue) {
                    self.answered_queues.push(queue.clone());
                }
                if let QueueName::Provider(_) = queue {
                    let order = self.node(id).place.order();
                    self.forbidden.note_success(queue, order, admitted_ms);
                }
                self.complete(id, Ok(value), source, took_ms, context);
            }
            Verdict::Failed(failure) => self.complete(id, Err(failure), source, took_ms, context),
            Verdict::Stale => self.start_afresh(id, context),
            Verdict::Stopped(attempt) => {
                self.items[id].attempt = Some((attempt, retry));
                self.enqueue(id, context.now, context);
            }
            Verdict::Again { next, cause, after } => {
                let path = self.node(id).place.path.clone();
                self.items[id].attempt = Some((next, retry));
                if cause.code == Code::InvalidOutput {
                    let end = cause.message.floor_char_boundary(Demand::LONGEST_CORRECTION);
                    self.items[id].correction = Some(cause.message[..end].into());
                }
                if let Some(source) = source {
                    let outcome = if matches!(after, After::Throttle(_)) {
                        AttemptOutcome::Throttled
                    } else {
                        AttemptOutcome::Retried
                    };
                    self.observe(id, outcome, source, Some(&cause), context);
                    self.planner.events.record(EventKind::Retrying, &path, source, None, Some(&cause));
                }
                let mut at = context.now;
                match after {
                    After::Wait(range) => at = ended_ms + context.random.u64(range),
                    After::Throttle(wait) if origin == Origin::Store => {
                        context.scheduler.queue_state(self.items[id].queue()).note_429(ended_ms, wait);
                    }
                    // The queue has learned of it from the report.
                    After::Throttle(_) => {}
                    After::Resume if self.has_a_way_round_refusal(id, context) => {}
                    After::Resume => self.pause(cause.at(&path).to_string()),
                    After::Evidence => {
                        let item = &self.items[id];
                        let node = self.node(id);
                        let waiting = Waiting {
                            queue: item.queue().clone(),
                            order: node.place.order(),
                            since: context.now,
                            failure: cause,
                            has_failed_before: item.has_failed_before,
                            falls_back: node.item().0.policy.falls_back,
                        };
                        self.forbidden.add(id, waiting);
                        return self.apply(id, Event::Park, context);
                    }
                }
                self.enqueue(id, at, context);
            }
        }
    }

    /// The next attempt will replace the slot. Of 429s, outages and stops, which cost no attempt, only the last is kept.
    pub(super) fn keep_for_show(&mut self, id: NodeId, slot: Slot) {
        let address = self.address(id);
        let Attempt { generation, number, losses, .. } = slot.attempt;
        let is_free =
            matches!(slot.outcome, Outcome::Throttled { .. } | Outcome::Stopped) || slot.signals.trouble.is_some();
        let kind = if is_free { "+" } else { "" };
        let path = address.path.of_attempt(format_args!("{generation}.{number}.{losses}{kind}"));
        self.update.slots.push((SlotAddress { path, ..address }, slot));
    }

    pub(super) fn complete(
        &mut self,
        id: NodeId,
        result: Result<Value, Failure>,
        source: Option<Source>,
        took_ms: Option<Millis>,
        context: &mut Context,
    ) {
        if let Some(source) = source {
            let outcome = match (&result, &self.node(id).item().0.fallback) {
                (Ok(_), _) => AttemptOutcome::Succeeded,
                (Err(_), Some(_)) => AttemptOutcome::FellBack,
                (Err(_), None) => AttemptOutcome::Failed,
            };
            self.observe(id, outcome, source, result.as_ref().err(), context);
        }
        self.count_ended(id, result.as_ref().err(), took_ms);
        self.share_outcome(id, &result);
        // A reused result says nothing of the account as it is now, and a fallback would hide that it is shut.
        let is_reused = result.is_ok() && took_ms.is_none();
        if !(is_reused && self.node(id).item().0.policy.falls_back) {
            self.note_step_outcome(id, result.as_ref().err(), source.is_some());
        }
        self.forget_item(id, context);
        self.planner.complete_item(id, result, source);
    }

    pub(super) fn observe(
        &self,
        id: NodeId,
        outcome: AttemptOutcome,
        source: Source,
        failure: Option<&Failure>,
        context: &mut Context,
    ) {
        let node = self.node(id);
        context.observations.push(Observation::AttemptEnded(EndedAttempt {
            run: self.spec.clone(),
            queue: self.items.get(id).map(|item| item.queue().clone()),
            step: node.item().0.label.clone(),
            path: node.place.path.clone(),
            number: source.attempt,
            outcome,
            code: failure.map(|failure| failure.code),
        }));
    }

    pub(super) fn note_step_outcome(&mut self, id: NodeId, failure: Option<&Failure>, has_just_ended: bool) {
        let Some((node, item)) = self.planner.node(id).zip(self.items.get(id)).filter(|_| self.spec.batch.is_some())
        else {
            return;
        };
        let step = node.item().0;
        let place = &node.place;
        let key = StepKey { label: step.label.clone(), number: step.number, queue: item.queue().clone() };
        let Some(failure) = failure else { return self.failing_steps.note_success(key) };
        // An action that cannot be rendered has no slot to say that it has failed before.
        let has_failed_before = item.has_failed_before || item.attempt.is_none() && self.controls.generation > 0;
        let failed = Failed {
            failure: failure.clone().at(&place.path),
            row: place.row(),
            is_new: has_just_ended && !has_failed_before,
            falls_back: step.policy.falls_back,
        };
        self.failing_steps.note_failure(key, failed);
    }

    /// An item that no worker ran took no time.
    pub(super) fn count_ended(&mut self, id: NodeId, failure: Option<&Failure>, took_ms: Option<Millis>) {
        let Some(node) = self.planner.node(id) else { return };
        let (Some(page), (step, _)) = (self.rows.page(Page::of(node.place.row())), node.item()) else { return };
        let mut item =
            StepTally { total_ms: took_ms.unwrap_or(0), longest_ms: took_ms.unwrap_or(0), ..StepTally::default() };
        match failure {
            None => (item.succeeded, item.reused) = (1, usize::from(took_ms.is_none())),
            Some(_) if step.fallback.is_some() => item.fell_back = 1,
            Some(failure) => {
                item.failed = 1;
                // A batch counts its rows' errors instead, which include those of inline steps.
                if self.spec.batch.is_none() {
                    page.tally.add_error(&failure.clone().at(&node.place.path));
                }
            }
        }
        page.tally.add_items(&step.label, item);
    }
}
