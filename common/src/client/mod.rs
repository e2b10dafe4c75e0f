//! Submits runs, steers them and reads their results. It needs only the store.

mod submission;
mod watch;

use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::Arc;

pub use self::submission::{Options, Submission};
pub use self::watch::Watch;
use crate::Json;
use crate::ids::{Path, RunId};
use crate::money::Money;
use crate::run::{Bundle, Controls, Page, Row, RowResult, Run, Spec, State, Wish};
use crate::slot::Slot;
use crate::store::{self, Store, StoreError};

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("there is no run `{0}`; `fanfold runs` lists those that exist")]
    Unknown(RunId),
    #[error("the id `{0}` belongs to a run with another workflow or input; choose another id, or `fanfold delete {0}`")]
    Conflict(RunId),
    #[error("run `{0}` is gone: it was deleted, or the store has lost it")]
    Lost(RunId),
    #[error("too_large: the input is over {} MiB; split it into rows and use --each", crate::limits::ROW_BYTES >> 20)]
    TooLarge,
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

    pub async fn run(&self, id: &RunId) -> Result<Run> {
        self.store.run(id).await?.ok_or_else(|| ClientError::Unknown(id.clone()))
    }

    pub async fn runs(&self) -> Result<Vec<Run>> {
        let ids = self.store.run_ids().await?;
        let runs = futures::future::try_join_all(ids.iter().map(|id| self.store.run(id))).await?;
        Ok(runs.into_iter().flatten().collect())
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
        let inputs = watch::ride_out(|| self.store.inputs(spec.key, rows.clone())).await?;
        if inputs.len() != rows.len() {
            return Err(ClientError::Lost(spec.id.clone()));
        }
        Ok(inputs.iter().map(|input| store::decode(input.get().as_bytes())).collect::<store::Result<_>>()?)
    }

    /// Those of some rows of a batch that have a result, whether or not the rows before them do.
    pub async fn finished_rows(&self, spec: &Spec, rows: Range<usize>) -> Result<Vec<(Row, RowResult)>> {
        let results = self.store.results(spec.key, rows.clone()).await?;
        if results.iter().all(Option::is_none) {
            return Ok(Vec::new());
        }
        Ok(self
            .rows(spec, rows)
            .await?
            .into_iter()
            .zip(results)
            .filter_map(|(row, result)| Some((row, result?)))
            .collect())
    }

    /// Waits until the run is at rest, and returns it with its first row's result, if it got that far.
    pub async fn finish(&self, run: Run) -> Result<(Run, Option<RowResult>)> {
        let mut watch = self.watch(run).await?;
        while !watch.run().is_at_rest() {
            watch.changed().await?;
        }
        let result = watch.results().await?.into_iter().next();
        Ok((watch.run().clone(), result))
    }

    /// Runs what has not succeeded, and whatever changes as a result.
    pub async fn resume(&self, id: &RunId, resume: &Resume) -> Result<Run> {
        self.steer(id, |run, controls| {
            if run.status.state != State::Succeeded || resume.fallbacks {
                controls.generation += 1;
                controls.wish = Wish::Run;
                controls.jobs = resume.jobs.or(controls.jobs);
                controls.priority = resume.priority.unwrap_or(controls.priority);
                controls.budget = resume.budget.or(controls.budget);
                controls.events |= resume.events;
                if resume.fallbacks {
                    controls.redo_fallbacks_before = controls.generation;
                }
            }
        })
        .await
    }

    /// Asks the leader to start nothing more.
    pub async fn pause(&self, id: &RunId) -> Result<Run> {
        self.steer(id, |run, controls| {
            if run.status.state == State::Running && controls.wish == Wish::Run {
                controls.wish = Wish::Pause;
            }
        })
        .await
    }

    /// Asks the leader to start nothing more, and to stop what is running.
    pub async fn cancel(&self, id: &RunId) -> Result<Run> {
        self.steer(id, |run, controls| {
            if !run.status.state.has_ended() {
                controls.wish = Wish::Cancel;
            }
        })
        .await
    }

    /// Asks the leader to record the run's events from now on.
    pub async fn record_events(&self, id: &RunId) -> Result<Run> {
        self.steer(id, |run, controls| controls.events |= !run.is_at_rest()).await
    }

    /// Erases the run. The leader then stops whatever of it is still running.
    pub async fn delete(&self, id: &RunId) -> Result<()> {
        while !self.store.erase(&self.run(id).await?).await? {}
        Ok(())
    }

    async fn steer(&self, id: &RunId, change: impl Fn(&Run, &mut Controls)) -> Result<Run> {
        loop {
            let run = self.run(id).await?;
            let mut controls = run.controls.clone();
            change(&run, &mut controls);
            if controls == run.controls {
                return Ok(run);
            }
            controls.revision += 1;
            if self.store.steer(&run, &controls).await? {
                return Ok(Run::new(run.spec, controls, Some(run.status)));
            }
        }
    }
}
