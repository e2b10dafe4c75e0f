//! A run as users see it, in `status --json` and elsewhere.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;

use crate::found_limit::FoundLimit;
use crate::ids::RunId;
use crate::money::Money;
use crate::run::{Run, State, Upload};
use crate::tally::{ErrorTally, StepTally};
use crate::time::Millis;

#[derive(Debug, Serialize, utoipa::ToSchema)]
pub struct Report {
    pub id: RunId,
    pub workflow: String,
    pub state: State,
    /// Why it is waiting, paused or failed.
    pub reason: Option<String>,
    pub items: ItemCounts,
    /// Only in a batch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rows: Option<RowCounts>,
    /// Rows of a batch in which something took its `fallback`, or else the steps and elements that did.
    pub fell_back: usize,
    /// Items that took an earlier answer in place of a call.
    pub reused: usize,
    /// What each of its providers and services was found to allow.
    pub limits: BTreeMap<String, FoundLimit>,
    /// Rows of a batch, or else items, lately.
    pub per_second: Option<f64>,
    pub seconds_left: Option<u64>,
    pub spent: Spent,
    pub budget_dollars: Option<f64>,
    #[schema(value_type = BTreeMap<String, StepTally>)]
    pub steps: BTreeMap<Arc<str>, StepTally>,
    /// The most frequent first.
    pub errors: Vec<ErrorTally>,
    #[schema(value_type = u64)]
    pub created_ms: Millis,
    #[schema(value_type = Option<u64>)]
    pub ended_ms: Option<Millis>,
    /// When it will be erased. Null while it is unfinished, or if it is kept until it is deleted.
    #[schema(value_type = Option<u64>)]
    pub expires_ms: Option<Millis>,
}

/// Over all resumes. A call whose usage is unknown counts as its worst case.
#[derive(Debug, Default, Serialize, utoipa::ToSchema)]
pub struct Spent {
    pub dollars: f64,
    pub input_tokens: u64,
    pub output_tokens: u64,
}

/// Of the items planned so far.
#[derive(Debug, Default, Serialize, utoipa::ToSchema)]
pub struct ItemCounts {
    pub waiting: usize,
    pub running: usize,
    pub succeeded: usize,
    pub failed: usize,
}

#[derive(Debug, Serialize, utoipa::ToSchema)]
pub struct RowCounts {
    pub total: usize,
    pub succeeded: usize,
    pub partial: usize,
    pub failed: usize,
}

impl Report {
    pub fn of(Run { spec, status, controls }: &Run, now: Millis) -> Self {
        let tally = &status.tally;
        let succeeded = tally.rows_succeeded;
        let partial = tally.rows_partial;
        let failed = tally.rows_failed;
        let mut report = Self {
            id: spec.id.clone(),
            workflow: spec.name.clone(),
            state: status.state,
            reason: status.waiting.as_ref().map(ToString::to_string).or_else(|| status.reason.clone()),
            items: ItemCounts {
                waiting: status.items_waiting,
                running: status.items_running,
                succeeded: tally.items_succeeded,
                failed: tally.items_failed,
            },
            rows: spec.batch.as_ref().map(|_| RowCounts { total: spec.rows, succeeded, partial, failed }),
            fell_back: match spec.format {
                // That format counted only items.
                1 => tally.steps.values().map(|step| step.fell_back).sum(),
                _ => tally.fell_back,
            },
            reused: tally.steps.values().map(|step| step.reused).sum(),
            limits: status.found_limits.clone(),
            per_second: None,
            seconds_left: None,
            spent: Spent {
                dollars: status.spent.cost.dollars(),
                input_tokens: status.spent.input_tokens,
                output_tokens: status.spent.output_tokens,
            },
            budget_dollars: controls.budget.map(Money::dollars),
            steps: tally.steps.clone(),
            errors: tally.errors.clone(),
            created_ms: spec.created_ms,
            ended_ms: status.ended_ms,
            expires_ms: status.expires_ms,
        };
        report.errors.sort_by_key(|errors| std::cmp::Reverse(errors.count));
        let (done, total) = report.progress();
        if let Some(&(since, done_then)) = status
            .milestones
            .first()
            .filter(|(since, then)| status.state == State::Running && now > *since && done > *then)
        {
            let rate = (done - done_then) as f64 * 1000.0 / (now - since) as f64;
            report.per_second = Some(rate);
            report.seconds_left = Some((total.saturating_sub(done) as f64 / rate).ceil() as u64);
        }
        report
    }

    pub fn of_upload(Upload { id, name, started_ms }: Upload) -> Self {
        Self {
            reason: Some(format!("nothing has run; if its command has ended, `fanfold delete {id}` frees its space")),
            id,
            workflow: name,
            state: State::Uploading,
            items: ItemCounts::default(),
            rows: None,
            fell_back: 0,
            reused: 0,
            limits: BTreeMap::new(),
            per_second: None,
            seconds_left: None,
            spent: Spent::default(),
            budget_dollars: None,
            steps: BTreeMap::new(),
            errors: Vec::new(),
            created_ms: started_ms,
            ended_ms: None,
            expires_ms: None,
        }
    }

    /// How many have ended, and of how many: rows in a batch, or else items.
    pub fn progress(&self) -> (usize, usize) {
        let ItemCounts { waiting, running, succeeded, failed } = self.items;
        match &self.rows {
            Some(rows) => (rows.succeeded + rows.partial + rows.failed, rows.total),
            None => (succeeded + failed, succeeded + failed + waiting + running),
        }
    }
}
