//! Checks the promises at every call, report and commit.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use fanfold_common::ids::{Digest, Path, RunKey, Token};
use fanfold_common::message::Message;
use fanfold_common::records::{Admission, AttemptReport, Commit};
use fanfold_common::run::{Controls, State};
use fanfold_common::slot::{Outcome, SlotAddress};
use fanfold_common::waiting::{Obstacle, WaitReason};
use fanfold_store::RunReader;
use fanfold_store::sqlite::SqliteStore;
use parking_lot::Mutex;

use crate::Verdict;

type Item = (RunKey, Path, Digest);

#[derive(Default)]
pub struct Observer {
    pub cap: usize,
    pub controls: Mutex<BTreeMap<RunKey, Controls>>,
    pub running: Mutex<Vec<SlotAddress>>,
    /// Every call so far, in order.
    pub calls: Mutex<Vec<Item>>,
    /// The call that filled each slot with a success, by when it started. A rollback clears it.
    pub filled: Mutex<HashMap<Item, u64>>,
    broken: Mutex<Option<String>>,
}

impl Observer {
    pub fn with_cap(cap: usize) -> Self {
        Self { cap, ..Self::default() }
    }

    pub fn expect(&self, holds: bool, promise: &str, about: impl std::fmt::Debug) {
        if !holds {
            self.broken.lock().get_or_insert_with(|| format!("{promise}: {about:?}"));
        }
    }

    pub fn verdict(&self) -> Verdict {
        self.broken.lock().clone().map_or(Ok(()), Err)
    }

    pub fn call_starts(&self, Message { slot, attempt, .. }: &Message) {
        let item = (slot.run, slot.path.clone(), attempt.action);
        let mut running = self.running.lock();
        self.expect(!running.contains(slot), "an item runs twice at once", slot);
        running.push(slot.clone());
        let jobs = self
            .controls
            .lock()
            .get(&slot.run)
            .and_then(|controls| controls.jobs)
            .map_or(usize::MAX, |jobs| jobs.get() as usize);
        self.expect(running.len() <= self.cap, "the cap is passed", &running);
        self.expect(running.iter().filter(|other| other.run == slot.run).count() <= jobs, "-j is passed", &running);
        self.expect(!self.filled.lock().contains_key(&item), "an item runs again after its slot was filled", slot);
        self.calls.lock().push(item);
    }

    pub fn call_ends(&self, slot: &SlotAddress) {
        let mut running = self.running.lock();
        let at = running.iter().position(|other| other == slot).unwrap();
        running.swap_remove(at);
    }

    pub async fn after_report(&self, store: &SqliteStore, reports: &[AttemptReport]) {
        let mut pages = Vec::from_iter(
            reports.iter().filter_map(|report| report.fill.as_ref()).map(|(address, _)| (address.run, address.page)),
        );
        pages.dedup();
        for (run, page) in pages {
            for (path, slot) in store.slots(run, page).await.unwrap() {
                let (mut filled, item) = (self.filled.lock(), (run, path, slot.attempt.action));
                self.expect(
                    filled.get(&item).is_none_or(|started| *started == slot.started_ms),
                    "a slot is filled twice",
                    &item,
                );
                filled.retain(|(other_run, path, _), _| (other_run, path) != (&item.0, &item.1));
                filled.extend(matches!(slot.outcome, Outcome::Succeeded(_)).then_some((item, slot.started_ms)));
            }
        }
    }

    /// `open` is from before the commit.
    pub fn after_commit(&self, open: &[(Token, Admission)], commit: &Commit) {
        let statuses =
            Vec::from_iter(commit.runs.iter().filter_map(|update| Some((update.key, update.status.as_ref()?))));
        for (_, status) in &statuses {
            let stands_still = status.state == State::Running && status.items_running == 0 && status.items_waiting > 0;
            self.expect(!stands_still || status.waiting.is_some(), "a run waits without saying why", status);
        }

        let mut held = BTreeMap::<RunKey, u32>::new();
        open.iter()
            .filter(|(token, _)| !commit.closed.contains(token))
            .for_each(|(_, admission)| *held.entry(admission.slot.run).or_default() += 1);
        let controls = self.controls.lock();
        let wants_a_slot = |reason: &WaitReason| matches!(reason, WaitReason::Obstacle(Obstacle::Cap(_), _));
        let left_waiting = statuses
            .iter()
            .filter(|(_, status)| status.waiting.as_ref().is_some_and(wants_a_slot))
            .map(|(run, _)| *run);
        for (at, (_, Admission { slot, .. })) in commit.admitted.iter().enumerate() {
            let claim =
                |run: RunKey| Some((Reverse(controls.get(&run)?.priority), held.get(&run).copied().unwrap_or(0)));
            let mut rivals = commit.admitted[at..].iter().map(|(_, later)| later.slot.run).chain(
                left_waiting.clone().filter(|run| controls.get(run).is_some_and(|controls| controls.jobs.is_none())),
            );
            let is_fair =
                rivals.all(|rival| claim(slot.run).zip(claim(rival)).is_none_or(|(chosen, rival)| chosen <= rival));
            self.expect(is_fair, "a slot goes to the wrong run", (slot, &held));
            *held.entry(slot.run).or_default() += 1;
        }
    }
}
