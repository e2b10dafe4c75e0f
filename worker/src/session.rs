//! A worker's time under one identity and one lease, and the items that it holds.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fanfold_common::PROTOCOL;
use fanfold_common::action::QueueName;
use fanfold_common::ids::{MailboxId, Series, Token, WorkerId};
use fanfold_common::message::{Line, Message};
use fanfold_common::records::{AttemptReport, Offer, Registration};
use parking_lot::Mutex;
use prometheus::Histogram;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::arrivals::{Arrivals, GivenUp};
use crate::item::Item;
use crate::lines::{Lines, Scope};
use crate::reporter::{News, Reporter};
use crate::{Shutdown, Worker, heartbeat, item, mailbox};

pub struct WorkerSession {
    pub id: WorkerId,
    pub worker: Arc<Worker>,
    /// Each with the metric of its items' durations.
    pub offers: FxHashMap<QueueName, (Offer, Histogram)>,
    pub lease: watch::Sender<Lease>,
    /// Asks for a heartbeat now.
    pub beat: Notify,
    /// Set when the worker drains, and when the session ends.
    pub closing: CancellationToken,
    end: CancellationToken,
    reporter: Reporter,
    state: Mutex<State>,
    emptied: Notify,
    lined_up: Notify,
}

#[derive(Clone, Copy, Default)]
pub struct Lease {
    /// No item may run past this. It is absent until the first heartbeat has been answered.
    pub valid_until: Option<Instant>,
    /// When the lease ends by the wall clock, which unlike the other runs on while the machine is suspended.
    pub ends_by_wall_clock: Option<SystemTime>,
    /// How many heartbeats have been sent, and which of them was the last to be answered.
    pub sent: u64,
    pub answered: u64,
}

#[derive(Default)]
struct State {
    mailbox: Option<MailboxId>,
    arrivals: Arrivals,
    lines: Lines,
    /// A token is held from its message's arrival until it has been reported. Dropping the sender stops its item.
    held: FxHashMap<Token, Option<oneshot::Sender<()>>>,
}

/// What a heartbeat has shown.
pub struct Listed {
    pub leader: Option<Series>,
    pub to_run: Vec<Token>,
    pub to_stop: Vec<Token>,
}

impl WorkerSession {
    pub fn new(worker: Arc<Worker>, reporter: Reporter, shutdown: &Shutdown) -> Self {
        let with_metric = |offer: Offer| {
            let durations = worker.metrics.item_duration(&offer.queue);
            (offer.queue.clone(), (offer, durations))
        };
        Self {
            id: WorkerId::random(),
            offers: worker.executor.offers().into_iter().map(with_metric).collect(),
            worker,
            lease: Default::default(),
            beat: Default::default(),
            closing: shutdown.draining.child_token(),
            end: shutdown.handing_back.child_token(),
            reporter,
            state: Default::default(),
            emptied: Default::default(),
            lined_up: Default::default(),
        }
    }

    pub async fn serve(self: Arc<Self>) {
        tracing::info!(worker = %self.id, "joining");
        let work = async {
            tokio::join!(mailbox::receive(&self), self.closing.run_until_cancelled(self.expire_lines()));
            self.offers.keys().for_each(|queue| self.stop_lines(Scope::Queue(queue.clone())));
            self.all_reported().await;
            self.end.cancel();
        };
        let lease = async {
            self.end.run_until_cancelled(heartbeat::keep_lease(&self)).await;
            self.end.cancel();
            self.closing.cancel();
            self.state.lock().held.values_mut().for_each(|running| *running = None);
        };
        tokio::join!(work, lease);
        let _else_it_lapses = self.worker.store.leave(self.id).await;
    }

    pub async fn ended(&self) {
        self.end.cancelled().await;
    }

    /// A process that was frozen can wake with a message in hand before it notices that its lease is gone.
    pub fn is_valid(&self) -> bool {
        !self.end.is_cancelled() && self.lease.borrow().valid_until.is_some_and(|until| Instant::now() < until)
    }

    /// A step of the wall clock can make this false as well. That only sends items back until the next heartbeat.
    pub fn may_start_items(&self) -> bool {
        self.is_valid() && self.lease.borrow().ends_by_wall_clock.is_some_and(|end| SystemTime::now() < end)
    }

    pub fn set_mailbox(&self, mailbox: Option<MailboxId>) {
        if std::mem::replace(&mut self.state.lock().mailbox, mailbox) != mailbox {
            self.beat.notify_one();
        }
    }

    pub fn registration(&self) -> Registration {
        Registration { protocol: PROTOCOL, mailbox: self.state.lock().mailbox, offers: self.worker.executor.offers() }
    }

    /// Starts a message's item or puts it in its line, unless it comes too late.
    pub async fn take(self: &Arc<Self>, message: Message) {
        let token = message.token;
        if !self.state.lock().arrivals.can_judge(token) {
            self.renew_now().await;
        }
        let state = &mut *self.state.lock();
        if !self.offers.contains_key(&message.queue) || !state.arrivals.accept(token) {
            return;
        }
        let (running, stop) = oneshot::channel();
        state.held.insert(token, Some(running));
        let item = Item { message, stop };
        match item.message.line {
            None => drop(tokio::spawn(item::run(self.clone(), item))),
            Some(line) if state.lines.is_stopped(line, &item.message) => self.hand_back(token),
            Some(line) => {
                state.lines.add(line, item);
                self.start_all(&mut state.lines, line);
                self.lined_up.notify_one();
            }
        }
    }

    /// Waits for the answer to a heartbeat that has not been sent yet.
    async fn renew_now(&self) {
        let mut lease = self.lease.subscribe();
        let sent = lease.borrow().sent;
        self.beat.notify_one();
        let _sender_lives = lease.wait_for(|lease| lease.answered > sent).await.is_ok();
    }

    /// Passes the permit of an item that has ended to the next in its line.
    pub fn next_in(self: &Arc<Self>, line: Line) -> Option<Item> {
        let lines = &mut self.state.lock().lines;
        lines.end(line);
        let next = lines.start(line);
        self.start_all(lines, line);
        next
    }

    fn start_all(self: &Arc<Self>, lines: &mut Lines, line: Line) {
        while let Some(item) = lines.start(line) {
            tokio::spawn(item::run(self.clone(), item));
        }
    }

    pub fn stop_lines(self: &Arc<Self>, scope: Scope) {
        let waiting = self.state.lock().lines.stop(scope);
        waiting.into_iter().for_each(|token| self.hand_back(token));
    }

    /// An item that waits behind slow ones goes back to the leader, who may have a permit free elsewhere.
    async fn expire_lines(self: &Arc<Self>) {
        loop {
            let expiry = self.state.lock().lines.next_expiry();
            match expiry {
                Some((at, run)) if at <= Instant::now() => self.stop_lines(Scope::Run(run)),
                Some((at, _)) => sleep_until(at).await,
                None => self.lined_up.notified().await,
            }
        }
    }

    pub fn held(&self) -> FxHashSet<Token> {
        self.state.lock().held.keys().copied().collect()
    }

    /// Makes what is held agree with what the store lists. `held_before` is from before the heartbeat was sent, so that
    /// a message or a report in flight is no discrepancy. Returns false if the session cannot go on.
    pub fn reconcile(self: &Arc<Self>, held_before: &FxHashSet<Token>, listed: Listed) -> bool {
        let Listed { leader, to_run, to_stop } = listed;
        let State { mailbox, arrivals, held, .. } = &mut *self.state.lock();
        if !arrivals.follow(leader) {
            return false;
        }
        let is_missing = |token: &Token| !held.contains_key(token) && !held_before.contains(token);
        let patience = if mailbox.is_some() { self.worker.lease.mul_f64(0.4) } else { Duration::ZERO };
        let mut unseen = arrivals.give_up_lost(to_run.iter().copied().filter(is_missing).collect(), patience);
        for token in to_stop.iter().copied().filter(is_missing) {
            arrivals.give_up(token, GivenUp::Unwanted);
            unseen.push(token);
        }
        to_stop.into_iter().for_each(|token| _ = held.entry(token).and_modify(|running| *running = None));
        // The store has forgotten or revoked the rest, so their permits may go elsewhere.
        let to_run = FxHashSet::from_iter(to_run);
        for (token, running) in held.iter_mut() {
            let would_be_listed = held_before.contains(token) || !arrivals.is_from_the_leader(*token);
            running.take_if(|_| would_be_listed && !to_run.contains(token));
        }
        unseen.into_iter().for_each(|token| self.hand_back(token));
        true
    }

    pub fn tell(self: &Arc<Self>, news: News) {
        self.reporter.send(self.clone(), news);
    }

    /// Gives up an item that has not started.
    pub fn hand_back(self: &Arc<Self>, token: Token) {
        self.tell(News::Ended(AttemptReport::empty(token)));
    }

    pub fn release(&self, tokens: impl Iterator<Item = Token>) {
        let held = &mut self.state.lock().held;
        tokens.for_each(|token| drop(held.remove(&token)));
        if held.is_empty() {
            self.emptied.notify_one();
        }
    }

    async fn all_reported(&self) {
        while !self.state.lock().held.is_empty() {
            self.emptied.notified().await;
        }
    }
}
