//! Publishes replies, with confirms, on a connection of their own: an alarm blocks a publishing connection whole.

use fanfold_broker::{Broker, Result};
use fanfold_common::records::Reply;
use fanfold_runtime::backoff::until_answered;
use lapin::options::BasicPublishOptions;
use lapin::{BasicProperties, Channel, Confirmation, Connection};
use tokio::sync::Mutex;

use super::declare_if_missing;

const PERSISTENT: u8 = 2;

pub struct Replies {
    broker: Broker,
    results: Option<String>,
    open: Mutex<Option<(Connection, Channel)>>,
}

impl Replies {
    pub fn new(broker: Broker, results: Option<String>) -> Self {
        Self { broker, results, open: Mutex::default() }
    }

    pub fn results(&self) -> Option<&str> {
        self.results.as_deref()
    }

    /// Returns once the broker has the reply, or at once if it has nowhere to go.
    pub async fn send(&self, reply: &Reply, body: &[u8]) {
        if let Some(queue) = reply.to.as_deref().or(self.results()) {
            until_answered(|| self.publish(queue, reply, body)).await;
        }
    }

    async fn publish(&self, queue: &str, reply: &Reply, body: &[u8]) -> Result<()> {
        let channel = self.channel().await?;
        let mut properties =
            BasicProperties::default().with_content_type("application/json".into()).with_delivery_mode(PERSISTENT);
        if let Some(id) = &reply.correlation_id {
            properties = properties.with_correlation_id(id.as_str().into());
        }
        // A requester's own queue may be gone with it. Ours, if it has been deleted, is declared again.
        let options = BasicPublishOptions { mandatory: reply.to.is_none(), ..Default::default() };
        let publishing =
            async { channel.basic_publish("".into(), queue.into(), options, body, properties).await?.await };
        match self.broker.answer(publishing).await? {
            Confirmation::Ack(None) => Ok(()),
            Confirmation::Ack(Some(_)) => {
                // lapin may pin a return on another publish, so closing the channel makes every pending one repeat.
                let _may_be_closed_already =
                    self.broker.answer(channel.close(200, "the results queue is missing".into())).await;
                Err(self.broker.error("the results queue is missing"))
            }
            _ => Err(self.broker.error(format!("the queue {queue} refuses a reply"))),
        }
    }

    async fn channel(&self) -> Result<Channel> {
        let mut open = self.open.lock().await;
        if let Some((_, channel)) = open.as_ref().filter(|(_, channel)| channel.status().connected()) {
            return Ok(channel.clone());
        }
        let connection = self.broker.connect().await?;
        if let Some(results) = self.results() {
            declare_if_missing(&self.broker, &connection, results).await?;
        }
        let channel = self.broker.answer(connection.create_channel()).await?;
        self.broker.answer(channel.confirm_select(Default::default())).await?;
        Ok(open.insert((connection, channel)).1.clone())
    }
}
