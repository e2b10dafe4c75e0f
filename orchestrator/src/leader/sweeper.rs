//! Takes back admissions that will never be reported, and erases runs that have outlived `retention`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fanfold_common::action::QueueName;
use fanfold_common::ids::WorkerId;
use fanfold_common::records::{AttemptReport, Workers};
use fanfold_common::slot::{Outcome, Slot};
use fanfold_common::time::{Millis, millis};
use fanfold_engine::{Engine, OpenAdmission};
use fanfold_store::{LeaderSession, Result, StoreError};

use super::Orchestrator;

/// After an outage of the store, workers get this long to report the results that they finished meanwhile.
const RECONNECT_GRACE_MS: Millis = 1500;
const LONGEST_RETENTION_INTERVAL: Duration = Duration::from_secs(60);
const SHORTEST_RETENTION_INTERVAL: Duration = Duration::from_millis(250);

pub struct Sweeper {
    lease_ms: Millis,
    /// An admission from this time or before may have no message.
    messages_doubted_through: Millis,
    patient_until: Millis,
    /// Until then a lapsed lease is put down to the store's outage, and not held against the worker's items.
    blameless_until: Millis,
}

impl Sweeper {
    pub fn new(lease_ms: Millis, now: Millis, quiet_until: Millis, follows_outage: bool) -> Self {
        let patient_until = quiet_until.max(if follows_outage { now + RECONNECT_GRACE_MS } else { 0 });
        let blameless_until = if patient_until > now { patient_until + lease_ms } else { 0 };
        Self { lease_ms, messages_doubted_through: 0, patient_until, blameless_until }
    }

    pub fn doubt_messages(&mut self, now: Millis) {
        self.messages_doubted_through = now;
    }

    /// The reports to make for each lost worker and, under no worker, the tokens that nobody is going to claim.
    pub fn overdue(
        &self,
        workers: &Workers,
        engine: &Engine,
        now: Millis,
    ) -> BTreeMap<Option<WorkerId>, Vec<AttemptReport>> {
        let live = BTreeSet::from_iter(workers.live.iter().map(|(worker, _)| *worker));
        let doubted_through = self.messages_doubted_through.max(now.saturating_sub(self.lease_ms));
        let is_offered =
            |queue: &QueueName| workers.live.iter().flat_map(|(_, offers)| offers).any(|offer| offer.queue == *queue);
        let mut overdue = BTreeMap::<_, Vec<_>>::new();
        for &(token, owner) in &workers.owners {
            let Some(OpenAdmission { admission, is_inherited, .. }) = engine.admission(token) else { continue };
            let may_have_no_message = *is_inherited || admission.at_ms <= doubted_through;
            let report = match owner {
                None if may_have_no_message || !is_offered(&admission.permit.queue) => AttemptReport::empty(token),
                None => continue,
                Some(worker) if live.contains(&worker) || now < self.patient_until => continue,
                Some(_) => {
                    let outcome = if now < self.blameless_until { Outcome::Stopped } else { Outcome::Lost };
                    let slot = Slot { worker: owner, ..Slot::by_leader(admission.attempt, now, outcome) };
                    AttemptReport { token, fill: Some((admission.slot.clone(), slot)) }
                }
            };
            overdue.entry(owner).or_default().push(report);
        }
        overdue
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
