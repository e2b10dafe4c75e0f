//! Publishes replies, with confirms, on a connection of their own: an alarm blocks a publishing connection whole.

use std::sync::Arc;

use fanfold_broker::{Broker, QueueError, Result};
use fanfold_common::records::Reply;
use fanfold_runtime::backoff::until_answered;
use lapin::options::{BasicPublishOptions, QueueDeclareOptions};
use lapin::{BasicProperties, Channel, Confirmation, Connection};
use prometheus::IntCounter;
use tokio::sync::{Mutex, Semaphore};

use super::declare_if_missing;

const PERSISTENT: u8 = 2;
const MOST_CHANNELS: usize = 64;
/// The broker may return a mandatory message to such an address even when it has delivered it, so it is asked first
/// whether the requester is still there.
const DIRECT_REPLY_TO: &str = "amq.rabbitmq.reply-to";

pub struct Replies {
    broker: Broker,
    results: Option<String>,
    connection: Mutex<Option<Arc<Connection>>>,
    /// A channel carries one reply at a time, because lapin may pin a return on any publish that is in flight.
    idle: parking_lot::Mutex<Vec<Channel>>,
    channels: Semaphore,
    refused: IntCounter,
}

#[derive(PartialEq)]
pub enum Sent {
    /// The broker has it, or it has nowhere to go.
    Done,
    /// The requester's own queue does not take it now, as when it is full.
    Refused,
}

#[derive(Clone, Copy, PartialEq)]
enum Answer {
    Queued,
    NoQueue,
    Refused,
}

impl Replies {
    pub fn new(broker: Broker, results: Option<String>, refused: IntCounter) -> Self {
        Self {
            broker,
            results,
            connection: Mutex::default(),
            idle: Default::default(),
            channels: Semaphore::new(MOST_CHANNELS),
            refused,
        }
    }

    pub fn results(&self) -> Option<&str> {
        self.results.as_deref()
    }

    /// Sends a reply to the requester's queue or, if there is none, to `results`.
    pub async fn send(&self, reply: &Reply, body: &[u8]) -> Sent {
        let Some(queue) = &reply.to else { return self.send_to_results(reply, body).await };
        match until_answered(|| self.publish(queue, reply, body)).await {
            Answer::Queued => Sent::Done,
            Answer::NoQueue => self.send_to_results(reply, body).await,
            Answer::Refused => Sent::Refused,
        }
    }

    /// It waits while `results` is full, since all requesters share that.
    pub async fn send_to_results(&self, reply: &Reply, body: &[u8]) -> Sent {
        let Some(results) = self.results() else {
            if reply.to.is_some() {
                tracing::warn!(run = %reply.run, "dropping a reply that its queue cannot take; set `results` to keep such");
            }
            return Sent::Done;
        };
        until_answered(|| async {
            match self.publish(results, reply, body).await? {
                Answer::Queued => Ok(Sent::Done),
                Answer::NoQueue => {
                    declare_if_missing(&self.broker, &*self.connection().await?, results).await?;
                    Err(self.broker.error("the results queue was missing"))
                }
                Answer::Refused => Err(QueueError(format!("the queue {results} refuses a reply, and may be full"))),
            }
        })
        .await
    }

    async fn publish(&self, queue: &str, reply: &Reply, body: &[u8]) -> Result<Answer> {
        let _permit = self.channels.acquire().await;
        let channel = self.channel().await?;
        let is_direct = queue.starts_with(DIRECT_REPLY_TO);
        if is_direct && !self.has_requester(&channel, queue).await {
            return Ok(Answer::NoQueue);
        }
        let mut properties =
            BasicProperties::default().with_content_type("application/json".into()).with_delivery_mode(PERSISTENT);
        if let Some(id) = &reply.correlation_id {
            properties = properties.with_correlation_id(id.as_str().into());
        }
        let options = BasicPublishOptions { mandatory: !is_direct, ..Default::default() };
        let confirm =
            self.broker.answer(channel.basic_publish("".into(), queue.into(), options, body, properties)).await?;
        let answer = match self.broker.answer(confirm).await {
            Ok(Confirmation::Ack(None)) => Answer::Queued,
            Ok(Confirmation::Ack(Some(_))) => Answer::NoQueue,
            Ok(_) => Answer::Refused,
            // A quorum queue that has lost its majority gives no answer.
            Err(_) if channel.status().connected() => {
                self.refused.inc();
                return Ok(Answer::Refused);
            }
            Err(error) => return Err(error),
        };
        self.refused.inc_by((answer == Answer::Refused).into());
        self.idle.lock().push(channel);
        Ok(answer)
    }

    async fn has_requester(&self, channel: &Channel, address: &str) -> bool {
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        let found = self.broker.answer(channel.queue_declare(address.into(), passive, Default::default())).await;
        found.is_ok_and(|queue| queue.consumer_count() > 0)
    }

    async fn channel(&self) -> Result<Channel> {
        let idle = std::iter::from_fn(|| self.idle.lock().pop()).find(|channel| channel.status().connected());
        if let Some(channel) = idle {
            return Ok(channel);
        }
        let channel = self.broker.answer(self.connection().await?.create_channel()).await?;
        self.broker.answer(channel.confirm_select(Default::default())).await.map(|()| channel)
    }

    async fn connection(&self) -> Result<Arc<Connection>> {
        let mut current = self.connection.lock().await;
        match current.as_ref().filter(|connection| connection.status().connected()) {
            Some(connection) => Ok(connection.clone()),
            None => Ok(current.insert(self.broker.connect().await?.into()).clone()),
        }
    }
}
