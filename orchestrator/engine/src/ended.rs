use std::collections::BTreeSet;

use fanfold_common::failure::StepFailure;
use fanfold_language::data::{self, Value};

/// How a step, or one element of a fan-out, ended.
#[derive(Clone, Debug)]
pub enum Ended {
    Succeeded(Success),
    Skipped,
    Failed(StepFailure),
}

#[derive(Clone, Debug)]
pub struct Success {
    pub value: Value,
    /// The failures inside it that `on_error: continue` let pass, in plan order.
    pub tolerated: Vec<StepFailure>,
    /// In a fan-out, the positions that failed or were skipped. Their nulls are not contributions.
    pub gaps: BTreeSet<usize>,
    /// How many of those failed.
    pub failed: usize,
}

impl Ended {
    pub fn with(value: Value) -> Self {
        Self::tolerating(value, Vec::new())
    }

    pub fn tolerating(value: Value, tolerated: Vec<StepFailure>) -> Self {
        Self::Succeeded(Success { value, tolerated, gaps: BTreeSet::new(), failed: 0 })
    }

    pub fn value(&self) -> Value {
        match self {
            Self::Succeeded(success) => success.value.clone(),
            Self::Skipped | Self::Failed(_) => data::null(),
        }
    }

    pub fn errors(&self) -> &[StepFailure] {
        match self {
            Self::Succeeded(success) => &success.tolerated,
            Self::Skipped => &[],
            Self::Failed(failure) => std::slice::from_ref(failure),
        }
    }
}
