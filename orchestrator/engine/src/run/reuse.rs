//! `--reuse`: before an item lines up, its action is looked for among the results that were stocked for the run.

use fanfold_common::records::{Taken, Wanted};
use fanfold_common::slot::{Outcome, Slot};

use super::LiveRun;
use super::landing::Origin;
use crate::Desk;
use crate::node::NodeId;

const LOOKUPS_PER_TURN: usize = 4096;

impl LiveRun {
    /// The items to look up now, each with its key. The key holds the model or the handler's version, so an item
    /// stays here until some worker has said what that is.
    pub fn take_seekers(&mut self, desk: &mut Desk) -> Vec<(NodeId, Wanted)> {
        let most = if self.is_running() { LOOKUPS_PER_TURN } else { 0 };
        let due = self.items.take_lookups(most, |item| desk.scheduler.is_offered(&item.queue));
        let mut lookups = Vec::new();
        for id in due {
            let Some(item) = self.items.get(id) else { continue };
            let (attempt, _) = item.attempt.expect("an action is rendered before it is looked up");
            let supply = desk.scheduler.supply(&item.queue);
            if supply.has_mixed_versions {
                self.line_up(id, desk.now, desk);
                self.act_on_effects(desk);
                continue;
            }
            let key = attempt.reuse_key(supply.version.as_deref());
            let path = self.node(id).place.path.clone();
            lookups.push((id, Wanted { key, path, fingerprints: supply.fingerprints.clone() }));
        }
        lookups
    }

    /// Whether another turn would look something up.
    pub fn can_seek(&self, desk: &Desk) -> bool {
        self.is_running() && self.items.pending_lookups().any(|item| desk.scheduler.is_offered(&item.queue))
    }

    pub fn found(&mut self, items: Vec<NodeId>, Taken { results, stock }: Taken, desk: &mut Desk) {
        // Every answer that has left the stock gets its slot first, since settling one item can drop another.
        self.update.stock.extend(stock);
        let slots = Vec::from_iter(items.iter().zip(results).map(|(&id, result)| {
            let (item, json) = self.items.get(id).zip(result)?;
            let supply = desk.scheduler.supply(&item.queue);
            let (version, fingerprint) = (supply.version.clone(), supply.fingerprints.first().copied());
            let slot =
                Slot { version, fingerprint, ..Slot::by_leader(item.attempt?.0, desk.now, Outcome::Succeeded(json)) };
            self.update.slots.push((self.address(id), slot.clone()));
            Some(slot)
        }));
        for (id, slot) in items.into_iter().zip(slots) {
            match slot {
                _ if !self.items.contains(id) => continue,
                Some(slot) => self.consider(id, slot, Origin::Store, desk),
                None => self.line_up(id, desk.now, desk),
            }
            self.act_on_effects(desk);
        }
    }
}
