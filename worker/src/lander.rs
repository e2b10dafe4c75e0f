//! Lands outcomes, all that have gathered during the last round trip at once.

use std::sync::Arc;

use fanfold_common::limits::MIB;
use fanfold_common::records::Landing;
use fanfold_common::slot::Outcome;
use fanfold_runtime::backoff::until_answered;
use fanfold_store::WorkerStore;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::tenure::Tenure;

/// Keeps a batch of large results from blocking the store, or outlasting its timeout.
const BATCH_BYTES: usize = 8 * MIB;

/// Tells a feed that a delivery's item has landed.
pub struct Receipt {
    pub feed: UnboundedSender<Delivered>,
    pub delivered: Delivered,
}

#[derive(Clone, Copy)]
pub struct Delivered {
    /// Counts the feed's subscriptions. A tag means nothing in another.
    pub subscription: u64,
    pub tag: u64,
}

struct Parcel(Arc<Tenure>, Landing, Option<Receipt>);

#[derive(Clone)]
pub struct Lander(UnboundedSender<Parcel>);

impl Lander {
    /// Also returns the work of landing, to be spawned.
    pub fn new(store: Arc<dyn WorkerStore>) -> (Self, impl Future<Output = ()>) {
        let (sender, parcels) = unbounded_channel();
        (Self(sender), land(store, parcels))
    }

    pub fn send(&self, tenure: Arc<Tenure>, landing: Landing, receipt: Option<Receipt>) {
        let _worker_lives = self.0.send(Parcel(tenure, landing, receipt));
    }
}

async fn land(store: Arc<dyn WorkerStore>, mut parcels: UnboundedReceiver<Parcel>) {
    let mut gathered = Vec::new();
    while parcels.recv_many(&mut gathered, usize::MAX).await > 0 {
        // Items that are ready to finish do so first, and share the round trip.
        tokio::task::yield_now().await;
        gathered.extend(std::iter::from_fn(|| parcels.try_recv().ok()));
        let mut parcels = gathered.drain(..).peekable();
        while let Some(tenure) = parcels.peek().map(|parcel| parcel.0.clone()) {
            let (mut landings, mut receipts, mut bytes) = (Vec::new(), Vec::new(), 0);
            while let Some(Parcel(_, landing, receipt)) =
                parcels.next_if(|parcel| parcel.0.id == tenure.id && bytes < BATCH_BYTES)
            {
                if let Some(Outcome::Succeeded(json)) = landing.fill.as_ref().map(|(_, slot)| &slot.outcome) {
                    bytes += json.get().len();
                }
                landings.push(landing);
                receipts.extend(receipt);
            }
            until_answered(|| store.land(tenure.id, &landings)).await;
            tenure.release(landings.iter().map(|landing| landing.token));
            // Dying here causes a redelivery, whose claim the store will refuse.
            for Receipt { feed, delivered } in receipts {
                let _feed_lives = feed.send(delivered);
            }
        }
    }
}
