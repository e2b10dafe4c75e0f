//! From the scheduler's choice of an item to its token, its admission and its message.

use fanfold_common::action::Demand;
use fanfold_common::clock::millis;
use fanfold_common::encode;
use fanfold_common::event::EventKind;
use fanfold_common::ids::{Token, WorkerId};
use fanfold_common::message::Message;
use fanfold_common::queue::Outgoing;
use fanfold_common::slot::Attempt;
use fanfold_common::store::Admission;
use fanfold_common::traces::TraceParent;

use super::LiveRun;
use super::items::{Item, Phase};
use super::spending::Refusal;
use crate::engine::Desk;
use crate::engine::events::Source;
use crate::engine::planner::NodeId;
use crate::language::queued::Rendered;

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
        let (token, slot, announce) = (Token::random(), self.address(id), self.controls.events);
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
        desk.metrics.admitted(&lane.queue, desk.now.saturating_sub(since));
        desk.messages.push(Outgoing {
            queue: lane.queue.clone(),
            body: encode(&message),
            trace: TraceParent::of_run(self.spec.key),
        });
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
