//! Decides which item goes next. Every limit is applied here, before a message is published, so that
//! running ≤ admitted ≤ cap, and an item that waits holds nothing.

mod demand;
mod pacer;
mod standings;
mod supply;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::Arc;

use fanfold_common::action::QueueName;
use fanfold_common::ids::RunKey;
use fanfold_common::money::{Money, Usage};
use fanfold_common::records::{Hold, Offer};
use fanfold_common::time::Millis;
use fanfold_common::waiting::Obstacle;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use self::standings::{Entry, Standings};
pub use self::supply::Supply;

/// The longest remaining path first, and then plan order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Order(Reverse<Millis>, SmallVec<[u32; 4]>);

impl Order {
    pub fn new(remaining: Millis, position: SmallVec<[u32; 4]>) -> Self {
        Self(Reverse(remaining), position)
    }
}

/// The limits that an item counts against, besides the cap and its run's own.
#[derive(Clone, Debug, PartialEq)]
pub struct Lane {
    pub queue: QueueName,
    /// The steps around it that have a `concurrency`.
    pub gates: Arc<[u32]>,
    /// Whether it may be what kills workers. Only one such item runs at a time, so none is blamed for another.
    pub is_suspect: bool,
}

/// A run's own limits.
#[derive(Clone, Debug, Default)]
pub struct Terms {
    pub priority: i32,
    pub jobs: Option<NonZeroU32>,
    pub gates: Arc<[NonZeroU32]>,
    /// The intake queue that it shares its standing with, and when it came.
    pub party: Option<(Arc<str>, Millis)>,
}

struct Share<Item> {
    terms: Terms,
    is_open: bool,
    held: usize,
    held_by_gate: FxHashMap<u32, u32>,
    reserved: Money,
    /// Queues whose next item the budget holds back, until something lands or the offers are read again.
    barred: BTreeMap<QueueName, Obstacle>,
    last_served: u64,
    /// Only those that have items.
    lanes: Vec<(Lane, BTreeMap<Order, Item>)>,
}

impl<Item> Share<Item> {
    fn entry(&self) -> Entry {
        let Self { terms: Terms { priority, jobs, party, .. }, held, last_served, .. } = self;
        let wants_a_slot =
            self.is_open && !self.lanes.is_empty() && jobs.is_none_or(|jobs| *held < jobs.get() as usize);
        Entry { priority: *priority, held: *held, last_served: *last_served, wants_a_slot, party: party.clone() }
    }
}

pub struct Scheduler<Item> {
    cap: usize,
    held: usize,
    suspects_held: usize,
    served: u64,
    supplies: FxHashMap<QueueName, Supply>,
    shares: FxHashMap<RunKey, Share<Item>>,
    standings: Standings,
}

impl<Item> Scheduler<Item> {
    pub fn new(cap: usize) -> Self {
        let (supplies, shares, standings) = Default::default();
        Self { cap, held: 0, suspects_held: 0, served: 0, supplies, shares, standings }
    }

    pub fn cap(&self) -> usize {
        self.cap
    }

    pub fn set_cap(&mut self, cap: usize) {
        self.cap = cap;
    }

    pub fn held_by(&self, run: RunKey) -> usize {
        self.shares.get(&run).map_or(0, |share| share.held)
    }

    pub fn reserved_by(&self, run: RunKey) -> Money {
        self.shares.get(&run).map_or(Money::ZERO, |share| share.reserved)
    }

    pub fn bar(&mut self, run: RunKey, queue: &QueueName, obstacle: Obstacle) {
        self.change(run, |share| share.barred.insert(queue.clone(), obstacle));
    }

    pub fn is_offered(&self, queue: &QueueName) -> bool {
        self.supplies.get(queue).is_some_and(Supply::is_offered)
    }

    pub fn supply(&mut self, queue: &QueueName) -> &mut Supply {
        self.supplies.entry(queue.clone()).or_default()
    }

    /// Takes the offers of all the live workers.
    pub fn set_offers<'o>(&mut self, offers: impl Iterator<Item = &'o Offer>) {
        self.supplies.values_mut().for_each(Supply::withdraw_offers);
        offers.for_each(|offer| self.supply(&offer.queue).add(offer));
        self.shares.values_mut().for_each(|share| share.barred.clear());
    }

    /// Forgets the queues that nothing offers or wants.
    pub fn prune(&mut self) {
        self.supplies.retain(|_, supply| supply.is_in_use());
    }

    pub fn holds(&self, now: Millis) -> Vec<Hold> {
        self.supplies.iter().filter_map(|(queue, supply)| supply.lasting_hold(queue, now)).collect()
    }

    pub fn forgive_all(&mut self, now: Millis) {
        self.supplies.values_mut().for_each(|supply| supply.forgive(now));
    }

    pub fn set_terms(&mut self, run: RunKey, terms: Terms) {
        self.change(run, |share| share.terms = terms);
    }

    /// Nothing of a run is admitted while it is closed.
    pub fn set_open(&mut self, run: RunKey, is_open: bool) {
        if self.shares.get(&run).is_some_and(|share| share.is_open != is_open) {
            self.change(run, |share| share.is_open = is_open);
        }
    }

    /// Drops a run's waiting items. What it holds stays counted until it is released.
    pub fn forget(&mut self, run: RunKey) {
        let lanes = self.change(run, |share| {
            share.is_open = false;
            share.barred.clear();
            std::mem::take(&mut share.lanes)
        });
        for (lane, items) in lanes {
            self.supply(&lane.queue).waiting -= items.len();
        }
        if self.held_by(run) == 0 {
            self.shares.remove(&run);
        }
    }

    pub fn add(&mut self, run: RunKey, lane: &Lane, order: Order, item: Item) {
        self.supply(&lane.queue).waiting += 1;
        self.change(run, |share| match share.lanes.iter_mut().rev().find(|(known, _)| known == lane) {
            Some((_, items)) => drop(items.insert(order, item)),
            None => share.lanes.push((lane.clone(), [(order, item)].into())),
        });
    }

    pub fn withdraw(&mut self, run: RunKey, lane: &Lane, order: &Order) {
        let withdrawn = self.change(run, |share| {
            let at = share.lanes.iter().position(|(known, _)| known == lane)?;
            let item = share.lanes[at].1.remove(order);
            share.lanes.retain(|(_, items)| !items.is_empty());
            item
        });
        self.supply(&lane.queue).waiting -= usize::from(withdrawn.is_some());
    }

    /// Removes and returns the item that should go now, if any may. It holds nothing until [`hold`](Self::hold).
    pub fn next(&mut self, now: Millis) -> Option<(RunKey, Item)> {
        let is_wanted = |supply: &Supply| supply.waiting > 0 && supply.obstacle(now).is_none();
        if self.held >= self.cap || !self.supplies.values().any(is_wanted) {
            return None;
        }
        let (run, at) = self.standings.find(|run| {
            let share = &self.shares[&run];
            let clear =
                share.lanes.iter().enumerate().filter(|(_, (lane, _))| self.obstacle(share, lane, now).is_none());
            clear.min_by_key(|(_, (_, items))| items.keys().next()).map(|(at, _)| at)
        })?;
        self.served += 1;
        let served = self.served;
        let (queue, item) = self.change(run, |share| {
            share.last_served = served;
            let (lane, items) = &mut share.lanes[at];
            let taken = (lane.queue.clone(), items.pop_first());
            if items.is_empty() {
                share.lanes.swap_remove(at);
            }
            taken
        });
        self.supply(&queue).waiting -= 1;
        item.map(|(_, item)| (run, item))
    }

    pub fn hold(&mut self, run: RunKey, lane: &Lane, reserved: Usage, now: Millis) {
        self.held += 1;
        self.suspects_held += usize::from(lane.is_suspect);
        self.supply(&lane.queue).hold(reserved.tokens(), now);
        self.change(run, |share| {
            share.held += 1;
            share.reserved += reserved.cost;
            lane.gates.iter().for_each(|gate| *share.held_by_gate.entry(*gate).or_default() += 1);
        });
    }

    pub fn release(&mut self, run: RunKey, lane: &Lane, reserved: Usage) {
        self.held -= 1;
        self.suspects_held -= usize::from(lane.is_suspect);
        self.supply(&lane.queue).release();
        self.change(run, |share| {
            share.held -= 1;
            share.reserved -= reserved.cost;
            share.barred.clear();
            lane.gates.iter().for_each(|gate| *share.held_by_gate.entry(*gate).or_default() -= 1);
        });
    }

    /// The gravest obstacle before any of a run's waiting items.
    pub fn why_waiting(&self, run: RunKey, now: Millis) -> Option<(Obstacle, &QueueName)> {
        let share = self.shares.get(&run)?;
        let jobs = share.terms.jobs.filter(|jobs| share.held >= jobs.get() as usize).map(Obstacle::Jobs);
        let common = (self.held >= self.cap).then_some(Obstacle::Cap(self.cap)).or(jobs);
        let of_lanes = share.lanes.iter().flat_map(|(lane, _)| {
            self.obstacle(share, lane, now).into_iter().chain(common).map(|obstacle| (obstacle, &lane.queue))
        });
        of_lanes.min()
    }

    /// When time alone will let a waiting item go.
    pub fn next_opening(&self, now: Millis) -> Option<Millis> {
        self.supplies.values().filter(|supply| supply.waiting > 0).map(Supply::opens_at).filter(|at| *at > now).min()
    }

    fn obstacle(&self, share: &Share<Item>, lane: &Lane, now: Millis) -> Option<Obstacle> {
        let full_gate = || {
            let limit = |gate: &u32| share.terms.gates[*gate as usize];
            lane.gates
                .iter()
                .find(|gate| share.held_by_gate.get(gate).is_some_and(|held| *held >= limit(gate).get()))
                .map(limit)
        };
        let barred = share.barred.get(&lane.queue).copied();
        let suspect = (lane.is_suspect && self.suspects_held > 0).then_some(Obstacle::Suspect);
        [barred, self.supplies[&lane.queue].obstacle(now), suspect, full_gate().map(Obstacle::StepConcurrency)]
            .into_iter()
            .flatten()
            .min()
    }

    /// Changes a run's share, and keeps its standing in step.
    fn change<T>(&mut self, run: RunKey, change: impl FnOnce(&mut Share<Item>) -> T) -> T {
        let share = self.shares.entry(run).or_insert_with(|| {
            let (terms, held_by_gate, reserved, barred, lanes) = Default::default();
            Share { terms, is_open: false, held: 0, held_by_gate, reserved, barred, last_served: 0, lanes }
        });
        let (before, answer) = (share.entry(), change(share));
        self.standings.update(run, &before, &share.entry());
        answer
    }
}
