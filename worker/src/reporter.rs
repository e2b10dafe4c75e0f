//! Tells the store which items have started and ended, all that have gathered during the last round trip at once.

use std::sync::Arc;

use fanfold_common::ids::Token;
use fanfold_common::limits::MIB;
use fanfold_common::records::AttemptReport;
use fanfold_runtime::backoff::until_answered;
use fanfold_store::WorkerStore;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

use crate::session::WorkerSession;

/// Keeps a batch of large results from blocking the store, or outlasting its timeout.
const BATCH_BYTES: usize = 8 * MIB;

#[expect(clippy::large_enum_variant, reason = "nearly all news is of an end")]
pub enum News {
    /// The sender is answered once the store has it.
    Started(Token, oneshot::Sender<()>),
    Ended(AttemptReport),
}

type Pending = (Arc<WorkerSession>, News);

#[derive(Clone)]
pub struct Reporter(UnboundedSender<Pending>);

impl Reporter {
    /// Also returns the work of reporting, to be spawned.
    pub fn new(store: Arc<dyn WorkerStore>) -> (Self, impl Future<Output = ()>) {
        let (sender, queued) = unbounded_channel();
        (Self(sender), report(store, queued))
    }

    pub fn send(&self, session: Arc<WorkerSession>, news: News) {
        let _worker_lives = self.0.send((session, news));
    }
}

async fn report(store: Arc<dyn WorkerStore>, mut queued: UnboundedReceiver<Pending>) {
    let mut gathered = Vec::new();
    while queued.recv_many(&mut gathered, usize::MAX).await > 0 {
        // Items that are ready to finish do so first, and share the round trip.
        tokio::task::yield_now().await;
        gathered.extend(std::iter::from_fn(|| queued.try_recv().ok()));
        let mut queued = gathered.drain(..).peekable();
        while let Some(session) = queued.peek().map(|(session, _)| session.clone()) {
            let mut started = Vec::new();
            let mut waiting = Vec::new();
            let mut reports = Vec::new();
            let mut bytes = 0;
            while let Some((_, news)) = queued.next_if(|(from, _)| from.id == session.id && bytes < BATCH_BYTES) {
                match news {
                    News::Started(token, recorded) => {
                        started.push(token);
                        waiting.push(recorded);
                    }
                    News::Ended(report) => {
                        bytes += report.fill.as_ref().map_or(0, |(_, slot)| slot.result_bytes());
                        reports.push(report);
                    }
                }
            }
            until_answered(|| store.report(session.id, &started, &reports)).await;
            waiting.into_iter().for_each(|recorded| _ = recorded.send(()));
            session.release(reports.iter().map(|report| report.token));
        }
    }
}
