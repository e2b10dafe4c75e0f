//! Carries messages from the leader to workers. Messages are disposable: one that is lost is admitted again, and one
//! that is repeated fails its claim. So a queue needs neither confirms nor persistence.

pub mod amqp;
pub mod channel;
mod connector;

use async_trait::async_trait;
use fanfold_common::action::QueueName;
use fanfold_common::trace::TraceParent;

pub use self::connector::Broker;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct QueueError(pub String);

pub type Result<T> = std::result::Result<T, QueueError>;

pub struct Outgoing {
    pub queue: QueueName,
    pub body: Vec<u8>,
    pub trace: Option<TraceParent>,
}

pub struct Delivery {
    /// Rises with each delivery of one subscription.
    pub tag: u64,
    pub body: Vec<u8>,
    pub trace: Option<TraceParent>,
}

#[async_trait]
pub trait Queue: Send + Sync {
    /// Connects if need be, and fails while a message could not be published.
    async fn check(&self) -> Result<()>;
    async fn publish(&self, messages: Vec<Outgoing>) -> Result<()>;
    /// Declares the queue. Nothing is delivered until the subscription is widened.
    async fn subscribe(&self, queue: &QueueName) -> Result<Box<dyn Subscription>>;
}

/// Dropping it returns every delivery that was not acknowledged. After an error it is of no more use.
#[async_trait]
pub trait Subscription: Send {
    /// Allows `more` further deliveries to be unacknowledged at once.
    async fn widen(&mut self, more: u16) -> Result<()>;
    /// Waits for a delivery, and returns all that have arrived. Cancelling the wait loses none.
    async fn receive(&mut self) -> Result<Vec<Delivery>>;
    async fn acknowledge(&mut self, tags: &[u64]) -> Result<()>;
}
