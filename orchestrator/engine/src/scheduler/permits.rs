//! Counts admitted items against every limit.

use fanfold_common::ids::{RunKey, WorkerId};
use fanfold_common::message::Line;
use fanfold_common::money::Usage;
use fanfold_common::records::Permit;
use fanfold_common::slot::Slot;
use fanfold_common::time::Millis;

use super::{Call, Evidence, Scheduler};

/// What an admitted item has taken, to be given back when it is reported.
#[derive(Clone, Debug)]
pub struct Grant {
    pub run: RunKey,
    pub permit: Permit,
    pub worker: Option<WorkerId>,
    pub line: Option<Line>,
    pub is_suspect: bool,
    pub reserved: Usage,
}

impl<Item> Scheduler<Item> {
    pub fn acquire(&mut self, grant: &Grant, message_bytes: usize, now: Millis) -> Call {
        let Grant { run, permit, worker, line, is_suspect, reserved } = grant;
        let taken = line.zip(*worker).map_or(1, |(line, worker)| self.lines.add(line, *run, permit, worker));
        let waits = line.is_some_and(|line| self.lines.has_waiting(line.id));
        self.lines.note_message(*run, permit, message_bytes);
        let call = Call { waits, ..self.queue_state(&permit.queue).begin_call(reserved.tokens(), now) };
        self.suspect_permits += usize::from(*is_suspect);
        self.change(*run, |run_queue| {
            run_queue.in_line = run_queue.in_line.strict_add_signed(1 - taken);
            run_queue.reserved += reserved.cost;
        });
        if taken > 0 {
            self.count_permit(*run, permit, *worker, taken);
        }
        call
    }

    /// A call that never started has no slot.
    pub fn release(&mut self, grant: &Grant, call: Call, slot: Option<&Slot>, evidence: Evidence, now: Millis) {
        let Grant { run, permit, worker, line, is_suspect, reserved } = grant;
        let passes_permit = line.is_some_and(|line| self.lines.remove(line.id, slot));
        self.lines.measure(*run, permit, call, slot, now);
        if !passes_permit {
            self.count_permit(*run, permit, *worker, -1);
        }
        self.suspect_permits -= usize::from(*is_suspect);
        self.queue_state(&permit.queue).end_call(call, slot, *reserved, evidence, now);
        self.change(*run, |run_queue| {
            run_queue.in_line -= usize::from(passes_permit);
            run_queue.reserved -= reserved.cost;
            run_queue.over_budget.clear();
        });
    }

    pub(super) fn count_permit(&mut self, run: RunKey, permit: &Permit, worker: Option<WorkerId>, change: isize) {
        self.permits = self.permits.strict_add_signed(change);
        let queue_state = self.queue_state(&permit.queue);
        queue_state.permits = queue_state.permits.strict_add_signed(change);
        worker.into_iter().for_each(|worker| queue_state.slots.count(worker, change));
        self.change(run, |run_queue| {
            run_queue.permits = run_queue.permits.strict_add_signed(change);
            for gate in &*permit.gates {
                let permits = run_queue.permits_by_gate.entry(*gate).or_default();
                *permits = permits.strict_add_signed(change as i32);
            }
        });
    }
}
