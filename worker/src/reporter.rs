//! Reports outcomes, all that have gathered during the last round trip at once.

use std::sync::Arc;

use fanfold_common::limits::MIB;
use fanfold_common::records::AttemptReport;
use fanfold_common::slot::Outcome;
use fanfold_runtime::backoff::until_answered;
use fanfold_store::WorkerStore;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::session::WorkerSession;

/// Keeps a batch of large results from blocking the store, or outlasting its timeout.
const BATCH_BYTES: usize = 8 * MIB;

/// Tells a feed that a delivery's item has been reported.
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

struct Pending(Arc<WorkerSession>, AttemptReport, Option<Receipt>);

#[derive(Clone)]
pub struct Reporter(UnboundedSender<Pending>);

impl Reporter {
    /// Also returns the work of reporting, to be spawned.
    pub fn new(store: Arc<dyn WorkerStore>) -> (Self, impl Future<Output = ()>) {
        let (sender, queued) = unbounded_channel();
        (Self(sender), report(store, queued))
    }

    pub fn send(&self, session: Arc<WorkerSession>, report: AttemptReport, receipt: Option<Receipt>) {
        let _worker_lives = self.0.send(Pending(session, report, receipt));
    }
}

async fn report(store: Arc<dyn WorkerStore>, mut queued: UnboundedReceiver<Pending>) {
    let mut gathered = Vec::new();
    while queued.recv_many(&mut gathered, usize::MAX).await > 0 {
        // Items that are ready to finish do so first, and share the round trip.
        tokio::task::yield_now().await;
        gathered.extend(std::iter::from_fn(|| queued.try_recv().ok()));
        let mut queued = gathered.drain(..).peekable();
        while let Some(session) = queued.peek().map(|pending| pending.0.clone()) {
            let mut reports = Vec::new();
            let mut receipts = Vec::new();
            let mut bytes = 0;
            while let Some(Pending(_, report, receipt)) =
                queued.next_if(|pending| pending.0.id == session.id && bytes < BATCH_BYTES)
            {
                if let Some(Outcome::Succeeded(json)) = report.fill.as_ref().map(|(_, slot)| &slot.outcome) {
                    bytes += json.get().len();
                }
                reports.push(report);
                receipts.extend(receipt);
            }
            until_answered(|| store.report(session.id, &reports)).await;
            session.release(reports.iter().map(|report| report.token));
            // Dying here causes a redelivery, whose claim the store will refuse.
            for Receipt { feed, delivered } in receipts {
                let _feed_lives = feed.send(delivered);
            }
        }
    }
}
