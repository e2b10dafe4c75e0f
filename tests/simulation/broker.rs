//! A broker that loses, delays and repeats messages, and returns a lost consumer's to the queue.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use async_trait::async_trait;
use fanfold_broker::{Delivery, Outgoing, Queue, QueueError, Result, Subscription};
use fanfold_common::action::QueueName;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::link::{Link, Weather, up_to};

#[derive(Clone, Default)]
pub struct Broker {
    pub weather: Weather,
    ready: Arc<Mutex<VecDeque<Vec<u8>>>>,
    restarts: Arc<Mutex<u32>>,
    changed: Arc<Notify>,
}

impl Broker {
    fn enqueue(&self, bodies: impl IntoIterator<Item = Vec<u8>>) {
        self.ready.lock().extend(bodies);
        self.changed.notify_waiters();
    }

    /// Every consumer is dropped.
    pub fn restart(&self, keeps_messages: bool) {
        self.ready.lock().retain(|_| keeps_messages);
        *self.restarts.lock() += 1;
        self.changed.notify_waiters();
    }
}

pub struct SimulatedQueue(pub Broker, pub Link);

#[async_trait]
impl Queue for SimulatedQueue {
    async fn check(&self) -> Result<()> {
        self.1.cross().await;
        Ok(())
    }

    async fn publish(&self, messages: Vec<Outgoing>) -> Result<()> {
        let Self(broker, link) = self;
        link.cross().await;
        for Outgoing { body, .. } in messages {
            if broker.weather.strikes() {
                let (broker, late) = (broker.clone(), body.clone());
                tokio::spawn(async move {
                    tokio::time::sleep(up_to(3000)).await;
                    broker.enqueue([late]);
                });
            }
            broker.enqueue((!broker.weather.strikes()).then_some(body));
        }
        if broker.weather.strikes() { Err(QueueError("no answer".into())) } else { Ok(()) }
    }

    async fn subscribe(&self, _: &QueueName) -> Result<Box<dyn Subscription>> {
        self.1.cross().await;
        let (broker, link, began) = (self.0.clone(), self.1.clone(), *self.0.restarts.lock());
        Ok(Box::new(Consumer { broker, link, began, prefetch: 0, unacknowledged: BTreeMap::new(), last_tag: 0 }))
    }
}

struct Consumer {
    broker: Broker,
    link: Link,
    began: u32,
    prefetch: usize,
    unacknowledged: BTreeMap<u64, Vec<u8>>,
    last_tag: u64,
}

#[async_trait]
impl Subscription for Consumer {
    async fn widen(&mut self, more: u16) -> Result<()> {
        self.prefetch += usize::from(more);
        Ok(())
    }

    async fn receive(&mut self) -> Result<Vec<Delivery>> {
        loop {
            self.link.cross().await;
            if *self.broker.restarts.lock() != self.began {
                return Err(QueueError("the connection was dropped".into()));
            }
            let mut deliveries = Vec::new();
            while self.unacknowledged.len() < self.prefetch
                && let Some(body) = self.broker.ready.lock().pop_front()
            {
                self.last_tag += 1;
                self.unacknowledged.insert(self.last_tag, body.clone());
                deliveries.push(Delivery { tag: self.last_tag, body, trace: None });
            }
            if !deliveries.is_empty() {
                return Ok(deliveries);
            }
            self.broker.changed.notified().await;
        }
    }

    async fn acknowledge(&mut self, tags: &[u64]) -> Result<()> {
        tags.iter()
            .for_each(|tag| assert!(self.unacknowledged.remove(tag).is_some(), "an unknown tag closes a real channel"));
        Ok(())
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.broker.enqueue(std::mem::take(&mut self.unacknowledged).into_values());
    }
}
