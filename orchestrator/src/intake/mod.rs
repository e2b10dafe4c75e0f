//! Runs a configured workflow for every message on a queue, and replies with how the run ended.
//!
//! At every moment either the broker still has the request or the store has the reply's address, so a crash loses
//! nothing. Only the leader consumes, and it takes only so many at once, so a backlog stays in the broker.
//! It holds no message that it cannot store, because a quorum queue drops one that has been returned too often.

mod condition;
mod owed;
mod replies;
mod request;

use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use fanfold_broker::{Broker, QueueError, Result};
use fanfold_common::ids::RunId;
use fanfold_runtime::backoff::{Backoff, until_answered};
use fanfold_runtime::config::Config;
use fanfold_service::catalog::Catalog;
use fanfold_telemetry::Part;
use futures::future::OptionFuture;
use futures::{FutureExt, StreamExt};
use lapin::message::Delivery;
use lapin::options::QueueDeclareOptions;
use lapin::{Channel, Connection};
use rustc_hash::FxHashMap;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use self::condition::condition;
use self::owed::Owed;
use self::replies::Replies;
use self::request::RequestHandler;
use crate::Orchestrator;

const POLL: Duration = Duration::from_millis(500);
const FEWEST_AT_ONCE: usize = 16;
const MOST_AT_ONCE: usize = 1024;

pub struct Intake {
    handler: Arc<RequestHandler>,
    broker: Broker,
    configured_cap: NonZeroU32,
    health: Part,
}

impl Intake {
    /// One for each configured workflow that has a `queue`.
    pub fn all(catalog: &Catalog, broker: &Broker, config: &Config, orchestrator: &Orchestrator) -> Vec<Self> {
        let intakes = config.workflows.iter().filter_map(|(name, workflow)| {
            let queue = workflow.queue.clone()?;
            let replies = Replies::new(
                broker.clone(),
                workflow.results.clone(),
                orchestrator.metrics.replies_refused.with_label_values(&[name]),
            );
            let health = orchestrator.health.part(&format!("the intake queue {queue}"));
            let handler = RequestHandler {
                catalog: catalog.clone(),
                workflow: name.clone(),
                queue: queue.into(),
                replies,
                owed: Owed::default(),
                refused: orchestrator.metrics.requests_refused.with_label_values(&[name]),
            };
            Some(Self { handler: handler.into(), broker: broker.clone(), configured_cap: config.cap(), health })
        });
        intakes.collect()
    }

    /// `leading` is false only once another orchestrator is known to lead, so an outage of Redis returns no message.
    pub async fn run(self, mut leading: watch::Receiver<bool>, shutdown: CancellationToken) {
        while !shutdown.is_cancelled() {
            let leads = *leading.borrow_and_update();
            let stop = shutdown.child_token();
            let tasks = TaskTracker::new();
            let Some(at_once) = shutdown.run_until_cancelled(self.at_once()).await else { return };
            let resized = async {
                while self.at_once().await == at_once {
                    tokio::time::sleep(2 * POLL).await;
                }
            };
            let mut channel = None;
            tokio::select! {
                () = self.serve(leads.then_some(at_once), &mut channel, &stop, &tasks) => {}
                () = self.take_up_owed(&stop, &tasks), if leads => {}
                () = resized, if leads => {}
                _ = leading.changed() => {}
                () = shutdown.cancelled() => {}
            }
            // The channel outlives the requests in hand, so that they can still be acknowledged.
            stop.cancel();
            tasks.close();
            let _else_they_are_redelivered = tokio::time::timeout(request::PARK_AFTER, tasks.wait()).await;
        }
    }

    /// Enough runs to keep the cap full, whether that is live or configured.
    async fn at_once(&self) -> usize {
        let cap =
            until_answered(|| self.handler.catalog.client.snapshot()).await.workers.cap.unwrap_or(self.configured_cap);
        (2 * cap.get() as usize).clamp(FEWEST_AT_ONCE, MOST_AT_ONCE)
    }

    /// Keeps looking for replies that are owed and not in hand. It never returns.
    async fn take_up_owed(&self, stop: &CancellationToken, tasks: &TaskTracker) {
        loop {
            self.take_up_owed_once(stop, tasks).await;
            tokio::time::sleep(2 * POLL).await;
        }
    }

    async fn take_up_owed_once(&self, stop: &CancellationToken, tasks: &TaskTracker) {
        // A reply that is sent during the read would otherwise seem new.
        let mut in_hand = self.handler.owed.in_hand();
        let owed = until_answered(|| self.handler.catalog.client.owed_replies()).await;
        in_hand.extend(self.handler.owed.in_hand());
        for reply in owed.into_iter().filter(|reply| reply.queue == self.handler.queue && !in_hand.contains(reply)) {
            let (handler, claim) = (self.handler.clone(), self.handler.owed.claim(&reply));
            tasks.spawn(
                stop.clone().run_until_cancelled_owned(async move { handler.send_owed_reply(&reply, claim).await }),
            );
        }
    }

    /// Without `at_once` it stands by.
    async fn serve(
        &self,
        at_once: Option<usize>,
        open: &mut Option<(Connection, Channel)>,
        stop: &CancellationToken,
        tasks: &TaskTracker,
    ) {
        let mut backoff = Backoff::default();
        loop {
            let began = tokio::time::Instant::now();
            let error = match self.open().await {
                Ok(opened) => {
                    let (_, channel) = open.insert(opened);
                    match at_once {
                        Some(at_once) => tokio::select! {
                            error = self.stand_by(channel) => error,
                            Err(error) = self.consume(channel, at_once, stop, tasks) => error,
                        },
                        None => self.stand_by(channel).await,
                    }
                }
                Err(error) => error,
            };
            self.health.set(false);
            // A connection that opens and is then refused at once, as for a permission, is no fresh start.
            if began.elapsed() > 2 * POLL {
                backoff.reset();
            }
            backoff.after(error).await;
        }
    }

    async fn open(&self) -> Result<(Connection, Channel)> {
        let connection = self.broker.connect().await?;
        for queue in [&*self.handler.queue].into_iter().chain(self.handler.replies.results()) {
            declare_if_missing(&self.broker, &connection, queue).await?;
        }
        let channel = self.broker.answer(connection.create_channel()).await?;
        Ok((connection, channel))
    }

    async fn stand_by(&self, channel: &Channel) -> QueueError {
        self.health.set(true);
        while channel.status().connected() {
            tokio::time::sleep(POLL).await;
        }
        self.broker.error("the connection was lost")
    }

    /// Subscribes whenever fewer than `at_once` runs are waiting for their ends, and the store takes more.
    async fn consume(
        &self,
        channel: &Channel,
        at_once: usize,
        stop: &CancellationToken,
        tasks: &TaskTracker,
    ) -> Result<std::convert::Infallible> {
        let RequestHandler { catalog, queue, owed, .. } = &*self.handler;
        let mut latest = Latest::default();
        self.take_up_owed_once(stop, tasks).await;
        loop {
            owed.wait_for(|open| open < at_once).await;
            if !until_answered(|| catalog.client.takes_new_runs()).await {
                tokio::time::sleep(POLL).await;
                continue;
            }
            self.broker.answer(channel.basic_qos(at_once as u16, Default::default())).await?;
            let subscribing =
                channel.basic_consume((**queue).into(), Default::default(), Default::default(), Default::default());
            let mut deliveries = self.broker.answer(subscribing).await?;
            let tag = deliveries.tag();
            // The broker too cancels a consumer, when its queue is deleted or its node is lost.
            let is_full = AtomicBool::new(false);
            let cancelling = async {
                owed.wait_for(|open| open >= at_once).await;
                is_full.store(true, Ordering::Relaxed);
                self.broker.answer(channel.basic_cancel(tag, Default::default())).await
            };
            // What the broker sent before it heard of the cancel is still taken, and not returned.
            let receiving = async {
                while let Some(Ok(delivery)) = deliveries.next().await {
                    self.take(delivery, &mut latest, stop, tasks);
                }
                is_full
                    .load(Ordering::Relaxed)
                    .then_some(())
                    .ok_or_else(|| self.broker.error("the intake's consumer has ended"))
            };
            futures::try_join!(cancelling, receiving)?;
        }
    }

    /// Of two requests with one id, the earlier is submitted first.
    fn take(&self, delivery: Delivery, latest: &mut Latest, stop: &CancellationToken, tasks: &TaskTracker) {
        let (handler, stop) = (self.handler.clone(), stop.clone());
        let reply = handler.reply_for(&delivery);
        if latest.len() == latest.capacity() {
            latest.retain(|_, submitted| !submitted.is_cancelled());
        }
        let submitted = CancellationToken::new();
        let earlier = latest.insert(reply.run.clone(), submitted.clone());
        let guard = submitted.drop_guard();
        let turn = OptionFuture::from(earlier.map(CancellationToken::cancelled_owned)).map(|_| guard);
        tasks.spawn(async move { handler.handle(delivery, reply, turn, &stop).await });
    }
}

/// For each run id, what tells that its latest request has been submitted.
type Latest = FxHashMap<RunId, CancellationToken>;

/// A queue that exists is left as it is, since declaring it with other arguments would be refused.
async fn declare_if_missing(broker: &Broker, connection: &Connection, queue: &str) -> Result<()> {
    let declare = async |options| {
        broker
            .answer(async {
                connection.create_channel().await?.queue_declare(queue.into(), options, Default::default()).await
            })
            .await
    };
    match declare(QueueDeclareOptions { passive: true, ..Default::default() }).await {
        Ok(_) => Ok(()),
        Err(_) => declare(QueueDeclareOptions::durable()).await.map(drop),
    }
}
