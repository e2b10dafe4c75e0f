//! Renews a session's lease, and reconciles what the worker owns with what the store says that it owns.

use std::sync::Arc;

use fanfold_common::ids::Token;
use fanfold_common::records::{AttemptReport, Heartbeat, HeartbeatReply};
use fanfold_runtime::backoff::{Backoff, until_answered};
use fanfold_store::{Listener, Topic};
use fanfold_telemetry::Part;
use rustc_hash::FxHashMap;
use tokio::time::{Instant, timeout_at};

use crate::session::WorkerSession;

/// Items are stopped when this much of the lease has passed, which leaves the rest for them to be gone.
const USABLE_SHARE: f64 = 0.8;

struct Parts {
    store: Part,
    queue: Part,
}

/// Returns when the lease has lapsed, or is about to.
pub async fn keep_lease(session: &Arc<WorkerSession>) {
    let worker = &session.worker;
    let health = Parts { store: worker.health.part("Redis"), queue: worker.health.part("RabbitMQ") };
    let mut backoff = Backoff::default();
    let mut stops = until_answered(|| worker.store.listen(Topic::Stops)).await;
    loop {
        let valid_until = *session.valid_until.borrow();
        let round = beat_and_wait(session, valid_until.is_none(), &mut stops, &mut backoff, &health);
        let is_live = match valid_until {
            Some(until) => timeout_at(until, round).await.unwrap_or_else(|_| session.is_valid()),
            None => round.await,
        };
        if !is_live {
            health.store.set(false);
            return tracing::warn!(worker = %session.id, "the lease has lapsed; stopping every item and joining again");
        }
    }
}

/// Returns false if the store says that the lease has lapsed.
async fn beat_and_wait(
    session: &Arc<WorkerSession>,
    joining: bool,
    stops: &mut Listener,
    backoff: &mut Backoff,
    health: &Parts,
) -> bool {
    let lease = session.worker.lease;
    let sent = Instant::now();
    let owned = session.owned();
    let (offers, is_consuming) = session.offers();
    let beat = Heartbeat { worker: session.id, lease, joining, offers };
    match session.worker.store.heartbeat(&beat).await {
        Ok(HeartbeatReply::Lapsed) => return false,
        Ok(HeartbeatReply::Renewed { running, to_stop }) => {
            session.valid_until.send_replace(Some(sent + lease.mul_f64(USABLE_SHARE)));
            reconcile(session, owned, running, to_stop);
            backoff.reset();
            health.store.set(true);
            health.queue.set(is_consuming);
            tokio::select! {
                biased;
                () = session.beat.notified() => {}
                () = stops.wait((lease / 4).saturating_sub(sent.elapsed())) => {}
            }
        }
        Err(error) => {
            health.store.set(false);
            backoff.after(error).await;
        }
    }
    true
}

/// `owned` is from before the heartbeat was sent, so that a claim or a report in flight is no discrepancy.
fn reconcile(
    session: &Arc<WorkerSession>,
    mut owned: FxHashMap<Token, bool>,
    running: Vec<Token>,
    to_stop: Vec<Token>,
) {
    to_stop.iter().for_each(|token| session.stop(*token));
    for token in running.into_iter().chain(to_stop) {
        // The store lists a token that is not here if it has forgotten the report. Handing it back frees its permit.
        if owned.remove(&token).is_none() && session.own(token).is_some() {
            session.report(AttemptReport::empty(token), None);
        }
    }
    // The store has forgotten these claims, or has revoked them, so their permits may be given to others.
    owned.into_iter().filter(|(_, is_claimed)| *is_claimed).for_each(|(token, _)| session.stop(token));
}
