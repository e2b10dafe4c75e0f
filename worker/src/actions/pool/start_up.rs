//! A handler whose process cannot start is no item's fault, so its worker withdraws it for a while.

use std::sync::Arc;
use std::time::Duration;

use fanfold_common::records::Offer;
use parking_lot::Mutex;
use tokio::time::Instant;

const FIRST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(30);

/// Empty while the handler works.
#[derive(Default)]
pub struct StartUp(Mutex<Option<Withdrawal>>);

struct Withdrawal {
    cause: Arc<str>,
    wait: Duration,
    until: Instant,
}

impl StartUp {
    pub fn is_withdrawn(&self) -> bool {
        self.0.lock().as_ref().is_some_and(|withdrawal| Instant::now() < withdrawal.until)
    }

    pub fn failed(&self, cause: String) {
        // The processes that were started together fail together.
        if self.is_withdrawn() {
            return;
        }
        let mut withdrawal = self.0.lock();
        let wait = withdrawal.as_ref().map_or(FIRST_WAIT, |last| (2 * last.wait).min(LONGEST_WAIT));
        tracing::error!("withdrawing a handler for {wait:?}: {cause}");
        *withdrawal = Some(Withdrawal { cause: cause.into(), wait, until: Instant::now() + wait });
    }

    pub fn succeeded(&self) {
        *self.0.lock() = None;
    }

    /// After the wait, one item at a time tries it again.
    pub fn adjust(&self, offer: Offer) -> Offer {
        let Some(Withdrawal { cause, until, .. }) = &*self.0.lock() else { return offer };
        Offer { slots: (Instant::now() >= *until).into(), withdrawn: Some(cause.clone()), ..offer }
    }
}
