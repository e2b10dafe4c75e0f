//! From the scheduler's choice of an item to its token, its admission and its message.

use fanfold_common::action::Demand;
use fanfold_common::encode;
use fanfold_common::event::EventKind;
use fanfold_common::ids::{Token, WorkerId};
use fanfold_common::message::Message;
use fanfold_common::records::{Admission, Permit};
use fanfold_common::slot::Attempt;
use fanfold_common::time::millis;
use fanfold_language::queued::Rendered;

use super::LiveRun;
use super::lifecycle::{Event, ItemState, Position};
use super::spending::Refusal;
use crate::events::Source;
use crate::node::NodeId;
use crate::observation::Observation;
use crate::{Context, EncodedMessage};

impl LiveRun {
    /// Admits an item that the scheduler has chosen.
    pub fn admit(&mut self, id: NodeId, context: &mut Context) {
        self.apply(id, Event::Choose, context);
        let ItemState::Chosen(Position { lane, since, .. }) = self.items[id].state().clone() else {
            unreachable!("an item that is ready can be chosen");
        };
        let correction = self.items[id].correction.as_deref().map(String::from);
        let prepared = self.render(id).map_err(Refusal::Never).and_then(|(rendered, attempt)| {
            let with_correction =
                |demand: Demand| correction.as_ref().map_or(demand, |text| demand.corrected(text.len()));
            let reserved = rendered
                .demand
                .map(|demand| self.reserve(&lane.queue, with_correction(demand), context))
                .transpose()?;
            let price = reserved.and_then(|_| context.scheduler.queue_state(&lane.queue).limits.price);
            Ok((rendered, Attempt { price, ..attempt }, reserved))
        });
        let (Rendered { action, timeout, .. }, attempt, reserved) = match prepared {
            Ok(prepared) => prepared,
            Err(Refusal::NotNow) => {
                self.apply(id, Event::PutBack, context);
                return context.scheduler.set_open(self.spec.key, self.may_admit());
            }
            Err(Refusal::Never(failure)) => {
                self.count_ended(id, Some(&failure), None);
                self.note_step_outcome(id, Some(&failure), true);
                self.forget_item(id, context);
                self.planner.fail_later(id, failure);
                return context.scheduler.set_open(self.spec.key, false);
            }
        };
        let token = Token::drawn_from(&mut context.random);
        let slot = self.address(id);
        self.apply(id, Event::Admit(token), context);
        context.scheduler.acquire(slot.run, &lane, reserved.unwrap_or_default(), context.now);
        let message = Message {
            format: Message::FORMAT,
            token,
            slot,
            attempt,
            timeout_ms: timeout.map(millis),
            announce: self.controls.events,
            correction,
            action,
            trace: None,
        };
        let waited_ms = context.now.saturating_sub(since);
        context.observations.push(Observation::Admitted { queue: lane.queue.clone(), waited_ms });
        context.messages.push(EncodedMessage { run: self.spec.key, queue: lane.queue.clone(), body: encode(&message) });
        let permit = Permit { queue: lane.queue, gates: lane.gates };
        let admission = Admission { slot: message.slot, at_ms: context.now, attempt, permit, reserved };
        context.admissions.open(token, admission.clone(), Some(id));
        context.commit.admitted.push((token, admission));
    }

    pub fn claimed(&mut self, id: NodeId, by: WorkerId, admission: &Admission) {
        if self.items.contains(id) {
            self.items.transition(id, Event::Claim(by));
            let source = Source { attempt: admission.attempt.number, worker: Some(by) };
            self.planner.events.record(EventKind::Started, &admission.slot.path, source, None, None);
        }
    }
}
