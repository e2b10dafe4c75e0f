//! An item's life, from when the planner has it ready until it is settled.
//!
//! ```text
//! ready ──► Waiting ──admit──► Admitted ──land──► settled
//!              ▲  ▲               │  │
//!              │  └── revoked ────┘  ▼
//!              └───── time ────── Resting
//! ```

use fanfold_common::action::QueueName;
use fanfold_common::event::EventKind;
use fanfold_common::failure::{Code, Failure};
use fanfold_common::ids::{Path, Token, WorkerId};
use fanfold_common::run::Page;
use fanfold_common::slot::{Attempt, Outcome, Slot, SlotAddress};
use fanfold_common::time::{Millis, millis};
use fanfold_language::policy::Retry;
use fanfold_language::queued::Rendered;

use super::LiveRun;
use super::landing::Origin;
use crate::Desk;
use crate::events::Source;
use crate::node::NodeId;
use crate::planner::Node;
use crate::scheduler::{Lane, Order};
use crate::verdict::SUSPECT_LOSSES;

pub struct Item {
    pub phase: Phase,
    pub queue: QueueName,
    /// The next attempt, or the one that is running. It is known once the action has been rendered.
    pub attempt: Option<(Attempt, Retry)>,
    /// What was wrong with the last answer.
    pub correction: Option<Box<str>>,
    /// Whether the same action failed before the latest `resume`.
    pub has_failed_before: bool,
    deadline: Option<Millis>,
}

pub enum Phase {
    /// Between two of the others, being looked for among the results to reuse, or waiting after a 403.
    Undecided,
    /// In the scheduler, since that time.
    Waiting(Lane, Order, Millis),
    Resting(Millis),
    Admitted {
        token: Token,
        worker: Option<WorkerId>,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Alarm {
    Deadline,
    Retry,
}

impl LiveRun {
    pub(super) fn node(&self, id: NodeId) -> &Node {
        self.planner.node(id).expect("an item lasts no longer than its node")
    }

    pub(super) fn address(&self, id: NodeId) -> SlotAddress {
        let place = &self.node(id).place;
        SlotAddress { run: self.spec.key, page: Page::of(place.row()), path: place.path.clone() }
    }

    /// Actions are rendered when they are needed and not kept, so that a million waiting items stay small.
    pub(super) fn render(&mut self, id: NodeId) -> Result<(Rendered, Attempt), Failure> {
        let (rendered, copy) = (self.node(id).render()?, self.node(id).place.copy);
        let (generation, deadline_ms) = (self.controls.generation, self.items[id].deadline);
        let first = || (Attempt { copy, deadline_ms, ..Attempt::first(rendered.digest(), generation) }, rendered.retry);
        let attempt = self.items[id].attempt.get_or_insert_with(first).0;
        Ok((rendered, attempt))
    }

    pub(super) fn item_ready(&mut self, id: NodeId, desk: &mut Desk) {
        if self.planner.node(id).is_some()
            && let Err(failure) = self.take_up(id, desk)
        {
            self.settle(id, Err(failure), Some(Source::INLINE), None, desk);
        }
    }

    fn take_up(&mut self, id: NodeId, desk: &mut Desk) -> Result<(), Failure> {
        let node = self.node(id);
        let (queue, deadline) =
            (node.queue()?, node.item().0.policy.deadline.map(|deadline| desk.now + millis(deadline)));
        self.items.insert(
            id,
            Item {
                phase: Phase::Undecided,
                queue,
                attempt: None,
                correction: None,
                has_failed_before: false,
                deadline,
            },
        );
        self.alarms.extend(deadline.map(|at| (at, Alarm::Deadline, id)));

        let SlotAddress { run, page, path } = self.address(id);
        let stored =
            self.rows.page(page).filter(|page| !page.slots.is_empty()).and_then(|page| page.slots.remove(&path));
        if let Some((token, admission)) = desk.admissions.adopt(run, &path, id) {
            let running = admission.attempt;
            self.items[id].phase = Phase::Admitted { token, worker: None };
            self.admitted += 1;
            let (rendered, wanted) = self.render(id)?;
            if running.action != wanted.action {
                desk.admissions.stop(token);
            } else if running.generation == wanted.generation {
                self.items[id].attempt = Some((running, rendered.retry));
                self.keep_deadline_of(running, id);
            }
        } else if let Some(slot) = stored {
            let (_, wanted) = self.render(id)?;
            if (slot.attempt.action, slot.attempt.generation) == (wanted.action, wanted.generation) {
                self.keep_deadline_of(slot.attempt, id);
            }
            self.has_reused = true;
            self.consider(id, slot, Origin::Store, desk);
        } else {
            if self.spec.reuses {
                self.render(id)?;
            }
            self.start_afresh(id, desk);
        }
        Ok(())
    }

    fn keep_deadline_of(&mut self, earlier: Attempt, id: NodeId) {
        if let Some((kept, fresh)) = earlier.deadline_ms.zip(self.items[id].deadline) {
            self.alarms.remove(&(fresh, Alarm::Deadline, id));
            self.alarms.insert((kept, Alarm::Deadline, id));
            self.items[id].deadline = Some(kept);
        }
    }

    pub(super) fn start_afresh(&mut self, id: NodeId, desk: &mut Desk) {
        if self.spec.reuses { self.seekers.push_back(id) } else { self.line_up(id, desk.now, desk) }
    }

    /// Puts an item in line for a slot, from the time `at` on.
    pub(super) fn line_up(&mut self, id: NodeId, at: Millis, desk: &mut Desk) {
        if self.items[id].deadline.is_some_and(|deadline| deadline <= desk.now) && self.is_running() {
            return self.expire(id, desk);
        }
        self.items[id].phase = if at > desk.now {
            self.alarms.insert((at, Alarm::Retry, id));
            self.resting += 1;
            Phase::Resting(at)
        } else {
            let (node, item) = (self.node(id), &self.items[id]);
            let is_suspect = item.attempt.is_some_and(|(attempt, _)| attempt.losses >= SUSPECT_LOSSES);
            let lane = Lane { queue: item.queue.clone(), gates: node.item().0.policy.gates.clone(), is_suspect };
            desk.scheduler.add(self.spec.key, &lane, node.place.order(), id);
            Phase::Waiting(lane, node.place.order(), desk.now)
        };
    }

    pub(super) fn ring_alarms(&mut self, desk: &mut Desk) {
        while let Some(&(at, alarm, id)) = self.alarms.first().filter(|(at, ..)| *at <= desk.now && self.is_running()) {
            self.alarms.remove(&(at, alarm, id));
            match (alarm, &self.items[id].phase) {
                // Its landing decides: it may have succeeded in time, and a verdict written now could be overwritten.
                (Alarm::Deadline, Phase::Admitted { token, .. }) => desk.admissions.stop(*token),
                (Alarm::Deadline, _) => self.expire(id, desk),
                (Alarm::Retry, _) => {
                    self.leave_phase(id, desk);
                    self.line_up(id, desk.now, desk);
                }
            }
            self.act_on_effects(desk);
        }
    }

    fn expire(&mut self, id: NodeId, desk: &mut Desk) {
        let deadline = humantime::format_duration(self.node(id).item().0.policy.deadline.unwrap_or_default());
        let failure = Failure::new(Code::Deadline, format!("it had no result within its `deadline` of {deadline}"));
        self.fail_in_slot(id, failure, desk);
    }

    /// Fails an item on the leader's own word. That goes in its slot, or a successor would run it after all.
    pub(super) fn fail_in_slot(&mut self, id: NodeId, failure: Failure, desk: &mut Desk) {
        let (failure, number) = match self.render(id) {
            Ok((_, attempt)) => {
                let slot = Slot::by_leader(attempt, desk.now, Outcome::Failed(failure.clone()));
                self.update.slots.push((self.address(id), slot));
                (failure, attempt.number)
            }
            Err(failure) => (failure, 1),
        };
        self.settle(id, Err(failure), Some(Source { attempt: number, worker: None }), None, desk);
    }

    pub(super) fn drop_item(&mut self, id: NodeId, path: &Path, desk: &mut Desk) {
        if let Some(Item { phase: Phase::Admitted { worker, .. }, attempt: Some((attempt, _)), .. }) =
            self.items.get(id)
        {
            self.planner.events.record(
                EventKind::Cancelled,
                path,
                Source { attempt: attempt.number, worker: *worker },
                None,
                None,
            );
        }
        self.forget_item(id, desk);
    }

    pub(super) fn forget_item(&mut self, id: NodeId, desk: &mut Desk) {
        self.leave_phase(id, desk);
        self.forbidden.remove(id);
        if let Some(deadline) = self.items.remove(id).and_then(|item| item.deadline) {
            self.alarms.remove(&(deadline, Alarm::Deadline, id));
        }
    }

    fn leave_phase(&mut self, id: NodeId, desk: &mut Desk) {
        match self.items.get_mut(id).map(|item| std::mem::replace(&mut item.phase, Phase::Undecided)) {
            Some(Phase::Waiting(lane, order, _)) => desk.scheduler.withdraw(self.spec.key, &lane, &order),
            Some(Phase::Resting(at)) => {
                self.alarms.remove(&(at, Alarm::Retry, id));
                self.resting -= 1;
            }
            Some(Phase::Admitted { token, .. }) => {
                desk.admissions.stop(token);
                self.admitted -= 1;
            }
            Some(Phase::Undecided) | None => {}
        }
    }
}
