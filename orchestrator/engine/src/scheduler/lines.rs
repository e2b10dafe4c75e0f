//! Quick items are sent to a worker ahead of their permits, so that it starts the next as soon as one ends.
//!
//! The items of a line count against the same limits, and its worker runs at most `width` of them at once. So a line
//! has as many permits as its width or as its open admissions, whichever is less. No permit is ever lent or given back
//! by a message of its own: a line that is not extended gives up its permits as its last items are reported.

use fanfold_common::ids::{RunKey, Token, WorkerId};
use fanfold_common::limits::MIB;
use fanfold_common::message::{LONGEST_WAIT_IN_LINE_MS, Line};
use fanfold_common::records::Permit;
use fanfold_common::slot::{Outcome, Slot};
use fanfold_common::time::Millis;
use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::queue_state::Call;

/// Items that take longer on average have no line, and no line holds more work than this.
const MOST_WORK_MS: f64 = LONGEST_WAIT_IN_LINE_MS as f64 / 2.0;
/// How much work waits in a line.
const ROUND_TRIPS_AHEAD: f64 = 3.0;
/// Times are read in whole milliseconds, so this much of a round trip can go unseen.
const UNSEEN_MS: f64 = 0.5;
/// With more items waiting, batches are no cheaper and other runs are held up for longer.
const MOST_WAITING_IN_ONE: usize = 256;
const MOST_WAITING_IN_ALL: usize = 1024;
const MOST_BYTES_IN_ONE: usize = 2 * MIB;
/// So many items must succeed in a row before a line begins, and then two for each that waits. A failure sends back all
/// that wait, so this bounds what frequent failures waste.
const FEWEST_SUCCESSES: usize = 8;
/// How much each item moves the means, once there have been many.
const WEIGHT: f64 = 1.0 / 32.0;

#[derive(Default)]
pub struct Lines {
    by_id: FxHashMap<Token, LineState>,
    kinds: Kinds,
    /// For each worker, the time from an admission to its report, less the item's own.
    round_trips_ms: FxHashMap<WorkerId, f64>,
    /// The lines that have changed since they were last found to need no more items.
    changed: IndexSet<Token, FxBuildHasher>,
    waiting: usize,
}

pub struct LineState {
    pub run: RunKey,
    pub permit: Permit,
    pub worker: WorkerId,
    width: u32,
    admitted: usize,
}

/// What is known of a run's items that count against the same limits.
#[derive(Default)]
struct Kind {
    successes_in_a_row: usize,
    measured: usize,
    mean_ms: f64,
    /// The size of a recent large message or result.
    bytes: usize,
    /// The line at each worker that may take more items.
    open: FxHashMap<WorkerId, Token>,
}

impl LineState {
    fn permits(&self) -> usize {
        self.admitted.min(self.width as usize)
    }
}

#[derive(Default)]
struct Kinds(FxHashMap<RunKey, FxHashMap<Permit, Kind>>);

impl Kinds {
    fn get(&mut self, run: RunKey, permit: &Permit) -> Option<&mut Kind> {
        self.0.get_mut(&run)?.get_mut(permit)
    }
}

impl Kind {
    fn is_quick(&self) -> bool {
        self.successes_in_a_row >= FEWEST_SUCCESSES && self.mean_ms <= MOST_WORK_MS
    }

    fn note_bytes(&mut self, bytes: usize) {
        self.bytes = bytes.max(self.bytes - self.bytes / 64);
    }
}

impl Lines {
    /// The line for an item that brings a permit to `worker`, if such items are quick. `token` would begin a new one.
    pub fn join(&mut self, run: RunKey, permit: &Permit, worker: WorkerId, token: Token) -> Option<Line> {
        let id = *self.kinds.get(run, permit).filter(|kind| kind.is_quick())?.open.entry(worker).or_insert(token);
        let width = self.by_id.get(&id).map_or(1, |line| line.width + u32::from(line.admitted >= line.width as usize));
        Some(Line { id, width })
    }

    /// Counts an admission. Returns how many further permits its line takes, which only when inherited can be several.
    pub fn add(&mut self, line: Line, run: RunKey, permit: &Permit, worker: WorkerId) -> isize {
        let new = || LineState { run, permit: permit.clone(), worker, width: 0, admitted: 0 };
        let state = self.by_id.entry(line.id).or_insert_with(new);
        let before = state.permits();
        state.width = state.width.max(line.width);
        state.admitted += 1;
        let taken = (state.permits() - before) as isize;
        self.waiting = self.waiting.strict_add_signed(1 - taken);
        self.changed.insert(line.id);
        taken
    }

    pub fn has_waiting(&self, id: Token) -> bool {
        self.by_id.get(&id).is_some_and(|state| state.admitted > state.permits())
    }

    /// Counts a report. Returns whether an item that waited takes over the permit.
    pub fn remove(&mut self, id: Token, slot: Option<&Slot>) -> bool {
        let state = self.by_id.get_mut(&id).expect("a line lasts as long as its admissions");
        let passes_permit = state.admitted > state.permits();
        state.admitted -= 1;
        self.waiting -= usize::from(passes_permit);
        if state.admitted == 0 {
            self.close(id);
            self.by_id.remove(&id);
        } else if slot.is_some_and(|slot| matches!(slot.outcome, Outcome::Succeeded(_))) {
            self.changed.insert(id);
        } else {
            // Its worker may have stopped it, and would then hand back whatever else came for it.
            self.close(id);
        }
        passes_permit
    }

    /// Adds nothing more to a line.
    fn close(&mut self, id: Token) {
        let LineState { run, permit, worker, .. } = &self.by_id[&id];
        if let Some(kind) = self.kinds.get(*run, permit).filter(|kind| kind.open.get(worker) == Some(&id)) {
            kind.open.remove(worker);
        }
    }

    /// Lets every line run out, so that its permits are shared out afresh.
    pub fn close_all(&mut self) {
        self.kinds.0.values_mut().flat_map(FxHashMap::values_mut).for_each(|kind| kind.open.clear());
    }

    pub fn note_message(&mut self, run: RunKey, permit: &Permit, bytes: usize) {
        self.kinds.get(run, permit).into_iter().for_each(|kind| kind.note_bytes(bytes));
    }

    /// Learns from an attempt. One that never started has no slot.
    pub fn measure(&mut self, run: RunKey, permit: &Permit, call: Call, slot: Option<&Slot>, now: Millis) {
        let kind = self.kinds.0.entry(run).or_default().entry(permit.clone()).or_default();
        let Some(slot @ Slot { outcome: Outcome::Succeeded(_), worker: Some(worker), .. }) = slot else {
            kind.successes_in_a_row = 0;
            return;
        };
        let took_ms = slot.took_ms() as f64;
        kind.successes_in_a_row += 1;
        kind.measured += 1;
        kind.mean_ms += (took_ms - kind.mean_ms) * WEIGHT.max(1.0 / kind.measured as f64);
        kind.note_bytes(slot.result_bytes());
        if !call.waits {
            let sample = (now.saturating_sub(call.admitted_ms) as f64 - took_ms).clamp(0.0, MOST_WORK_MS);
            let mean = self.round_trips_ms.entry(*worker).or_insert(sample);
            // A burst of admissions makes its own round trip long, so the mean is quicker to fall than to rise.
            *mean += (sample - *mean) * if sample < *mean { 8.0 * WEIGHT } else { WEIGHT };
        }
    }

    /// A line that has room for another item to wait. It is the same one until it is full or [skipped](Self::skip).
    pub fn with_room(&mut self) -> Option<(Line, &LineState)> {
        while let Some(&id) = self.changed.last().filter(|_| self.waiting < MOST_WAITING_IN_ALL) {
            let Some(state) = self.by_id.get(&id) else {
                self.skip();
                continue;
            };
            match state.admitted.checked_sub(state.width as usize) {
                Some(waiting) if waiting < self.depth(id, state) => {
                    return Some((Line { id, width: state.width }, &self.by_id[&id]));
                }
                Some(_) => {}
                // Some of its permits have gone elsewhere, and its worker would use them again for a further item.
                None => self.close(id),
            }
            self.skip();
        }
        None
    }

    /// Leaves the line that [`with_room`](Self::with_room) gave as it is, until it next changes.
    pub fn skip(&mut self) {
        self.changed.pop();
    }

    /// How many items may wait in a line.
    fn depth(&self, id: Token, LineState { run, permit, worker, width, .. }: &LineState) -> usize {
        let kind = self.kinds.0.get(run).and_then(|kinds| kinds.get(permit));
        let Some(kind) = kind.filter(|kind| kind.is_quick() && kind.open.get(worker) == Some(&id)) else { return 0 };
        let round_trip_ms = self.round_trips_ms.get(worker).copied().unwrap_or(0.0) + UNSEEN_MS;
        let work_ms = (ROUND_TRIPS_AHEAD * round_trip_ms).min(MOST_WORK_MS);
        let by_time = (f64::from(*width) * work_ms / kind.mean_ms).round() as usize;
        by_time.min(kind.successes_in_a_row / 2).min(MOST_BYTES_IN_ONE / kind.bytes.max(1)).min(MOST_WAITING_IN_ONE)
    }

    pub fn forget_run(&mut self, run: RunKey) {
        self.kinds.0.remove(&run);
    }

    pub fn retain_workers(&mut self, is_live: impl Fn(&WorkerId) -> bool) {
        self.round_trips_ms.retain(|worker, _| is_live(worker));
    }
}
