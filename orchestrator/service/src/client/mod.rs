//! Submits runs, controls them and reads their results. It needs only the store.

mod submission;
mod watch;

use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use fanfold_common::Json;
use fanfold_common::ids::{Path, RunId};
use fanfold_common::money::Money;
use fanfold_common::records::{FleetSnapshot, Reply, StoreMemory};
use fanfold_common::run::{Bundle, Controls, DesiredState, Page, Row, RowResult, Run, Spec, State};
use fanfold_common::slot::Slot;
use fanfold_common::waiting::WaitReason;
use fanfold_store as store;
use fanfold_store::{Store, StoreError};

pub use self::submission::{Options, Submission};
pub use self::watch::Watch;

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("there is no run `{0}`; `fanfold runs` lists those that exist")]
    Unknown(RunId),
    #[error(
        "the id `{0}` belongs to a run with another workflow or input; choose another id, and add `--reuse {0}` to keep its results"
    )]
    Conflict(RunId),
    #[error("run `{0}` is gone: it was deleted, or the store has lost it")]
    Lost(RunId),
    #[error("run `{0}` may or may not have been submitted ({1}); submit it again with that id, which repeats nothing")]
    Uncertain(RunId, String),
    #[error("too_large: the input is over {} MiB; split it into rows and use --each", fanfold_common::limits::ROW_BYTES >> 20)]
    TooLarge,
    #[error("the fleet has as many runs under way as its `backlog` allows; try again shortly")]
    Busy,
    #[error(transparent)]
    Store(#[from] StoreError),
}

pub type Result<T> = std::result::Result<T, ClientError>;

/// What may change when a run is resumed.
#[derive(Clone, Debug, Default)]
pub struct Resume {
    pub jobs: Option<NonZeroU32>,
    pub priority: Option<i32>,
    /// The run's total, with what it has spent already.
    pub budget: Option<Money>,
    /// Also run what fell back.
    pub fallbacks: bool,
    pub events: bool,
}

#[derive(Clone)]
pub struct Client {
    store: Arc<dyn Store>,
}

impl Client {
    pub fn new(store: Arc<dyn Store>) -> Self {
        Self { store }
    }

    pub fn store(&self) -> &dyn Store {
        &*self.store
    }

    pub async fn run(&self, id: &RunId) -> Result<Run> {
        self.store.run(id).await?.ok_or_else(|| ClientError::Unknown(id.clone()))
    }

    /// Some runs, newest first, and what to pass as `before` for the next ones.
    pub async fn runs(&self, before: Option<&str>, limit: usize) -> Result<(Vec<Run>, Option<String>)> {
        if limit == 0 {
            return Ok((Vec::new(), before.map(String::from)));
        }
        let mut listings = self.store.listings(before, limit.min(u32::MAX as usize) + 1).await?;
        let next = (listings.len() > limit).then(|| listings[limit - 1].clone());
        listings.truncate(limit);
        let ids = Vec::from_iter(listings.iter().filter_map(|listing| listing.split_once('-')?.1.parse().ok()));
        let runs = futures::future::try_join_all(ids.iter().map(|id| self.store.run(id))).await?;
        Ok((runs.into_iter().flatten().collect(), next))
    }

    /// Adds what no leader can have written: that there is none.
    pub async fn explained(&self, mut run: Run) -> Result<Run> {
        if run.status.state == State::Running && !self.has_leader().await? {
            run.status.waiting = Some(WaitReason::NoLeader);
        }
        Ok(run)
    }

    pub async fn snapshot(&self) -> Result<FleetSnapshot> {
        Ok(self.store.snapshot().await?)
    }

    /// Overrides the configured cap, until it is set to nothing.
    pub async fn set_cap(&self, cap: Option<NonZeroU32>) -> Result<()> {
        Ok(self.store.set_cap(cap).await?)
    }

    pub async fn add_reply(&self, reply: &Reply) -> Result<()> {
        Ok(self.store.add_reply(reply).await?)
    }

    pub async fn remove_reply(&self, reply: &Reply) -> Result<()> {
        Ok(self.store.remove_reply(reply).await?)
    }

    pub async fn owed_replies(&self) -> Result<Vec<Reply>> {
        Ok(self.store.owed_replies().await?)
    }

    pub async fn takes_new_runs(&self) -> Result<bool> {
        Ok(self.store.memory().await?.is_none_or(StoreMemory::takes_new_runs))
    }

    pub async fn has_leader(&self) -> Result<bool> {
        Ok(self.store.has_leader().await?)
    }

    pub async fn bundle(&self, spec: &Spec) -> Result<Bundle> {
        self.store.bundle(spec.key).await?.ok_or_else(|| ClientError::Lost(spec.id.clone()))
    }

    /// The inputs and the slots of one page, as they are stored.
    pub async fn page(&self, spec: &Spec, page: Page) -> Result<(Vec<Json>, Vec<(Path, Slot)>)> {
        Ok(futures::try_join!(self.store.inputs(spec.key, page.rows(spec.rows)), self.store.slots(spec.key, page))?)
    }

    /// Some rows of a batch.
    pub async fn rows(&self, spec: &Spec, rows: Range<usize>) -> Result<Vec<Row>> {
        let inputs = store::through_outages(|| self.store.inputs(spec.key, rows.clone())).await?;
        if inputs.len() != rows.len() {
            return Err(ClientError::Lost(spec.id.clone()));
        }
        Ok(inputs.iter().map(|input| store::decode(input.get().as_bytes())).collect::<store::Result<_>>()?)
    }

    /// Those of some rows of a batch that have a result, each with its number, whether or not the rows before them do.
    pub async fn finished_rows(&self, spec: &Spec, rows: Range<usize>) -> Result<Vec<(usize, Row, RowResult)>> {
        let results = self.store.results(spec.key, rows.clone()).await?;
        if results.iter().all(Option::is_none) {
            return Ok(Vec::new());
        }
        let inputs = self.rows(spec, rows.clone()).await?;
        Ok(rows.zip(inputs).zip(results).filter_map(|((number, row), result)| Some((number, row, result?))).collect())
    }

    /// What a run that is not a batch came to, if it got that far.
    pub async fn result(&self, run: &Run) -> Result<Option<RowResult>> {
        if run.spec.batch.is_some() || run.status.rows_in_order == 0 {
            return Ok(None);
        }
        let result = store::through_outages(|| self.store.results(run.spec.key, 0..1)).await?.pop().flatten();
        result.map(Some).ok_or_else(|| ClientError::Lost(run.spec.id.clone()))
    }

    /// Runs what has not succeeded, and whatever changes as a result.
    pub async fn resume(&self, id: &RunId, resume: &Resume) -> Result<Run> {
        let had_ended = AtomicBool::new(false);
        let resumed = self.update_controls(id, |run, controls| {
            if run.status.state != State::Succeeded || resume.fallbacks {
                had_ended.store(run.status.state.has_ended(), Ordering::Relaxed);
                controls.generation += 1;
                controls.desired = DesiredState::Run;
                controls.jobs = resume.jobs.or(controls.jobs);
                controls.priority = resume.priority.unwrap_or(controls.priority);
                controls.budget = resume.budget.or(controls.budget);
                controls.events |= resume.events;
                for step in &run.status.failing_steps {
                    controls.redo_steps_before.insert(step.clone(), controls.generation);
                }
                if resume.fallbacks {
                    controls.redo_fallbacks_before = controls.generation;
                }
            }
        });
        let run = resumed.await?;
        // A paused run's reply is still owed, but that of one which had ended has gone out.
        if let Some(reply) = run.spec.reply.clone().filter(|_| had_ended.into_inner()) {
            let reply = Reply { generation: Some(run.controls.generation), ..reply };
            store::patiently(|| self.store.add_reply(&reply)).await?;
        }
        Ok(run)
    }

    /// Asks the leader to start nothing more.
    pub async fn pause(&self, id: &RunId) -> Result<Run> {
        self.update_controls(id, |run, controls| {
            if run.status.state == State::Running && controls.desired == DesiredState::Run {
                controls.desired = DesiredState::Pause;
            }
        })
        .await
    }

    /// Asks the leader to start nothing more, and to stop what is running.
    pub async fn cancel(&self, id: &RunId) -> Result<Run> {
        self.update_controls(id, |run, controls| {
            if !run.status.state.has_ended() {
                controls.desired = DesiredState::Cancel;
            }
        })
        .await
    }

    /// Asks the leader to record the run's events from now on.
    pub async fn record_events(&self, id: &RunId) -> Result<Run> {
        self.update_controls(id, |run, controls| controls.events |= !run.is_inactive()).await
    }

    /// Erases the run. The leader then stops whatever of it is still running.
    pub async fn delete(&self, id: &RunId) -> Result<()> {
        while !self.store.erase(&self.run(id).await?).await? {}
        Ok(())
    }

    async fn update_controls(&self, id: &RunId, change: impl Fn(&Run, &mut Controls)) -> Result<Run> {
        loop {
            let run = self.run(id).await?;
            let mut controls = run.controls.clone();
            change(&run, &mut controls);
            if controls == run.controls {
                return Ok(run);
            }
            controls.revision += 1;
            if self.store.update_controls(&run, &controls).await? {
                return Ok(Run::new(run.spec, controls, Some(run.status)));
            }
        }
    }
}
