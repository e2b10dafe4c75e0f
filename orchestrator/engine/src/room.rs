//! The room that runs share: the leader's memory, and the store's.

use fanfold_common::limits::MIB;
use fanfold_common::records::StoreMemory;

/// A batch's open rows take at most this, unless one of them needs more.
const BATCH_BYTES: usize = 80 * MIB;
/// A result is stored in its slot, and for a while in the inbox, and again in its row's result or its events.
const COPIES_STORED: usize = 3;
/// What the store keeps of an item besides its result.
const ITEM_OVERHEAD: usize = 256;

/// The counts are estimates, and leave out what passes through. So runs may fill only part of the limit.
pub struct LeaderRoom {
    pub limit: usize,
    /// By all runs.
    pub held: usize,
}

impl LeaderRoom {
    pub fn for_one_run(&self) -> usize {
        self.limit / 2
    }

    /// What runs may still take before they must wait for others.
    pub fn free(&self) -> usize {
        (self.limit / 8 * 5).saturating_sub(self.held)
    }

    /// What a batch that holds `held` may still take.
    pub fn free_for_batch(&self, held: usize) -> usize {
        BATCH_BYTES.min(self.limit / 4).saturating_sub(held).min(self.free())
    }

    /// What one more run may load.
    pub fn to_load(&self) -> usize {
        (self.limit / 4 * 3).saturating_sub(self.held).min(self.for_one_run())
    }

    pub fn is_exceeded(&self) -> bool {
        self.held > self.limit / 4 * 3
    }

    pub fn is_far_exceeded(&self) -> bool {
        self.held > self.limit / 8 * 7
    }
}

#[derive(Default)]
pub struct StoreRoom {
    /// As it was last measured, with what has been stored since. Absent if the store has no limit.
    pub memory: Option<StoreMemory>,
}

impl StoreRoom {
    /// What the store keeps of an item whose result has so many bytes.
    fn stored_bytes(result_bytes: usize) -> usize {
        COPIES_STORED * (result_bytes + ITEM_OVERHEAD)
    }

    pub fn note_result(&mut self, bytes: usize) {
        self.memory.iter_mut().for_each(|memory| memory.used += Self::stored_bytes(bytes));
    }

    /// Whether there is room beyond `results` more of `bytes` each. Batches stop before new runs are refused, so that no
    /// batch shuts others out.
    pub fn has_room(&self, is_batch: bool, results: usize, bytes: usize) -> bool {
        let percent = if is_batch { 75 } else { 90 };
        let expected = results * Self::stored_bytes(bytes);
        self.memory.is_none_or(|StoreMemory { used, most }| used + expected < most / 100 * percent)
    }
}
