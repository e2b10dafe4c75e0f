//! Takes the items that the leader sends it, runs their actions and reports the outcomes.
//!
//! A worker lives through a series of *sessions*. Each has an identity and a lease, a `heartbeat` that renews the
//! lease, and a `mailbox`. One `reporter` serves them all, because a result is worth reporting even after the
//! lease under which it was made has lapsed.

pub mod actions;
mod arrivals;
pub mod fence;
mod heartbeat;
mod item;
mod lines;
mod mailbox;
mod metrics;
mod reporter;
mod session;

use std::sync::Arc;
use std::time::Duration;

use fanfold_broker::Queue;
use fanfold_runtime::clock::Clock;
use fanfold_runtime::config::Config;
use fanfold_store::WorkerStore;
use fanfold_telemetry::Health;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

pub use self::actions::{Actions, Execution, Executor};
pub use self::metrics::Metrics;
use self::reporter::Reporter;
use self::session::WorkerSession;

/// How long a worker that must exit tries to tell the store what it has handed back. Its lease covers the rest.
const HAND_BACK_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Worker {
    pub store: Arc<dyn WorkerStore>,
    pub queue: Arc<dyn Queue>,
    pub executor: Arc<dyn Executor>,
    pub lease: Duration,
    pub clock: Clock,
    pub metrics: Metrics,
    pub health: Health,
}

/// The two ways to end a worker.
#[derive(Clone)]
pub struct Shutdown {
    draining: CancellationToken,
    handing_back: CancellationToken,
}

impl Default for Shutdown {
    fn default() -> Self {
        let handing_back = CancellationToken::new();
        Self { draining: handing_back.child_token(), handing_back }
    }
}

impl Shutdown {
    /// Take nothing new, and finish what is running.
    pub fn drain(&self) {
        self.draining.cancel();
    }

    /// Stop what is running, so that it runs elsewhere.
    pub fn hand_back(&self) {
        self.handing_back.cancel();
    }
}

impl Worker {
    pub fn new(
        store: Arc<dyn WorkerStore>,
        queue: Arc<dyn Queue>,
        executor: Arc<dyn Executor>,
        config: &Config,
    ) -> Self {
        Self {
            store,
            queue,
            executor,
            lease: config.lease,
            clock: Clock::system(),
            metrics: Default::default(),
            health: Default::default(),
        }
    }

    /// Works, through any outage, until it is shut down.
    pub async fn run(self, shutdown: Shutdown) {
        let worker = Arc::new(self);
        let (reporter, reporting) = Reporter::new(worker.store.clone());
        let _reporting = AbortOnDropHandle::new(tokio::spawn(reporting));
        let sessions = TaskTracker::new();
        while !shutdown.draining.is_cancelled() {
            let session = Arc::new(WorkerSession::new(worker.clone(), reporter.clone(), &shutdown));
            sessions.spawn(session.clone().serve());
            session.ended().await;
        }
        sessions.close();
        if shutdown.handing_back.run_until_cancelled(sessions.wait()).await.is_none() {
            let _told = timeout(HAND_BACK_TIMEOUT, sessions.wait()).await;
        }
    }
}
