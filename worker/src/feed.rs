//! Consumes one queue. Prefetch equals the free slots, and a delivery is acknowledged once its item has been reported,
//! so no item waits in a busy worker while another is idle.

use std::sync::Arc;
use std::time::Duration;

use fanfold_broker as broker;
use fanfold_broker::{Delivery, Subscription};
use fanfold_common::message::Message;
use fanfold_common::records::Offer;
use fanfold_runtime::backoff::{Backoff, until_answered};
use prometheus::Histogram;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::{Instant, sleep};

use crate::acknowledgements::Acknowledgements;
use crate::item;
use crate::reporter::{Delivered, Receipt};
use crate::session::{FeedState, WorkerSession};

/// RabbitMQ closes a channel that holds a delivery for 30 minutes. Subscribing afresh returns every delivery, and
/// those that are running are then acknowledged as repeats by whoever gets them.
const LONGEST_SUBSCRIPTION: Duration = Duration::from_secs(600);

struct Feed<'t> {
    session: &'t Arc<WorkerSession>,
    offer: Arc<Offer>,
    subscription: u64,
    running: u32,
    receipts: UnboundedSender<Delivered>,
    reported: UnboundedReceiver<Delivered>,
    durations: Histogram,
}

/// Returns once the session is closing and all that came from this queue has been reported.
pub async fn run(session: &Arc<WorkerSession>, offer: Offer) {
    let (receipts, reported) = unbounded_channel();
    let durations = session.worker.metrics.item_duration(&offer.queue);
    let mut feed = Feed { session, offer: offer.into(), subscription: 0, running: 0, receipts, reported, durations };
    let mut backoff = Backoff::default();
    while !session.closing.is_cancelled() {
        if let Err(error) = feed.consume(&mut backoff).await {
            feed.offer_no_more();
            session.closing.run_until_cancelled(backoff.after(error)).await;
        }
    }
    feed.offer_no_more();
    while feed.running > 0 && feed.reported.recv().await.is_some() {
        feed.running -= 1;
        feed.offer_no_more();
    }
}

impl Feed<'_> {
    /// The slots in use stay on offer, because the leader counts their items against the fleet's room.
    fn offer_no_more(&mut self) {
        while self.reported.try_recv().is_ok() {
            self.running -= 1;
        }
        self.session.set_offer(Offer { slots: self.running, ..Offer::clone(&self.offer) }, FeedState::Stopped);
    }

    async fn consume(&mut self, backoff: &mut Backoff) -> broker::Result<()> {
        let subscribing = self.session.worker.queue.subscribe(&self.offer.queue);
        let Some(subscription) = self.session.closing.run_until_cancelled(subscribing).await else { return Ok(()) };
        let mut subscription = subscription?;
        self.subscription += 1;
        widen(&mut *subscription, self.free_slots()).await?;
        self.session.set_offer(Offer::clone(&self.offer), FeedState::Consuming);
        backoff.reset();
        self.serve(&mut *subscription).await
    }

    /// Returns when the session is closing, or when it is time to subscribe afresh.
    async fn serve(&mut self, subscription: &mut dyn Subscription) -> broker::Result<()> {
        let mut expiry = std::pin::pin!(sleep(LONGEST_SUBSCRIPTION));
        let mut closing = std::pin::pin!(self.session.closing.cancelled());
        let mut acknowledgements = Acknowledgements::default();
        let mut reported = Vec::new();
        loop {
            tokio::select! {
                biased;
                () = &mut closing => return Ok(()),
                () = &mut expiry, if self.running > 0 => return Ok(()),
                () = acknowledgements.overdue() => acknowledgements.send(subscription).await?,
                _ = self.reported.recv_many(&mut reported, usize::MAX) => {
                    self.running -= reported.len() as u32;
                    // An item of an earlier subscription has no delivery in this one, so its slot widens the prefetch.
                    let earlier = reported.extract_if(.., |it| it.subscription != self.subscription).count();
                    acknowledgements.add(reported.drain(..).map(|delivered| delivered.tag));
                    widen(subscription, earlier as u32).await?;
                }
                deliveries = subscription.receive() => {
                    if self.running == 0 {
                        expiry.as_mut().reset(Instant::now() + LONGEST_SUBSCRIPTION);
                    }
                    acknowledgements.add(self.take(deliveries?).await);
                }
            }
            if acknowledgements.could_hold_up_items(self.free_slots()) {
                acknowledgements.send(subscription).await?;
            }
        }
    }

    fn free_slots(&self) -> u32 {
        self.offer.slots.saturating_sub(self.running)
    }

    /// Claims and starts what it can. Returns the tags of the rest, which are dropped: the leader publishes again
    /// whatever should still run.
    async fn take(&mut self, deliveries: Vec<Delivery>) -> Vec<u64> {
        let session = self.session;
        let mut unwanted = Vec::new();
        let mut owned = Vec::new();
        for Delivery { tag, body, trace } in deliveries {
            let message = serde_json::from_slice::<Message>(&body)
                .inspect_err(|_| tracing::warn!("dropping a message that is not an item"));
            match message.ok().and_then(|message| Some((session.own(message.token)?, message))) {
                Some((stop, message)) => owned.push((tag, stop, Message { trace, ..message })),
                None => unwanted.push(tag),
            }
        }
        if owned.is_empty() {
            return unwanted;
        }
        let tokens = Vec::from_iter(owned.iter().map(|(.., message)| message.token));
        let announce = owned.iter().any(|(.., message)| message.announce);
        let granted = until_answered(|| session.worker.store.claim(session.id, &tokens, announce)).await;
        let answered = |answer: bool| {
            tokens.iter().zip(&granted).filter(move |(_, is_granted)| **is_granted == answer).map(|(token, _)| *token)
        };
        session.confirm(answered(true));
        session.release(answered(false));
        for ((tag, stop, message), is_granted) in owned.into_iter().zip(&granted) {
            if !is_granted {
                unwanted.push(tag);
                continue;
            }
            self.running += 1;
            let receipt =
                Receipt { feed: self.receipts.clone(), delivered: Delivered { subscription: self.subscription, tag } };
            tokio::spawn(item::run(
                session.clone(),
                message,
                stop,
                receipt,
                self.offer.clone(),
                self.durations.clone(),
            ));
        }
        unwanted
    }
}

async fn widen(subscription: &mut dyn Subscription, more: u32) -> broker::Result<()> {
    // To RabbitMQ a prefetch of zero means no limit.
    if more == 0 { Ok(()) } else { subscription.widen(more.try_into().unwrap_or(u16::MAX)).await }
}
