use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use fanfold_common::ids::{CandidateId, Epoch, RunId, WorkerId};
use fanfold_common::records::{AttemptReport, Commit, Cursor, Notice, Recovered, Workers};
use fanfold_common::time::Millis;

use super::SqliteStore;
use super::ledger::Ledger;
use crate::{LeaderSession, Result, Topic};

pub struct SqliteSession {
    store: SqliteStore,
    candidate: CandidateId,
    epoch: Epoch,
    lease: Duration,
    foreign_version: AtomicI64,
}

impl SqliteSession {
    pub fn new(store: SqliteStore, candidate: CandidateId, epoch: Epoch, lease: Duration) -> Result<Self> {
        let foreign_version = store.read(|tables| tables.foreign_version())?.into();
        Ok(Self { store, candidate, epoch, lease, foreign_version })
    }

    fn fenced<T>(&self, change: impl FnOnce(&mut Ledger) -> Result<T>) -> Result<T> {
        let mut ledger = self.store.0.ledger.lock();
        ledger.fence(self.epoch)?;
        change(&mut ledger)
    }

    fn extend(&self, lease: Duration) -> Result<()> {
        self.fenced(|ledger| {
            ledger.set_leader(self.candidate, self.epoch, lease);
            Ok(())
        })
    }

    /// Another process, such as `fanfold cancel`, cannot reach the inbox. Its writes are noticed here.
    fn notice_foreign_writes(&self) -> Result<()> {
        let version = self.store.read(|tables| tables.foreign_version())?;
        if self.foreign_version.swap(version, Ordering::Relaxed) != version {
            self.store.read(|tables| tables.run_ids(|_| true))?.iter().for_each(|id| self.store.run_changed(id));
        }
        Ok(())
    }
}

#[async_trait]
impl LeaderSession for SqliteSession {
    async fn renew(&self) -> Result<()> {
        self.extend(self.lease)
    }

    async fn resign(&self) -> Result<()> {
        self.extend(Duration::ZERO)
    }

    async fn recover(&self) -> Result<Recovered> {
        self.fenced(|ledger| {
            Ok(Recovered {
                pauses: ledger.pauses.clone(),
                admissions: ledger.admissions.clone().into_iter().collect(),
                runs: self.store.read(|tables| tables.run_ids(|run| !run.is_inactive()))?,
                ..Recovered::default()
            })
        })
    }

    async fn workers(&self) -> Result<Workers> {
        self.notice_foreign_writes()?;
        Ok(self.store.0.ledger.lock().workers())
    }

    async fn notices(&self, cursor: Cursor) -> Result<(Cursor, Vec<Notice>)> {
        loop {
            let changed = self.store.0.inbox_changed.notified();
            let (cursor, notices) = self.store.0.ledger.lock().notices(cursor);
            if !notices.is_empty() {
                return Ok((cursor, notices));
            }
            changed.await;
        }
    }

    async fn revoke(&self, owner: Option<WorkerId>, reports: &[AttemptReport]) -> Result<()> {
        self.store.note(|ledger| {
            ledger.fence(self.epoch)?;
            if owner.is_some_and(|worker| ledger.is_live(worker)) {
                return Ok(());
            }
            self.store.report_owned(ledger, owner, reports)
        })
    }

    async fn commit(&self, commit: &Commit) -> Result<()> {
        self.fenced(|ledger| {
            if !commit.runs.is_empty() {
                self.store.write(|tables| commit.runs.iter().try_for_each(|update| tables.update(update)))?;
            }
            ledger.commit(commit);
            Ok(())
        })?;
        let changed = commit.runs.iter().filter(|run| run.notifies).map(|run| Topic::Run(run.key));
        changed
            .chain((!commit.to_stop.is_empty()).then_some(Topic::Stops))
            .for_each(|topic| self.store.0.notifier.notify(topic));
        Ok(())
    }

    async fn ended_before(&self, before_ms: Millis) -> Result<Vec<RunId>> {
        self.store.read(|tables| tables.run_ids(|run| run.has_expired(before_ms)))
    }
}
