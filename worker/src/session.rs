//! A worker's time under one identity and one lease, and the tokens that it owns.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use fanfold_common::action::QueueName;
use fanfold_common::ids::{Token, WorkerId};
use fanfold_common::records::{AttemptReport, Offer};
use futures::future::join_all;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::reporter::{Receipt, Reporter};
use crate::{Shutdown, Worker, feed, heartbeat};

pub struct WorkerSession {
    pub id: WorkerId,
    pub worker: Arc<Worker>,
    /// No item may run past this. It is absent until the first heartbeat has been answered.
    pub valid_until: watch::Sender<Option<Instant>>,
    /// Asks for a heartbeat now.
    pub beat: Notify,
    /// Set when the worker drains, and when the session ends.
    pub closing: CancellationToken,
    end: CancellationToken,
    reporter: Reporter,
    owned: Mutex<FxHashMap<Token, Owned>>,
    emptied: Notify,
    offers: Mutex<BTreeMap<QueueName, (Offer, FeedState)>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum FeedState {
    Consuming,
    Stopped,
}

/// A token is owned from before it is claimed until after it has been reported, so a repeated message never runs it twice.
struct Owned {
    /// Dropping this stops the item.
    running: Option<oneshot::Sender<()>>,
    is_claimed: bool,
}

/// Completes when its item must stop.
pub type Stop = oneshot::Receiver<()>;

impl WorkerSession {
    pub fn new(worker: Arc<Worker>, reporter: Reporter, shutdown: &Shutdown) -> Self {
        let closing = shutdown.draining.child_token();
        let end = shutdown.handing_back.child_token();
        Self {
            id: WorkerId::random(),
            worker,
            valid_until: Default::default(),
            beat: Default::default(),
            closing,
            end,
            reporter,
            owned: Default::default(),
            emptied: Default::default(),
            offers: Default::default(),
        }
    }

    pub async fn serve(self: Arc<Self>) {
        tracing::info!(worker = %self.id, "joining");
        let feeds = async {
            let mut lease = self.valid_until.subscribe();
            if self.closing.run_until_cancelled(lease.wait_for(Option::is_some)).await.is_some() {
                join_all(self.worker.executor.offers().into_iter().map(|offer| feed::run(&self, offer))).await;
            }
            self.end.cancel();
        };
        let lease = async {
            self.end.run_until_cancelled(heartbeat::keep_lease(&self)).await;
            self.end.cancel();
            self.closing.cancel();
            self.owned.lock().values_mut().for_each(|owned| owned.running = None);
        };
        tokio::join!(feeds, lease);
        while !self.owned.lock().is_empty() {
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

    pub fn set_offer(&self, offer: Offer, feed: FeedState) {
        let state = (offer, feed);
        if self.offers.lock().insert(state.0.queue.clone(), state.clone()) != Some(state) {
            self.beat.notify_one();
        }
    }

    /// Also says whether every queue is being consumed.
    pub fn offers(&self) -> (Vec<Offer>, bool) {
        let offers = self.offers.lock();
        let consumed = offers.values().filter(|(_, feed)| *feed == FeedState::Consuming).count();
        let offered = offers.values().map(|(offer, _)| offer).filter(|offer| offer.slots > 0);
        (offered.cloned().collect(), consumed == self.worker.executor.offers().len())
    }

    /// Returns nothing if the token is owned already.
    pub fn own(&self, token: Token) -> Option<Stop> {
        let mut owned = self.owned.lock();
        let Entry::Vacant(vacancy) = owned.entry(token) else { return None };
        let (running, stop) = oneshot::channel();
        vacancy.insert(Owned { running: Some(running), is_claimed: false });
        Some(stop)
    }

    pub fn confirm(&self, tokens: impl Iterator<Item = Token>) {
        let mut owned = self.owned.lock();
        tokens.for_each(|token| _ = owned.entry(token).and_modify(|owned| owned.is_claimed = true));
    }

    /// Each token that is owned, with whether its claim has been granted.
    pub fn owned(&self) -> FxHashMap<Token, bool> {
        self.owned.lock().iter().map(|(token, owned)| (*token, owned.is_claimed)).collect()
    }

    pub fn stop(&self, token: Token) {
        self.owned.lock().entry(token).and_modify(|owned| owned.running = None);
    }

    pub fn report(self: &Arc<Self>, report: AttemptReport, receipt: Option<Receipt>) {
        self.reporter.send(self.clone(), report, receipt);
    }

    pub fn release(&self, tokens: impl Iterator<Item = Token>) {
        let mut owned = self.owned.lock();
        tokens.for_each(|token| drop(owned.remove(&token)));
        if owned.is_empty() {
            self.emptied.notify_one();
        }
    }
}
