//! Renews a tenure's lease, and squares what the worker holds with what the store says that it holds.

use std::sync::Arc;

use fanfold_common::ids::Token;
use fanfold_common::records::{Heartbeat, Landing, Pulse};
use fanfold_runtime::backoff::{Backoff, until_answered};
use fanfold_store::{Listener, Topic};
use fanfold_telemetry::Part;
use rustc_hash::FxHashMap;
use tokio::time::{Instant, timeout_at};

use crate::tenure::Tenure;

/// Items are stopped when this much of the lease has passed, which leaves the rest for them to be gone.
const USABLE_SHARE: f64 = 0.8;

struct Parts {
    store: Part,
    queue: Part,
}

/// Returns when the lease has lapsed, or is about to.
pub async fn keep_lease(tenure: &Arc<Tenure>) {
    let worker = &tenure.worker;
    let health = Parts { store: worker.health.part("Redis"), queue: worker.health.part("RabbitMQ") };
    let mut backoff = Backoff::default();
    let mut stops = until_answered(|| worker.store.listen(Topic::Stops)).await;
    loop {
        let valid_until = *tenure.valid_until.borrow();
        let round = beat_and_wait(tenure, valid_until.is_none(), &mut stops, &mut backoff, &health);
        let is_live = match valid_until {
            Some(until) => timeout_at(until, round).await.unwrap_or_else(|_| tenure.is_valid()),
            None => round.await,
        };
        if !is_live {
            health.store.set(false);
            return tracing::warn!(worker = %tenure.id, "the lease has lapsed; stopping every item and joining again");
        }
    }
}

/// Returns false if the store says that the lease has lapsed.
async fn beat_and_wait(
    tenure: &Arc<Tenure>,
    joining: bool,
    stops: &mut Listener,
    backoff: &mut Backoff,
    health: &Parts,
) -> bool {
    let lease = tenure.worker.lease;
    let (sent, holdings) = (Instant::now(), tenure.holdings());
    let (offers, is_consuming) = tenure.offers();
    let beat = Heartbeat { worker: tenure.id, lease, joining, offers };
    match tenure.worker.store.heartbeat(&beat).await {
        Ok(Pulse::Lapsed) => return false,
        Ok(Pulse::Renewed { running, to_stop }) => {
            tenure.valid_until.send_replace(Some(sent + lease.mul_f64(USABLE_SHARE)));
            reconcile(tenure, holdings, running, to_stop);
            backoff.reset();
            health.store.set(true);
            health.queue.set(is_consuming);
            tokio::select! {
                biased;
                () = tenure.beat.notified() => {}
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

/// `holdings` is from before the heartbeat was sent, so that a claim or a landing in flight is no discrepancy.
fn reconcile(tenure: &Arc<Tenure>, mut holdings: FxHashMap<Token, bool>, running: Vec<Token>, to_stop: Vec<Token>) {
    to_stop.iter().for_each(|token| tenure.stop(*token));
    for token in running.into_iter().chain(to_stop) {
        // The store lists a token that is not here if it has forgotten the landing. Handing it back frees the slot.
        if holdings.remove(&token).is_none() && tenure.hold(token).is_some() {
            tenure.land(Landing::empty(token), None);
        }
    }
    // The store has forgotten these claims, or has revoked them, so their slots may be given to others.
    holdings.into_iter().filter(|(_, is_claimed)| *is_claimed).for_each(|(token, _)| tenure.stop(token));
}
