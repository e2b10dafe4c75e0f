//! The states of a run's items, from when the planner has them ready until they end. `docs/architecture.md` draws them.
//!
//! Only [`Items::transition`] changes a state. It keeps the counts, the timers and the pending lookups in step, and
//! returns what the scheduler or a worker must be told.

use std::collections::{BTreeSet, VecDeque};
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use fanfold_common::action::QueueName;
use fanfold_common::ids::{Token, WorkerId};
use fanfold_common::reuse::Request;
use fanfold_common::slot::Attempt;
use fanfold_common::time::Millis;
use fanfold_language::policy::Retry;
use slotmap::SecondaryMap;

use crate::node::NodeId;
use crate::scheduler::{Lane, Order};

/// No item stays `Planned`, `Chosen` or `Reported` from one turn to the next.
#[derive(Clone, Debug, PartialEq)]
pub enum ItemState {
    Planned,
    /// Its action is being looked for among the results to reuse.
    LookingUp,
    /// It waits in the scheduler for a permit.
    Ready(Position),
    /// The scheduler has given it out, and the budget has yet to allow it.
    Chosen(Position),
    /// It has a permit, or a place in a line. The worker is noted once it has said that the item has started.
    Admitted {
        token: Token,
        worker: Option<WorkerId>,
    },
    /// Its attempt has ended, and has yet to be judged.
    Reported,
    BackingOff {
        until: Millis,
    },
    /// It has no permit, and waits for the fate of other items. The leader then completes it or has it run.
    Parked,
    /// It could run, but its batch has memory only for earlier rows.
    HeldBack,
}

/// An item's place in the scheduler.
#[derive(Clone, Debug, PartialEq)]
pub struct Position {
    pub lane: Lane,
    pub order: Order,
    pub since: Millis,
}

#[derive(Debug)]
pub enum Event {
    LookUp,
    Enqueue(Position),
    Choose,
    /// The budget does not allow it yet.
    PutBack,
    Admit(Token),
    Start(WorkerId),
    Report,
    BackOff {
        until: Millis,
    },
    Park,
    HoldBack,
    /// It has succeeded or failed, or is no longer wanted.
    End,
}

#[derive(Debug, PartialEq)]
pub enum Command {
    Enqueue(Position),
    Withdraw(Position),
    Stop(Token),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    Deadline,
    Retry,
}

pub struct Item {
    state: ItemState,
    deadline: Option<Millis>,
    /// The queue that its action names, and those that may stand in for it.
    pub first_queue: QueueName,
    pub spares: Arc<[QueueName]>,
    /// The next attempt, or the one that is running. It is known once the action has been rendered.
    pub attempt: Option<(Attempt, Retry)>,
    /// Known once the action has been rendered, if later runs can find its answer.
    pub request: Option<Request>,
    /// The choice of provider for which a pointer to its slot has been recorded.
    pub pointed_choice: Option<u32>,
    /// What was wrong with the last answer.
    pub correction: Option<Box<str>>,
    /// Whether the same action failed before the latest `resume`, or in a kept run.
    pub has_failed_before: bool,
    /// Whether an attempt has failed in a way that may have been its server's fault.
    pub has_met_trouble: bool,
}

impl Item {
    pub fn queues(&self) -> impl Iterator<Item = &QueueName> + Clone {
        [&self.first_queue].into_iter().chain(&*self.spares)
    }

    /// Where its latest attempt went.
    pub fn queue(&self) -> &QueueName {
        let choice = self.attempt.map_or(0, |(attempt, _)| attempt.choice);
        self.queues().nth(choice as usize).unwrap_or(&self.first_queue)
    }

    pub fn state(&self) -> &ItemState {
        &self.state
    }

    pub fn deadline(&self) -> Option<Millis> {
        self.deadline
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    pub all: usize,
    pub admitted: usize,
    pub backing_off: usize,
    pub parked: usize,
    pub held_back: usize,
}

impl Counts {
    fn of(&mut self, state: &ItemState) -> Option<&mut usize> {
        match state {
            ItemState::Admitted { .. } => Some(&mut self.admitted),
            ItemState::BackingOff { .. } => Some(&mut self.backing_off),
            ItemState::Parked => Some(&mut self.parked),
            ItemState::HeldBack => Some(&mut self.held_back),
            _ => None,
        }
    }
}

#[derive(Default)]
pub struct Items {
    items: SecondaryMap<NodeId, Item>,
    counts: Counts,
    timers: BTreeSet<(Millis, Timer, NodeId)>,
    /// An item that has ended stays in here until its turn comes.
    pending_lookups: VecDeque<NodeId>,
}

impl Items {
    pub fn add(&mut self, id: NodeId, first_queue: QueueName, spares: Arc<[QueueName]>) {
        let state = ItemState::Planned;
        let item = Item {
            state,
            deadline: None,
            first_queue,
            spares,
            has_met_trouble: false,
            request: None,
            pointed_choice: None,
            attempt: None,
            correction: None,
            has_failed_before: false,
        };
        self.items.insert(id, item);
        self.counts.all += 1;
    }

    /// An event for an item that has ended changes nothing.
    pub fn transition(&mut self, id: NodeId, event: Event) -> Option<Command> {
        use ItemState::*;
        let old = std::mem::replace(&mut self.items.get_mut(id)?.state, Planned);
        self.leave(id, &old);
        let (new, command) = match (old, event) {
            (Planned | Reported | Parked, Event::LookUp) => (Some(LookingUp), None),
            (Planned | LookingUp | Reported | BackingOff { .. } | Parked | HeldBack, Event::Enqueue(position))
            | (Chosen(position), Event::PutBack) => (Some(Ready(position.clone())), Some(Command::Enqueue(position))),
            (Ready(position), Event::Choose) => (Some(Chosen(position)), None),
            // A planned item takes over the admission that an earlier leader made for it.
            (Chosen(_) | Planned, Event::Admit(token)) => (Some(Admitted { token, worker: None }), None),
            (Admitted { token, .. }, Event::Start(worker)) => (Some(Admitted { token, worker: Some(worker) }), None),
            (Admitted { .. }, Event::Report) => (Some(Reported), None),
            (Planned | Reported | Parked, Event::BackOff { until }) => (Some(BackingOff { until }), None),
            (Planned | LookingUp | Reported, Event::Park) => (Some(Parked), None),
            (Chosen(_), Event::HoldBack) => (Some(HeldBack), None),
            (Ready(position), Event::End) => (None, Some(Command::Withdraw(position))),
            (Admitted { token, .. }, Event::End) => (None, Some(Command::Stop(token))),
            (_, Event::End) => (None, None),
            (state, event) => unreachable!("{event:?} cannot happen to an item that is {state:?}"),
        };
        match new {
            Some(state) => self.enter(id, state),
            None => self.remove(id),
        }
        command
    }

    fn leave(&mut self, id: NodeId, state: &ItemState) {
        if let Some(count) = self.counts.of(state) {
            *count -= 1;
        }
        if let ItemState::BackingOff { until } = state {
            self.timers.remove(&(*until, Timer::Retry, id));
        }
    }

    fn enter(&mut self, id: NodeId, state: ItemState) {
        if let Some(count) = self.counts.of(&state) {
            *count += 1;
        }
        match state {
            ItemState::BackingOff { until } => _ = self.timers.insert((until, Timer::Retry, id)),
            ItemState::LookingUp => self.pending_lookups.push_back(id),
            _ => {}
        }
        self.items[id].state = state;
    }

    fn remove(&mut self, id: NodeId) {
        self.set_deadline(id, None);
        self.items.remove(id);
        self.counts.all -= 1;
    }

    pub fn set_deadline(&mut self, id: NodeId, deadline: Option<Millis>) {
        if let Some(old) = std::mem::replace(&mut self.items[id].deadline, deadline) {
            self.timers.remove(&(old, Timer::Deadline, id));
        }
        if let Some(new) = deadline {
            self.timers.insert((new, Timer::Deadline, id));
        }
    }

    pub fn next_timer(&self) -> Option<Millis> {
        self.timers.first().map(|(at, ..)| *at)
    }

    pub fn take_due_timer(&mut self, now: Millis) -> Option<(Timer, NodeId)> {
        self.next_timer().filter(|at| *at <= now)?;
        self.timers.pop_first().map(|(_, timer, id)| (timer, id))
    }

    pub fn pending_lookups(&self) -> impl Iterator<Item = &Item> {
        self.pending_lookups.iter().filter_map(|id| self.items.get(*id))
    }

    /// Takes up to `most` of the pending lookups that `is_due` accepts. Their items stay `LookingUp`.
    pub fn take_lookups(&mut self, most: usize, is_due: impl Fn(&Item) -> bool) -> Vec<NodeId> {
        let mut taken = Vec::new();
        for _ in 0..self.pending_lookups.len() {
            let Some(id) = self.pending_lookups.pop_front_if(|_| taken.len() < most) else { break };
            match self.items.get(id) {
                Some(item) if is_due(item) => taken.push(id),
                Some(_) => self.pending_lookups.push_back(id),
                None => {}
            }
        }
        taken
    }

    pub fn counts(&self) -> Counts {
        self.counts
    }

    pub fn get(&self, id: NodeId) -> Option<&Item> {
        self.items.get(id)
    }

    pub fn contains(&self, id: NodeId) -> bool {
        self.items.contains_key(id)
    }

    pub fn ids(&self) -> Vec<NodeId> {
        self.items.keys().collect()
    }
}

impl Index<NodeId> for Items {
    type Output = Item;

    fn index(&self, id: NodeId) -> &Item {
        &self.items[id]
    }
}

impl IndexMut<NodeId> for Items {
    fn index_mut(&mut self, id: NodeId) -> &mut Item {
        &mut self.items[id]
    }
}

#[cfg(test)]
mod tests {
    use slotmap::SlotMap;

    use super::*;
    use crate::scheduler::Patience;

    fn one_item() -> (Items, NodeId) {
        let id = SlotMap::<NodeId, ()>::with_key().insert(());
        let mut items = Items::default();
        items.add(id, QueueName::Sleep, [].into());
        (items, id)
    }

    fn position() -> Position {
        let lane = Lane {
            queue: QueueName::Sleep,
            spares: [].into(),
            patience: Patience::SpendsAttempts,
            gates: [].into(),
            is_suspect: false,
            avoids_lines: false,
        };
        Position { lane, order: Order::new(0, Default::default()), since: 7 }
    }

    fn token() -> Token {
        1.into()
    }

    #[test]
    fn each_event_of_a_retried_item_gives_its_command_and_its_counts() {
        let (mut items, id) = one_item();
        let waiting = Counts { all: 1, ..Counts::default() };
        for (event, command, counts, timer) in [
            (Event::LookUp, None, waiting, None),
            (Event::Enqueue(position()), Some(Command::Enqueue(position())), waiting, None),
            (Event::Choose, None, waiting, None),
            (Event::PutBack, Some(Command::Enqueue(position())), waiting, None),
            (Event::Choose, None, waiting, None),
            (Event::Admit(token()), None, Counts { admitted: 1, ..waiting }, None),
            (Event::Report, None, waiting, None),
            (Event::BackOff { until: 50 }, None, Counts { backing_off: 1, ..waiting }, Some(50)),
            (Event::Enqueue(position()), Some(Command::Enqueue(position())), waiting, None),
            (Event::Choose, None, waiting, None),
            (Event::Admit(token()), None, Counts { admitted: 1, ..waiting }, None),
            (Event::Report, None, waiting, None),
            (Event::Park, None, Counts { parked: 1, ..waiting }, None),
        ] {
            let name = format!("{event:?}");
            assert_eq!(items.transition(id, event), command, "{name}");
            assert_eq!((items.counts(), items.next_timer()), (counts, timer), "{name}");
        }
    }

    #[test]
    fn an_item_that_ends_in_any_state_leaves_nothing_behind() {
        for (events, command) in [
            (vec![], None),
            (vec![Event::LookUp], None),
            (vec![Event::Enqueue(position())], Some(Command::Withdraw(position()))),
            (vec![Event::Enqueue(position()), Event::Choose], None),
            (vec![Event::Admit(token())], Some(Command::Stop(token()))),
            (vec![Event::Admit(token()), Event::Report], None),
            (vec![Event::BackOff { until: 50 }], None),
            (vec![Event::Park], None),
            (vec![Event::Enqueue(position()), Event::Choose, Event::HoldBack], None),
        ] {
            let (mut items, id) = one_item();
            items.set_deadline(id, Some(90));
            events.into_iter().for_each(|event| drop(items.transition(id, event)));
            assert_eq!(items.transition(id, Event::End), command);
            assert_eq!((items.counts(), items.next_timer()), (Counts::default(), None));
            assert!(items.take_lookups(9, |_| true).is_empty() && items.transition(id, Event::Report).is_none());
        }
    }

    #[test]
    fn a_timer_is_due_once_and_a_moved_deadline_only_at_its_new_time() {
        let (mut items, id) = one_item();
        items.set_deadline(id, Some(10));
        items.set_deadline(id, Some(30));
        items.transition(id, Event::BackOff { until: 20 });
        let due = [19, 20, 29, 30, 99].map(|now| items.take_due_timer(now).map(|(timer, _)| timer));
        assert_eq!(due, [None, Some(Timer::Retry), None, Some(Timer::Deadline), None]);
    }
}
