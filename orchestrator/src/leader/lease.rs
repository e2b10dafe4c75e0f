//! Renews a leader's lease from another thread, for as long as the leader's own thread shows that it is not stuck.

use std::sync::Arc;
use std::time::Duration;

use fanfold_store::{LeaderSession, StoreError};
use fanfold_telemetry::Part;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::Orchestrator;

/// Parsing the largest input takes some seconds, and another leader would do no better.
const SHORTEST_STALL: Duration = Duration::from_secs(5);

/// Returns once the lease is lost or given up.
pub async fn keep(orchestrator: &Orchestrator, session: Arc<dyn LeaderSession>, progress: Part) -> StoreError {
    let lease = orchestrator.lease;
    let last_seen = Arc::new(Mutex::new(Instant::now()));
    let renewals = orchestrator.renewer.spawn(renew(session, lease, last_seen.clone(), progress));
    let mut renewals = AbortOnDropHandle::new(renewals);
    loop {
        tokio::select! {
            biased;
            ended = &mut renewals => return ended.unwrap_or(StoreError::Deposed),
            () = sleep(lease / 4) => *last_seen.lock() = Instant::now(),
        }
    }
}

async fn renew(
    session: Arc<dyn LeaderSession>,
    lease: Duration,
    last_seen: Arc<Mutex<Instant>>,
    progress: Part,
) -> StoreError {
    loop {
        sleep(lease / 4).await;
        if last_seen.lock().elapsed() > lease.max(SHORTEST_STALL) {
            tracing::error!("the leader has made no progress for a lease, and gives it up");
            progress.set(false);
            return session.resign().await.err().unwrap_or(StoreError::Deposed);
        }
        if let Err(error) = session.renew().await {
            return error;
        }
    }
}
