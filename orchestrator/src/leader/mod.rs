//! Connects an [`Engine`](fanfold_engine::Engine) to the store and the queue, for as long as this process leads.
//!
//! There is one way to recover. Start-up, a takeover and any doubt about the store all begin a new session, with a new
//! engine that is rebuilt from the store.

mod leader_loop;
mod lease;
mod loader;
mod mailboxes;
mod publisher;
mod suspects;
mod sweeper;
mod templates;

use std::sync::Arc;
use std::time::Duration;

use fanfold_broker::Queue;
use fanfold_common::action::QueueName;
use fanfold_common::ids::CandidateId;
use fanfold_common::records::Offer;
use fanfold_engine::Cap;
use fanfold_runtime::backoff::Backoff;
use fanfold_runtime::clock::Clock;
use fanfold_runtime::config::Config;
use fanfold_store as store;
use fanfold_store::{Store, StoreError};
use fanfold_telemetry::{Health, MAIN_THREAD, STORE};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use self::publisher::Publisher;
use crate::Metrics;

const STANDBY_POLL: Duration = Duration::from_millis(200);

pub struct Orchestrator {
    pub store: Arc<dyn Store>,
    pub queue: Arc<dyn Queue>,
    pub cap: Cap,
    /// The limits in its own configuration, as offers with no slots. They hold beside the workers'.
    pub limits: Vec<Offer>,
    pub lease: Duration,
    pub retention: Option<Duration>,
    /// In bytes.
    pub memory_limit: usize,
    /// Set where the one worker is known, as in local mode: a run that needs another queue pauses rather than waits.
    pub only_queues: Option<Vec<QueueName>>,
    pub clock: Clock,
    pub metrics: Metrics,
    pub health: Health,
    /// Where the lease is renewed. On a thread other than the leader's, a long turn cannot cost it.
    pub renewer: Handle,
    /// Whether it won the last contest that it knows the outcome of.
    pub leading: watch::Sender<bool>,
}

impl Orchestrator {
    pub fn new(store: Arc<dyn Store>, queue: Arc<dyn Queue>, config: &Config) -> Self {
        Self {
            store,
            queue,
            cap: Cap::of(config.concurrency),
            limits: config.offers().collect(),
            lease: config.lease,
            retention: config.retention(),
            memory_limit: config.memory_limit(),
            only_queues: None,
            clock: Clock::system(),
            metrics: Metrics::default(),
            health: Health::default(),
            renewer: Handle::current(),
            leading: watch::Sender::default(),
        }
    }

    /// Leads or stands by, through any outage, until `shutdown`. Then it hands over at once.
    pub async fn run(self, shutdown: CancellationToken) {
        let candidate = CandidateId::random();
        let mut backoff = Backoff::default();
        let publisher = Publisher::start(self.queue.clone(), self.health.part("RabbitMQ"));
        let store_health = self.health.part(STORE);
        let mut follows_outage = false;
        while !shutdown.is_cancelled() {
            let stood: store::Result<()> = async {
                let Some(session) = shutdown.run_until_cancelled(self.store.lead(candidate, self.lease)).await else {
                    return Ok(());
                };
                let session = session?;
                store_health.set(true);
                self.leading.send_if_modified(|leads| std::mem::replace(leads, session.is_some()) != session.is_some());
                let follows_outage = std::mem::take(&mut follows_outage);
                match session {
                    Some(session) => {
                        leader_loop::lead(&self, session.into(), &publisher, follows_outage, &shutdown).await
                    }
                    None => {
                        tokio::time::sleep(STANDBY_POLL).await;
                        Ok(())
                    }
                }
            }
            .await;
            self.health.working_part(MAIN_THREAD);
            self.metrics.stand_by();
            match stood {
                Ok(()) => backoff.reset(),
                Err(error) => {
                    follows_outage = !matches!(error, StoreError::Deposed);
                    store_health.set(!follows_outage);
                    shutdown.run_until_cancelled(backoff.after(error)).await;
                }
            }
        }
    }
}
