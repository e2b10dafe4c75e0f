//! Keeps a run within its share of the leader's memory, and of the store's. A batch works only on as many rows as fit,
//! and any other run that cannot fit pauses.

use std::collections::BTreeSet;

use fanfold_common::limits::{MIB, VALUE_BYTES};

use super::LiveRun;
use super::lifecycle::{Event, ItemState};
use crate::Context;
use crate::node::NodeId;
use crate::planner::Forecast;
use crate::room::LeaderRoom;

/// A run that takes less neither waits nor is paused for the sake of others.
pub const SMALL_RUN_BYTES: usize = MIB / 4;
/// A fan-out's first results say little of the rest, until they fill this share of what they may.
const TELLING_SHARE: usize = 8;

const SPLIT_IT: &str = "split the work into rows and use --each, where --reuse keeps the results of a `for_each`";

#[derive(Default)]
pub struct Holding {
    /// What [`LeaderRoom::held`] includes of it.
    pub counted: usize,
    /// Whether it has been paused for its size, and so must plan no more.
    pub is_too_large: bool,
    /// Whether a single run has been given room for its input.
    has_room_for_input: bool,
    /// The items of this row, and of later ones, do not start.
    first_late_row: Option<usize>,
    held_back: BTreeSet<(usize, NodeId)>,
    /// The failures that may be a server's, since a row last ended.
    pub setbacks_in_a_row: usize,
    largest_recent_result: usize,
}

impl Holding {
    pub fn note_result(&mut self, bytes: usize) {
        self.largest_recent_result = bytes.max(self.largest_recent_result - self.largest_recent_result / 16);
    }
}

/// Why a run is paused that needs about `needed` bytes.
pub fn too_large(needed: usize, room: &LeaderRoom) -> String {
    format!(
        "it needs over {} MiB of memory, and a run may have half of the `memory_limit` of {} MiB; set it \
         above {} MiB, restart any orchestrators and resume, or {SPLIT_IT}",
        needed / MIB,
        room.limit / MIB,
        2 * needed / MIB,
    )
}

impl LiveRun {
    fn held(&self) -> usize {
        let is_input_due = self.holding.has_room_for_input && self.rows.has_unstarted();
        self.planner.memory.bytes() + self.rows.bytes() + if is_input_due { self.spec.input_memory } else { 0 }
    }

    /// Brings the leader's count up to date, and pauses the run if it does not fit, or is not going to.
    pub(super) fn count_memory(&mut self, context: &mut Context) {
        let held = self.held();
        let room = &mut context.leader_room;
        room.held = room.held - std::mem::replace(&mut self.holding.counted, held) + held;
        let Forecast { memory, json_bytes, growth } = self.planner.memory.forecast.take().unwrap_or_default();
        let to_come = |so_far: usize, most: usize| match so_far >= most / TELLING_SHARE {
            true => (so_far as f64 * (growth - 1.0)) as usize,
            false => 0,
        };
        // Whoever resumes a run has seen the forecast, and may know better.
        let heeds_forecast = self.spec.batch.is_none() && self.controls.generation == 0;
        let needed = held + to_come(memory, room.for_one_run());
        if room.for_one_run() < if heeds_forecast { needed } else { held } {
            self.pause_for_size(too_large(needed, room));
        } else if heeds_forecast && json_bytes + to_come(json_bytes, VALUE_BYTES) > VALUE_BYTES {
            self.pause_for_size(format!(
                "a fan-out's results are set to pass the limit of {} MiB for a value; resume if the rest are smaller, \
                 or {SPLIT_IT}",
                VALUE_BYTES / MIB
            ));
        }
    }

    pub fn pause_for_size(&mut self, reason: String) {
        self.holding.is_too_large = true;
        self.pause(reason);
    }

    /// Whether a single run has yet to find room for its input among the other runs.
    pub(super) fn waits_for_memory(&self, context: &Context) -> bool {
        let is_decided = self.spec.batch.is_some() || self.holding.has_room_for_input;
        !is_decided && self.spec.input_memory > context.leader_room.free().max(SMALL_RUN_BYTES)
    }

    pub(super) fn reserve_input(&mut self, context: &mut Context) {
        self.holding.has_room_for_input = self.spec.batch.is_none();
        self.count_memory(context);
    }

    /// Whether the store has room beyond what its running items are likely to bring.
    pub(super) fn has_room_in_store(&self, context: &Context) -> bool {
        let running = self.items.counts().admitted;
        context.store_room.has_room(self.spec.batch.is_some(), running, self.holding.largest_recent_result)
    }

    /// How many of its rows could all grow as large as a recent one.
    pub(super) fn rows_that_fit(&self, context: &Context) -> usize {
        let fitting = context.leader_room.free_for_batch(self.held()) / self.planner.memory.largest_row.max(1);
        // Only other rows can tell bad rows from an outage, and rows that fail do not grow.
        let to_compare = self.holding.setbacks_in_a_row.min(if fitting > 0 { usize::MAX } else { 1 });
        fitting.max(1) + to_compare
    }

    /// Decides which rows may go on, and has the items of those that now may wait for a permit again.
    pub(super) fn choose_rows(&mut self, context: &mut Context) {
        let fitting = self.rows_that_fit(context);
        let mut first_late =
            (fitting < self.planner.open_rows()).then(|| self.rows.unfinished_after(fitting)).flatten();
        // The earlier rows may be waiting for what a later one will show or share.
        let counts = self.items.counts();
        let is_idle = counts.all == counts.held_back + counts.backing_off + counts.parked;
        if is_idle && counts.parked > 0 {
            self.holding.held_back.retain(|(_, id)| self.items.contains(*id));
            first_late =
                first_late.map(|late| self.holding.held_back.first().map_or(late, |(row, _)| late.max(row + 1)));
        }
        self.holding.first_late_row = first_late;
        while let Some(&(row, id)) = self.holding.held_back.first()
            && first_late.is_none_or(|late| row < late)
        {
            self.holding.held_back.pop_first();
            if self.items.get(id).is_some_and(|item| *item.state() == ItemState::HeldBack) {
                self.enqueue(id, context.now, context);
                self.act_on_effects(context);
            }
        }
    }

    /// Returns whether a chosen item must wait for the rows before its own. One whose `deadline` runs does not.
    pub(super) fn hold_back_if_late(&mut self, id: NodeId, context: &mut Context) -> bool {
        let row = self.node(id).place.row();
        let is_late =
            self.holding.first_late_row.is_some_and(|late| row >= late) && self.items[id].deadline().is_none();
        if is_late {
            self.apply(id, Event::HoldBack, context);
            self.holding.held_back.insert((row, id));
        }
        is_late
    }
}
