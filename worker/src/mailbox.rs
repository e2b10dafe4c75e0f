//! Keeps a session subscribed to a mailbox, and passes on the messages that come.

use std::sync::Arc;

use fanfold_broker as broker;
use fanfold_broker::Envelope;
use fanfold_common::ids::MailboxId;
use fanfold_common::message::Message;
use fanfold_runtime::backoff::Backoff;

use crate::session::WorkerSession;

/// Returns once the session is closing.
pub async fn receive(session: &Arc<WorkerSession>) {
    let mut backoff = Backoff::default();
    while let Some(Err(error)) = session.closing.run_until_cancelled(consume(session, &mut backoff)).await {
        session.set_mailbox(None);
        session.closing.run_until_cancelled(backoff.after(error)).await;
    }
    session.set_mailbox(None);
}

async fn consume(session: &Arc<WorkerSession>, backoff: &mut Backoff) -> broker::Result<std::convert::Infallible> {
    // The last mailbox may linger, on a node that is down or on a connection that the broker still thinks alive.
    let mailbox = MailboxId::random();
    let mut subscription = session.worker.queue.subscribe(mailbox).await?;
    session.set_mailbox(Some(mailbox));
    backoff.reset();
    loop {
        for Envelope { body, trace, .. } in subscription.receive().await? {
            match serde_json::from_slice::<Message>(&body) {
                Ok(message) => session.take(Message { trace, ..message }).await,
                Err(_) => tracing::warn!("dropping a message that is not an item"),
            }
        }
    }
}
