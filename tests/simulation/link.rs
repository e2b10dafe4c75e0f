//! One process's network. Requests can be delayed, lost, answered into the void, or held up by a partition.

use std::sync::Arc;
use std::time::Duration;

use fanfold_store::{Result, StoreError};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

const TIMEOUT: Duration = Duration::from_millis(700);

pub fn up_to(ms: u64) -> Duration {
    Duration::from_millis(fastrand::u64(..=ms))
}

#[derive(Clone, Default)]
pub struct Weather {
    /// The chance that any one request or message meets a fault.
    pub faults: Arc<Mutex<f64>>,
    /// The chance that a message meets one besides.
    pub message_faults: Arc<Mutex<f64>>,
    /// How long each takes to cross, one way.
    pub delay: Arc<Mutex<Duration>>,
}

impl Weather {
    pub fn strikes_message(&self) -> bool {
        self.strikes() || fastrand::f64() < *self.message_faults.lock()
    }

    pub fn strikes(&self) -> bool {
        fastrand::f64() < *self.faults.lock()
    }
}

#[derive(Clone)]
pub struct Link {
    weather: Weather,
    cut_until: Arc<Mutex<Instant>>,
    store_cut_until: Arc<Mutex<Instant>>,
    /// Whether heartbeats arrive, and their answers do not.
    pub loses_renewals: Arc<Mutex<bool>>,
    pub crashed: CancellationToken,
}

impl Link {
    pub fn new(weather: &Weather) -> Self {
        Self {
            weather: weather.clone(),
            cut_until: Arc::new(Mutex::new(Instant::now())),
            store_cut_until: Arc::new(Mutex::new(Instant::now())),
            loses_renewals: Default::default(),
            crashed: CancellationToken::new(),
        }
    }

    pub fn cut_for(&self, duration: Duration) {
        *self.cut_until.lock() = Instant::now() + duration;
    }

    /// The broker stays within reach.
    pub fn cut_store_for(&self, duration: Duration) {
        *self.store_cut_until.lock() = Instant::now() + duration;
    }

    /// A crashed process's leftover tasks stop here for good.
    pub async fn cross(&self) {
        let arrival = Instant::now().max(*self.cut_until.lock()) + *self.weather.delay.lock();
        if arrival > Instant::now() {
            sleep_until(arrival).await;
        }
        if self.crashed.is_cancelled() {
            std::future::pending().await
        }
    }

    /// A request that times out is still on its way, and may be carried out much later.
    pub async fn call<T: Send + 'static>(
        &self,
        request: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (link, lost) = (self.clone(), || StoreError::Unavailable("lost".into()));
        let exchange = tokio::spawn(async move {
            link.cross().await;
            if link.weather.strikes() || *link.store_cut_until.lock() > Instant::now() {
                return Err(lost());
            }
            if link.weather.strikes() {
                sleep(up_to(4000)).await;
            }
            let reply = request.await;
            if fastrand::u8(..4) == 0 {
                sleep(up_to(3)).await;
            }
            link.cross().await;
            if link.weather.strikes() { Err(lost()) } else { reply }
        });
        let answer = timeout(TIMEOUT, exchange).await;
        if self.crashed.is_cancelled() {
            std::future::pending().await
        }
        answer.map_or(Err(lost()), |exchange| exchange.unwrap())
    }
}
