//! A worker with spare capacity delays its acknowledgements, because no item waits on them and each costs the broker
//! about as much as a whole batch of them.

use std::pin::Pin;
use std::time::Duration;

use fanfold_broker::{Result, Subscription};
use tokio::time::{Instant, Sleep, sleep};

const LONGEST_DELAY: Duration = Duration::from_millis(20);

pub struct Acknowledgements {
    tags: Vec<u64>,
    due: Pin<Box<Sleep>>,
}

impl Default for Acknowledgements {
    fn default() -> Self {
        Self { tags: Vec::new(), due: Box::pin(sleep(Duration::ZERO)) }
    }
}

impl Acknowledgements {
    pub fn add(&mut self, tags: impl IntoIterator<Item = u64>) {
        let was_empty = self.tags.is_empty();
        self.tags.extend(tags);
        if was_empty && !self.tags.is_empty() {
            self.due.as_mut().reset(Instant::now() + LONGEST_DELAY);
        }
    }

    /// Each delivery that is not acknowledged keeps the broker from filling one of the free slots.
    pub fn could_hold_up_items(&self, free_slots: u32) -> bool {
        !self.tags.is_empty() && 2 * self.tags.len() >= free_slots as usize
    }

    pub async fn overdue(&mut self) {
        if self.tags.is_empty() { std::future::pending().await } else { self.due.as_mut().await }
    }

    pub async fn send(&mut self, subscription: &mut dyn Subscription) -> Result<()> {
        subscription.acknowledge(&std::mem::take(&mut self.tags)).await
    }
}
