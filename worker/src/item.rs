//! One attempt of a claimed item, up to its landing.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use fanfold_common::failure::{Code, Failure};
use fanfold_common::message::Message;
use fanfold_common::records::{Landing, Offer};
use fanfold_common::slot::{Outcome, Slot};
use fanfold_common::trace::TraceParent;
use fanfold_telemetry::traces::Span;
use futures::FutureExt;
use prometheus::Histogram;
use tokio::sync::oneshot::error::TryRecvError;
use tokio::time::{Instant, timeout};

use crate::Performed;
use crate::lander::Receipt;
use crate::tenure::{Stop, Tenure};

pub async fn run(
    tenure: Arc<Tenure>,
    mut message: Message,
    mut stop: Stop,
    receipt: Receipt,
    offer: Arc<Offer>,
    durations: Histogram,
) {
    if stop.try_recv() != Err(TryRecvError::Empty) || !tenure.is_valid() {
        return tenure.land(Landing::empty(message.token), Some(receipt));
    }
    let (clock, began) = (tenure.worker.clock, Instant::now());
    let (started_ms, parent) = (clock.now(), message.trace);
    message.trace = parent.map(TraceParent::child);
    let Performed { outcome, usage, output } = tokio::select! {
        biased;
        performed = perform(&tenure, &message) => performed,
        _ = stop => Outcome::Stopped.into(),
    };
    durations.observe(began.elapsed().as_secs_f64());
    if let Outcome::Blocked(Failure { code, .. }) = &outcome {
        tracing::info!(worker = %tenure.id, path = %message.slot.path, %code, "an attempt here has paused its run");
    }
    let slot = Slot {
        attempt: message.attempt,
        worker: Some(tenure.id),
        started_ms,
        ended_ms: clock.now(),
        outcome,
        version: offer.version.clone(),
        fingerprint: offer.fingerprint,
        usage,
        output,
    };
    if let Some(id) = message.trace {
        let (path, error) = (&message.slot.path, slot.outcome.failure().map(|failure| failure.code.to_string()));
        let attributes =
            vec![("fanfold.path", path.to_string()), ("fanfold.attempt", message.attempt.number.to_string())];
        Span { id, parent, name: path.without_indices(), started_ms, ended_ms: slot.ended_ms, attributes, error }
            .record();
    }
    tenure.land(Landing { token: message.token, fill: Some((message.slot, slot)) }, Some(receipt));
}

async fn perform(tenure: &Tenure, message: &Message) -> Performed {
    let failed = |code, cause: String| Performed::from(Outcome::retryable(Failure::new(code, cause)));
    // A panic that ended the task would leave the token held for as long as the worker lives.
    let performing = AssertUnwindSafe(tenure.worker.performer.perform(message)).catch_unwind();
    let performed = match message.timeout_ms.map(Duration::from_millis) {
        Some(limit) => timeout(limit, performing).await.unwrap_or_else(|_| {
            Ok(failed(
                Code::Timeout,
                format!("it was still running after its `timeout` of {}", humantime::format_duration(limit)),
            ))
        }),
        None => performing.await,
    };
    performed.unwrap_or_else(|_| failed(Code::HandlerDied, "the action panicked; see the worker's log".into()))
}
