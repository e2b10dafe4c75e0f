//! One attempt of an item, up to its report.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use fanfold_common::failure::{Code, Failure};
use fanfold_common::message::Message;
use fanfold_common::records::AttemptReport;
use fanfold_common::slot::{Outcome, Slot};
use fanfold_common::trace::TraceParent;
use fanfold_telemetry::traces::Span;
use futures::FutureExt;
use tokio::sync::oneshot;
use tokio::sync::oneshot::error::TryRecvError;
use tokio::time::Instant;

use crate::Execution;
use crate::fence::Fence;
use crate::lines::Scope;
use crate::reporter::News;
use crate::session::WorkerSession;

pub struct Item {
    pub message: Message,
    /// Completes when it must stop.
    pub stop: oneshot::Receiver<()>,
}

/// Runs an item that has a permit, and then each item of its line to which the permit passes.
pub async fn run(session: Arc<WorkerSession>, first: Item) {
    let mut next = Some(first);
    while let Some(item) = next {
        let line = item.message.line;
        attempt(&session, item).await;
        next = line.and_then(|line| session.next_in(line));
        tokio::task::consume_budget().await;
    }
}

async fn attempt(session: &Arc<WorkerSession>, Item { mut message, mut stop }: Item) {
    if !may_start(session, &message, &mut stop).await {
        return session.hand_back(message.token);
    }
    let (offer, durations) = &session.offers[&message.queue];
    let clock = session.worker.clock;
    let began = Instant::now();
    let started_ms = clock.now();
    let parent = message.trace;
    message.trace = parent.map(TraceParent::child);
    let Execution { outcome, usage, output, signals } = tokio::select! {
        biased;
        execution = execute(session, &message) => execution,
        _ = stop => Outcome::Stopped.into(),
    };
    durations.observe(began.elapsed().as_secs_f64());
    // An executor that gives an item up may have withdrawn its offer, which the leader must hear of.
    if let Outcome::Stopped = outcome {
        session.beat.notify_one();
    }
    if let Outcome::Blocked(Failure { code, .. }) = &outcome {
        tracing::info!(worker = %session.id, path = %message.slot.path, %code, "an attempt here has paused its run");
    }
    let slot = Slot {
        attempt: message.attempt,
        worker: Some(session.id),
        started_ms,
        ended_ms: clock.now(),
        outcome,
        version: offer.version.clone(),
        fingerprint: offer.fingerprint,
        usage,
        output,
        signals,
        copy_of: None,
    };
    if let Some(id) = message.trace {
        let path = &message.slot.path;
        let error = slot.outcome.failure().map(|failure| failure.code.to_string());
        let attributes =
            vec![("fanfold.path", path.to_string()), ("fanfold.attempt", message.attempt.number.to_string())];
        Span { id, parent, name: path.without_indices(), started_ms, ended_ms: slot.ended_ms, attributes, error }
            .record();
    }
    let to_stop = lines_to_stop(&message, &slot);
    session.tell(News::Ended(AttemptReport { token: message.token, fill: Some((message.slot, slot)) }));
    // The leader hears of the failure before it hears of the items behind it, and so may decide not to run them.
    to_stop.into_iter().for_each(|scope| session.stop_lines(scope));
}

/// A failure may end its run. One that may be the server's holds up other runs' items too.
fn lines_to_stop(message: &Message, slot: &Slot) -> Vec<Scope> {
    if slot.outcome.failure().is_none() || !Fence::Failure.stands() {
        return Vec::new();
    }
    let is_refusal = matches!(slot.outcome, Outcome::Throttled { .. } | Outcome::Blocked(_) | Outcome::Forbidden(_));
    let queue = (is_refusal || slot.signals.trouble.is_some()).then(|| Scope::Queue(message.queue.clone()));
    [Scope::Run(message.slot.run)].into_iter().chain(queue).collect()
}

/// Tells the store of the start if it needs to know.
async fn may_start(session: &Arc<WorkerSession>, message: &Message, stop: &mut oneshot::Receiver<()>) -> bool {
    if stop.try_recv() != Err(TryRecvError::Empty) || !session.may_start_items() {
        return false;
    }
    let must_wait = message.queue.records_starts() && Fence::Start.stands();
    if !must_wait && !message.announce {
        return true;
    }
    let (recorded, record) = oneshot::channel();
    session.tell(News::Started(message.token, recorded));
    !must_wait
        || tokio::select! {
            biased;
            _ = stop => false,
            _ = record => session.may_start_items(),
        }
}

async fn execute(session: &WorkerSession, message: &Message) -> Execution {
    // A panic that ended the task would leave the token held for as long as the worker lives.
    let execution = AssertUnwindSafe(session.worker.executor.execute(message)).catch_unwind().await;
    let panicked = || Failure::new(Code::HandlerDied, "the action panicked; see the worker's log");
    execution.unwrap_or_else(|_| Outcome::retryable(panicked()).into())
}
