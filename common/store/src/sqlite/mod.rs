//! Local mode's store. Any process may read and control the runs in a file, but only one may run them.

mod ledger;
mod session;
mod tables;

use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use fanfold_common::Json;
use fanfold_common::ids::{CandidateId, Digest, Epoch, Path, RunId, RunKey, Token, WorkerId};
use fanfold_common::records::{AttemptReport, FleetSnapshot, Heartbeat, HeartbeatReply, Notice, Reply, Submitted};
use fanfold_common::run::{Bundle, Controls, Page, RowResult, Run, Spec};
use fanfold_common::slot::Slot;
use parking_lot::Mutex;
use rusqlite::{Connection, TransactionBehavior};
use tokio::sync::Notify;

use self::ledger::Ledger;
use self::session::SqliteSession;
use self::tables::Tables;
use crate::notifier::Notifier;
use crate::{
    FleetStore, LeaderSession, Listener, Notifications, ReplyStore, Result, RunReader, RunWriter, Topic, WorkerStore,
};

const BUSY_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct SqliteStore(Arc<Shared>);

struct Shared {
    /// Locked after `ledger` where both are needed.
    database: Mutex<Connection>,
    ledger: Mutex<Ledger>,
    inbox_changed: Notify,
    notifier: Notifier,
    /// The first write that failed. A full disk does not mend itself as a network does.
    broken: tokio::sync::SetOnce<String>,
}

impl SqliteStore {
    pub fn open(file: &std::path::Path) -> Result<Self> {
        let database = Connection::open(file)?;
        database.busy_timeout(BUSY_TIMEOUT)?;
        // A commit survives the death of the process at once, and a power cut from the next checkpoint on.
        database.execute_batch(
            "PRAGMA synchronous = NORMAL; PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 4000",
        )?;
        Self::over(database)
    }

    pub fn in_memory() -> Result<Self> {
        Self::over(Connection::open_in_memory()?)
    }

    fn over(database: Connection) -> Result<Self> {
        database.set_prepared_statement_cache_capacity(32);
        if !database.table_exists(None, "events")? {
            database.execute_batch(concat!("BEGIN IMMEDIATE;", include_str!("schema.sql"), "COMMIT"))?;
        }
        Ok(Self(Arc::new(Shared {
            database: Mutex::new(database),
            ledger: Mutex::default(),
            inbox_changed: Notify::new(),
            notifier: Notifier::default(),
            broken: tokio::sync::SetOnce::new(),
        })))
    }

    /// An independent store in memory, with all that this one holds now.
    #[cfg(feature = "simulation")]
    pub fn copy(&self) -> Result<Self> {
        let mut database = Connection::open_in_memory()?;
        rusqlite::backup::Backup::new(&self.0.database.lock(), &mut database)?.step(-1)?;
        let copy = Self::over(database)?;
        *copy.0.ledger.lock() = self.0.ledger.lock().clone();
        Ok(copy)
    }

    /// Waits until a write has failed, and says why.
    pub async fn broken(&self) -> &str {
        self.0.broken.wait().await
    }

    fn read<T>(&self, read: impl FnOnce(Tables) -> Result<T>) -> Result<T> {
        read(Tables(&self.0.database.lock()))
    }

    fn write<T>(&self, write: impl FnOnce(Tables) -> Result<T>) -> Result<T> {
        let transact = |database: &mut Connection| -> Result<T> {
            let transaction = database.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let answer = write(Tables(&transaction))?;
            transaction.commit()?;
            Ok(answer)
        };
        transact(&mut self.0.database.lock()).inspect_err(|error| drop(self.0.broken.set(error.to_string())))
    }

    /// Changes the ledger, and wakes the leader for any notice that this posts.
    fn note<T>(&self, change: impl FnOnce(&mut Ledger) -> T) -> T {
        let answer = change(&mut self.0.ledger.lock());
        self.0.inbox_changed.notify_waiters();
        answer
    }

    fn run_changed(&self, id: &RunId) {
        self.note(|ledger| ledger.post(Notice::RunChanged(id.clone())));
    }

    fn report_owned(&self, ledger: &mut Ledger, owner: Option<WorkerId>, reports: &[AttemptReport]) -> Result<()> {
        let held: Vec<&AttemptReport> = reports.iter().filter(|report| ledger.owns(owner, report.token)).collect();
        self.write(|tables| tables.fill(held.iter().filter_map(|report| report.fill.as_ref())))?;
        held.into_iter().for_each(|report| ledger.report(report));
        Ok(())
    }
}

#[async_trait]
impl Notifications for SqliteStore {
    async fn listen(&self, topic: Topic) -> Result<Listener> {
        Ok(self.0.notifier.listen(topic))
    }
}

#[async_trait]
impl RunWriter for SqliteStore {
    async fn upload(&self, run: RunKey, first: usize, rows: &[Json]) -> Result<()> {
        self.write(|tables| tables.upload(run, first, rows))
    }

    async fn cache(&self, run: RunKey, results: &[(Digest, Json)]) -> Result<()> {
        self.write(|tables| tables.cache(run, results))
    }

    async fn discard(&self, run: RunKey) -> Result<()> {
        self.write(|tables| tables.discard(run))
    }

    async fn submit(&self, spec: &Spec, controls: &Controls, bundle: &Json, last_rows: &[Json]) -> Result<Submitted> {
        let submitted = self.write(|tables| tables.submit(spec, controls, bundle, last_rows))?;
        self.note(|ledger| ledger.post(Notice::Submitted(spec.id.clone(), spec.key)));
        Ok(submitted)
    }

    async fn update_controls(&self, run: &Run, controls: &Controls) -> Result<bool> {
        self.write(|tables| tables.update_controls(run, controls)).inspect(|_| self.run_changed(&run.spec.id))
    }

    async fn erase(&self, run: &Run) -> Result<bool> {
        let erased = self.write(|tables| tables.erase(run))?;
        self.run_changed(&run.spec.id);
        self.0.notifier.notify(Topic::Run(run.spec.key));
        Ok(erased)
    }
}

#[async_trait]
impl RunReader for SqliteStore {
    async fn run(&self, id: &RunId) -> Result<Option<Run>> {
        self.read(|tables| tables.run(id))
    }

    async fn listings(&self, before: Option<&str>, limit: usize) -> Result<Vec<String>> {
        let listings = BTreeSet::from_iter(self.read(|tables| tables.runs())?.iter().map(|run| run.spec.listing()));
        Ok(listings
            .into_iter()
            .rev()
            .filter(|listing| before.is_none_or(|before| **listing < *before))
            .take(limit)
            .collect())
    }

    async fn bundle(&self, run: RunKey) -> Result<Option<Bundle>> {
        self.read(|tables| tables.bundle(run))
    }

    async fn inputs(&self, run: RunKey, rows: Range<usize>) -> Result<Vec<Json>> {
        self.read(|tables| tables.inputs(run, rows))
    }

    async fn results(&self, run: RunKey, rows: Range<usize>) -> Result<Vec<Option<RowResult>>> {
        self.read(|tables| tables.results(run, rows))
    }

    async fn slots(&self, run: RunKey, page: Page) -> Result<Vec<(Path, Slot)>> {
        self.read(|tables| tables.slots(run, page))
    }

    async fn cached(&self, run: RunKey, keys: &[Digest]) -> Result<Vec<Option<Json>>> {
        self.read(|tables| keys.iter().map(|key| tables.cached(run, *key)).collect())
    }

    async fn scan_cache(&self, run: RunKey, cursor: u64) -> Result<(u64, Vec<(Digest, Json)>)> {
        self.read(|tables| tables.scan_cache(run, cursor))
    }

    async fn events(&self, run: RunKey, first: usize) -> Result<Vec<Vec<u8>>> {
        self.read(|tables| tables.events(run, first))
    }
}

#[async_trait]
impl WorkerStore for SqliteStore {
    async fn heartbeat(&self, beat: &Heartbeat) -> Result<HeartbeatReply> {
        Ok(self.note(|ledger| ledger.heartbeat(beat)))
    }

    async fn leave(&self, worker: WorkerId) -> Result<()> {
        self.note(|ledger| ledger.leave(worker));
        Ok(())
    }

    async fn claim(&self, worker: WorkerId, tokens: &[Token], announce: bool) -> Result<Vec<bool>> {
        Ok(self.note(|ledger| ledger.claim(worker, tokens, announce)))
    }

    async fn report(&self, worker: WorkerId, reports: &[AttemptReport]) -> Result<()> {
        self.note(|ledger| self.report_owned(ledger, Some(worker), reports))
    }
}

#[async_trait]
impl FleetStore for SqliteStore {
    async fn lead(&self, candidate: CandidateId, lease: Duration) -> Result<Option<Box<dyn LeaderSession>>> {
        let mut ledger = self.0.ledger.lock();
        if ledger.leader().is_some_and(|(leader, _)| leader != candidate) {
            return Ok(None);
        }
        let epoch = Epoch::random();
        ledger.set_leader(candidate, epoch, lease);
        Ok(Some(Box::new(SqliteSession::new(self.clone(), candidate, epoch, lease)?)))
    }

    async fn has_leader(&self) -> Result<bool> {
        Ok(self.0.ledger.lock().leader().is_some())
    }

    async fn snapshot(&self) -> Result<FleetSnapshot> {
        let mut ledger = self.0.ledger.lock();
        Ok(FleetSnapshot { workers: ledger.workers(), admissions: ledger.admissions.values().cloned().collect() })
    }

    async fn set_cap(&self, cap: Option<NonZeroU32>) -> Result<()> {
        self.0.ledger.lock().cap = cap;
        self.note(|ledger| ledger.post(Notice::WorkersChanged));
        Ok(())
    }
}

#[async_trait]
impl ReplyStore for SqliteStore {
    async fn note_reply(&self, reply: &Reply, is_owed: bool) -> Result<()> {
        let replies = &mut self.0.ledger.lock().replies;
        let _changed = if is_owed { replies.insert(reply.clone()) } else { replies.remove(reply) };
        Ok(())
    }

    async fn owed_replies(&self) -> Result<Vec<Reply>> {
        Ok(self.0.ledger.lock().replies.iter().cloned().collect())
    }
}
