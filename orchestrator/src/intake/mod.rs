//! Runs a configured workflow for every message on a queue, and replies with how the run ended.
//!
//! At every moment either the broker still has the request or the store has the reply's address, so a crash loses
//! nothing. Only the leader consumes, and it takes only so many at once, so a backlog stays in the broker.

mod replies;
mod request;

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use fanfold_broker::{Broker, QueueError, Result};
use fanfold_runtime::backoff::{Backoff, until_answered};
use fanfold_runtime::config::Config;
use fanfold_service::catalog::Catalog;
use fanfold_telemetry::{Health, Part};
use futures::StreamExt;
use lapin::options::QueueDeclareOptions;
use lapin::{Channel, Connection};
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::replies::Replies;
use self::request::RequestHandler;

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
    pub fn all(catalog: &Catalog, broker: &Broker, config: &Config, health: &Health) -> Vec<Self> {
        let intakes = config.workflows.iter().filter_map(|(name, workflow)| {
            let queue = workflow.queue.clone()?;
            let replies = Replies::new(broker.clone(), workflow.results.clone());
            let health = health.part(&format!("the intake queue {queue}"));
            let handler =
                RequestHandler { catalog: catalog.clone(), workflow: name.clone(), queue: queue.into(), replies };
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

    /// Without `at_once` it stands by.
    async fn serve(
        &self,
        at_once: Option<usize>,
        open: &mut Option<(Connection, Channel)>,
        stop: &CancellationToken,
        tasks: &TaskTracker,
    ) {
        let room = Arc::new(Semaphore::new(at_once.unwrap_or(0)));
        let mut backoff = Backoff::default();
        if at_once.is_some() {
            let owed = until_answered(|| self.handler.catalog.client.owed_replies()).await;
            for reply in owed.into_iter().filter(|reply| reply.queue == self.handler.queue) {
                let handler = self.handler.clone();
                let permit = room.clone().try_acquire_owned();
                tasks.spawn(
                    stop.clone()
                        .run_until_cancelled_owned(async move { (handler.send_owed_reply(&reply).await, permit) }),
                );
            }
        }
        loop {
            let error = match self.open().await {
                Ok(opened) => {
                    backoff.reset();
                    let (_, channel) = open.insert(opened);
                    match at_once {
                        Some(prefetch) => self.consume(channel, prefetch, &room, stop, tasks).await,
                        None => self.stand_by(channel).await,
                    }
                }
                Err(error) => error,
            };
            self.health.set(false);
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

    async fn consume(
        &self,
        channel: &Channel,
        prefetch: usize,
        room: &Arc<Semaphore>,
        stop: &CancellationToken,
        tasks: &TaskTracker,
    ) -> QueueError {
        let subscribing = async {
            channel.basic_qos(prefetch as u16, Default::default()).await?;
            channel
                .basic_consume((*self.handler.queue).into(), Default::default(), Default::default(), Default::default())
                .await
        };
        let mut deliveries = match self.broker.answer(subscribing).await {
            Ok(consumer) => consumer,
            Err(error) => return error,
        };
        self.health.set(true);
        while let Some(Ok(delivery)) = deliveries.next().await {
            let handler = self.handler.clone();
            let stop = stop.clone();
            let permit = room.clone().acquire_owned().await;
            // After a long wait for room the channel may be gone, and the message back in the queue.
            if !channel.status().connected() {
                break;
            }
            tasks.spawn(async move { (handler.handle(delivery, &stop).await, permit) });
        }
        self.broker.error("the intake's consumer has ended")
    }
}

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
