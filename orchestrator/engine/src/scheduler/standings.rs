//! The order in which runs are offered a free slot. The runs of one intake queue stand as one, oldest first.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fanfold_common::ids::RunKey;
use fanfold_common::time::Millis;

/// What the standings know of one run.
#[derive(Clone, Default, PartialEq)]
pub struct Entry {
    pub priority: i32,
    pub held: usize,
    pub last_served: u64,
    pub wants_a_slot: bool,
    /// Its intake queue, and when it came.
    pub party: Option<(Arc<str>, Millis)>,
}

/// The highest priority first, then the fewest slots held, then the longest unserved.
type Rank = (Reverse<i32>, usize, u64);

#[derive(Default)]
struct Party {
    held: usize,
    last_served: u64,
    wanting: BTreeSet<(Reverse<i32>, Millis, RunKey)>,
}

#[derive(Default)]
pub struct Standings {
    alone: BTreeSet<(Rank, RunKey)>,
    parties: BTreeMap<Arc<str>, Party>,
}

impl Entry {
    fn rank(&self) -> Rank {
        (Reverse(self.priority), self.held, self.last_served)
    }
}

impl Standings {
    pub fn update(&mut self, run: RunKey, before: &Entry, after: &Entry) {
        if before == after {
            return;
        }
        match &before.party {
            Some((name, came)) => {
                let party = self.parties.entry(name.clone()).or_default();
                party.held -= before.held;
                party.wanting.remove(&(Reverse(before.priority), *came, run));
            }
            None => drop(self.alone.remove(&(before.rank(), run))),
        }
        match &after.party {
            Some((name, came)) => {
                let party = self.parties.entry(name.clone()).or_default();
                party.held += after.held;
                party.last_served = party.last_served.max(after.last_served);
                party.wanting.extend(after.wants_a_slot.then_some((Reverse(after.priority), *came, run)));
            }
            None => self.alone.extend(after.wants_a_slot.then_some((after.rank(), run))),
        }
    }

    /// The best-placed run for which `choose` finds something.
    pub fn find<T>(&self, choose: impl Fn(RunKey) -> Option<T>) -> Option<(RunKey, T)> {
        let alone = self.alone.iter().find_map(|(rank, run)| Some((*rank, *run, choose(*run)?)));
        let of_parties = self.parties.values().filter_map(|party| {
            party
                .wanting
                .iter()
                .find_map(|(priority, _, run)| Some(((*priority, party.held, party.last_served), *run, choose(*run)?)))
        });
        alone.into_iter().chain(of_parties).min_by_key(|(rank, ..)| *rank).map(|(_, run, chosen)| (run, chosen))
    }
}
