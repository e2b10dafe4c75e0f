//! The workers' slots for one queue, and which worker gets its next permit.

use fanfold_common::ids::WorkerId;
use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

#[derive(Default)]
pub struct Slots {
    by_worker: IndexMap<WorkerId, Load, FxBuildHasher>,
    free: usize,
    last_chosen: usize,
}

/// A worker that takes no more items has no slots, and may still have permits.
#[derive(Clone, Copy, Default)]
struct Load {
    slots: usize,
    permits: usize,
}

impl Load {
    fn free(self) -> usize {
        self.slots.saturating_sub(self.permits)
    }
}

impl Slots {
    /// Returns whether anything has changed.
    pub fn set(&mut self, offered: impl Iterator<Item = (WorkerId, u32)>) -> bool {
        let before = self.offered();
        self.by_worker.values_mut().for_each(|load| load.slots = 0);
        offered.for_each(|(worker, slots)| self.by_worker.entry(worker).or_default().slots = slots as usize);
        self.by_worker.retain(|_, load| load.slots + load.permits > 0);
        self.free = self.by_worker.values().map(|load| load.free()).sum();
        self.offered() != before
    }

    fn offered(&self) -> Vec<(WorkerId, usize)> {
        self.by_worker.iter().map(|(worker, load)| (*worker, load.slots)).filter(|(_, slots)| *slots > 0).collect()
    }

    pub fn any_is_free(&self) -> bool {
        self.free > 0
    }

    pub fn count(&mut self, worker: WorkerId, change: isize) {
        let load = self.by_worker.entry(worker).or_default();
        self.free -= load.free();
        load.permits = load.permits.strict_add_signed(change);
        self.free += load.free();
    }

    /// The worker with the least share of its slots in use. Equals take turns.
    pub fn least_busy(&mut self) -> Option<WorkerId> {
        let count = self.by_worker.len();
        let in_turn = (1..=count).map(|step| (self.last_chosen + step) % count).map(|at| (at, self.by_worker[at]));
        let with_room = in_turn.filter(|(_, load)| load.free() > 0);
        (self.last_chosen, _) = with_room.min_by(|(_, a), (_, b)| (a.permits * b.slots).cmp(&(b.permits * a.slots)))?;
        self.by_worker.get_index(self.last_chosen).map(|(worker, _)| *worker)
    }
}
