//! Before an item waits for a permit, its action may be looked for among earlier answers: those that `--reuse` copied,
//! those of kept runs, and those of equal items.

use fanfold_common::ids::AnswerId;
use fanfold_common::reuse::{Found, Pointer, Reused, SharedOutcome, Source, Taken, Wanted};
use fanfold_common::slot::{Attempt, Outcome, Slot};

use super::LiveRun;
use super::lifecycle::Item;
use super::outcomes::Origin;
use crate::Context;
use crate::node::NodeId;

const LOOKUPS_PER_TURN: usize = 4096;

/// An answer must be from the same model or handler version, so some worker must first have said what that is.
pub fn can_be_looked_up(item: &Item, context: &Context) -> bool {
    item.queues().any(|queue| context.scheduler.is_offered(queue))
}

impl LiveRun {
    fn asks_kept_runs(&self, id: NodeId) -> bool {
        let (step, queued) = self.node(id).item();
        queued.caching(&step.policy).applies_to(&self.spec)
    }

    pub(super) fn looks_up(&self, id: NodeId) -> bool {
        self.spec.reuses || self.asks_kept_runs(id) || self.node(id).item().0.policy.dedupes
    }

    /// The items to look up now. They wait until a new leader has caught up, since an equal one may be running.
    pub fn take_lookups(&mut self, context: &mut Context) -> Vec<(NodeId, Wanted)> {
        let most = if self.is_running() && !self.is_replaying { LOOKUPS_PER_TURN } else { 0 };
        let due = self.items.take_lookups(most, |item| can_be_looked_up(item, context));
        due.into_iter().map(|id| (id, self.wanted(id, context))).collect()
    }

    fn wanted(&self, id: NodeId, context: &mut Context) -> Wanted {
        let item = &self.items[id];
        let node = self.node(id);
        let mut sources = Vec::new();
        for (queue, choice) in item.queues().zip(0..) {
            let queue_state = context.scheduler.queue_state(queue);
            let offered = &queue_state.offered;
            if queue_state.is_offered() && !offered.has_mixed_versions {
                Source::add(&mut sources, choice, offered.version.clone(), offered.fingerprints.clone());
            }
        }
        Wanted {
            path: node.place.path.clone(),
            row: self.rows.content(node.place.row()),
            attempt: item.attempt.expect("an action is rendered before it is looked up").0,
            request: item.request.filter(|_| self.asks_kept_runs(id)),
            dedupes: node.item().0.policy.dedupes,
            sources,
        }
    }

    /// Whether another turn would look something up.
    pub fn has_lookups(&self, context: &Context) -> bool {
        self.is_running()
            && !(self.is_replaying && self.is_rendering())
            && self.items.pending_lookups().any(|item| can_be_looked_up(item, context))
    }

    pub fn found(&mut self, items: Vec<NodeId>, Taken { found, cache }: Taken, context: &mut Context) {
        // Every answer that has left the cache gets its slot first, since completing one item can drop another.
        self.update.cache.extend(cache);
        let slots = Vec::from_iter(items.iter().zip(found).map(|(&id, found)| self.fill_from(id, found, context)));
        for (id, slot) in items.into_iter().zip(slots) {
            // An equal item that came before it in this lookup may just have been given an answer.
            match slot.or_else(|| self.fill_from(id, Found::Nothing, context)) {
                _ if !self.items.contains(id) => continue,
                Some(slot) if slot.has_answer() => self.judge_slot(id, slot, Origin::Store, context),
                Some(slot) => self.judge_slot(id, slot, Origin::Leader, context),
                None => self.call_or_park(id, context),
            }
            self.act_on_effects(context);
        }
    }

    /// Stores what was found in the item's result slot, and returns that.
    fn fill_from(&mut self, id: NodeId, found: Found, context: &mut Context) -> Option<Slot> {
        let (attempt, retry) = self.items.get(id)?.attempt?;
        self.items[id].has_failed_before |= matches!(found, Found::EarlierFailure);
        let (outcome, choice, fingerprint, copy_of) = match found {
            Found::Answer(Reused { result, choice, fingerprint, id: answer, fits_in_tokens }) => {
                if let Some(request) = &mut self.items[id].request {
                    request.max_tokens = fits_in_tokens.unwrap_or(request.max_tokens);
                }
                (Ok(result), choice, fingerprint, answer)
            }
            other => {
                let stored = if let Found::Shared(outcome) = other { Some(outcome) } else { None };
                let SharedOutcome { choice, result, .. } = self.shared_outcome(id, stored)?;
                (result, choice, None, None)
            }
        };
        let attempt = Attempt { choice, ..attempt };
        self.items[id].attempt = Some((attempt, retry));
        let offered = &context.scheduler.queue_state(self.items[id].queue()).offered;
        let slot = Slot {
            version: offered.version.clone(),
            fingerprint: fingerprint.or(offered.fingerprints.first().copied()),
            copy_of,
            ..Slot::by_leader(attempt, context.now, outcome.map_or_else(Outcome::Failed, Outcome::Succeeded))
        };
        self.record_pointer(id, copy_of, context);
        self.update.slots.push((self.address(id), slot.clone()));
        Some(slot)
    }

    /// Lets later runs find the item's slot. It is done before the call is made, so that no crash hides an answer.
    pub(super) fn record_pointer(&mut self, id: NodeId, copy_of: Option<AnswerId>, context: &mut Context) {
        let item = &mut self.items[id];
        let Some((request, (attempt, _))) = item.request.zip(item.attempt) else { return };
        if item.pointed_choice.replace(attempt.choice) == Some(attempt.choice) {
            return;
        }
        let version = context.scheduler.queue_state(item.queue()).offered.version.as_deref();
        let place = &self.node(id).place;
        let pointer = Pointer {
            key: request.key(attempt.copy, version),
            max_tokens: request.max_tokens,
            path: place.path.clone(),
            row: self.rows.content(place.row()),
            action: attempt.action,
            answer: copy_of.unwrap_or_else(|| AnswerId::of(self.spec.key, &place.path, attempt.action)),
        };
        self.update.pointers.push(pointer);
    }
}
