//! Wakes whoever waits for a change. A ring is only a hint: it can be lost, so listeners also look now and then.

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
pub(super) struct Bell(Arc<Mutex<FxHashMap<Topic, Vec<Arc<Notify>>>>>);

impl Bell {
    pub fn listen(&self, topic: Topic) -> Listener {
        let rung = Arc::<Notify>::default();
        self.0.lock().entry(topic).or_default().push(rung.clone());
        Listener { bell: self.clone(), topic, rung }
    }

    pub fn ring(&self, topic: Topic) {
        self.0.lock().get(&topic).into_iter().flatten().for_each(|listener| listener.notify_one());
    }

    pub fn ring_all(&self) {
        self.0.lock().values().flatten().for_each(|listener| listener.notify_one());
    }
}

pub struct Listener {
    bell: Bell,
    topic: Topic,
    rung: Arc<Notify>,
}

impl Listener {
    /// Returns once the bell has rung since the last call, or after `patience`.
    pub async fn wait(&mut self, patience: Duration) {
        let _rang = tokio::time::timeout(patience, self.rung.notified()).await;
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let mut topics = self.bell.0.lock();
        let listeners = topics.entry(self.topic).or_default();
        listeners.retain(|listener| !Arc::ptr_eq(listener, &self.rung));
        if listeners.is_empty() {
            topics.remove(&self.topic);
        }
    }
}
