//! What a landed or stored slot means for its item: a result, a failure or another attempt.

use fanfold_common::clock::Millis;
use fanfold_common::event::EventKind;
use fanfold_common::failure::{Code, Failure};
use fanfold_common::run::Page;
use fanfold_common::slot::{Attempt, Outcome, Slot, SlotAddress};
use fanfold_common::tally::StepTally;

use super::LiveRun;
use super::items::Phase;
use crate::engine::Desk;
use crate::engine::events::Source;
use crate::engine::planner::NodeId;
use crate::engine::verdict::{After, Verdict, judge};
use crate::language::data::Value;
use crate::metrics::AttemptOutcome;

/// Where a slot comes from.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Landing,
    /// Its events were recorded, and its waits began, when it was filled.
    Store,
}

impl LiveRun {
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

    pub(super) fn settle(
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
