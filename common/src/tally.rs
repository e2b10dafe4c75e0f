//! Counts of what has ended in a run.

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::failure::{Code, StepFailure};

/// A tally is written many times a second, so it details only so much.
const MOST_STEPS: usize = 64;
const MOST_ERRORS: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub items_succeeded: usize,
    pub items_failed: usize,
    pub rows_succeeded: usize,
    /// Rows with a result, in which some failure was tolerated.
    pub rows_partial: usize,
    pub rows_failed: usize,
    /// In a batch, the rows in which something took its `fallback`. Otherwise, the steps and elements that did.
    #[serde(default)]
    pub fell_back: usize,
    /// By the step's path, without indices.
    pub steps: BTreeMap<Arc<str>, StepTally>,
    pub errors: Vec<ErrorTally>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct StepTally {
    pub succeeded: usize,
    /// Those of them that took another run's result.
    pub reused: usize,
    pub fell_back: usize,
    pub failed: usize,
    /// Of each item's last attempt.
    pub total_ms: u64,
    pub longest_ms: u64,
}

/// The failures of one step with one code.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct ErrorTally {
    pub step: String,
    pub code: Code,
    pub count: usize,
    pub example: StepFailure,
}

impl Tally {
    pub fn rows(&self) -> usize {
        self.rows_succeeded + self.rows_partial + self.rows_failed
    }

    pub fn add_items(&mut self, step: &Arc<str>, items: StepTally) {
        self.items_succeeded += items.succeeded + items.fell_back;
        self.items_failed += items.failed;
        self.add_to_step(step, items);
    }

    pub fn add_error(&mut self, failure: &StepFailure) {
        self.add_errors(&ErrorTally {
            step: failure.path.without_indices(),
            code: failure.code,
            count: 1,
            example: failure.clone(),
        });
    }

    fn add_to_step(&mut self, step: &Arc<str>, items: StepTally) {
        let has_room = self.steps.len() < MOST_STEPS;
        match self.steps.get_mut(step) {
            Some(known) => {
                known.succeeded += items.succeeded;
                known.reused += items.reused;
                known.fell_back += items.fell_back;
                known.failed += items.failed;
                known.total_ms += items.total_ms;
                known.longest_ms = known.longest_ms.max(items.longest_ms);
            }
            None if has_room => drop(self.steps.insert(step.clone(), items)),
            None => {}
        }
    }

    fn add_errors(&mut self, errors: &ErrorTally) {
        match self.errors.iter().position(|known| known.code == errors.code && known.step == errors.step) {
            Some(at) => self.errors[at].count += errors.count,
            None if self.errors.len() < MOST_ERRORS => self.errors.push(errors.clone()),
            None => {}
        }
    }
}

impl AddAssign<&Self> for Tally {
    fn add_assign(&mut self, other: &Self) {
        self.items_succeeded += other.items_succeeded;
        self.items_failed += other.items_failed;
        self.rows_succeeded += other.rows_succeeded;
        self.rows_partial += other.rows_partial;
        self.rows_failed += other.rows_failed;
        self.fell_back += other.fell_back;
        other.steps.iter().for_each(|(step, items)| self.add_to_step(step, *items));
        other.errors.iter().for_each(|errors| self.add_errors(errors));
    }
}
