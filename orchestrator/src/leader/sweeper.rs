//! Takes back admissions that will never be reported, and erases runs that have outlived `retention`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fanfold_common::ids::WorkerId;
use fanfold_common::records::{Admission, AttemptReport, Workers};
use fanfold_common::slot::{Attempt, Outcome, Slot};
use fanfold_common::time::{Millis, millis};
use fanfold_engine::{Engine, OpenAdmission};
use fanfold_store::{LeaderSession, Result, StoreError};

use super::Orchestrator;

/// After an outage of the store, workers get this long to report the results that they finished meanwhile.
const RECONNECT_GRACE_MS: Millis = 1500;
const LONGEST_RETENTION_INTERVAL: Duration = Duration::from_secs(60);
const SHORTEST_RETENTION_INTERVAL: Duration = Duration::from_millis(250);

pub struct Sweeper {
    patient_until: Millis,
    /// Until then a lapsed lease is put down to the store's outage, and not held against the worker's items.
    blameless_until: Millis,
}

impl Sweeper {
    pub fn new(lease_ms: Millis, now: Millis, quiet_until: Millis, follows_outage: bool) -> Self {
        let patient_until = quiet_until.max(if follows_outage { now + RECONNECT_GRACE_MS } else { 0 });
        let blameless_until = if patient_until > now { patient_until + lease_ms } else { 0 };
        Self { patient_until, blameless_until }
    }

    /// The reports to make for each worker that is gone.
    pub fn overdue(
        &self,
        workers: &Workers,
        engine: &Engine,
        now: Millis,
    ) -> BTreeMap<Option<WorkerId>, Vec<AttemptReport>> {
        let live = BTreeSet::from_iter(workers.live.iter().map(|(worker, _)| *worker));
        let mut overdue = BTreeMap::<_, Vec<_>>::new();
        for &(token, owner) in &workers.owners {
            let Some(OpenAdmission { admission, .. }) = engine.admission(token) else { continue };
            // In format 1, a token had an owner only once it had started.
            let would_be_recorded = admission.permit.queue.records_starts() && admission.worker.is_some();
            let may_have_started = !would_be_recorded || workers.started.contains(&token);
            let report = match owner {
                Some(worker) if workers.departed.contains(&worker) => AttemptReport::empty(token),
                Some(worker) if live.contains(&worker) || now < self.patient_until => continue,
                Some(worker) if may_have_started => {
                    AttemptReport { token, fill: Some((admission.slot.clone(), self.loss(admission, worker, now))) }
                }
                _ => AttemptReport::empty(token),
            };
            overdue.entry(owner).or_default().push(report);
        }
        overdue
    }

    /// Nobody knows which items of a line had started, so the loss is held against none of them.
    fn loss(&self, admission: &Admission, worker: WorkerId, now: Millis) -> Slot {
        let was_in_line = admission.line.is_some();
        let outcome = if was_in_line || now < self.blameless_until { Outcome::Stopped } else { Outcome::Lost };
        let attempt = Attempt { avoids_lines: admission.attempt.avoids_lines || was_in_line, ..admission.attempt };
        Slot { worker: Some(worker), ..Slot::by_leader(attempt, now, outcome) }
    }
}

/// Returns only when the store fails.
pub async fn enforce_retention(orchestrator: &Orchestrator, session: &dyn LeaderSession) -> StoreError {
    let Some(retention) = orchestrator.retention else { return std::future::pending().await };
    loop {
        tokio::time::sleep((retention / 4).clamp(SHORTEST_RETENTION_INTERVAL, LONGEST_RETENTION_INTERVAL)).await;
        if let Err(error) = erase_expired(orchestrator, retention, session).await {
            return error;
        }
    }
}

async fn erase_expired(
    Orchestrator { store, clock, .. }: &Orchestrator,
    retention: Duration,
    session: &dyn LeaderSession,
) -> Result<()> {
    let cutoff = clock.now().saturating_sub(millis(retention));
    let mut has_erased = true;
    while std::mem::take(&mut has_erased) {
        for id in session.ended_before(cutoff).await? {
            match store.run(&id).await {
                // It may have been resumed since it was listed. The store refuses if that happens from here on.
                Ok(Some(run)) if run.has_expired(cutoff) => has_erased |= store.erase(&run).await?,
                Ok(_) | Err(StoreError::Unreadable(_)) => {}
                Err(error) => return Err(error),
            }
        }
    }
    Ok(())
}
