//! Decides which item goes next. Every limit is applied here, before a message is published, so that
//! running ≤ permits ≤ cap, and an item that waits has no permit.

mod choice;
mod demand;
mod fair_order;
mod health;
mod lines;
mod pacer;
mod permits;
mod queue_state;
mod slots;
#[cfg(test)]
mod tests;
mod throttle;
mod tuning;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::Arc;

use fanfold_common::action::QueueName;
use fanfold_common::found_limit::FoundLimit;
use fanfold_common::ids::{RunKey, WorkerId};
use fanfold_common::limits::{DEFAULT_CAP, DEFAULT_QUEUE_CONCURRENCY};
use fanfold_common::money::Money;
use fanfold_common::records::{Offer, QueueRecord};
use fanfold_common::time::Millis;
use fanfold_common::waiting::Obstacle;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

pub use self::choice::Choice;
use self::fair_order::{Entry, FairOrder, Seniority};
pub use self::health::{Blame, Evidence, Patience};
use self::lines::Lines;
pub use self::permits::Grant;
pub use self::queue_state::{Call, QueueState};

/// The longest remaining path first, and then plan order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Order(Reverse<Millis>, SmallVec<u32, 4>);

impl Order {
    pub fn new(remaining: Millis, position: SmallVec<u32, 4>) -> Self {
        Self(Reverse(remaining), position)
    }
}

/// The limits that an item counts against, besides the cap and its run's own.
#[derive(Clone, Debug, PartialEq)]
pub struct Lane {
    pub queue: QueueName,
    /// Where it goes instead, in order, while those before are down or throttled.
    pub spares: Arc<[QueueName]>,
    pub patience: Patience,
    /// The steps around it that have a `concurrency`.
    pub gates: Arc<[u32]>,
    /// Whether it may be what kills workers. Only one such item runs at a time, so none is blamed for another.
    pub is_suspect: bool,
    /// Whether it must have a permit to itself, so that the loss of its worker can be held against it.
    pub avoids_lines: bool,
}

impl Lane {
    fn queues(&self) -> impl Iterator<Item = &QueueName> + Clone {
        [&self.queue].into_iter().chain(&*self.spares)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cap {
    /// Each queue then has a limit of its own too.
    Default,
    Set(usize),
}

impl Cap {
    pub fn of(setting: Option<NonZeroU32>) -> Self {
        setting.map_or(Self::Default, |cap| Self::Set(cap.get() as usize))
    }

    pub fn get(self) -> usize {
        match self {
            Self::Default => DEFAULT_CAP as usize,
            Self::Set(cap) => cap,
        }
    }
}

/// An offer, and the worker to which its items go. With no worker it only states limits.
pub type AddressedOffer<'o> = (Option<WorkerId>, &'o Offer);

/// A run's own limits.
#[derive(Clone, Debug, Default)]
pub struct RunLimits {
    pub priority: i32,
    pub jobs: Option<NonZeroU32>,
    pub gates: Arc<[NonZeroU32]>,
    /// The intake queue that it shares its turn with, and when it came.
    pub group: Option<(Arc<str>, Millis)>,
    pub is_batch: bool,
}

struct RunQueue<Item> {
    limits: RunLimits,
    is_open: bool,
    permits: usize,
    /// Its admissions that wait in a line.
    in_line: usize,
    permits_by_gate: FxHashMap<u32, u32>,
    reserved: Money,
    /// Queues whose next item the budget holds back, until something is reported or the offers are read again.
    over_budget: BTreeMap<QueueName, Obstacle>,
    seniority: Seniority,
    /// Only those that have items.
    lanes: Vec<(Lane, BTreeMap<Order, Item>)>,
}

impl<Item> RunQueue<Item> {
    fn entry(&self) -> Entry {
        let Self { limits: RunLimits { priority, jobs, group, is_batch, .. }, permits, seniority, .. } = self;
        let wants_a_permit =
            self.is_open && !self.lanes.is_empty() && jobs.is_none_or(|jobs| *permits < jobs.get() as usize);
        Entry {
            priority: *priority,
            permits: *permits,
            turn: seniority.turn(*is_batch || group.is_some()),
            wants_a_permit,
            group: group.clone(),
        }
    }
}

pub struct Scheduler<Item> {
    cap: Cap,
    permits: usize,
    suspect_permits: usize,
    /// Counts the runs that have come and the items that have been chosen, and so orders them.
    served: u64,
    queue_states: FxHashMap<QueueName, QueueState>,
    run_queues: FxHashMap<RunKey, RunQueue<Item>>,
    fair_order: FairOrder,
    lines: Lines,
}

impl<Item> Scheduler<Item> {
    pub fn new(cap: Cap) -> Self {
        Self {
            cap,
            permits: 0,
            suspect_permits: 0,
            served: 0,
            queue_states: Default::default(),
            run_queues: Default::default(),
            fair_order: Default::default(),
            lines: Default::default(),
        }
    }

    pub fn cap(&self) -> usize {
        self.cap.get()
    }

    /// How many items could run at once, whichever of these queues they are for.
    pub fn room_in_each<'q>(&self, queues: impl Iterator<Item = &'q QueueName>) -> usize {
        if let Cap::Set(cap) = self.cap {
            return cap;
        }
        let least = queues.filter_map(|queue| self.queue_states.get(queue)).map(QueueState::most_at_once).min();
        least.unwrap_or(DEFAULT_QUEUE_CONCURRENCY as usize).min(self.cap())
    }

    pub fn set_cap(&mut self, cap: Cap) {
        self.cap = cap;
    }

    pub fn permits_of(&self, run: RunKey) -> usize {
        self.run_queues.get(&run).map_or(0, |run_queue| run_queue.permits)
    }

    pub fn in_line_of(&self, run: RunKey) -> usize {
        self.run_queues.get(&run).map_or(0, |run_queue| run_queue.in_line)
    }

    pub fn reserved_by(&self, run: RunKey) -> Money {
        self.run_queues.get(&run).map_or(Money::ZERO, |run_queue| run_queue.reserved)
    }

    pub fn mark_over_budget(&mut self, run: RunKey, queue: &QueueName, obstacle: Obstacle) {
        self.change(run, |run_queue| run_queue.over_budget.insert(queue.clone(), obstacle));
    }

    pub fn is_offered(&self, queue: &QueueName) -> bool {
        self.queue_states.get(queue).is_some_and(QueueState::is_offered)
    }

    /// Why the workers that have a queue take nothing from it.
    pub fn why_withdrawn(&self, queue: &QueueName) -> Option<Arc<str>> {
        self.queue_states.get(queue).filter(|queue_state| !queue_state.is_offered())?.offered.withdrawn.clone()
    }

    pub fn queue_state(&mut self, queue: &QueueName) -> &mut QueueState {
        self.queue_states.entry(queue.clone()).or_default()
    }

    /// Takes the offers of all the live workers.
    pub fn set_offers<'o>(&mut self, offers: impl Iterator<Item = AddressedOffer<'o>>) {
        let mut by_queue = FxHashMap::<_, Vec<_>>::default();
        let mut workers = FxHashSet::default();
        for (worker, offer) in offers {
            self.queue_state(&offer.queue);
            by_queue.entry(&offer.queue).or_default().push((worker, offer));
            workers.extend(worker);
        }
        self.lines.retain_workers(|worker| workers.contains(worker));
        for (queue, queue_state) in &mut self.queue_states {
            let offers = by_queue.get(queue).map_or(&[][..], Vec::as_slice);
            queue_state.set_offers(offers, self.cap);
            if queue_state.slots.set(offers.iter().filter_map(|(worker, offer)| Some(((*worker)?, offer.slots)))) {
                self.lines.close_all();
            }
        }
        self.run_queues.values_mut().for_each(|run_queue| run_queue.over_budget.clear());
    }

    /// Forgets the queues that nothing offers or wants, and the limits that idle ones learned from 429s.
    pub fn prune(&mut self, now: Millis) {
        self.queue_states.values_mut().for_each(|queue_state| queue_state.note_demand(now));
        self.queue_states.retain(|_, queue_state| queue_state.is_in_use());
    }

    pub fn records(&self, now: Millis) -> Vec<QueueRecord> {
        self.queue_states.iter().filter_map(|(queue, queue_state)| queue_state.record(queue, now)).collect()
    }

    pub fn found_limit(&self, queue: &QueueName) -> Option<FoundLimit> {
        self.queue_states.get(queue).map(QueueState::found_limit).filter(|found| !found.is_empty())
    }

    pub fn probe_now(&mut self, now: Millis) {
        self.queue_states.values_mut().for_each(|queue_state| queue_state.health.probe_now(now));
    }

    pub fn set_limits(&mut self, run: RunKey, limits: RunLimits) {
        self.change(run, |run_queue| run_queue.limits = limits);
    }

    /// Nothing of a run is admitted while it is closed.
    pub fn set_open(&mut self, run: RunKey, is_open: bool) {
        if self.run_queues.get(&run).is_some_and(|run_queue| run_queue.is_open != is_open) {
            self.change(run, |run_queue| run_queue.is_open = is_open);
        }
    }

    /// Drops a run's waiting items. Its permits stay counted until they are released.
    pub fn forget(&mut self, run: RunKey) {
        let lanes = self.change(run, |run_queue| {
            run_queue.is_open = false;
            run_queue.over_budget.clear();
            std::mem::take(&mut run_queue.lanes)
        });
        for (lane, items) in lanes {
            self.count_waiting(&lane, -(items.len() as isize));
        }
        self.lines.forget_run(run);
        if self.permits_of(run) == 0 {
            self.run_queues.remove(&run);
        }
    }

    pub fn add(&mut self, run: RunKey, lane: &Lane, order: Order, item: Item) {
        self.count_waiting(lane, 1);
        self.change(run, |run_queue| {
            match run_queue.lanes.iter_mut().rev().find(|(known, _)| known == lane) {
                Some((_, items)) => drop(items.insert(order, item)),
                None => run_queue.lanes.push((lane.clone(), [(order, item)].into())),
            }
            run_queue.seniority.note_item(|| run_queue.lanes.iter().map(|(_, items)| items.len()).sum());
        });
    }

    pub fn withdraw(&mut self, run: RunKey, lane: &Lane, order: &Order) {
        let withdrawn = self.change(run, |run_queue| {
            let at = run_queue.lanes.iter().position(|(known, _)| known == lane)?;
            let item = run_queue.lanes[at].1.remove(order);
            run_queue.lanes.retain(|(_, items)| !items.is_empty());
            item
        });
        self.count_waiting(lane, -isize::from(withdrawn.is_some()));
    }

    fn count_waiting(&mut self, lane: &Lane, change: isize) {
        let first = self.queue_state(&lane.queue);
        first.waiting = first.waiting.strict_add_signed(change);
        for spare in &*lane.spares {
            let spare = self.queue_state(spare);
            spare.waiting_as_spare = spare.waiting_as_spare.strict_add_signed(change);
        }
    }

    /// The first of a lane's queues that is neither down nor throttled or, if all are, the likeliest to answer.
    fn route<'l>(&self, lane: &'l Lane, now: Millis) -> &'l QueueName {
        if lane.spares.is_empty() {
            return &lane.queue;
        }
        let patience = if lane.patience == Patience::SpendsAttempts { Patience::Waits } else { lane.patience };
        let available = lane.queues().find(|queue| self.queue_states[*queue].unavailability(patience, now).is_none());
        let is_hopeful = |queue: &&QueueName| {
            let queue_state = &self.queue_states[*queue];
            queue_state.is_offered() && !queue_state.health.is_refusing()
        };
        available.or_else(|| lane.queues().find(is_hopeful)).unwrap_or(&lane.queue)
    }

    /// The gravest obstacle before any of a run's waiting items.
    pub fn why_waiting(&self, run: RunKey, now: Millis) -> Option<(Obstacle, &QueueName)> {
        let run_queue = self.run_queues.get(&run)?;
        let jobs = run_queue.limits.jobs.filter(|jobs| run_queue.permits >= jobs.get() as usize).map(Obstacle::Jobs);
        let common = (self.permits >= self.cap()).then_some(Obstacle::Cap(self.cap())).or(jobs);
        let of_lanes = run_queue.lanes.iter().flat_map(|(lane, _)| {
            let obstacles = self.obstacle(run_queue, lane, now).into_iter().chain(common);
            obstacles.map(move |obstacle| (obstacle, self.route(lane, now)))
        });
        of_lanes.min()
    }

    /// When time alone will let a waiting item go.
    pub fn next_opening(&self, now: Millis) -> Option<Millis> {
        let wanted = self.queue_states.values().filter(|queue_state| queue_state.is_wanted());
        wanted.filter_map(|queue_state| queue_state.next_opening(now)).min()
    }

    fn obstacle(&self, run_queue: &RunQueue<Item>, lane: &Lane, now: Millis) -> Option<Obstacle> {
        let full_gate = || {
            let limit = |gate: &u32| run_queue.limits.gates[*gate as usize];
            lane.gates
                .iter()
                .find(|gate| run_queue.permits_by_gate.get(gate).is_some_and(|permits| *permits >= limit(gate).get()))
                .map(limit)
        };
        let queue = self.route(lane, now);
        let over_budget = run_queue.over_budget.get(queue).copied();
        let of_queue = self.queue_states[queue].obstacle(lane.patience, now);
        let suspect = (lane.is_suspect && self.suspect_permits > 0).then_some(Obstacle::Suspect);
        [over_budget, of_queue, suspect, full_gate().map(Obstacle::StepConcurrency)].into_iter().flatten().min()
    }

    /// Changes a run's queue, and keeps its place in the fair order in step.
    fn change<T>(&mut self, run: RunKey, change: impl FnOnce(&mut RunQueue<Item>) -> T) -> T {
        let run_queue = self.run_queues.entry(run).or_insert_with(|| RunQueue {
            limits: Default::default(),
            is_open: false,
            permits: 0,
            in_line: 0,
            permits_by_gate: Default::default(),
            reserved: Default::default(),
            over_budget: Default::default(),
            seniority: Seniority::from_now(&mut self.served),
            lanes: Default::default(),
        });
        let before = run_queue.entry();
        let answer = change(run_queue);
        self.fair_order.update(run, &before, &run_queue.entry());
        answer
    }
}
