//! Local mode's store. Any process may read and control the runs in a file, but only one may run them.

mod kept;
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
use fanfold_common::records::{
    AttemptReport, FleetSnapshot, Heartbeat, HeartbeatReply, Notice, Reply, StoreMemory, Submitted,
};
use fanfold_common::run::{Bundle, Controls, Page, RowResult, Run, Spec};
use fanfold_common::slot::Slot;
use parking_lot::Mutex;
use rusqlite::{Connection, TransactionBehavior};
use tokio::sync::Notify;

use self::kept::Pointers;
pub use self::kept::{POINTERS_SUFFIX, RunFolder};
use self::ledger::Ledger;
use self::session::SqliteSession;
use self::tables::Tables;
use crate::notifier::Notifier;
use crate::{
    FleetStore, LeaderSession, Listener, Notifications, ReplyStore, Result, RunReader, RunWriter, StoreError, Topic,
    WorkerStore,
};

const BUSY_TIMEOUT: Duration = Duration::from_secs(30);
const SLOTS_PER_READ: usize = 4096;

#[derive(Clone)]
pub struct SqliteStore(Arc<Shared>);

struct Shared {
    pointers: Pointers,
    database: Mutex<Connection>,
    /// Never locked while the database is in use, so that async code can lock it.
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
        Self::over(database, Pointers::Beside(file.into(), RunFolder::new(file.with_file_name(""))))
    }

    pub fn in_memory() -> Result<Self> {
        Self::over(Connection::open_in_memory()?, Pointers::InMemory(Mutex::default()))
    }

    /// Like one in memory, but SQLite moves it to a nameless file once it grows large.
    pub fn temporary() -> Result<Self> {
        Self::over(Connection::open("")?, Pointers::InMemory(Mutex::default()))
    }

    fn over(database: Connection, pointers: Pointers) -> Result<Self> {
        database.set_prepared_statement_cache_capacity(32);
        if !database.table_exists(None, "events")? {
            database.execute_batch(concat!("BEGIN IMMEDIATE;", include_str!("schema.sql"), "COMMIT"))?;
        }
        Ok(Self(Arc::new(Shared {
            pointers,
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
        let pointers = match &self.0.pointers {
            Pointers::InMemory(chunks) => chunks.lock().clone(),
            Pointers::Beside(..) => Vec::new(),
        };
        let copy = Self::over(database, Pointers::InMemory(pointers.into()))?;
        *copy.0.ledger.lock() = self.0.ledger.lock().clone();
        Ok(copy)
    }

    /// Makes it behave as Redis does after a restart.
    #[cfg(feature = "simulation")]
    pub fn note_restart(&self) {
        self.0.ledger.lock().quiet_period = Some(ledger::QuietPeriod::Unnoticed);
    }

    /// Does to a run's cache what a leader's commit would, for a dry run's store in memory.
    pub fn replace_cached(&self, run: RunKey, entries: &[(Digest, Option<Json>)]) -> Result<()> {
        self.write(|tables| tables.replace_cached(run, entries))
    }

    /// Waits until a write has failed, and says why.
    pub async fn broken(&self) -> &str {
        self.0.broken.wait().await
    }

    /// Does work that uses the database. A file can keep it waiting for the disk or for another process, so that
    /// work goes to a blocking thread, where it also runs to its end if the caller gives up.
    async fn offload<T: Send + 'static>(&self, work: impl FnOnce(&Self) -> Result<T> + Send + 'static) -> Result<T> {
        if let Pointers::InMemory(_) = self.0.pointers {
            return work(self);
        }
        let store = self.clone();
        on_blocking_thread(move || work(&store)).await
    }

    async fn read<T: Send + 'static>(&self, read: impl FnOnce(Tables) -> Result<T> + Send + 'static) -> Result<T> {
        self.offload(|store| read(Tables(&store.0.database.lock()))).await
    }

    /// It blocks, so it is called only through [`offload`](Self::offload).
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

    /// Stores reports whose tokens have been [freed](Ledger::free_owned), and then tells the leader.
    async fn store_reports(&self, reports: Vec<AttemptReport>) -> Result<()> {
        if reports.is_empty() {
            return Ok(());
        }
        self.offload(move |store| {
            store.write(|tables| tables.fill(reports.iter().filter_map(|report| report.fill.as_ref())))?;
            let notices = reports.into_iter().map(|it| Notice::Reported(it.token, it.fill.map(|(_, slot)| slot)));
            store.note(|ledger| notices.for_each(|notice| ledger.post(notice)));
            Ok(())
        })
        .await
    }
}

async fn on_blocking_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let done = tokio::task::spawn_blocking(work).await;
    done.map_err(|error| StoreError::Refused(format!("cannot use the run's file: {error}")))?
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
        let rows = rows.to_vec();
        self.offload(move |store| store.write(|tables| tables.upload(run, first, &rows))).await
    }

    async fn cache(&self, run: RunKey, results: &[(Digest, Json)]) -> Result<()> {
        let results = results.to_vec();
        self.offload(move |store| store.write(|tables| tables.cache(run, &results))).await
    }

    async fn discard(&self, run: RunKey) -> Result<()> {
        self.offload(move |store| store.write(|tables| tables.discard(run))).await
    }

    async fn submit(&self, spec: &Spec, controls: &Controls, bundle: &Json, last_rows: &[Json]) -> Result<Submitted> {
        let spec = spec.clone();
        let controls = controls.clone();
        let bundle = bundle.clone();
        let last_rows = last_rows.to_vec();
        self.offload(move |store| {
            let submitted = store.write(|tables| tables.submit(&spec, &controls, &bundle, &last_rows))?;
            store.note(|ledger| ledger.post(Notice::Submitted(spec.id, spec.key)));
            Ok(submitted)
        })
        .await
    }

    async fn update_controls(&self, run: &Run, controls: &Controls) -> Result<bool> {
        let run = run.clone();
        let controls = controls.clone();
        self.offload(move |store| {
            store.write(|tables| tables.update_controls(&run, &controls)).inspect(|_| store.run_changed(&run.spec.id))
        })
        .await
    }

    async fn erase(&self, run: &Run) -> Result<bool> {
        let run = run.clone();
        self.offload(move |store| {
            let erased = store.write(|tables| tables.erase(&run))?;
            store.run_changed(&run.spec.id);
            store.0.notifier.notify(Topic::Run(run.spec.key));
            Ok(erased)
        })
        .await
    }
}

#[async_trait]
impl RunReader for SqliteStore {
    async fn run(&self, id: &RunId) -> Result<Option<Run>> {
        let id = id.clone();
        self.read(move |tables| tables.run(&id)).await
    }

    async fn listings(&self, before: Option<&str>, limit: usize) -> Result<Vec<String>> {
        let listings =
            BTreeSet::from_iter(self.read(|tables| tables.runs()).await?.iter().map(|run| run.spec.listing()));
        Ok(listings
            .into_iter()
            .rev()
            .filter(|listing| before.is_none_or(|before| **listing < *before))
            .take(limit)
            .collect())
    }

    async fn bundle(&self, run: RunKey) -> Result<Option<Bundle>> {
        self.read(move |tables| tables.bundle(run)).await
    }

    async fn some_inputs(&self, run: RunKey, rows: Range<usize>) -> Result<Vec<Json>> {
        self.read(move |tables| tables.some_inputs(run, rows)).await
    }

    async fn some_results(&self, run: RunKey, rows: Range<usize>) -> Result<Vec<Option<RowResult>>> {
        self.read(move |tables| tables.some_results(run, rows)).await
    }

    async fn slot_paths(&self, run: RunKey, page: Page) -> Result<Vec<Path>> {
        self.read(move |tables| tables.slot_paths(run, page)).await
    }

    async fn some_slots(&self, run: RunKey, page: Page, paths: &[Path]) -> Result<Vec<Option<Slot>>> {
        let paths = paths[..paths.len().min(SLOTS_PER_READ)].to_vec();
        self.read(move |tables| tables.some_slots(run, page, &paths)).await
    }

    async fn cached(&self, run: RunKey, keys: &[Digest]) -> Result<Vec<Option<Json>>> {
        let keys = keys.to_vec();
        self.read(move |tables| keys.iter().map(|key| tables.cached(run, *key)).collect()).await
    }

    async fn scan_cache(&self, run: RunKey, cursor: u64) -> Result<(u64, Vec<(Digest, Json)>)> {
        self.read(move |tables| tables.scan_cache(run, cursor)).await
    }

    async fn events(&self, run: RunKey, first: usize) -> Result<Vec<Vec<u8>>> {
        self.read(move |tables| tables.events(run, first)).await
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

    async fn report(&self, worker: WorkerId, started: &[Token], reports: &[AttemptReport]) -> Result<()> {
        if !started.is_empty() {
            self.note(|ledger| started.iter().for_each(|token| ledger.start(worker, *token)));
        }
        let owned = self.0.ledger.lock().free_owned(Some(worker), reports);
        self.store_reports(owned).await
    }
}

#[async_trait]
impl FleetStore for SqliteStore {
    async fn lead(&self, candidate: CandidateId, lease: Duration) -> Result<Option<Box<dyn LeaderSession>>> {
        let foreign_version = self.read(|tables| tables.foreign_version()).await?;
        let mut ledger = self.0.ledger.lock();
        if ledger.leader().is_some_and(|(leader, _)| leader != candidate) {
            return Ok(None);
        }
        let epoch = Epoch::random();
        ledger.set_leader(candidate, epoch, lease);
        self.0.notifier.notify(Topic::Stops);
        Ok(Some(Box::new(SqliteSession::new(self.clone(), candidate, epoch, lease, foreign_version))))
    }

    async fn has_leader(&self) -> Result<bool> {
        Ok(self.0.ledger.lock().leader().is_some())
    }

    async fn snapshot(&self) -> Result<FleetSnapshot> {
        let mut ledger = self.0.ledger.lock();
        Ok(FleetSnapshot { workers: ledger.workers(), admissions: ledger.admissions.clone().into_iter().collect() })
    }

    async fn memory(&self) -> Result<Option<StoreMemory>> {
        Ok(None)
    }

    async fn set_cap(&self, cap: Option<NonZeroU32>) -> Result<()> {
        self.0.ledger.lock().cap = cap;
        self.note(|ledger| ledger.post(Notice::WorkersChanged));
        Ok(())
    }
}

#[async_trait]
impl ReplyStore for SqliteStore {
    async fn add_reply(&self, reply: &Reply) -> Result<()> {
        self.0.ledger.lock().replies.insert(reply.clone());
        Ok(())
    }

    async fn remove_reply(&self, reply: &Reply) -> Result<()> {
        self.0.ledger.lock().replies.remove(reply);
        Ok(())
    }

    async fn owed_replies(&self) -> Result<Vec<Reply>> {
        Ok(self.0.ledger.lock().replies.iter().cloned().collect())
    }
}
