//! Takes items from the queue, claims them in the store, runs their actions and lands the outcomes.
//!
//! A worker lives through a series of *tenures*. Each has an identity and a lease, a `heartbeat` that renews the
//! lease, and a `feed` for each queue. One `lander` serves them all, because a result is worth landing even after the
//! lease under which it was made has lapsed.

pub mod actions;
mod feed;
mod heartbeat;
mod item;
mod lander;
mod metrics;
mod tenure;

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

pub use self::actions::{Actions, Performed, Performer};
use self::lander::Lander;
pub use self::metrics::Metrics;
use self::tenure::Tenure;

/// How long a worker that must exit tries to tell the store what it has handed back. Its lease covers the rest.
const LAST_WORDS: Duration = Duration::from_secs(3);

pub struct Worker {
    pub store: Arc<dyn WorkerStore>,
    pub queue: Arc<dyn Queue>,
    pub performer: Arc<dyn Performer>,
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
    /// Take nothing new, and finish what is held.
    pub fn drain(&self) {
        self.draining.cancel();
    }

    /// Stop what is held, so that it runs elsewhere.
    pub fn hand_back(&self) {
        self.handing_back.cancel();
    }
}

impl Worker {
    pub fn new(
        store: Arc<dyn WorkerStore>,
        queue: Arc<dyn Queue>,
        performer: Arc<dyn Performer>,
        config: &Config,
    ) -> Self {
        let (metrics, health) = Default::default();
        Self { store, queue, performer, lease: config.lease, clock: Clock::system(), metrics, health }
    }

    /// Works, through any outage, until it is shut down.
    pub async fn run(self, shutdown: Shutdown) {
        let worker = Arc::new(self);
        let (lander, landing) = Lander::new(worker.store.clone());
        let _landing = AbortOnDropHandle::new(tokio::spawn(landing));
        let tenures = TaskTracker::new();
        while !shutdown.draining.is_cancelled() {
            let tenure = Arc::new(Tenure::new(worker.clone(), lander.clone(), &shutdown));
            tenures.spawn(tenure.clone().serve());
            tenure.ended().await;
        }
        tenures.close();
        if shutdown.handing_back.run_until_cancelled(tenures.wait()).await.is_none() {
            let _told = timeout(LAST_WORDS, tenures.wait()).await;
        }
    }
}
