//! The fleet's queue. A process either publishes or consumes, never both: a broker alarm blocks a publishing
//! connection whole, acknowledgements included.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::{BoxStream, SelectAll};
use futures::{FutureExt, StreamExt};
use lapin::options::{BasicAckOptions, QueueDeclareOptions};
use lapin::tcp::OwnedTLSConfig;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::uri::AMQPUri;
use lapin::{Channel, Connection, DefaultConnectionBuilder};
use tokio::sync::Mutex;

use super::{Delivery, Queue, QueueError, Result, Subscription};
use crate::action::QueueName;
use crate::config::{Address, Config};

/// lapin has no timeouts of its own, and a silent or blocked connection fails no call.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct AmqpQueue {
    broker: Broker,
    uri: AMQPUri,
    ca: Option<String>,
    namespace: String,
    session: Mutex<Option<Arc<Session>>>,
}

struct Session {
    connection: Connection,
    publishing: Channel,
}

/// Puts the broker's address, and never its password, in errors.
#[derive(Clone)]
struct Broker(Address);

impl Broker {
    fn error(&self, cause: impl Display) -> QueueError {
        QueueError(format!("cannot use RabbitMQ at {}: {cause}", self.0))
    }

    async fn answer<T>(&self, request: impl Future<Output = lapin::Result<T>>) -> Result<T> {
        let answer = tokio::time::timeout(PATIENCE, request).await.map_err(|_| self.error("it does not answer"))?;
        answer.map_err(|error| self.error(error))
    }
}

impl AmqpQueue {
    pub async fn connect(address: &Address, config: &Config) -> Result<Self> {
        crate::tls::install_provider();
        let broker = Broker(address.clone());
        let mut uri: AMQPUri =
            address.expose().as_str().parse().map_err(|_| broker.error("`amqp_url` is malformed"))?;
        // A trailing slash names the virtual host "", which nobody means.
        if uri.vhost.is_empty() {
            uri.vhost = "/".into();
        }
        // The broker goes on feeding a frozen worker until it has missed two heartbeats.
        uri.query.heartbeat.get_or_insert((config.lease.as_secs() / 2).clamp(1, 60) as u16);
        let ca = config.tls_ca().map_err(|error| QueueError(error.to_string()))?;
        let queue = Self { broker, uri, ca, namespace: config.namespace.clone(), session: Mutex::default() };
        queue.session().await?;
        Ok(queue)
    }

    async fn session(&self) -> Result<Arc<Session>> {
        let mut current = self.session.lock().await;
        if let Some(session) = current.as_ref().filter(|session| session.publishing.status().connected()) {
            return Ok(session.clone());
        }
        let opening = async {
            let tls = OwnedTLSConfig { identity: None, cert_chain: self.ca.clone() };
            let connection =
                DefaultConnectionBuilder::new()?.with_uri(self.uri.clone()).with_tls_config(tls).connect().await?;
            Ok(Session { publishing: connection.create_channel().await?, connection })
        };
        Ok(current.insert(Arc::new(self.broker.answer(opening).await?)).clone())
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

    async fn publish(&self, messages: Vec<(QueueName, Vec<u8>)>) -> Result<()> {
        let session = self.session().await?;
        let mut sends = Vec::with_capacity(messages.len());
        for same_queue in messages.chunk_by(|(a, _), (b, _)| a == b) {
            let name = self.name(&same_queue[0].0)?;
            sends.extend(same_queue.iter().map(|(_, body)| {
                session.publishing.basic_publish(
                    Default::default(),
                    name.clone(),
                    Default::default(),
                    body,
                    Default::default(),
                )
            }));
        }
        // Each send is a round trip to lapin's thread, so they are started together, in order.
        self.broker.answer(futures::future::try_join_all(sends)).await.map(drop)
    }

    async fn subscribe(&self, queue: &QueueName) -> Result<Box<dyn Subscription>> {
        let (session, name) = (self.session().await?, self.name(queue)?);
        let channel = self.broker.answer(session.connection.create_channel()).await?;
        // Without this the virtual host's default applies, and a quorum queue would write every message to disk.
        let mut arguments = FieldTable::default();
        arguments.insert("x-queue-type".into(), AMQPValue::LongString("classic".into()));
        self.broker.answer(channel.queue_declare(name.clone(), QueueDeclareOptions::durable(), arguments)).await?;
        let broker = self.broker.clone();
        let (consumers, unacknowledged) = Default::default();
        Ok(Box::new(AmqpSubscription { broker, channel, name, consumers, unacknowledged, received_through: 0 }))
    }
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
        let (consumer, broker) = (self.broker.answer(consume).await?, self.broker.clone());
        // The stream just ends when the broker cancels a consumer, as it does when the queue is deleted.
        let cancelled = futures::stream::iter([Err(broker.error("it cancelled the consumer"))]);
        let deliveries = consumer.map(move |delivery| match delivery {
            Ok(delivery) => Ok(Delivery { tag: delivery.delivery_tag, body: delivery.data }),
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
