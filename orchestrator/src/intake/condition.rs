//! Whether an intake queue is being served, as seen from outside the orchestrator.

use fanfold_broker::{Broker, QueueError, Result};
use fanfold_service::Client;
use lapin::options::QueueDeclareOptions;

use super::{FEWEST_AT_ONCE, POLL};

/// A new leader takes a moment to subscribe.
const LOOKS: usize = 4;

/// How it stands, in a few words.
pub async fn condition(broker: &Broker, client: &Client, queue: &str) -> Result<String> {
    let connection = broker.connect().await?;
    let channel = broker.answer(connection.create_channel()).await?;
    for _ in 0..LOOKS {
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        let found = broker.answer(channel.queue_declare(queue.into(), passive, Default::default())).await?;
        let owed = client.owed_replies().await.map_err(|error| QueueError(error.to_string()))?;
        let owed = owed.iter().filter(|reply| *reply.queue == *queue).count();
        // An intake that is full does not consume.
        if found.consumer_count() > 0 || owed >= FEWEST_AT_ONCE {
            return Ok(format!("{} requests wait, and {owed} replies are owed", found.message_count()));
        }
        tokio::time::sleep(POLL).await;
    }
    Err(QueueError("nobody takes its requests; check the leader's log, and its permissions on the queue".into()))
}
