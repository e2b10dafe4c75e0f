//! Publishes on a task of its own, so that a slow or blocked broker never keeps the leader from reports and cancels.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use fanfold_broker::{Outgoing, Queue};
use fanfold_runtime::backoff::Backoff;
use fanfold_telemetry::Part;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;

const CHECK_INTERVAL: Duration = Duration::from_millis(250);

enum Request {
    Publish(Vec<Outgoing>),
    Flush(oneshot::Sender<()>),
}

#[derive(Default)]
struct Condition {
    outage: Mutex<Option<String>>,
    has_lost_messages: AtomicBool,
}

pub struct Publisher {
    requests: mpsc::UnboundedSender<Request>,
    condition: Arc<Condition>,
    _task: AbortOnDropHandle<()>,
}

impl Publisher {
    pub fn start(queue: Arc<dyn Queue>, health: Part) -> Self {
        let (requests, inbox) = mpsc::unbounded_channel();
        let condition = Arc::<Condition>::default();
        let task = tokio::spawn(publish(queue, inbox, condition.clone(), health));
        Self { requests, condition, _task: AbortOnDropHandle::new(task) }
    }

    pub fn send(&self, messages: Vec<Outgoing>) {
        if !messages.is_empty() {
            let _task_lives = self.requests.send(Request::Publish(messages));
        }
    }

    /// Waits until all that was sent has been published or lost.
    pub async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        let _task_lives = self.requests.send(Request::Flush(done));
        let _flushed = flushed.await;
    }

    /// Why nothing can be published now.
    pub fn outage(&self) -> Option<String> {
        self.condition.outage.lock().clone()
    }

    /// Whether the broker has failed since this was last asked.
    pub fn has_lost_messages(&self) -> bool {
        self.condition.has_lost_messages.swap(false, Ordering::Relaxed)
    }
}

async fn publish(
    queue: Arc<dyn Queue>,
    mut inbox: mpsc::UnboundedReceiver<Request>,
    condition: Arc<Condition>,
    health: Part,
) {
    let mut backoff = Backoff::default();
    let mut outcome = queue.check().await;
    loop {
        health.set(outcome.is_ok());
        *condition.outage.lock() = outcome.as_ref().err().map(ToString::to_string);
        outcome = match outcome {
            Err(error) => {
                while inbox.try_recv().is_ok() {}
                condition.has_lost_messages.store(true, Ordering::Relaxed);
                backoff.after(error).await;
                queue.check().await
            }
            Ok(()) => {
                backoff.reset();
                match tokio::time::timeout(CHECK_INTERVAL, inbox.recv()).await {
                    Ok(Some(Request::Publish(messages))) => queue.publish(messages).await,
                    Ok(Some(Request::Flush(done))) => done.send(()).or(Ok(())),
                    Ok(None) => return,
                    Err(_idle) => queue.check().await,
                }
            }
        };
    }
}
