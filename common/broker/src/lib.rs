//! Carries messages from the leader to each worker's mailbox, in order and at most once. Messages are disposable: one
//! that is lost is admitted again. So a mailbox needs no confirms, acknowledgements or persistence.

pub mod amqp;
pub mod channel;
mod connector;

use async_trait::async_trait;
use fanfold_common::ids::MailboxId;
use fanfold_common::trace::TraceParent;

pub use self::connector::Broker;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct QueueError(pub String);

pub type Result<T> = std::result::Result<T, QueueError>;

/// An encoded message, and the mailbox that it is for.
#[derive(Clone)]
pub struct Envelope {
    pub to: MailboxId,
    pub body: Vec<u8>,
    pub trace: Option<TraceParent>,
}

#[async_trait]
pub trait Queue: Send + Sync {
    /// Connects if need be, and fails while a message could not be published.
    async fn check(&self) -> Result<()>;
    async fn publish(&self, messages: Vec<Envelope>) -> Result<()>;
    /// The messages that have come back since this was last asked, because their mailboxes were gone.
    fn take_returned(&self) -> Vec<Envelope>;
    /// Creates a mailbox.
    async fn subscribe(&self, mailbox: MailboxId) -> Result<Box<dyn Subscription>>;
}

/// Dropping it deletes the mailbox, with all that is in it. After an error it is of no more use.
#[async_trait]
pub trait Subscription: Send {
    /// Waits for a message, and returns all that have arrived. Cancelling the wait loses none.
    async fn receive(&mut self) -> Result<Vec<Envelope>>;
}
