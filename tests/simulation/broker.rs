//! A broker that loses, delays, reorders and repeats messages, and returns those whose mailbox is gone.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use fanfold_broker::{Envelope, Queue, QueueError, Result, Subscription};
use fanfold_common::ids::MailboxId;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::link::{Link, Weather, up_to};

#[derive(Clone, Default)]
pub struct Broker {
    pub weather: Weather,
    pub published: Arc<Mutex<usize>>,
    /// How long it keeps what is published before it routes it.
    pub latency: Arc<Mutex<Duration>>,
    mailboxes: Arc<Mutex<BTreeMap<MailboxId, Vec<Envelope>>>>,
    changed: Arc<Notify>,
}

impl Broker {
    /// Gives the message back if its mailbox is gone.
    fn deliver(&self, message: Envelope) -> Option<Envelope> {
        let mut mailboxes = self.mailboxes.lock();
        let Some(mailbox) = mailboxes.get_mut(&message.to) else { return Some(message) };
        mailbox.push(message);
        self.changed.notify_waiters();
        None
    }

    fn deliver_late(&self, message: Envelope) {
        let broker = self.clone();
        tokio::spawn(async move {
            tokio::time::sleep(up_to(3000)).await;
            broker.deliver(message);
        });
    }

    /// Every mailbox is lost.
    pub fn restart(&self) {
        self.mailboxes.lock().clear();
        self.changed.notify_waiters();
    }
}

pub struct SimulatedQueue {
    pub broker: Broker,
    pub link: Link,
    pub returned: Mutex<Vec<Envelope>>,
}

#[async_trait]
impl Queue for SimulatedQueue {
    async fn check(&self) -> Result<()> {
        self.link.cross().await;
        Ok(())
    }

    async fn publish(&self, messages: Vec<Envelope>) -> Result<()> {
        let Self { broker, link, returned } = self;
        link.cross().await;
        let latency = *broker.latency.lock();
        if !latency.is_zero() {
            tokio::time::sleep(latency).await;
        }
        *broker.published.lock() += messages.len();
        for message in messages {
            match broker.weather.strikes_message().then(|| fastrand::u8(..3)) {
                None => returned.lock().extend(broker.deliver(message)),
                Some(0) => {}
                Some(1) => broker.deliver_late(message),
                Some(_) => {
                    broker.deliver_late(message.clone());
                    broker.deliver(message);
                }
            }
        }
        if broker.weather.strikes() { Err(QueueError("no answer".into())) } else { Ok(()) }
    }

    fn take_returned(&self) -> Vec<Envelope> {
        std::mem::take(&mut self.returned.lock())
    }

    async fn subscribe(&self, mailbox: MailboxId) -> Result<Box<dyn Subscription>> {
        self.link.cross().await;
        self.broker.mailboxes.lock().insert(mailbox, Vec::new());
        Ok(Box::new(Consumer { broker: self.broker.clone(), link: self.link.clone(), mailbox }))
    }
}

struct Consumer {
    broker: Broker,
    link: Link,
    mailbox: MailboxId,
}

#[async_trait]
impl Subscription for Consumer {
    async fn receive(&mut self) -> Result<Vec<Envelope>> {
        let has_news = || self.broker.mailboxes.lock().get(&self.mailbox).is_none_or(|mailbox| !mailbox.is_empty());
        while !has_news() {
            if self.link.crashed.run_until_cancelled(self.broker.changed.notified()).await.is_none() {
                self.broker.mailboxes.lock().remove(&self.mailbox);
            }
        }
        self.link.cross().await;
        let messages = self.broker.mailboxes.lock().get_mut(&self.mailbox).map(std::mem::take);
        messages.ok_or_else(|| QueueError("the connection was dropped".into()))
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.broker.mailboxes.lock().remove(&self.mailbox);
    }
}
