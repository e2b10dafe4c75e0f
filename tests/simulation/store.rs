//! The real local store behind a faulty link. It can be rolled back as Redis can, and any one fence can be taken out.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use fanfold_common::Json;
use fanfold_common::ids::{CandidateId, Digest, Path, RunId, RunKey, Series, Token, WorkerId};
use fanfold_common::records::*;
use fanfold_common::run::{Bundle, Controls, Page, RowResult, Run, Spec};
use fanfold_common::slot::Slot;
use fanfold_common::time::Millis;
use fanfold_store::sqlite::SqliteStore;
use fanfold_store::*;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::link::Link;
use crate::observer::Observer;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fence {
    /// Only the current leader writes.
    Epoch,
    /// Only a token's owner reports.
    Report,
    /// Only a lapsed worker's tokens are revoked.
    Revoke,
    /// A worker that cannot renew its lease stops its items.
    Lease,
    /// Nothing is admitted for one lease after the store has lost writes.
    Quiet,
    OfWorker(fanfold_worker::fence::Fence),
}

pub struct Server {
    /// The store, and a signal that ends every session on it, as a restart ends a session's connections.
    history: Mutex<(SqliteStore, CancellationToken)>,
    pub removed: Option<Fence>,
    pub observer: Arc<Observer>,
    latest_session: Mutex<Option<Arc<dyn LeaderSession>>>,
}

impl Server {
    pub fn new(removed: Option<Fence>, observer: Arc<Observer>) -> Self {
        fanfold_worker::fence::REMOVED.set(if let Some(Fence::OfWorker(fence)) = removed { Some(fence) } else { None });
        let history = Mutex::new((SqliteStore::in_memory().unwrap(), CancellationToken::new()));
        Self { history, removed, observer, latest_session: None.into() }
    }

    pub fn current(&self) -> SqliteStore {
        self.history.lock().0.clone()
    }

    pub fn roll_back_to(&self, copy: SqliteStore) {
        if !self.lacks(Fence::Quiet) {
            copy.note_restart();
        }
        std::mem::replace(&mut *self.history.lock(), (copy, CancellationToken::new())).1.cancel();
    }

    fn lacks(&self, fence: Fence) -> bool {
        self.removed == Some(fence)
    }

    /// What a store without the guard would do: report on whichever admission of the same item is open.
    async fn report_unguarded(&self, reports: &[AttemptReport]) -> Result<()> {
        let Some(session) = self.latest_session.lock().clone() else { return Ok(()) };
        let (admissions, owners) =
            (session.recover().await?.admissions, BTreeMap::from_iter(session.workers().await?.owners));
        for (token, admission) in admissions {
            let stale = reports
                .iter()
                .find(|report| report.fill.as_ref().is_some_and(|(address, _)| *address == admission.slot));
            if let (Some(stale), Some(Some(owner))) = (stale, owners.get(&token)) {
                self.current().report(*owner, &[], &[AttemptReport { token, ..stale.clone() }]).await?;
            }
        }
        Ok(())
    }
}

pub struct SimulatedStore {
    pub server: Arc<Server>,
    pub link: Link,
    pub last_renewal: Mutex<Option<HeartbeatReply>>,
}

/// Sends a request over the link, with copies of the arguments that it borrows.
macro_rules! remote {
    ($self:ident, $server:ident, [$($borrowed:ident),*], $request:expr) => {{
        let $server = $self.server.clone();
        $(let $borrowed = $borrowed.to_owned();)*
        $self.link.call(async move { $request }).await
    }};
}

#[async_trait]
impl Notifications for SimulatedStore {
    async fn listen(&self, topic: Topic) -> Result<Listener> {
        remote!(self, server, [], server.current().listen(topic).await)
    }
}

#[async_trait]
impl RunWriter for SimulatedStore {
    async fn upload(&self, run: RunKey, first: usize, rows: &[Json]) -> Result<()> {
        remote!(self, server, [rows], server.current().upload(run, first, &rows).await)
    }

    async fn cache(&self, run: RunKey, results: &[(Digest, Json)]) -> Result<()> {
        remote!(self, server, [results], server.current().cache(run, &results).await)
    }

    async fn discard(&self, run: RunKey) -> Result<()> {
        remote!(self, server, [], server.current().discard(run).await)
    }

    async fn submit(&self, spec: &Spec, controls: &Controls, bundle: &Json, rows: &[Json]) -> Result<Submitted> {
        remote!(
            self,
            server,
            [spec, controls, bundle, rows],
            server.current().submit(&spec, &controls, &bundle, &rows).await
        )
    }

    async fn update_controls(&self, run: &Run, controls: &Controls) -> Result<bool> {
        remote!(self, server, [run, controls], server.current().update_controls(&run, &controls).await)
    }

    async fn erase(&self, run: &Run) -> Result<bool> {
        remote!(self, server, [run], server.current().erase(&run).await)
    }
}

#[async_trait]
impl RunReader for SimulatedStore {
    async fn run(&self, id: &RunId) -> Result<Option<Run>> {
        remote!(self, server, [id], server.current().run(&id).await)
    }

    async fn listings(&self, before: Option<&str>, limit: usize) -> Result<Vec<String>> {
        self.server.current().listings(before, limit).await
    }

    async fn bundle(&self, run: RunKey) -> Result<Option<Bundle>> {
        remote!(self, server, [], server.current().bundle(run).await)
    }

    async fn some_inputs(&self, run: RunKey, rows: Range<usize>) -> Result<Vec<Json>> {
        remote!(self, server, [], server.current().some_inputs(run, rows).await)
    }

    async fn some_results(&self, run: RunKey, rows: Range<usize>) -> Result<Vec<Option<RowResult>>> {
        remote!(self, server, [], server.current().some_results(run, rows).await)
    }

    async fn slot_paths(&self, run: RunKey, page: Page) -> Result<Vec<Path>> {
        remote!(self, server, [], server.current().slot_paths(run, page).await)
    }

    async fn some_slots(&self, run: RunKey, page: Page, paths: &[Path]) -> Result<Vec<Option<Slot>>> {
        remote!(self, server, [paths], server.current().some_slots(run, page, &paths).await)
    }

    async fn cached(&self, run: RunKey, keys: &[Digest]) -> Result<Vec<Option<Json>>> {
        remote!(self, server, [keys], server.current().cached(run, &keys).await)
    }

    async fn scan_cache(&self, run: RunKey, cursor: u64) -> Result<(u64, Vec<(Digest, Json)>)> {
        remote!(self, server, [], server.current().scan_cache(run, cursor).await)
    }

    async fn events(&self, run: RunKey, first: usize) -> Result<Vec<Vec<u8>>> {
        remote!(self, server, [], server.current().events(run, first).await)
    }
}

#[async_trait]
impl KeptRuns for SimulatedStore {
    async fn with_pointers(&self, since_ms: Millis) -> Result<Vec<RunKey>> {
        remote!(self, server, [], server.current().with_pointers(since_ms).await)
    }

    async fn pointers(&self, run: RunKey, cursor: usize) -> Result<(Vec<u8>, usize)> {
        remote!(self, server, [], server.current().pointers(run, cursor).await)
    }

    async fn slots_at(&self, run: RunKey, paths: &[Path]) -> Result<Vec<Option<Slot>>> {
        remote!(self, server, [paths], server.current().slots_at(run, &paths).await)
    }
}

#[async_trait]
impl WorkerStore for SimulatedStore {
    async fn heartbeat(&self, beat: &Heartbeat) -> Result<HeartbeatReply> {
        let reply = remote!(self, server, [beat], server.current().heartbeat(&beat).await);
        if *self.link.loses_renewals.lock() {
            return Err(StoreError::Unavailable("lost".into()));
        }
        let mut last_renewal = self.last_renewal.lock();
        match (reply, &*last_renewal) {
            (Err(_), Some(last)) if self.server.lacks(Fence::Lease) => Ok(last.clone()),
            (reply, _) => reply.inspect(|reply| *last_renewal = Some(reply.clone())),
        }
    }

    async fn leave(&self, worker: WorkerId) -> Result<()> {
        remote!(self, server, [], server.current().leave(worker).await)
    }

    async fn report(&self, worker: WorkerId, started: &[Token], reports: &[AttemptReport]) -> Result<()> {
        remote!(self, server, [started, reports], {
            server.current().report(worker, &started, &reports).await?;
            if server.lacks(Fence::Report) {
                server.report_unguarded(&reports).await?;
            }
            server.observer.after_report(&server.current(), &reports).await;
            Ok(())
        })
    }
}

#[async_trait]
impl FleetStore for SimulatedStore {
    async fn lead(&self, candidate: CandidateId, lease: Duration) -> Result<Option<Box<dyn LeaderSession>>> {
        let link = self.link.clone();
        remote!(self, server, [], {
            let Some(session) = server.current().lead(candidate, lease).await? else { return Ok(None) };
            let restarted = server.history.lock().1.clone();
            let session = server.latest_session.lock().insert(session.into()).clone();
            Ok(Some(Box::new(SimulatedSession { restarted, server, link, session }) as Box<dyn LeaderSession>))
        })
    }

    async fn has_leader(&self) -> Result<bool> {
        remote!(self, server, [], server.current().has_leader().await)
    }

    async fn snapshot(&self) -> Result<FleetSnapshot> {
        self.server.current().snapshot().await
    }

    async fn memory(&self) -> Result<Option<StoreMemory>> {
        self.server.current().memory().await
    }

    async fn set_cap(&self, cap: Option<NonZeroU32>) -> Result<()> {
        self.server.current().set_cap(cap).await
    }
}

#[async_trait]
impl ReplyStore for SimulatedStore {
    async fn add_reply(&self, reply: &Reply) -> Result<()> {
        self.server.current().add_reply(reply).await
    }

    async fn remove_reply(&self, reply: &Reply) -> Result<()> {
        self.server.current().remove_reply(reply).await
    }

    async fn owed_replies(&self) -> Result<Vec<Reply>> {
        self.server.current().owed_replies().await
    }
}

#[derive(Clone)]
struct SimulatedSession {
    server: Arc<Server>,
    link: Link,
    session: Arc<dyn LeaderSession>,
    restarted: CancellationToken,
}

fn disconnected() -> StoreError {
    StoreError::Unavailable("the store has restarted".into())
}

impl SimulatedSession {
    async fn call<T: Send + 'static, F: Future<Output = Result<T>> + Send>(
        &self,
        request: impl FnOnce(Self) -> F + Send + 'static,
    ) -> Result<T> {
        let mut this = self.clone();
        let exchange = async move {
            if this.restarted.is_cancelled() {
                return Err(disconnected());
            }
            if this.server.lacks(Fence::Epoch) {
                this.session = this.server.latest_session.lock().clone().unwrap();
            }
            request(this).await
        };
        self.link.call(exchange).await
    }
}

#[async_trait]
impl LeaderSession for SimulatedSession {
    fn series(&self) -> Series {
        self.session.series()
    }

    async fn renew(&self) -> Result<()> {
        self.call(async |this| this.session.renew().await).await
    }

    async fn resign(&self) -> Result<()> {
        self.call(async |this| this.session.resign().await).await
    }

    async fn recover(&self) -> Result<Recovered> {
        self.call(async |this| this.session.recover().await).await
    }

    async fn workers(&self) -> Result<Workers> {
        let mut workers = self.call(async |this| this.session.workers().await).await?;
        workers.live.retain(|_| !self.server.lacks(Fence::Revoke) || fastrand::u8(..8) > 0);
        Ok(workers)
    }

    async fn notices(&self, cursor: Cursor) -> Result<(Cursor, Vec<Notice>)> {
        tokio::select! {
            biased;
            () = self.restarted.cancelled() => Err(disconnected()),
            notices = self.session.notices(cursor) => self.link.call(async { notices }).await,
        }
    }

    async fn revoke(&self, owner: Option<WorkerId>, grounds: Grounds, reports: &[AttemptReport]) -> Result<()> {
        let reports = reports.to_vec();
        self.call(async move |Self { server, session, .. }| match owner {
            Some(worker) if server.lacks(Fence::Revoke) => server.current().report(worker, &[], &reports).await,
            _ => session.revoke(owner, grounds, &reports).await,
        })
        .await
    }

    async fn commit(&self, commit: &Commit) -> Result<()> {
        let commit = commit.clone();
        self.call(async move |Self { server, session, .. }| {
            let open = session.recover().await?.admissions;
            session.commit(&commit).await?;
            server.observer.after_commit(&open, &commit);
            Ok(())
        })
        .await
    }

    async fn ended_before(&self, before_ms: Millis) -> Result<Vec<RunId>> {
        self.call(async move |this| this.session.ended_before(before_ms).await).await
    }
}
