//! The items that wait at this worker for a permit of their line.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use fanfold_common::action::QueueName;
use fanfold_common::ids::{RunKey, Token};
use fanfold_common::message::{LONGEST_WAIT_IN_LINE_MS, Line, Message};
use rustc_hash::FxHashMap;
use tokio::time::Instant;

use crate::fence::Fence;
use crate::item::Item;

const LONGEST_WAIT: Duration = Duration::from_millis(LONGEST_WAIT_IN_LINE_MS);
/// By then the leader has long since stopped adding to a line.
const STOPS_KEPT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Lines {
    by_id: BTreeMap<Token, LineState>,
    latest: Option<Token>,
    /// The lines that began up to this token are stopped, and since when. More of their items may be on the way.
    stopped: FxHashMap<Scope, (Token, Instant)>,
}

/// Which lines to stop.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Scope {
    Run(RunKey),
    Queue(QueueName),
}

impl Scope {
    fn both_of(message: &Message) -> [Self; 2] {
        [Self::Run(message.slot.run), Self::Queue(message.queue.clone())]
    }
}

struct LineState {
    scopes: [Scope; 2],
    running: u32,
    /// Each with the time at which it is handed back.
    waiting: VecDeque<(Instant, Item)>,
}

impl Lines {
    pub fn is_stopped(&self, line: Line, message: &Message) -> bool {
        let mut stops = Scope::both_of(message).into_iter().filter_map(|scope| self.stopped.get(&scope));
        stops.any(|(through, _)| line.id.is_up_to(*through))
    }

    pub fn add(&mut self, line: Line, item: Item) {
        self.latest = Some(item.message.token);
        let new = || LineState { scopes: Scope::both_of(&item.message), running: 0, waiting: VecDeque::new() };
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

    /// Stops some lines, and returns the tokens that waited in them.
    pub fn stop(&mut self, scope: Scope) -> Vec<Token> {
        let now = Instant::now();
        self.stopped.retain(|_, (_, since)| now - *since < STOPS_KEPT);
        self.stopped.extend(self.latest.map(|latest| (scope.clone(), (latest, now))));
        let stopped = self.by_id.values_mut().filter(|state| state.scopes.contains(&scope));
        let tokens = stopped.flat_map(|state| state.waiting.drain(..)).map(|(_, item)| item.message.token).collect();
        self.by_id.retain(|_, state| state.running > 0 || !state.waiting.is_empty());
        tokens
    }

    /// When the item that has waited longest must be handed back, and its run.
    pub fn next_expiry(&self) -> Option<(Instant, RunKey)> {
        let firsts = self.by_id.values().filter_map(|state| state.waiting.front());
        firsts.map(|(at, item)| (*at, item.message.slot.run)).min().filter(|_| Fence::Wait.stands())
    }
}
