//! Checks the promises at every call, report and commit.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use fanfold_common::action::QueueName;
use fanfold_common::ids::{Digest, Path, RunKey, Token};
use fanfold_common::message::Message;
use fanfold_common::records::{Admission, AttemptReport, Commit};
use fanfold_common::run::{Controls, State};
use fanfold_common::slot::{Outcome, SlotAddress};
use fanfold_common::waiting::{Obstacle, WaitReason};
use fanfold_store::KeptRuns;
use fanfold_store::sqlite::SqliteStore;
use parking_lot::Mutex;

use crate::Verdict;

type Item = (RunKey, Path, Digest);

#[derive(Default)]
pub struct Observer {
    pub cap: usize,
    pub controls: Mutex<BTreeMap<RunKey, Controls>>,
    /// The `concurrency` of each run's step `parts`.
    pub gates: Mutex<BTreeMap<RunKey, usize>>,
    pub running: Mutex<Vec<SlotAddress>>,
    /// Every call so far, in order.
    pub calls: Mutex<Vec<Item>>,
    /// The call that filled each slot with a success, by when it started. A rollback clears it.
    pub filled: Mutex<HashMap<Item, u64>>,
    /// The greatest width that each line has had.
    widths: Mutex<BTreeMap<Token, u32>>,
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

    pub fn call_starts(&self, Message { slot, attempt, queue, line, .. }: &Message) {
        self.expect(line.is_none() || *queue == QueueName::Sleep, "a call to a model waits in a line", slot);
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
        let gate = self.gates.lock().get(&slot.run).copied().unwrap_or(usize::MAX);
        let parts = running.iter().filter(|other| other.run == slot.run && other.path.as_str().starts_with("parts"));
        self.expect(parts.count() <= gate, "a step's concurrency is passed", &running);
        self.expect(!self.filled.lock().contains_key(&item), "an item runs again after its slot was filled", slot);
        self.calls.lock().push(item);
    }

    pub fn call_ends(&self, slot: &SlotAddress) {
        let mut running = self.running.lock();
        let at = running.iter().position(|other| other == slot).unwrap();
        running.swap_remove(at);
    }

    pub async fn after_report(&self, store: &SqliteStore, reports: &[AttemptReport]) {
        for (SlotAddress { run, path, .. }, _) in reports.iter().filter_map(|report| report.fill.as_ref()) {
            let Some(slot) = store.slots_at(*run, std::slice::from_ref(path)).await.unwrap().remove(0) else {
                continue;
            };
            let (mut filled, item) = (self.filled.lock(), (*run, path.clone(), slot.attempt.action));
            let is_the_same = filled.get(&item).is_none_or(|started| *started == slot.started_ms);
            self.expect(is_the_same, "a slot is filled twice", &item);
            filled.retain(|(other_run, path, _), _| (other_run, path) != (&item.0, &item.1));
            filled.extend(matches!(slot.outcome, Outcome::Succeeded(_)).then_some((item, slot.started_ms)));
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

        let mut permits = Permits::default();
        let mut open = Vec::from_iter(open.iter().filter(|(token, _)| !commit.closed.contains(token)));
        open.sort_by_key(|(token, _)| *token);
        let mut widths = self.widths.lock();
        for (_, admission) in open {
            permits.add(admission, &mut widths);
        }
        let controls = self.controls.lock();
        let wants_a_slot = |reason: &WaitReason| matches!(reason, WaitReason::Obstacle(Obstacle::Cap(_), _));
        let left_waiting = statuses
            .iter()
            .filter(|(_, status)| status.waiting.as_ref().is_some_and(wants_a_slot))
            .map(|(run, _)| *run);
        // What a new leader counts for an inherited line depends on which of its items were open at the takeover.
        let is_inherited = |line: &Token| commit.admitted.iter().all(|(token, _)| token.series() != line.series());
        let has_inherited_lines = permits.by_line.keys().any(is_inherited);
        for (at, (_, admission)) in commit.admitted.iter().enumerate() {
            // An item that waits in a line is to have a permit that its run holds now.
            let run = admission.slot.run;
            permits.add(admission, &mut widths);
            let rank = |of: RunKey| {
                let held = permits.by_run.get(&of).copied().unwrap_or(0) - u32::from(of == run);
                Some((Reverse(controls.get(&of)?.priority), held))
            };
            let is_unlimited = |run: &RunKey| {
                controls.get(run).is_some_and(|controls| controls.jobs.is_none())
                    && !self.gates.lock().contains_key(run)
            };
            let later = commit.admitted[at..].iter().filter(|(_, later)| later.line.is_none());
            let mut rivals = later.map(|(_, later)| later.slot.run).chain(left_waiting.clone().filter(is_unlimited));
            let is_fair = has_inherited_lines
                || rivals.all(|rival| rank(run).zip(rank(rival)).is_none_or(|(chosen, rival)| chosen <= rival));
            self.expect(is_fair, "a permit goes to the wrong run", (&admission.slot, &permits.by_run));
        }
    }
}

#[derive(Default)]
struct Permits {
    by_run: BTreeMap<RunKey, u32>,
    /// The admissions of each line, and its permits.
    by_line: BTreeMap<Token, (u32, u32)>,
}

impl Permits {
    fn add(&mut self, admission: &Admission, widths: &mut BTreeMap<Token, u32>) {
        let more = admission.line.map_or(1, |line| {
            let width = widths.entry(line.id).or_default();
            *width = line.width.max(*width);
            let (admitted, permits) = self.by_line.entry(line.id).or_default();
            *admitted += 1;
            let before = std::mem::replace(permits, (*admitted).min(*width));
            *permits - before
        });
        *self.by_run.entry(admission.slot.run).or_default() += more;
    }
}
