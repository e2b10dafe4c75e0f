//! From the scheduler's choice of an item to its token, its admission and its message.

use fanfold_common::action::Demand;
use fanfold_common::encode;
use fanfold_common::event::EventKind;
use fanfold_common::ids::{Token, WorkerId};
use fanfold_common::message::Message;
use fanfold_common::records::Admission;
use fanfold_common::slot::Attempt;
use fanfold_common::time::millis;
use fanfold_language::queued::Rendered;

use super::LiveRun;
use super::items::{Item, Phase};
use super::spending::Refusal;
use crate::events::Source;
use crate::node::NodeId;
use crate::observation::Observation;
use crate::{Desk, EncodedMessage};

impl LiveRun {
    /// Admits an item that the scheduler has chosen.
    pub fn admit(&mut self, id: NodeId, desk: &mut Desk) {
        let Phase::Waiting(lane, order, since) = std::mem::replace(&mut self.items[id].phase, Phase::Undecided) else {
            unreachable!("only a waiting item is in the scheduler");
        };
        let correction = self.items[id].correction.as_deref().map(String::from);
        let prepared = self.render(id).map_err(Refusal::Never).and_then(|(rendered, attempt)| {
            let with_correction =
                |demand: Demand| correction.as_ref().map_or(demand, |text| demand.corrected(text.len()));
            let reserved =
                rendered.demand.map(|demand| self.reserve(&lane.queue, with_correction(demand), desk)).transpose()?;
            let price = reserved.and_then(|_| desk.scheduler.supply(&lane.queue).limits.price);
            Ok((rendered, Attempt { price, ..attempt }, reserved))
        });
        let (Rendered { action, timeout, .. }, attempt, reserved) = match prepared {
            Ok(prepared) => prepared,
            Err(Refusal::NotNow) => {
                desk.scheduler.add(self.spec.key, &lane, order.clone(), id);
                self.items[id].phase = Phase::Waiting(lane, order, since);
                return desk.scheduler.set_open(self.spec.key, self.may_admit());
            }
            Err(Refusal::Never(failure)) => {
                self.count_ended(id, Some(&failure), None);
                self.weigh_step(id, Some(&failure), true);
                self.forget_item(id, desk);
                self.planner.fail_later(id, failure);
                return desk.scheduler.set_open(self.spec.key, false);
            }
        };
        let (token, slot, announce) = (Token::drawn_from(&mut desk.random), self.address(id), self.controls.events);
        self.items[id].phase = Phase::Admitted { token, worker: None };
        self.admitted += 1;
        desk.scheduler.hold(slot.run, &lane, reserved.unwrap_or_default(), desk.now);
        let message = Message {
            format: Message::FORMAT,
            token,
            slot,
            attempt,
            timeout_ms: timeout.map(millis),
            announce,
            correction,
            action,
            trace: None,
        };
        let waited_ms = desk.now.saturating_sub(since);
        desk.observations.push(Observation::Admitted { queue: lane.queue.clone(), waited_ms });
        desk.messages.push(EncodedMessage { run: self.spec.key, queue: lane.queue.clone(), body: encode(&message) });
        let admission =
            Admission { slot: message.slot, at_ms: desk.now, attempt, queue: lane.queue, gates: lane.gates, reserved };
        desk.admissions.open(token, admission.clone(), Some(id), desk.now);
        desk.commit.admitted.push((token, admission));
    }

    pub fn claimed(&mut self, id: NodeId, by: WorkerId, admission: &Admission) {
        if let Some(Item { phase: Phase::Admitted { worker, .. }, .. }) = self.items.get_mut(id) {
            *worker = Some(by);
            let source = Source { attempt: admission.attempt.number, worker: Some(by) };
            self.planner.events.record(EventKind::Started, &admission.slot.path, source, None, None);
        }
    }
}
