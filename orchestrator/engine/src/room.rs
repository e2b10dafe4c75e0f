//! The room that runs share: the leader's memory, and the store's.

use fanfold_common::limits::MIB;
use fanfold_common::records::StoreMemory;

use crate::Engine;
use crate::run::{SMALL_RUN_BYTES, too_large};

/// A batch's open rows take at most this, unless one of them needs more.
const BATCH_BYTES: usize = 80 * MIB;
/// A result is stored in its slot, and for a while in the inbox, and again in its row's result or its events.
const COPIES_STORED: usize = 3;
/// What the store keeps of an item besides its result.
const ITEM_OVERHEAD: usize = 256;
const CROWDED_OUT: &str = "it and other runs fill the orchestrator's `memory_limit`; resume it when they have ended";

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

impl Engine {
    /// Takes a measurement of the store, if it has a limit.
    pub fn set_store_memory(&mut self, memory: Option<StoreMemory>) {
        self.context.store_room.memory = memory;
    }

    /// The memory that the slots of one more run may take, and why a run is paused whose slots take more.
    pub fn room_to_load(&self) -> (usize, String) {
        let room = &self.context.leader_room;
        let bytes = room.to_load();
        (bytes, if bytes < room.for_one_run() / 2 { CROWDED_OUT.into() } else { too_large(bytes, room) })
    }

    /// A paused run keeps its memory until its items have ended, so others are paused only if they go on growing.
    pub(crate) fn pause_largest_if_full(&mut self) {
        let room = &self.context.leader_room;
        if !room.is_exceeded() {
            return;
        }
        let candidates = self.runs.iter_mut().filter(|(_, run)| !(room.is_far_exceeded() && run.holding.is_too_large));
        let largest = candidates.max_by_key(|(_, run)| run.holding.counted);
        if let Some((&key, run)) =
            largest.filter(|(_, run)| !run.holding.is_too_large && run.holding.counted > SMALL_RUN_BYTES)
        {
            run.pause_for_size(CROWDED_OUT.into());
            self.touch(key);
        }
    }
}
