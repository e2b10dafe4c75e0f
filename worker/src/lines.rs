//! The items that wait at this worker for a permit of their line.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use fanfold_common::action::QueueName;
use fanfold_common::ids::Token;
use fanfold_common::message::{LONGEST_WAIT_IN_LINE_MS, Line};
use rustc_hash::FxHashMap;
use tokio::time::Instant;

use crate::fence::Fence;
use crate::item::Item;

const LONGEST_WAIT: Duration = Duration::from_millis(LONGEST_WAIT_IN_LINE_MS);

#[derive(Default)]
pub struct Lines {
    by_id: BTreeMap<Token, LineState>,
    latest: Option<Token>,
    /// The lines of a queue that began up to this token are stopped. More of their items may be on the way.
    stopped_through: FxHashMap<QueueName, Token>,
}

struct LineState {
    queue: QueueName,
    running: u32,
    /// Each with the time at which it is handed back.
    waiting: VecDeque<(Instant, Item)>,
}

impl Lines {
    pub fn is_stopped(&self, line: Line, queue: &QueueName) -> bool {
        self.stopped_through.get(queue).is_some_and(|through| line.id.is_up_to(*through))
    }

    pub fn add(&mut self, line: Line, item: Item) {
        self.latest = Some(item.message.token);
        let queue = &item.message.queue;
        let new = || LineState { queue: queue.clone(), running: 0, waiting: VecDeque::new() };
        let state = self.by_id.entry(line.id).or_insert_with(new);
        state.waiting.push_back((Instant::now() + LONGEST_WAIT, item));
    }

    /// The first item of a line, if it has a permit free for it. The item then counts as running.
    pub fn start(&mut self, line: Line) -> Option<Item> {
        let state = self.by_id.get_mut(&line.id)?;
        let has_a_permit = |item: &Item| item.message.line.is_some_and(|line| state.running < line.width);
        let (_, item) = state.waiting.pop_front_if(|(_, item)| has_a_permit(item) || !Fence::Width.stands())?;
        state.running += 1;
        Some(item)
    }

    /// Frees the permit of an item that has ended.
    pub fn end(&mut self, line: Line) {
        let state = self.by_id.get_mut(&line.id).expect("a line lasts while any of its items runs");
        state.running -= 1;
        if state.running == 0 && state.waiting.is_empty() {
            self.by_id.remove(&line.id);
        }
    }

    /// Stops the lines of a queue, and returns the tokens that waited in them.
    pub fn stop(&mut self, queue: &QueueName) -> Vec<Token> {
        self.stopped_through.extend(self.latest.map(|latest| (queue.clone(), latest)));
        let stopped = self.by_id.values_mut().filter(|state| state.queue == *queue);
        let tokens = stopped.flat_map(|state| state.waiting.drain(..)).map(|(_, item)| item.message.token).collect();
        self.by_id.retain(|_, state| state.running > 0 || !state.waiting.is_empty());
        tokens
    }

    /// When the item that has waited longest must be handed back, and its queue.
    pub fn next_expiry(&self) -> Option<(Instant, QueueName)> {
        let expiries = self.by_id.values().filter_map(|state| Some((state.waiting.front()?.0, &state.queue)));
        expiries.min().filter(|_| Fence::Wait.stands()).map(|(at, queue)| (at, queue.clone()))
    }
}
