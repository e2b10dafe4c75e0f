//! An item's life, from when the planner has it ready until it is settled.
//!
//! ```text
//! ready ──► Waiting ──admit──► Admitted ──land──► settled
//!              ▲  ▲               │  │
//!              │  └── revoked ────┘  ▼
//!              └───── time ────── Resting
//! ```

use fanfold_common::action::{Demand, QueueName};
use fanfold_common::clock::{Millis, millis};
use fanfold_common::event::EventKind;
use fanfold_common::failure::{Code, Failure};
use fanfold_common::ids::{Path, Token, WorkerId};
use fanfold_common::message::Message;
use fanfold_common::queue::Outgoing;
use fanfold_common::run::Page;
use fanfold_common::slot::{Attempt, Outcome, Slot, SlotAddress};
use fanfold_common::store::Admission;
use fanfold_common::tally::StepTally;
use fanfold_common::traces::TraceParent;
use fanfold_common::{FORMAT, encode};

use super::LiveRun;
use super::spending::Refusal;
use crate::engine::Desk;
use crate::engine::events::Source;
use crate::engine::planner::{Node, NodeId};
use crate::engine::scheduler::{Lane, Order};
use crate::engine::verdict::{After, SUSPECT_LOSSES, Verdict, judge};
use crate::language::data::Value;
use crate::language::program::Retry;
use crate::language::queued::Rendered;
use crate::metrics::AttemptOutcome;

pub struct Item {
    phase: Phase,
    pub queue: QueueName,
    /// The next attempt, or the one that is running. It is known once the action has been rendered.
    pub attempt: Option<(Attempt, Retry)>,
    /// What was wrong with the last answer.
    correction: Option<Box<str>>,
    deadline: Option<Millis>,
}

enum Phase {
    /// Between two of the others, or being looked for among the results to reuse.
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

/// Where a slot comes from.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Landing,
    /// Its events were recorded, and its waits began, when it was filled.
    Store,
}

impl LiveRun {
    fn node(&self, id: NodeId) -> &Node {
        self.planner.node(id).expect("an item lasts no longer than its node")
    }

    pub(super) fn address(&self, id: NodeId) -> SlotAddress {
        let place = &self.node(id).place;
        SlotAddress { run: self.spec.key, page: Page::of(place.row()), path: place.path.clone() }
    }

    /// Actions are rendered when they are needed and not kept, so that a million waiting items stay small.
    fn render(&mut self, id: NodeId) -> Result<(Rendered, Attempt), Failure> {
        let (rendered, copy) = (self.node(id).render()?, self.node(id).place.copy);
        let first =
            || (Attempt { copy, ..Attempt::first(rendered.digest(), self.controls.generation) }, rendered.retry);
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
        self.items.insert(id, Item { phase: Phase::Undecided, queue, attempt: None, correction: None, deadline });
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
            }
        } else if let Some(slot) = stored {
            self.render(id)?;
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

    fn start_afresh(&mut self, id: NodeId, desk: &mut Desk) {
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

    /// Admits an item that the scheduler has chosen.
    pub fn admit(&mut self, id: NodeId, desk: &mut Desk) {
        let Phase::Waiting(lane, order, since) = std::mem::replace(&mut self.items[id].phase, Phase::Undecided) else {
            unreachable!("only a waiting item is in the scheduler");
        };
        let correction = self.items[id].correction.as_deref().map(String::from);
        let prepared = self.render(id).map_err(Refusal::Never).and_then(|(rendered, attempt)| {
            let with_correction = |demand: Demand| Demand {
                input_bytes: demand.input_bytes + correction.as_ref().map_or(0, |text| text.len() + 64),
                ..demand
            };
            let reserved =
                rendered.demand.map(|demand| self.reserve(&lane.queue, with_correction(demand), desk)).transpose()?;
            Ok((rendered, attempt, reserved))
        });
        let (Rendered { action, timeout, .. }, attempt, reserved) = match prepared {
            Ok(prepared) => prepared,
            Err(Refusal::NotNow) => {
                desk.scheduler.add(self.spec.key, &lane, order.clone(), id);
                self.items[id].phase = Phase::Waiting(lane, order, since);
                return desk.scheduler.set_open(self.spec.key, self.is_running());
            }
            Err(Refusal::Never(failure)) => {
                self.count_ended(id, Some(&failure), None);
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
            format: FORMAT,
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

    pub fn landed(&mut self, item: Option<NodeId>, address: SlotAddress, slot: Option<Slot>, desk: &mut Desk) {
        match (item.filter(|id| self.items.contains_key(*id)), slot) {
            (Some(id), slot) => {
                self.items[id].phase = Phase::Undecided;
                self.admitted -= 1;
                match slot {
                    Some(slot) => self.consider(id, slot, Origin::Landing, desk),
                    None => self.line_up(id, desk.now, desk),
                }
                self.act_on_effects(desk);
            }
            // Its item may be planned later, in a page that was read before this landed.
            (None, Some(slot)) if item.is_none() => {
                drop(self.rows.page(address.page).map(|page| page.slots.insert(address.path, slot)))
            }
            (None, _) => {}
        }
    }

    pub(super) fn consider(&mut self, id: NodeId, slot: Slot, origin: Origin, desk: &mut Desk) {
        let (current, retry) = self.items[id].attempt.expect("an action is rendered before its slot is judged");
        let source =
            (origin == Origin::Landing).then_some(Source { attempt: slot.attempt.number, worker: slot.worker });
        let ended_ms = if origin == Origin::Landing { desk.now } else { slot.ended_ms.min(desk.now) };
        let took_ms = slot.worker.map(|_| slot.ended_ms.saturating_sub(slot.started_ms));
        let setback = (slot.attempt.action == current.action && !matches!(slot.outcome, Outcome::Succeeded(_)))
            .then(|| slot.clone());
        let verdict = judge(slot, &current, &retry, self.node(id).item().0.policy.falls_back, &self.controls);
        if let Some(setback) = setback.filter(|_| !matches!(verdict, Verdict::Failed(_))) {
            self.keep_for_show(id, setback);
        }
        match verdict {
            Verdict::Succeeded(value) => {
                if origin == Origin::Landing {
                    desk.scheduler.supply(&self.items[id].queue).forgive(desk.now);
                }
                self.settle(id, Ok(value), source, took_ms, desk);
            }
            Verdict::Failed(failure) => self.settle(id, Err(failure), source, took_ms, desk),
            Verdict::Stale => self.start_afresh(id, desk),
            Verdict::Stopped(attempt) => {
                self.items[id].attempt = Some((attempt, retry));
                self.line_up(id, desk.now, desk);
            }
            Verdict::Again { next, cause, after } => {
                let path = self.node(id).place.path.clone();
                self.items[id].attempt = Some((next, retry));
                if cause.code == Code::InvalidOutput {
                    self.items[id].correction = Some(cause.message.as_str().into());
                }
                if let Some(source) = source {
                    let outcome = if matches!(after, After::Throttle(_)) {
                        AttemptOutcome::Throttled
                    } else {
                        AttemptOutcome::Retried
                    };
                    self.observe(id, outcome, source, Some(&cause), desk);
                    self.planner.events.record(EventKind::Retrying, &path, source, None, Some(&cause));
                }
                let mut at = desk.now;
                match after {
                    After::Wait(wait) => at = ended_ms + wait,
                    After::Throttle(wait) => desk.scheduler.supply(&self.items[id].queue).throttle(ended_ms, wait),
                    After::Resume => self.pause(cause.at(&path).to_string()),
                }
                self.line_up(id, at, desk);
            }
        }
    }

    /// The next attempt will replace the slot. Of 429s and stops, which cost no attempt, only the last is kept.
    fn keep_for_show(&mut self, id: NodeId, slot: Slot) {
        let (address, Attempt { generation, number, losses, .. }) = (self.address(id), slot.attempt);
        let kind = if matches!(slot.outcome, Outcome::Throttled { .. } | Outcome::Stopped) { "+" } else { "" };
        let path = address.path.of_attempt(format_args!("{generation}.{number}.{losses}{kind}"));
        self.update.slots.push((SlotAddress { path, ..address }, slot));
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

    /// Fails an item at its deadline. That goes in its slot, or a successor would run it after all.
    fn expire(&mut self, id: NodeId, desk: &mut Desk) {
        let (failure, number) = match self.render(id) {
            Ok((_, attempt)) => {
                let deadline = humantime::format_duration(self.node(id).item().0.policy.deadline.unwrap_or_default());
                let failure =
                    Failure::new(Code::Deadline, format!("it had no result within its `deadline` of {deadline}"));
                let outcome = Outcome::Failed(failure.clone());
                let slot = Slot::by_leader(attempt, desk.now, outcome);
                self.update.slots.push((self.address(id), slot));
                (failure, attempt.number)
            }
            Err(failure) => (failure, 1),
        };
        self.settle(id, Err(failure), Some(Source { attempt: number, worker: None }), None, desk);
    }

    fn settle(
        &mut self,
        id: NodeId,
        result: Result<Value, Failure>,
        source: Option<Source>,
        took_ms: Option<Millis>,
        desk: &mut Desk,
    ) {
        if let Some(source) = source {
            let outcome = match (&result, &self.node(id).item().0.fallback) {
                (Ok(_), _) => AttemptOutcome::Succeeded,
                (Err(_), Some(_)) => AttemptOutcome::FellBack,
                (Err(_), None) => AttemptOutcome::Failed,
            };
            self.observe(id, outcome, source, result.as_ref().err(), desk);
        }
        self.count_ended(id, result.as_ref().err(), took_ms);
        self.forget_item(id, desk);
        self.planner.settle_item(id, result, source);
    }

    /// A failure's message may quote data, so only its code is logged.
    fn observe(
        &self,
        id: NodeId,
        outcome: AttemptOutcome,
        Source { attempt, .. }: Source,
        failure: Option<&Failure>,
        desk: &Desk,
    ) {
        let (node, run, word) = (self.node(id), &self.spec.id, <&str>::from(outcome));
        match failure {
            Some(Failure { code, .. }) => {
                tracing::info!(%run, path = %node.place.path, attempt, outcome = word, %code, "an attempt has failed")
            }
            None => tracing::debug!(%run, path = %node.place.path, attempt, "an attempt has succeeded"),
        }
        if let Some(item) = self.items.get(id) {
            desk.metrics.attempt_ended(&self.spec, &item.queue, &node.item().0.label, outcome);
        }
    }

    /// An item that no worker ran took no time.
    fn count_ended(&mut self, id: NodeId, failure: Option<&Failure>, took_ms: Option<Millis>) {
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

    fn forget_item(&mut self, id: NodeId, desk: &mut Desk) {
        self.leave_phase(id, desk);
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
