//! The workers' slots for one queue, and which worker gets its next permit.

use fanfold_common::ids::WorkerId;
use fanfold_common::time::Millis;
use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

/// Items that take less than this cost less than a batch of messages does, whatever its size.
const INSTANT_MS: f64 = 0.25;
/// So many instant items in a row go to one worker, to make fewer and larger batches.
const INSTANT_IN_A_ROW: usize = 64;
/// How much each item moves the mean. It is small because durations are read in whole milliseconds.
const WEIGHT: f64 = 1.0 / 64.0;

#[derive(Default)]
pub struct Slots {
    by_worker: IndexMap<WorkerId, Load, FxBuildHasher>,
    free: usize,
    last_chosen: usize,
    chosen_in_a_row: usize,
    /// How long the queue's items have lately taken.
    mean_ms: Option<f64>,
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

    pub fn per_worker(&self) -> usize {
        let offered = self.offered();
        offered.iter().map(|(_, slots)| slots).sum::<usize>() / offered.len().max(1)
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

    pub fn measure(&mut self, took_ms: Millis) {
        let mean_ms = self.mean_ms.get_or_insert(took_ms as f64);
        *mean_ms += (took_ms as f64 - *mean_ms) * WEIGHT;
    }

    pub fn choose(&mut self) -> Option<WorkerId> {
        self.chosen_in_a_row += 1;
        let stays = self.mean_ms.is_some_and(|mean_ms| mean_ms < INSTANT_MS) && self.chosen_in_a_row < INSTANT_IN_A_ROW;
        let last = self.by_worker.get_index(self.last_chosen).filter(|(_, load)| stays && load.free() > 0);
        last.map(|(worker, _)| *worker).or_else(|| self.least_busy())
    }

    /// The worker with the least share of its slots in use. Equals take turns.
    fn least_busy(&mut self) -> Option<WorkerId> {
        self.chosen_in_a_row = 0;
        let count = self.by_worker.len();
        let in_turn = (1..=count).map(|step| (self.last_chosen + step) % count).map(|at| (at, self.by_worker[at]));
        let with_room = in_turn.filter(|(_, load)| load.free() > 0);
        (self.last_chosen, _) = with_room.min_by(|(_, a), (_, b)| (a.permits * b.slots).cmp(&(b.permits * a.slots)))?;
        self.by_worker.get_index(self.last_chosen).map(|(worker, _)| *worker)
    }
}
