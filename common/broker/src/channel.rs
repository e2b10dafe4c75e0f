//! Local mode's queue.

use async_trait::async_trait;
use fanfold_common::ids::MailboxId;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::{Envelope, Queue, QueueError, Result, Subscription};

#[derive(Default)]
pub struct ChannelQueue {
    mailboxes: Mutex<FxHashMap<MailboxId, UnboundedSender<Envelope>>>,
    returned: Mutex<Vec<Envelope>>,
}

#[async_trait]
impl Queue for ChannelQueue {
    async fn check(&self) -> Result<()> {
        Ok(())
    }

    async fn publish(&self, messages: Vec<Envelope>) -> Result<()> {
        let mailboxes = self.mailboxes.lock();
        let undelivered = |message: Envelope| match mailboxes.get(&message.to) {
            Some(mailbox) => mailbox.send(message).err().map(|unsent| unsent.0),
            None => Some(message),
        };
        self.returned.lock().extend(messages.into_iter().filter_map(undelivered));
        Ok(())
    }

    fn take_returned(&self) -> Vec<Envelope> {
        std::mem::take(&mut self.returned.lock())
    }

    async fn subscribe(&self, mailbox: MailboxId) -> Result<Box<dyn Subscription>> {
        let (sender, receiver) = unbounded_channel();
        self.mailboxes.lock().insert(mailbox, sender);
        Ok(Box::new(ChannelSubscription(receiver)))
    }
}

struct ChannelSubscription(UnboundedReceiver<Envelope>);

#[async_trait]
impl Subscription for ChannelSubscription {
    async fn receive(&mut self) -> Result<Vec<Envelope>> {
        let mut messages = Vec::new();
        match self.0.recv_many(&mut messages, usize::MAX).await {
            0 => Err(QueueError("the queue is gone".into())),
            _ => Ok(messages),
        }
    }
}
