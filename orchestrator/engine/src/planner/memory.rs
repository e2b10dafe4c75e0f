//! Counts the memory that a run's plan and values take, row by row.

use fanfold_language::data;

use super::{NodeId, Planner};
use crate::ended::Ended;

/// A node, with what its run and the scheduler keep of it.
pub const NODE_BYTES: usize = 600;
/// What a fan-out keeps for each of its elements.
pub const ELEMENT_BYTES: usize = 48;

#[derive(Default)]
pub struct Memory {
    in_nodes: usize,
    in_renderer: usize,
    /// The most that a recent row has taken.
    pub largest_row: usize,
    /// Of the fan-out that last had an element end.
    pub forecast: Option<Forecast>,
}

/// What a fan-out has gathered, and what it will come to if its other elements are alike.
#[derive(Clone, Copy, Default)]
pub struct Forecast {
    pub memory: usize,
    pub json_bytes: usize,
    /// All of its elements, for each that has ended.
    pub growth: f64,
}

impl Memory {
    pub fn bytes(&self) -> usize {
        self.in_nodes + self.in_renderer
    }

    /// One large row must not hold a batch back for ever.
    pub(super) fn note_row_ended(&mut self) {
        self.largest_row -= self.largest_row / 16;
    }
}

impl Planner {
    pub(super) fn hold(&mut self, id: NodeId, bytes: usize) {
        let node = &mut self.nodes[id];
        node.bytes += bytes;
        self.memory.in_nodes += bytes;
        if let Some(row) = self.rows.get_mut(&node.place.row()) {
            row.bytes += bytes;
            self.memory.largest_row = self.memory.largest_row.max(row.bytes);
        }
    }

    /// The node that gave the result is gone, so whatever is still shared is counted elsewhere.
    pub(super) fn hold_result(&mut self, holder: NodeId, ended: &Ended) {
        self.memory.in_renderer = self.renderer.tidy();
        let of_value = if let Ended::Succeeded(success) = ended { data::own_memory(&success.value) } else { 0 };
        self.hold(holder, of_value + ended.errors().iter().map(|error| error.message.len()).sum::<usize>());
    }

    pub(super) fn release(&mut self, row: usize, bytes: usize) {
        self.memory.in_nodes -= bytes;
        self.rows.entry(row).and_modify(|row| row.bytes -= bytes);
    }
}
