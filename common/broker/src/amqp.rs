//! The fleet's queue. A process either publishes or consumes, never both: a broker alarm blocks a publishing
//! connection whole, acknowledgements included.

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;
use fanfold_common::action::QueueName;
use fanfold_common::trace::TraceParent;
use futures::stream::{BoxStream, SelectAll};
use futures::{FutureExt, StreamExt};
use lapin::options::{BasicAckOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::{BasicProperties, Channel, Connection};
use tokio::sync::Mutex;

use super::{Broker, Delivery, Outgoing, Queue, Result, Subscription};

const TRACE_HEADER: &str = "traceparent";

pub struct AmqpQueue {
    broker: Broker,
    namespace: String,
    session: Mutex<Option<Arc<Session>>>,
}

struct Session {
    connection: Connection,
    publishing: Channel,
}

impl AmqpQueue {
    pub async fn connect(broker: Broker, namespace: &str) -> Result<Self> {
        let queue = Self { broker, namespace: namespace.into(), session: Mutex::default() };
        queue.session().await?;
        Ok(queue)
    }

    async fn session(&self) -> Result<Arc<Session>> {
        let mut current = self.session.lock().await;
        if let Some(session) = current.as_ref().filter(|session| session.publishing.status().connected()) {
            return Ok(session.clone());
        }
        let connection = self.broker.connect().await?;
        let publishing = self.broker.answer(connection.create_channel()).await?;
        Ok(current.insert(Arc::new(Session { connection, publishing })).clone())
    }

    /// Names are checked to be short when the configuration is read.
    fn name(&self, queue: &QueueName) -> Result<ShortString> {
        ShortString::try_new(format!("fanfold.{}/{queue}", self.namespace)).map_err(|error| self.broker.error(error))
    }
}

#[async_trait]
impl Queue for AmqpQueue {
    async fn check(&self) -> Result<()> {
        match self.session().await?.connection.status().blocked() {
            true => Err(self.broker.error("a memory or disk alarm blocks publishing")),
            false => Ok(()),
        }
    }

    async fn publish(&self, messages: Vec<Outgoing>) -> Result<()> {
        let session = self.session().await?;
        let mut sends = Vec::with_capacity(messages.len());
        for same_queue in messages.chunk_by(|a, b| a.queue == b.queue) {
            let name = self.name(&same_queue[0].queue)?;
            sends.extend(same_queue.iter().map(|Outgoing { body, trace, .. }| {
                let properties = trace.map(properties_with).unwrap_or_default();
                session.publishing.basic_publish(Default::default(), name.clone(), Default::default(), body, properties)
            }));
        }
        // Each send is a round trip to lapin's thread, so they are started together, in order.
        self.broker.answer(futures::future::try_join_all(sends)).await.map(drop)
    }

    async fn subscribe(&self, queue: &QueueName) -> Result<Box<dyn Subscription>> {
        let session = self.session().await?;
        let name = self.name(queue)?;
        let channel = self.broker.answer(session.connection.create_channel()).await?;
        // Without this the virtual host's default applies, and a quorum queue would write every message to disk.
        let mut arguments = FieldTable::default();
        arguments.insert("x-queue-type".into(), AMQPValue::LongString("classic".into()));
        self.broker.answer(channel.queue_declare(name.clone(), QueueDeclareOptions::durable(), arguments)).await?;
        let broker = self.broker.clone();
        Ok(Box::new(AmqpSubscription {
            broker,
            channel,
            name,
            consumers: Default::default(),
            unacknowledged: Default::default(),
            received_through: 0,
        }))
    }
}

fn properties_with(trace: TraceParent) -> BasicProperties {
    let mut headers = FieldTable::default();
    headers.insert(TRACE_HEADER.into(), AMQPValue::LongString(trace.to_string().into()));
    BasicProperties::default().with_headers(headers)
}

fn trace_in(properties: &BasicProperties) -> Option<TraceParent> {
    properties.headers().as_ref()?.inner().get(TRACE_HEADER)?.as_long_string()?.to_string().parse().ok()
}

struct AmqpSubscription {
    broker: Broker,
    channel: Channel,
    name: ShortString,
    /// A consumer's prefetch cannot change, so widening adds another consumer.
    consumers: SelectAll<BoxStream<'static, Result<Delivery>>>,
    /// Tags that may not be acknowledged yet, including any skipped because they still wait in another consumer.
    unacknowledged: BTreeSet<u64>,
    received_through: u64,
}

#[async_trait]
impl Subscription for AmqpSubscription {
    async fn widen(&mut self, more: u16) -> Result<()> {
        self.broker.answer(self.channel.basic_qos(more, Default::default())).await?;
        let consume =
            self.channel.basic_consume(self.name.clone(), Default::default(), Default::default(), Default::default());
        let consumer = self.broker.answer(consume).await?;
        let broker = self.broker.clone();
        // The stream just ends when the broker cancels a consumer, as it does when the queue is deleted.
        let cancelled = futures::stream::iter([Err(broker.error("it cancelled the consumer"))]);
        let deliveries = consumer.map(move |delivery| match delivery {
            Ok(delivery) => {
                Ok(Delivery { tag: delivery.delivery_tag, trace: trace_in(&delivery.properties), body: delivery.data })
            }
            Err(error) => Err(broker.error(error)),
        });
        self.consumers.push(deliveries.chain(cancelled).boxed());
        Ok(())
    }

    async fn receive(&mut self) -> Result<Vec<Delivery>> {
        let Some(first) = self.consumers.next().await else { return std::future::pending().await };
        let mut deliveries = vec![first?];
        while let Some(Some(next)) = self.consumers.next().now_or_never() {
            deliveries.push(next?);
        }
        let newest = deliveries.iter().map(|delivery| delivery.tag).fold(self.received_through, u64::max);
        self.unacknowledged.extend(self.received_through + 1..=newest);
        self.received_through = newest;
        Ok(deliveries)
    }

    /// One frame covers the tags below the oldest delivery that is still running. The rest take one each.
    async fn acknowledge(&mut self, tags: &[u64]) -> Result<()> {
        for tag in tags {
            self.unacknowledged.remove(tag);
        }
        let oldest_running = self.unacknowledged.first().copied().unwrap_or(u64::MAX);
        let prefix = tags.iter().filter(|tag| **tag < oldest_running).max().map(|tag| (*tag, true));
        let others = tags.iter().filter(|tag| **tag > oldest_running).map(|tag| (*tag, false));
        let acks = prefix
            .into_iter()
            .chain(others)
            .map(|(tag, multiple)| self.channel.basic_ack(tag, BasicAckOptions { multiple }));
        self.broker.answer(futures::future::try_join_all(acks)).await.map(drop)
    }
}
