//! `--reuse`: before an item waits for a permit, its action is looked for among the results that were cached for the run.

use fanfold_common::records::{Taken, Wanted};
use fanfold_common::slot::{Outcome, Slot};

use super::LiveRun;
use super::outcomes::Origin;
use crate::Context;
use crate::node::NodeId;

const LOOKUPS_PER_TURN: usize = 4096;

impl LiveRun {
    /// The items to look up now, each with its key. The key holds the model or the handler's version, so an item
    /// stays here until some worker has said what that is.
    pub fn take_lookups(&mut self, context: &mut Context) -> Vec<(NodeId, Wanted)> {
        let most = if self.is_running() { LOOKUPS_PER_TURN } else { 0 };
        let due = self.items.take_lookups(most, |item| context.scheduler.is_offered(item.queue()));
        let mut lookups = Vec::new();
        for id in due {
            let Some(item) = self.items.get(id) else { continue };
            let (attempt, _) = item.attempt.expect("an action is rendered before it is looked up");
            let queue_state = context.scheduler.queue_state(item.queue());
            if queue_state.offered.has_mixed_versions {
                self.enqueue(id, context.now, context);
                self.act_on_effects(context);
                continue;
            }
            let key = attempt.reuse_key(queue_state.offered.version.as_deref());
            let path = self.node(id).place.path.clone();
            lookups.push((id, Wanted { key, path, fingerprints: queue_state.offered.fingerprints.clone() }));
        }
        lookups
    }

    /// Whether another turn would look something up.
    pub fn has_lookups(&self, context: &Context) -> bool {
        self.is_running() && self.items.pending_lookups().any(|item| context.scheduler.is_offered(item.queue()))
    }

    pub fn found(&mut self, items: Vec<NodeId>, Taken { results, cache }: Taken, context: &mut Context) {
        // Every answer that has left the cache gets its slot first, since completing one item can drop another.
        self.update.cache.extend(cache);
        let slots = Vec::from_iter(items.iter().zip(results).map(|(&id, result)| {
            let (item, json) = self.items.get(id).zip(result)?;
            let queue_state = context.scheduler.queue_state(item.queue());
            let version = queue_state.offered.version.clone();
            let fingerprint = queue_state.offered.fingerprints.first().copied();
            let slot = Slot {
                version,
                fingerprint,
                ..Slot::by_leader(item.attempt?.0, context.now, Outcome::Succeeded(json))
            };
            self.update.slots.push((self.address(id), slot.clone()));
            Some(slot)
        }));
        for (id, slot) in items.into_iter().zip(slots) {
            match slot {
                _ if !self.items.contains(id) => continue,
                Some(slot) => self.judge_slot(id, slot, Origin::Store, context),
                None => self.enqueue(id, context.now, context),
            }
            self.act_on_effects(context);
        }
    }
}
