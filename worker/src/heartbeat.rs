//! Renews a session's lease, and learns from the store who leads and what the worker owns.

use std::sync::Arc;
use std::time::SystemTime;

use fanfold_common::records::{Heartbeat, HeartbeatReply, Leader};
use fanfold_runtime::backoff::{Backoff, until_answered};
use fanfold_store::{Listener, Topic};
use fanfold_telemetry::{Part, STORE};
use tokio::time::{Instant, timeout_at};

use crate::session::{Lease, Listed, WorkerSession};

/// Items are stopped when this much of the lease has passed, which leaves the rest for them to be gone.
const USABLE_SHARE: f64 = 0.8;

struct Parts {
    store: Part,
    queue: Part,
    leader: Part,
}

/// Returns when the lease has lapsed, or is about to.
pub async fn keep_lease(session: &Arc<WorkerSession>) {
    let worker = &session.worker;
    let health = Parts {
        store: worker.health.part(STORE),
        queue: worker.health.part("RabbitMQ"),
        leader: worker.health.part("an orchestrator of its own release"),
    };
    health.leader.set(true);
    let mut backoff = Backoff::default();
    let mut stops = until_answered(|| worker.store.listen(Topic::Stops)).await;
    loop {
        let valid_until = session.lease.borrow().valid_until;
        let round = beat_and_wait(session, valid_until.is_none(), &mut stops, &mut backoff, &health);
        let is_live = match valid_until {
            Some(until) => timeout_at(until, round).await.unwrap_or_else(|_| session.is_valid()),
            None => round.await,
        };
        if !is_live {
            health.store.set(false);
            return tracing::warn!(worker = %session.id, "the lease has lapsed, or Redis has lost writes; stopping every item and joining again");
        }
    }
}

/// Returns false if the session is over.
async fn beat_and_wait(
    session: &Arc<WorkerSession>,
    joining: bool,
    stops: &mut Listener,
    backoff: &mut Backoff,
    health: &Parts,
) -> bool {
    let lease = session.worker.lease;
    let sent = Instant::now();
    let ends_by_wall_clock = Some(SystemTime::now() + lease);
    session.lease.send_modify(|lease| lease.sent += 1);
    let held = session.held();
    let mut registration = session.registration();
    // A worker that had no answer joins again, even if its lease has lapsed meanwhile. It must own nothing until then,
    // or it could run items that have been revoked.
    if registration.mailbox.take_if(|_| joining).is_some() {
        session.beat.notify_one();
    }
    let beat = Heartbeat { worker: session.id, lease, joining, registration };
    match session.worker.store.heartbeat(&beat).await {
        Ok(HeartbeatReply::Lapsed) => return false,
        Ok(HeartbeatReply::Renewed { leader, to_run, to_stop }) => {
            let series = if let Leader::Of(series) = leader { Some(series) } else { None };
            if !session.reconcile(&held, Listed { leader: series, to_run, to_stop }) {
                return false;
            }
            let valid_until = Some(sent + lease.mul_f64(USABLE_SHARE));
            session.lease.send_modify(|lease| {
                *lease = Lease { valid_until, ends_by_wall_clock, answered: lease.sent, ..*lease }
            });
            backoff.reset();
            if health.leader.set(leader != Leader::Incompatible) && leader == Leader::Incompatible {
                tracing::error!("the orchestrator is of a release that this worker cannot serve; upgrade the older");
            }
            health.store.set(true);
            health.queue.set(beat.registration.mailbox.is_some());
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
