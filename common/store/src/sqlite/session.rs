use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use fanfold_common::ids::{CandidateId, Epoch, RunId, Series, WorkerId};
use fanfold_common::records::{AttemptReport, Commit, Cursor, Grounds, Notice, Recovered, RunUpdate, Workers};
use fanfold_common::time::Millis;

use super::SqliteStore;
use super::ledger::Ledger;
use super::tables::Tables;
use crate::reuse::encode_pointers;
use crate::{LeaderSession, Result, Topic};

pub struct SqliteSession {
    store: SqliteStore,
    candidate: CandidateId,
    epoch: Epoch,
    lease: Duration,
    foreign_version: AtomicI64,
}

impl SqliteSession {
    pub fn new(
        store: SqliteStore,
        candidate: CandidateId,
        epoch: Epoch,
        lease: Duration,
        foreign_version: i64,
    ) -> Self {
        Self { store, candidate, epoch, lease, foreign_version: foreign_version.into() }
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
    async fn notice_foreign_writes(&self) -> Result<()> {
        let version = self.store.read(|tables| tables.foreign_version()).await?;
        if self.foreign_version.swap(version, Ordering::Relaxed) != version {
            self.store.read(|tables| tables.run_ids(|_| true)).await?.iter().for_each(|id| self.store.run_changed(id));
        }
        Ok(())
    }
}

fn write_updates(store: &SqliteStore, tables: &Tables, updates: &[RunUpdate]) -> Result<()> {
    for update in updates {
        if tables.has_run(update.key)? {
            tables.update(update)?;
            if !update.pointers.is_empty() {
                store.0.pointers.append(update.key, encode_pointers(&update.pointers))?;
            }
        }
    }
    Ok(())
}

#[async_trait]
impl LeaderSession for SqliteSession {
    fn series(&self) -> Series {
        self.epoch.series()
    }

    async fn renew(&self) -> Result<()> {
        self.extend(self.lease)
    }

    async fn resign(&self) -> Result<()> {
        self.extend(Duration::ZERO)
    }

    async fn recover(&self) -> Result<Recovered> {
        let runs = self.store.read(|tables| tables.run_ids(|run| !run.is_inactive())).await?;
        self.fenced(|ledger| {
            Ok(Recovered {
                queues: ledger.queues.clone(),
                admissions: ledger.admissions.clone().into_iter().collect(),
                runs,
                unreadable: Vec::new(),
                deaths: ledger.deaths.clone(),
                quiet_for: ledger.quiet_for(self.lease),
            })
        })
    }

    async fn workers(&self) -> Result<Workers> {
        self.notice_foreign_writes().await?;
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

    async fn revoke(&self, owner: Option<WorkerId>, grounds: Grounds, reports: &[AttemptReport]) -> Result<()> {
        let owned = self.fenced(|ledger| {
            let is_mistaken = grounds == Grounds::LeaseEnded && owner.is_some_and(|worker| ledger.is_live(worker));
            Ok(if is_mistaken { Vec::new() } else { ledger.free_owned(owner, reports) })
        })?;
        self.store.store_reports(owned).await
    }

    /// The fence cannot move during the write, because a file has one leader for as long as its lock is held.
    async fn commit(&self, commit: &Commit) -> Result<()> {
        self.fenced(|_| Ok(()))?;
        if !commit.runs.is_empty() {
            let updates = commit.runs.clone();
            self.store.offload(move |store| store.write(|tables| write_updates(store, &tables, &updates))).await?;
        }
        self.store.0.ledger.lock().commit(commit);
        let changed = commit.runs.iter().filter(|run| run.notifies).map(|run| Topic::Run(run.key));
        changed
            .chain((!commit.to_stop.is_empty()).then_some(Topic::Stops))
            .for_each(|topic| self.store.0.notifier.notify(topic));
        Ok(())
    }

    async fn ended_before(&self, before_ms: Millis) -> Result<Vec<RunId>> {
        self.store.read(move |tables| tables.run_ids(|run| run.has_expired(before_ms))).await
    }
}
