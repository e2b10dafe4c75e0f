//! In a run that nobody waits for, a failure that may be the server's is not judged at once. Its item is parked until
//! other calls show whose fault it was: in an outage it costs no attempt.

use fanfold_common::action::QueueName;
use fanfold_common::event::EventKind;
use fanfold_common::records::Outage;
use fanfold_common::signals::{Signals, Trouble};
use fanfold_common::slot::{Outcome, Slot};
use fanfold_common::time::Millis;
use fanfold_common::waiting::OutageKind;

use super::LiveRun;
use super::lifecycle::Event;
use super::outcomes::Origin;
use crate::Context;
use crate::events::Source;
use crate::node::NodeId;
use crate::observation::AttemptOutcome;
use crate::scheduler::{Blame, Evidence};

/// A batch's last few rows are taken for bad ones after this many probes have failed, which takes about half a minute.
const PROBES_FOR_BAD_ROWS: u32 = 6;
const MOST_BAD_ROWS: usize = 32;

/// A failed attempt that has yet to be put down to its item or to its queue.
pub struct Setback {
    slot: Slot,
    origin: Origin,
    since: Millis,
}

impl LiveRun {
    /// An item that has failed before may be at fault itself. A batch judges its own 403s, in `forbidden`.
    pub fn evidence_of(&self, id: NodeId, slot: &Slot) -> Evidence {
        let is_first_failure = self.items.get(id).is_some_and(|item| !item.has_failed_before && !item.has_met_trouble);
        let is_judged_apart = matches!(slot.outcome, Outcome::Forbidden(_)) && !self.spec.is_from_intake();
        if is_first_failure && slot.attempt.number == 1 && !is_judged_apart {
            Evidence::Counts
        } else {
            Evidence::Ignored
        }
    }

    /// Whether an item that a provider has refused can go on with no person's help: to a spare, or after a probe.
    pub(super) fn has_a_way_round_refusal(&self, id: NodeId, context: &mut Context) -> bool {
        let item = &self.items[id];
        let mut may_answer = |queue| {
            let queue_state = context.scheduler.queue_state(queue);
            queue_state.is_offered() && !queue_state.health.is_refusing()
        };
        self.spec.is_from_intake() || !item.spares.is_empty() && item.queues().any(&mut may_answer)
    }

    pub(super) fn await_blame(&mut self, id: NodeId, slot: Slot, origin: Origin, context: &mut Context) {
        self.items[id].has_met_trouble = true;
        if let Some(failure) = slot.outcome.failure()
            && slot.signals.trouble == Some(Trouble::Unreachable)
            && origin != Origin::Store
            && self.has_no_working_address(id, context)
        {
            let failure = failure.clone().at(&self.node(id).place.path);
            let section = self.items[id].queue().section().unwrap_or_default();
            self.pause(format!(
                "{failure}; it has never answered, so check `base_url` under {section}, or start the server"
            ));
        }
        self.holding.setbacks_in_a_row += 1;
        self.setbacks.insert(id, Setback { slot, origin, since: context.now });
        self.apply(id, Event::Park, context);
    }

    fn has_no_working_address(&self, id: NodeId, context: &mut Context) -> bool {
        let step = &self.node(id).item().0.label;
        let has_succeeded = self.stored.0.tally.steps.get(step).is_some_and(|step| step.succeeded > 0);
        let mut is_hopeless = |queue| {
            let health = &context.scheduler.queue_state(queue).health;
            health.outage().is_some() && !health.has_answered() && !self.answered_queues.contains(queue)
        };
        !self.spec.is_from_intake() && !has_succeeded && self.items[id].queues().all(&mut is_hopeless)
    }

    /// Returns whether any item has moved on, which may leave more to plan.
    pub(super) fn judge_setbacks(&mut self, context: &mut Context) -> bool {
        let decided =
            Vec::from_iter(self.setbacks.keys().filter_map(|id| Some((*id, self.decide_blame(*id, context)?))));
        for (id, blame) in &decided {
            // An earlier failure here may have stopped the step around this item.
            let Some(setback) = self.setbacks.swap_remove(id) else { continue };
            match blame {
                Blame::Queue => self.excuse(*id, setback, context),
                Blame::Item => self.hold_against_item(*id, setback, context),
            }
            self.act_on_effects(context);
        }
        !decided.is_empty()
    }

    /// Finding that only bad rows are left also ends the outage that they seemed to show.
    fn decide_blame(&self, id: NodeId, context: &mut Context) -> Option<Blame> {
        let Setback { slot, origin, since } = &self.setbacks[&id];
        let queue = self.items[id].queue();
        let queue_state = context.scheduler.queue_state(queue);
        let call = match (slot.signals.trouble, origin) {
            // A request that was never let in cannot be at fault.
            (Some(Trouble::Unreachable | Trouble::RateLimited { .. }), _) => return Some(Blame::Queue),
            (Some(Trouble::Unavailable { .. }), Origin::Worker(call)) => Some(*call),
            _ => None,
        };
        let has_lasted =
            |outage: Outage| outage.kind == OutageKind::Failing && outage.failed_probes >= PROBES_FOR_BAD_ROWS;
        if queue_state.health.outage().is_some_and(has_lasted) && self.may_fail_last_rows(queue) {
            queue_state.health.clear(context.now);
            return Some(Blame::Item);
        }
        queue_state.blame(*since, call)
    }

    /// With no other row left to probe with, bad rows cannot be told from an outage, and would wait for ever.
    /// The guess may be wrong, so it is made only where the rows would fail openly, for `resume` to try again.
    fn may_fail_last_rows(&self, queue: &QueueName) -> bool {
        let has_failed = |id| self.items[id].has_met_trouble || self.items[id].has_failed_before;
        let fails_openly = |id| !self.node(id).item().0.policy.hides_failure;
        self.spec.batch.is_some()
            && self.answered_queues.contains(queue)
            && !self.rows.has_unstarted()
            && self.items.counts().all <= MOST_BAD_ROWS
            && self.items.ids().into_iter().all(|id| has_failed(id) && fails_openly(id))
    }

    fn excuse(&mut self, id: NodeId, Setback { slot, origin, .. }: Setback, context: &mut Context) {
        if origin != Origin::Store {
            let source = Source { attempt: slot.attempt.number, worker: slot.worker };
            let path = self.node(id).place.path.clone();
            self.observe(id, AttemptOutcome::Deferred, source, slot.outcome.failure(), context);
            self.planner.events.record(EventKind::Retrying, &path, source, None, slot.outcome.failure());
        }
        self.keep_for_show(id, slot);
        self.enqueue(id, context.now, context);
    }

    /// The slot is stored again without its signals, so that a later leader comes to the same verdict.
    fn hold_against_item(&mut self, id: NodeId, Setback { slot, origin, .. }: Setback, context: &mut Context) {
        let outcome = match slot.outcome {
            Outcome::Forbidden(failure) => Outcome::Failed(failure),
            outcome => outcome,
        };
        let slot = Slot { outcome, signals: Signals::default(), ..slot };
        self.update.slots.push((self.address(id), slot.clone()));
        self.judge_slot(id, slot, origin, context);
    }
}
