//! The fleet's queue. A mailbox is an exclusive queue, so it lives on the node that its worker is connected to, and goes
//! with that connection. A process either publishes or consumes, never both: a broker alarm blocks a publishing
//! connection whole.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use fanfold_common::ids::MailboxId;
use fanfold_common::limits::MIB;
use fanfold_common::trace::TraceParent;
use futures::stream::ReadyChunks;
use futures::{FutureExt, StreamExt};
use lapin::options::{BasicConsumeOptions, BasicPublishOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::{BasicProperties, Channel, Connection, Consumer};
use tokio::sync::Mutex;

use super::{Broker, Envelope, Queue, QueueError, Result, Subscription};

const MESSAGES_PER_READ: usize = 1024;
const ALARM: &str = "a memory or disk alarm blocks publishing";
const ALARM_POLL: Duration = Duration::from_millis(50);
const TRACE_HEADER: &str = "traceparent";

pub struct AmqpQueue {
    broker: Broker,
    /// What the name of each mailbox begins with.
    prefix: String,
    session: Mutex<Option<Arc<Session>>>,
    /// Set when the broker has closed a channel, until it has let a message through again.
    may_be_forbidden: AtomicBool,
}

struct Session {
    connection: Connection,
    publishing: Channel,
}

impl AmqpQueue {
    pub async fn connect(broker: Broker, namespace: &str) -> Result<Self> {
        let queue = Self {
            broker,
            prefix: format!("fanfold.{namespace}/worker."),
            session: Mutex::default(),
            may_be_forbidden: false.into(),
        };
        queue.session().await?;
        Ok(queue)
    }

    async fn session(&self) -> Result<Arc<Session>> {
        let mut current = self.session.lock().await;
        if let Some(session) = current.as_ref().filter(|session| session.publishing.status().connected()) {
            return Ok(session.clone());
        }
        if current.as_ref().is_some_and(|session| session.connection.status().connected()) {
            self.may_be_forbidden.store(true, Ordering::Relaxed);
        }
        let connection = self.broker.connect().await?;
        let publishing = self.broker.answer(connection.create_channel()).await?;
        Ok(current.insert(Arc::new(Session { connection, publishing })).clone())
    }

    /// Publishing has no answer, so a user who may not publish would only lose one channel after another. This sends a
    /// message to nobody, and then a request that the broker answers only if it has taken the message.
    pub async fn try_publishing(&self) -> Result<()> {
        let Session { connection, publishing } = &*self.session().await?;
        let nobody = self.name(MailboxId::random())?;
        let trial = async {
            publishing.basic_publish(Default::default(), nobody, Default::default(), &[], Default::default()).await?;
            publishing.basic_qos(0, Default::default()).await
        };
        let blocked = async {
            while !connection.status().blocked() {
                tokio::time::sleep(ALARM_POLL).await;
            }
        };
        let remedy = "check that its user may write to `amq.default`";
        tokio::select! {
            () = blocked => Err(self.broker.error(ALARM)),
            answer = self.broker.answer(trial) => answer.map_err(|error| QueueError(format!("{error}; {remedy}"))),
        }
    }

    /// The namespace is checked to be short when the configuration is read.
    fn name(&self, mailbox: MailboxId) -> Result<ShortString> {
        ShortString::try_new(format!("{}{mailbox}", self.prefix)).map_err(|error| self.broker.error(error))
    }
}

#[async_trait]
impl Queue for AmqpQueue {
    async fn check(&self) -> Result<()> {
        if self.session().await?.connection.status().blocked() {
            return Err(self.broker.error(ALARM));
        }
        if self.may_be_forbidden.load(Ordering::Relaxed) {
            self.try_publishing().await?;
            self.may_be_forbidden.store(false, Ordering::Relaxed);
        }
        Ok(())
    }

    async fn publish(&self, mut messages: Vec<Envelope>) -> Result<()> {
        let session = self.session().await?;
        let options = BasicPublishOptions { mandatory: true, immediate: false };
        // The broker spends less on messages that follow one another to the same queue. The sort is stable. Large
        // ones stay mixed, or a worker might hear nothing for so long that it gave its own up.
        if messages.iter().map(|message| message.body.len()).sum::<usize>() < MIB {
            messages.sort_by_key(|message| message.to);
        }
        let mut sends = Vec::with_capacity(messages.len());
        for same_mailbox in messages.chunk_by(|a, b| a.to == b.to) {
            let name = self.name(same_mailbox[0].to)?;
            sends.extend(same_mailbox.iter().map(|Envelope { body, trace, .. }| {
                let properties = trace.map(properties_with).unwrap_or_default();
                session.publishing.basic_publish(Default::default(), name.clone(), options, body, properties)
            }));
        }
        // Each send is a round trip to lapin's thread, so they are started together, in order.
        self.broker.answer(futures::future::try_join_all(sends)).await.map(drop)
    }

    fn take_returned(&self) -> Vec<Envelope> {
        let Some(session) = self.session.try_lock().ok().and_then(|session| session.clone()) else { return Vec::new() };
        // With confirms off, this only empties lapin's list of returned messages.
        let returned = session.publishing.wait_for_confirms().now_or_never().and_then(|returned| returned.ok());
        let envelope = |message: lapin::message::BasicReturnMessage| {
            let to = message.routing_key.as_str().strip_prefix(&self.prefix)?.parse().ok()?;
            Some(Envelope { to, body: message.delivery.data, trace: None })
        };
        returned.into_iter().flatten().filter_map(envelope).collect()
    }

    async fn subscribe(&self, mailbox: MailboxId) -> Result<Box<dyn Subscription>> {
        let session = self.session().await?;
        let name = self.name(mailbox)?;
        let channel = self.broker.answer(session.connection.create_channel()).await?;
        // Without this the virtual host's default applies, and a quorum queue cannot be exclusive.
        let mut arguments = FieldTable::default();
        arguments.insert("x-queue-type".into(), AMQPValue::LongString("classic".into()));
        let options = QueueDeclareOptions { auto_delete: true, ..QueueDeclareOptions::exclusive() };
        self.broker.answer(channel.queue_declare(name.clone(), options, arguments)).await?;
        let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
        let consumer =
            self.broker.answer(channel.basic_consume(name, Default::default(), options, Default::default())).await?;
        Ok(Box::new(AmqpSubscription {
            broker: self.broker.clone(),
            mailbox,
            deliveries: consumer.ready_chunks(MESSAGES_PER_READ),
            _channel: channel,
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
    mailbox: MailboxId,
    deliveries: ReadyChunks<Consumer>,
    _channel: Channel,
}

#[async_trait]
impl Subscription for AmqpSubscription {
    async fn receive(&mut self) -> Result<Vec<Envelope>> {
        // The stream just ends when the broker cancels a consumer, as it does when the queue is deleted.
        let deliveries = self.deliveries.next().await.ok_or_else(|| self.broker.error("it cancelled the consumer"))?;
        let envelope = |delivery: lapin::Result<lapin::message::Delivery>| {
            let delivery = delivery.map_err(|error| self.broker.error(error))?;
            Ok(Envelope { to: self.mailbox, trace: trace_in(&delivery.properties), body: delivery.data })
        };
        deliveries.into_iter().map(envelope).collect()
    }
}
