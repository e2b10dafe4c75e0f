//! Publishes on a task of its own, so that a slow or blocked broker never keeps the leader from reports and cancels.

use std::sync::Arc;
use std::time::Duration;

use fanfold_broker::{Envelope, Queue};
use fanfold_runtime::backoff::Backoff;
use fanfold_telemetry::Part;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;

const CHECK_INTERVAL: Duration = Duration::from_millis(250);

enum Request {
    Publish(Vec<Envelope>),
    Flush(oneshot::Sender<()>),
}

type Outage = Arc<Mutex<Option<String>>>;

pub struct Publisher {
    requests: mpsc::UnboundedSender<Request>,
    outage: Outage,
    _task: AbortOnDropHandle<()>,
}

impl Publisher {
    pub fn start(queue: Arc<dyn Queue>, health: Part) -> Self {
        let (requests, inbox) = mpsc::unbounded_channel();
        let outage = Outage::default();
        let task = tokio::spawn(publish(queue, inbox, outage.clone(), health));
        Self { requests, outage, _task: AbortOnDropHandle::new(task) }
    }

    pub fn send(&self, messages: Vec<Envelope>) {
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
        self.outage.lock().clone()
    }
}

async fn publish(queue: Arc<dyn Queue>, mut inbox: mpsc::UnboundedReceiver<Request>, outage: Outage, health: Part) {
    let mut backoff = Backoff::default();
    let mut outcome = queue.check().await;
    loop {
        health.set(outcome.is_ok());
        *outage.lock() = outcome.as_ref().err().map(ToString::to_string);
        outcome = match outcome {
            Err(error) => {
                // Their workers will find that these never came, and hand them back.
                while inbox.try_recv().is_ok() {}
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
