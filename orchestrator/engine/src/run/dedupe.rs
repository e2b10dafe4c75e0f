//! `dedupe`: of equal items, one makes the call and the others are parked. Its outcome goes into the run's cache, where
//! they, and any equal item that is planned later, look it up.

use std::collections::hash_map::Entry;

use fanfold_common::failure::{Code, Failure};
use fanfold_common::ids::Digest;
use fanfold_common::reuse::SharedOutcome;
use fanfold_common::to_json;
use fanfold_language::data::Value;
use rustc_hash::FxHashMap;

use super::LiveRun;
use super::lifecycle::{Event, ItemState};
use crate::Context;
use crate::node::NodeId;

#[derive(Default)]
pub struct Equals {
    calls: FxHashMap<Digest, SharedCall>,
    /// The outcomes that this turn has met, which may not be in the store yet.
    recent: FxHashMap<Digest, SharedOutcome>,
}

struct SharedCall {
    caller: NodeId,
    parked: Vec<NodeId>,
}

impl Equals {
    /// At the end of a turn, whose commit is stored before the next lookup.
    pub fn forget_stored(&mut self) {
        self.recent.clear();
    }
}

impl LiveRun {
    fn dedupe_key(&self, id: NodeId) -> Option<Digest> {
        let (attempt, _) = self.items.get(id)?.attempt?;
        self.planner.node(id)?.item().0.policy.dedupes.then(|| attempt.dedupe_key())
    }

    /// The outcome of an equal item, given what the store has. A failure counts only until the next `resume`.
    pub(super) fn shared_outcome(&mut self, id: NodeId, stored: Option<SharedOutcome>) -> Option<SharedOutcome> {
        let key = self.dedupe_key(id)?;
        let counts =
            |SharedOutcome { generation, result, .. }: &_| result.is_ok() || *generation == self.controls.generation;
        match self.equals.recent.entry(key) {
            Entry::Occupied(recent) => Some(recent.get().clone()),
            Entry::Vacant(vacancy) => Some(vacancy.insert(stored.filter(counts)?).clone()),
        }
    }

    /// Has an item make its call, unless an equal one is making it.
    pub(super) fn call_or_park(&mut self, id: NodeId, context: &mut Context) {
        let call = self.dedupe_key(id).map(|key| self.shared_call(key, id));
        match call.filter(|call| call.caller != id) {
            Some(call) => {
                call.parked.push(id);
                self.apply(id, Event::Park, context);
            }
            None => self.enqueue(id, context.now, context),
        }
    }

    /// After a takeover, an item may be on its way with no lookup.
    pub(super) fn note_if_calling(&mut self, id: NodeId) {
        if let Some(key) = self.dedupe_key(id).filter(|_| *self.items[id].state() != ItemState::LookingUp) {
            self.shared_call(key, id);
        }
    }

    fn shared_call(&mut self, key: Digest, id: NodeId) -> &mut SharedCall {
        self.equals.calls.entry(key).or_insert(SharedCall { caller: id, parked: Vec::new() })
    }

    /// A deadline is one item's own, so an equal item that has time left makes the call instead.
    pub(super) fn share_outcome(&mut self, id: NodeId, result: &Result<Value, Failure>) {
        let is_own = result.as_ref().is_err_and(|failure| failure.code == Code::Deadline);
        let Some(key) = self.dedupe_key(id).filter(|key| !is_own && !self.equals.recent.contains_key(key)) else {
            return;
        };
        let choice = self.items[id].attempt.map_or(0, |(attempt, _)| attempt.choice);
        let result = result.as_ref().map(to_json).map_err(Clone::clone);
        let outcome = SharedOutcome { generation: self.controls.generation, choice, result };
        self.update.cache.push((key, Some(to_json(&outcome))));
        self.equals.recent.insert(key, outcome);
    }

    /// When an item ends, those that were parked for it look again.
    pub(super) fn release_equals(&mut self, id: NodeId, context: &mut Context) {
        let Some(key) = self.dedupe_key(id) else { return };
        if let Entry::Occupied(call) = self.equals.calls.entry(key)
            && call.get().caller == id
        {
            call.remove().parked.into_iter().for_each(|parked| self.apply(parked, Event::LookUp, context));
        }
    }
}
