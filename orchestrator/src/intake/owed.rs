//! The replies that this process is to send, for requests that have left the broker.

use std::sync::{Arc, Weak};

use fanfold_common::records::Reply;
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::watch;

#[derive(Default)]
pub struct Owed {
    in_hand: Mutex<FxHashMap<Reply, Weak<()>>>,
    /// How many of them are for runs that have not been answered, leaving out those whose queues refuse them.
    open: watch::Sender<usize>,
    /// The replies that one queue refuses take turns to try it again.
    turns: Mutex<FxHashMap<String, Weak<tokio::sync::Mutex<()>>>>,
}

/// While it lasts, the reply is in hand.
pub struct Claim {
    _in_hand: Arc<()>,
    open: Option<watch::Sender<usize>>,
}

impl Claim {
    /// Lets another request take its place.
    pub fn make_room(&mut self) {
        self.open.take().into_iter().for_each(|open| open.send_modify(|open| *open -= 1));
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.make_room();
    }
}

/// The value under a key, for as long as somebody holds it.
fn shared<K: std::hash::Hash + Eq, T: Default>(map: &mut FxHashMap<K, Weak<T>>, key: K) -> Arc<T> {
    if map.len() == map.capacity() {
        map.retain(|_, value| value.strong_count() > 0);
    }
    let entry = map.entry(key).or_default();
    entry.upgrade().unwrap_or_else(|| {
        let value = Arc::default();
        *entry = Arc::downgrade(&value);
        value
    })
}

impl Owed {
    pub fn claim(&self, reply: &Reply) -> Claim {
        self.open.send_modify(|open| *open += 1);
        Claim { _in_hand: shared(&mut self.in_hand.lock(), reply.clone()), open: Some(self.open.clone()) }
    }

    pub fn in_hand(&self) -> FxHashSet<Reply> {
        let in_hand = self.in_hand.lock();
        in_hand.iter().filter(|(_, claims)| claims.strong_count() > 0).map(|(reply, _)| reply.clone()).collect()
    }

    pub async fn wait_for(&self, is_ready: impl Fn(usize) -> bool) {
        let _sender_lives = self.open.subscribe().wait_for(|open| is_ready(*open)).await.is_ok();
    }

    pub fn turns_at(&self, queue: &str) -> Arc<tokio::sync::Mutex<()>> {
        shared(&mut self.turns.lock(), queue.into())
    }
}
