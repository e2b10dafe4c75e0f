//! Whether a provider or service is down, judged by how different items fare.

use std::collections::BTreeMap;

use fanfold_common::records::{Outage, QueueRecord};
use fanfold_common::time::Millis;
use fanfold_common::waiting::OutageKind;

use super::queue_state::Call;
use super::throttle::LONGEST_PAUSE_MS;

/// So many calls in a row are an outage even while others are in flight, which may have begun before it.
const FAILURES_IN_A_ROW: usize = 8;
const MOST_FAILURES_KEPT: usize = 4096;
const FIRST_PROBE_MS: Millis = 250;
const JITTER_STEPS: Millis = 97;
const LONGEST_PROBE_INTERVAL_MS: Millis = 60_000;
/// An item that has failed lets this long pass before it probes, so that one which has not goes first.
const HEAD_START_MS: Millis = 50;

/// How an item behaves while its queue is down.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Patience {
    /// A caller waits for its run, so it goes all the same and spends its attempts.
    SpendsAttempts,
    Waits,
    /// It waits, and has failed before, so it may itself be what fails.
    WaitsAfterFailing,
}

/// Whether an item's failure says anything of its queue. Only an item's first does.
#[derive(Clone, Copy, PartialEq)]
pub enum Evidence {
    Counts,
    Ignored,
}

#[derive(Debug, PartialEq)]
pub enum Blame {
    Queue,
    Item,
}

#[derive(Default)]
pub struct Health {
    outage: Option<Outage>,
    /// A wait that the server asked for. It is kept even if an answer ends the outage sooner.
    asked_wait_until: Millis,
    /// A call that began before the outage did proves nothing by being answered.
    first_call_of_outage: u64,
    probe: Option<u64>,
    /// The failed calls that no later call's answer follows, by their numbers.
    failures: BTreeMap<u64, (Evidence, OutageKind)>,
    /// How many items have begun and failed since the last answer.
    unanswered_items: usize,
    latest_answered_call: Option<u64>,
    last_answer_ms: Option<Millis>,
    last_idle_ms: Option<Millis>,
    last_outage_ended_ms: Option<Millis>,
}

impl Health {
    pub fn outage(&self) -> Option<Outage> {
        self.outage
    }

    pub fn inherited(record: &QueueRecord) -> Self {
        Self { outage: record.outage, last_answer_ms: record.has_answered.then_some(0), ..Self::default() }
    }

    pub fn is_refusing(&self) -> bool {
        self.outage.is_some_and(|outage| outage.kind == OutageKind::Refusing)
    }

    pub fn has_answered(&self) -> bool {
        self.last_answer_ms.is_some()
    }

    /// When an item may next probe. Absent unless it has to wait for that.
    pub fn next_probe(&self, patience: Patience) -> Option<Millis> {
        let asked = Some(self.asked_wait_until).filter(|until| *until > 0);
        let at = self.outage.map(|outage| outage.next_probe_ms).max(asked)?;
        match patience {
            Patience::SpendsAttempts => None,
            _ if self.probe.is_some() => Some(Millis::MAX),
            Patience::Waits => Some(at),
            Patience::WaitsAfterFailing => Some(at + HEAD_START_MS),
        }
    }

    /// Whose fault a failure at `since` was, once other calls have shown it or none is left that could.
    /// If `call` is given, only an answer to a later one clears the server.
    pub fn blame(&self, since: Millis, call: Option<Call>) -> Option<Blame> {
        if self.outage.is_some() || self.last_outage_ended_ms >= Some(since) {
            Some(Blame::Queue)
        } else {
            let is_up = call.map_or(self.last_answer_ms > Some(since), |call| self.has_answered_after(call));
            (is_up || self.last_idle_ms >= Some(since)).then_some(Blame::Item)
        }
    }

    pub fn admitted(&mut self, call: Call) {
        if self.outage.is_some_and(|outage| outage.next_probe_ms <= call.admitted_ms) {
            self.probe.get_or_insert(call.number);
        }
    }

    pub fn answered(&mut self, call: Call, now: Millis) {
        self.last_answer_ms = Some(now);
        self.latest_answered_call = self.latest_answered_call.max(Some(call.number));
        self.unanswered_items = 0;
        self.failures = self.failures.split_off(&call.number);
        if call.number >= self.first_call_of_outage {
            self.end_outage(now);
        }
    }

    /// Whether a call that began after this one has been answered, so that the server was up for it.
    pub fn has_answered_after(&self, call: Call) -> bool {
        self.latest_answered_call > Some(call.number)
    }

    pub fn clear(&mut self, now: Millis) {
        self.asked_wait_until = 0;
        self.end_outage(now);
    }

    fn end_outage(&mut self, now: Millis) {
        if self.outage.take().is_some() {
            self.last_outage_ended_ms = Some(now);
            self.probe = None;
            self.failures.clear();
            self.unanswered_items = 0;
        }
    }

    /// Lets a probe go at once, in case the cause has been mended.
    pub fn probe_now(&mut self, now: Millis) {
        if let Some(outage) = self.outage.as_mut().filter(|outage| outage.kind != OutageKind::AskedToWait) {
            outage.next_probe_ms = outage.next_probe_ms.min(now);
        }
    }

    /// A failure that is an outage only together with those of other items.
    pub fn failed(&mut self, call: Call, evidence: Evidence, kind: OutageKind, in_flight: usize, now: Millis) {
        self.failures.insert(call.number, (evidence, kind));
        if self.failures.len() > MOST_FAILURES_KEPT {
            self.failures.pop_first();
        }
        if evidence == Evidence::Counts && self.last_answer_ms <= Some(call.admitted_ms) {
            self.unanswered_items += 1;
        }
        let are_all_that_ran = in_flight == 0 && self.unanswered_items >= 2;
        if self.outage.is_some() || are_all_that_ran || self.failures_in_a_row(call.number) >= FAILURES_IN_A_ROW {
            self.go_down(call, kind, None, now);
        }
    }

    fn failures_in_a_row(&self, through: u64) -> usize {
        let earlier = (0..through).rev().map_while(|number| self.failures.get(&number));
        let later = (through..).map_while(|number| self.failures.get(&number));
        earlier.chain(later).filter(|(evidence, _)| *evidence == Evidence::Counts).count()
    }

    pub fn go_down(&mut self, call: Call, kind: OutageKind, retry_after_ms: Option<Millis>, now: Millis) {
        let first = Outage { kind, next_probe_ms: now + FIRST_PROBE_MS, failed_probes: 0 };
        if self.outage.is_none() {
            self.first_call_of_outage = call.number;
        }
        let outage = self.outage.get_or_insert(first);
        if self.probe == Some(call.number) {
            let failed_probes = outage.failed_probes + 1;
            let wait_ms = (FIRST_PROBE_MS << failed_probes.min(16)).min(LONGEST_PROBE_INTERVAL_MS);
            // Even waits could stay in step with a server that is up and down by turns.
            let jitter_ms = wait_ms * (now % JITTER_STEPS) / JITTER_STEPS / 3;
            *outage = Outage { kind, next_probe_ms: now + wait_ms - jitter_ms, failed_probes };
        }
        if let Some(wait_ms) = retry_after_ms {
            self.asked_wait_until = self.asked_wait_until.max(now + wait_ms.min(LONGEST_PAUSE_MS));
            outage.next_probe_ms = outage.next_probe_ms.max(self.asked_wait_until);
        }
    }

    /// After every call, whatever came of it.
    pub fn ended(&mut self, call: Call, in_flight: usize, waiting: usize, now: Millis) {
        self.probe.take_if(|probe| *probe == call.number);
        if in_flight > 0 {
            return;
        }
        // The answers to earlier calls may have come after these refusals, as they do at the end of a table.
        let says_so = |failure: &&_| **failure == (Evidence::Counts, OutageKind::Unavailable);
        if self.outage.is_none() && self.failures.values().filter(says_so).count() >= 2 {
            self.go_down(call, OutageKind::Unavailable, None, now);
        }
        if waiting == 0 {
            self.last_idle_ms = Some(now);
        }
    }
}
