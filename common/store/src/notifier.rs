//! Wakes whoever waits for a change. A notification is only a hint: it can be lost, so listeners also look now and then.

use std::sync::Arc;
use std::time::Duration;

use fanfold_common::ids::RunKey;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Topic {
    Run(RunKey),
    /// The leader wants some running item stopped.
    Stops,
}

#[derive(Clone, Default)]
pub(super) struct Notifier(Arc<Mutex<FxHashMap<Topic, Vec<Arc<Notify>>>>>);

impl Notifier {
    pub fn listen(&self, topic: Topic) -> Listener {
        let notified = Arc::<Notify>::default();
        self.0.lock().entry(topic).or_default().push(notified.clone());
        Listener { notifier: self.clone(), topic, notified }
    }

    pub fn notify(&self, topic: Topic) {
        self.0.lock().get(&topic).into_iter().flatten().for_each(|listener| listener.notify_one());
    }

    pub fn notify_all(&self) {
        self.0.lock().values().flatten().for_each(|listener| listener.notify_one());
    }
}

pub struct Listener {
    notifier: Notifier,
    topic: Topic,
    notified: Arc<Notify>,
}

impl Listener {
    /// Returns once there has been a notification since the last call, or after `patience`.
    pub async fn wait(&mut self, patience: Duration) {
        let _else_it_is_time_to_look = tokio::time::timeout(patience, self.notified.notified()).await;
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let mut topics = self.notifier.0.lock();
        let listeners = topics.entry(self.topic).or_default();
        listeners.retain(|listener| !Arc::ptr_eq(listener, &self.notified));
        if listeners.is_empty() {
            topics.remove(&self.topic);
        }
    }
}
