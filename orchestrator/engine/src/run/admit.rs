//! From the scheduler's choice of an item to its token, its admission and its message.

use fanfold_common::action::{Demand, QueueName};
use fanfold_common::encode;
use fanfold_common::event::EventKind;
use fanfold_common::ids::WorkerId;
use fanfold_common::message::Message;
use fanfold_common::money::Usage;
use fanfold_common::records::Admission;
use fanfold_common::slot::Attempt;
use fanfold_common::time::millis;
use fanfold_language::queued::Rendered;

use super::LiveRun;
use super::lifecycle::{Event, ItemState, Position};
use super::spending::Refusal;
use crate::admissions::grant_of;
use crate::events::Source;
use crate::node::NodeId;
use crate::observation::Observation;
use crate::scheduler::Choice;
use crate::{Context, EncodedMessage};

impl LiveRun {
    /// Admits an item that the scheduler has chosen.
    pub fn admit(&mut self, choice: Choice<NodeId>, context: &mut Context) {
        let (id, queue) = (choice.item, choice.permit.queue.clone());
        self.apply(id, Event::Choose, context);
        let ItemState::Chosen(Position { since, .. }) = self.items[id].state().clone() else {
            unreachable!("an item that is ready can be chosen");
        };
        if self.hold_back_if_late(id, context) {
            return;
        }
        let (Rendered { action, timeout, .. }, attempt, reserved) = match self.prepare(id, &queue, context) {
            Ok(prepared) => prepared,
            Err(Refusal::NotNow) => {
                self.apply(id, Event::PutBack, context);
                return context.scheduler.set_open(self.spec.key, self.may_admit() && self.can_go_on(context));
            }
            Err(Refusal::Never(failure)) => {
                self.count_ended(id, Some(&failure), None);
                self.note_step_outcome(id, Some(&failure), true);
                self.forget_item(id, context);
                self.planner.fail_later(id, failure);
                return context.scheduler.set_open(self.spec.key, false);
            }
        };
        let token = context.admissions.new_token();
        let line = context.scheduler.line_for(&choice, token);
        let slot = self.address(id);
        self.record_pointer(id, None, context);
        self.apply(id, Event::Admit(token), context);
        let message = Message {
            format: Message::FORMAT,
            token,
            queue: queue.clone(),
            line,
            slot,
            attempt,
            timeout_ms: timeout.map(millis),
            announce: self.controls.events,
            correction: self.items[id].correction.as_deref().map(String::from),
            action,
            trace: None,
        };
        let waited_ms = context.now.saturating_sub(since);
        context.observations.push(Observation::Admitted { queue, waited_ms });
        let body = encode(&message);
        let Choice { run, permit, worker, .. } = choice;
        let admission =
            Admission { slot: message.slot, at_ms: context.now, worker: Some(worker), line, attempt, permit, reserved };
        let call = context.scheduler.acquire(&grant_of(&admission), body.len(), context.now);
        context.messages.push(EncodedMessage { run, worker, body });
        context.admissions.open(token, admission.clone(), call, Some(id));
        context.commit.admitted.push((token, admission));
    }

    /// Renders the action as this attempt sends it to `queue`, and reserves its worst cost.
    fn prepare(
        &mut self,
        id: NodeId,
        queue: &QueueName,
        context: &mut Context,
    ) -> Result<(Rendered, Attempt, Option<Usage>), Refusal> {
        if !self.can_go_on(context) {
            return Err(Refusal::NotNow);
        }
        let rendered = self.render(id);
        let is_waiting = self.planner.renderer.is_waiting();
        let (rendered, attempt) =
            rendered.map_err(|failure| if is_waiting { Refusal::NotNow } else { Refusal::Never(failure) })?;
        let item = &self.items[id];
        let choice = item.queues().position(|candidate| candidate == queue).unwrap_or(0) as u32;
        let attempt = Attempt { choice, ..attempt };
        let correction_bytes = item.correction.as_deref().map(str::len);
        let rendered = rendered.as_sent(queue, &attempt);
        let with_correction = |demand: Demand| correction_bytes.map_or(demand, |bytes| demand.corrected(bytes));
        let reserved =
            rendered.demand.map(|demand| self.reserve(queue, with_correction(demand), context)).transpose()?;
        let price = reserved.and_then(|_| context.scheduler.queue_state(queue).offered.limits.price);
        self.items[id].attempt = Some((attempt, rendered.retry));
        Ok((rendered, Attempt { price, ..attempt }, reserved))
    }

    /// A worker that had no answer from the store says so twice.
    pub fn started(&mut self, id: NodeId, by: WorkerId, admission: &Admission) {
        if self.items.get(id).is_some_and(|item| matches!(item.state(), ItemState::Admitted { worker: None, .. })) {
            self.items.transition(id, Event::Start(by));
            let source = Source { attempt: admission.attempt.number, worker: Some(by) };
            self.planner.events.record(EventKind::Started, &admission.slot.path, source, None, None);
        }
    }
}
