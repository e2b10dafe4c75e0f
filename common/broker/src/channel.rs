//! Local mode's queue. It serves one worker, for which the leader admits no more than it has room for, so there is
//! nothing to hold back or acknowledge.

use async_trait::async_trait;
use fanfold_common::action::QueueName;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::{Delivery, Outgoing, Queue, Result, Subscription};

#[derive(Default)]
pub struct ChannelQueue(Mutex<FxHashMap<QueueName, UnboundedSender<Delivery>>>);

#[async_trait]
impl Queue for ChannelQueue {
    async fn check(&self) -> Result<()> {
        Ok(())
    }

    async fn publish(&self, messages: Vec<Outgoing>) -> Result<()> {
        let subscribers = self.0.lock();
        for Outgoing { queue, body, trace } in messages {
            let _delivered =
                subscribers.get(&queue).map(|subscriber| subscriber.send(Delivery { tag: 0, body, trace }));
        }
        Ok(())
    }

    async fn subscribe(&self, queue: &QueueName) -> Result<Box<dyn Subscription>> {
        let (sender, receiver) = unbounded_channel();
        self.0.lock().insert(queue.clone(), sender);
        Ok(Box::new(ChannelSubscription(receiver)))
    }
}

struct ChannelSubscription(UnboundedReceiver<Delivery>);

#[async_trait]
impl Subscription for ChannelSubscription {
    async fn widen(&mut self, _more: u16) -> Result<()> {
        Ok(())
    }

    async fn receive(&mut self) -> Result<Vec<Delivery>> {
        let mut deliveries = Vec::new();
        match self.0.recv_many(&mut deliveries, usize::MAX).await {
            0 => Err(super::QueueError("another subscriber has taken the queue".into())),
            _ => Ok(deliveries),
        }
    }

    async fn acknowledge(&mut self, _tags: &[u64]) -> Result<()> {
        Ok(())
    }
}
