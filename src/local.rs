//! Local mode: the fleet's orchestrator and worker in one process, over SQLite and a channel.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use fanfold_broker::channel::ChannelQueue;
use fanfold_orchestrator::Orchestrator;
use fanfold_runtime::config::{Config, Retention};
use fanfold_service::local::RunFile;
use fanfold_worker::actions::Capacity;
use fanfold_worker::{Actions, Executor, Shutdown, Worker};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// Both parts die together, so no lease is ever meant to run out.
const FOR_EVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
const LOCK_POLL: Duration = Duration::from_millis(100);
/// Calls that are about to finish have been paid for, so an interrupt waits this long for them.
const LAST_CALLS: Duration = Duration::from_secs(1);

/// Runs whatever is unfinished in a file, as soon as no other process does.
#[derive(Clone)]
pub struct Runner {
    stop: CancellationToken,
    task: TaskTracker,
}

/// What a local run can do: commands too, since they are the user's own.
pub fn capacity(config: &Config, jobs: Option<NonZeroU32>) -> Capacity {
    Capacity { slots: Some(jobs.unwrap_or(config.cap())), allow_exec: true }
}

impl Runner {
    pub fn start(file: RunFile, config: &Config, jobs: Option<NonZeroU32>) -> Self {
        let store = Arc::new(file.store.clone());
        let queue = Arc::new(ChannelQueue::default());
        let actions = Actions::new(config, capacity(config, jobs));
        let only_queues = Some(actions.offers().into_iter().map(|offer| offer.queue).collect());
        let config = Config {
            concurrency: jobs.or(config.concurrency),
            lease: FOR_EVER,
            retention: Some(Retention::UntilDeleted),
            ..config.clone()
        };
        let orchestrator = Orchestrator { only_queues, ..Orchestrator::new(store.clone(), queue.clone(), &config) };
        let worker = Worker::new(store, queue, Arc::new(actions), &config);
        let stop = CancellationToken::new();
        let task = TaskTracker::new();
        task.spawn(run(file, orchestrator, worker, stop.clone()));
        task.close();
        Self { stop, task }
    }

    /// Items that are running get a moment to finish.
    pub async fn stop(self) {
        self.stop.cancel();
        self.task.wait().await;
    }
}

async fn run(file: RunFile, orchestrator: Orchestrator, worker: Worker, stop: CancellationToken) {
    let _lock = loop {
        if let Some(lock) = file.try_lock() {
            break lock;
        }
        if stop.run_until_cancelled(tokio::time::sleep(LOCK_POLL)).await.is_none() {
            return;
        }
    };
    let shutdown = Shutdown::default();
    let resign = CancellationToken::new();
    let health = worker.health.clone();
    let mut working = tokio::spawn(worker.run(shutdown.clone()));
    health.ready().await;
    let leading = tokio::spawn(orchestrator.run(resign.clone()));
    stop.cancelled().await;
    // The leader outlasts the worker, so that the stored status counts all that has been reported.
    shutdown.drain();
    if tokio::time::timeout(LAST_CALLS, &mut working).await.is_err() {
        shutdown.hand_back();
        let _has_ended = working.await;
    }
    // Admissions end with this process, and a call that is still reserved for then counts as spent.
    let taken_back = async {
        while file.client().snapshot().await.is_ok_and(|snapshot| !snapshot.admissions.is_empty()) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    let _else_they_are_charged = tokio::time::timeout(LAST_CALLS, taken_back).await;
    resign.cancel();
    let _has_ended = leading.await;
}
