//! A worker's time under one identity and one lease, and the tokens that it holds.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use fanfold_common::action::QueueName;
use fanfold_common::ids::{Token, WorkerId};
use fanfold_common::records::{Landing, Offer};
use futures::future::join_all;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::lander::{Lander, Receipt};
use crate::{Shutdown, Worker, feed, heartbeat};

pub struct Tenure {
    pub id: WorkerId,
    pub worker: Arc<Worker>,
    /// No item may run past this. It is absent until the first heartbeat has been answered.
    pub valid_until: watch::Sender<Option<Instant>>,
    /// Asks for a heartbeat now.
    pub beat: Notify,
    /// Set when the worker drains, and when the tenure ends.
    pub closing: CancellationToken,
    end: CancellationToken,
    lander: Lander,
    held: Mutex<FxHashMap<Token, Held>>,
    emptied: Notify,
    /// Each with whether its queue is being consumed.
    offers: Mutex<BTreeMap<QueueName, (Offer, bool)>>,
}

/// A token is held from before it is claimed until after it has landed, so a repeated message never runs it twice.
struct Held {
    /// Dropping this stops the item.
    running: Option<oneshot::Sender<()>>,
    is_claimed: bool,
}

/// Completes when its item must stop.
pub type Stop = oneshot::Receiver<()>;

impl Tenure {
    pub fn new(worker: Arc<Worker>, lander: Lander, shutdown: &Shutdown) -> Self {
        let (valid_until, beat, held, emptied, offers) = Default::default();
        let (closing, end) = (shutdown.draining.child_token(), shutdown.handing_back.child_token());
        Self { id: WorkerId::random(), worker, valid_until, beat, closing, end, lander, held, emptied, offers }
    }

    pub async fn serve(self: Arc<Self>) {
        tracing::info!(worker = %self.id, "joining");
        let feeds = async {
            let mut lease = self.valid_until.subscribe();
            if self.closing.run_until_cancelled(lease.wait_for(Option::is_some)).await.is_some() {
                join_all(self.worker.performer.offers().into_iter().map(|offer| feed::run(&self, offer))).await;
            }
            self.end.cancel();
        };
        let lease = async {
            self.end.run_until_cancelled(heartbeat::keep_lease(&self)).await;
            self.end.cancel();
            self.closing.cancel();
            self.held.lock().values_mut().for_each(|held| held.running = None);
        };
        tokio::join!(feeds, lease);
        while !self.held.lock().is_empty() {
            self.emptied.notified().await;
        }
        let _else_it_lapses = self.worker.store.leave(self.id).await;
    }

    pub async fn ended(&self) {
        self.end.cancelled().await;
    }

    /// A process that was frozen can wake with a claim in hand before it notices that its lease is gone.
    pub fn is_valid(&self) -> bool {
        !self.end.is_cancelled() && self.valid_until.borrow().is_some_and(|until| Instant::now() < until)
    }

    pub fn set_consuming(&self, offer: Offer, is_consuming: bool) {
        let state = (offer, is_consuming);
        if self.offers.lock().insert(state.0.queue.clone(), state.clone()) != Some(state) {
            self.beat.notify_one();
        }
    }

    /// Also says whether every queue is being consumed.
    pub fn offers(&self) -> (Vec<Offer>, bool) {
        let offers = self.offers.lock();
        let consumed = offers.values().filter(|(_, is_consuming)| *is_consuming).count();
        let offered = offers.values().map(|(offer, _)| offer).filter(|offer| offer.slots > 0);
        (offered.cloned().collect(), consumed == self.worker.performer.offers().len())
    }

    /// Returns nothing if the token is held already.
    pub fn hold(&self, token: Token) -> Option<Stop> {
        let mut held = self.held.lock();
        let Entry::Vacant(vacancy) = held.entry(token) else { return None };
        let (running, stop) = oneshot::channel();
        vacancy.insert(Held { running: Some(running), is_claimed: false });
        Some(stop)
    }

    pub fn confirm(&self, tokens: impl Iterator<Item = Token>) {
        let mut held = self.held.lock();
        tokens.for_each(|token| _ = held.entry(token).and_modify(|held| held.is_claimed = true));
    }

    /// Each token that is held, with whether its claim has been granted.
    pub fn holdings(&self) -> FxHashMap<Token, bool> {
        self.held.lock().iter().map(|(token, held)| (*token, held.is_claimed)).collect()
    }

    pub fn stop(&self, token: Token) {
        self.held.lock().entry(token).and_modify(|held| held.running = None);
    }

    pub fn land(self: &Arc<Self>, landing: Landing, receipt: Option<Receipt>) {
        self.lander.send(self.clone(), landing, receipt);
    }

    pub fn release(&self, tokens: impl Iterator<Item = Token>) {
        let mut held = self.held.lock();
        tokens.for_each(|token| drop(held.remove(&token)));
        if held.is_empty() {
            self.emptied.notify_one();
        }
    }
}
