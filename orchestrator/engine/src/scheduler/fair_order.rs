//! The order in which runs are offered a free permit. The runs of one intake queue take their turn as one, oldest first.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fanfold_common::ids::RunKey;
use fanfold_common::time::Millis;

/// A run that has had no more items than this keeps its age.
const SMALL_RUN_ITEMS: usize = 100;

/// Breaks the ties between runs. Small runs go oldest first, so that under overload those that have begun also finish.
/// Larger ones take turns, so that a small run passes them.
pub struct Seniority {
    arrived: u64,
    pub last_served: u64,
    items: usize,
    /// The most items that it has had waiting. It counts as that much younger, which lets a narrower run pass it.
    width: usize,
}

impl Seniority {
    pub fn from_now(counter: &mut u64) -> Self {
        *counter += 1;
        Self { arrived: *counter, last_served: 0, items: 0, width: 0 }
    }

    pub fn note_item(&mut self, waiting: impl FnOnce() -> usize) {
        self.items += 1;
        if self.items <= SMALL_RUN_ITEMS {
            self.width = self.width.max(waiting());
        }
    }

    /// The lowest goes first.
    pub fn turn(&self, always_takes_turns: bool) -> u64 {
        match always_takes_turns || self.items > SMALL_RUN_ITEMS {
            true => self.last_served,
            false => self.arrived + self.width as u64,
        }
    }
}

/// What the fair order knows of one run.
#[derive(Clone, Default, PartialEq)]
pub struct Entry {
    pub priority: i32,
    pub permits: usize,
    pub turn: u64,
    pub wants_a_permit: bool,
    /// Its intake queue, and when it came.
    pub group: Option<(Arc<str>, Millis)>,
}

/// The highest priority first, then the fewest permits, then by [`Seniority`].
type Rank = (Reverse<i32>, usize, u64);

#[derive(Default)]
struct FairnessGroup {
    permits: usize,
    turn: u64,
    wanting: BTreeSet<(Reverse<i32>, Millis, RunKey)>,
}

#[derive(Default)]
pub struct FairOrder {
    alone: BTreeSet<(Rank, RunKey)>,
    groups: BTreeMap<Arc<str>, FairnessGroup>,
}

impl Entry {
    fn rank(&self) -> Rank {
        (Reverse(self.priority), self.permits, self.turn)
    }
}

impl FairOrder {
    pub fn update(&mut self, run: RunKey, before: &Entry, after: &Entry) {
        if before == after {
            return;
        }
        match &before.group {
            Some((name, created_ms)) => {
                let group = self.groups.entry(name.clone()).or_default();
                group.permits -= before.permits;
                group.wanting.remove(&(Reverse(before.priority), *created_ms, run));
            }
            None => drop(self.alone.remove(&(before.rank(), run))),
        }
        match &after.group {
            Some((name, created_ms)) => {
                let group = self.groups.entry(name.clone()).or_default();
                group.permits += after.permits;
                group.turn = group.turn.max(after.turn);
                if after.wants_a_permit {
                    group.wanting.insert((Reverse(after.priority), *created_ms, run));
                }
            }
            None if after.wants_a_permit => drop(self.alone.insert((after.rank(), run))),
            None => {}
        }
    }

    /// The best-placed run for which `choose` finds something.
    pub fn find<T>(&self, choose: impl Fn(RunKey) -> Option<T>) -> Option<(RunKey, T)> {
        let alone = self.alone.iter().find_map(|(rank, run)| Some((*rank, *run, choose(*run)?)));
        let of_groups = self.groups.values().filter_map(|group| {
            group
                .wanting
                .iter()
                .find_map(|(priority, _, run)| Some(((*priority, group.permits, group.turn), *run, choose(*run)?)))
        });
        alone.into_iter().chain(of_groups).min_by_key(|(rank, ..)| *rank).map(|(_, run, chosen)| (run, chosen))
    }
}
