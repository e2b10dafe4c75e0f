//! Wakes whoever waits for a change. A ring is only a hint: it can be lost, so listeners also look now and then.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::ids::RunKey;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Topic {
    Run(RunKey),
    /// The leader wants some running item stopped.
    Stops,
}

#[derive(Clone, Default)]
pub(super) struct Bell(Arc<Mutex<FxHashMap<Topic, watch::Sender<()>>>>);

impl Bell {
    pub fn listen(&self, topic: Topic) -> Listener {
        let rings = self.0.lock().entry(topic).or_default().subscribe();
        Listener { bell: self.clone(), topic, rings }
    }

    pub fn ring(&self, topic: Topic) {
        if let Some(listeners) = self.0.lock().get(&topic) {
            listeners.send_replace(());
        }
    }

    pub fn ring_all(&self) {
        self.0.lock().values().for_each(|listeners| listeners.send_replace(()));
    }
}

pub struct Listener {
    bell: Bell,
    topic: Topic,
    rings: watch::Receiver<()>,
}

impl Listener {
    /// Returns once the bell has rung since the last call, or after `patience`.
    pub async fn wait(&mut self, patience: Duration) {
        let _rang = tokio::time::timeout(patience, self.rings.changed()).await;
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let mut topics = self.bell.0.lock();
        if topics.get(&self.topic).is_some_and(|listeners| listeners.receiver_count() == 1) {
            topics.remove(&self.topic);
        }
    }
}
