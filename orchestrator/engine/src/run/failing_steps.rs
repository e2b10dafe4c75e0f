//! A step of a batch whose items only ever fail points to the workflow or the account, whatever its errors say. A
//! `fallback` or `on_error: continue` would hide that, so the batch pauses instead.

use std::sync::Arc;

use fanfold_common::action::QueueName;
use fanfold_common::failure::StepFailure;
use fanfold_common::tally::Tally;
use rustc_hash::FxHashMap;

const FAILURES_WITHOUT_SUCCESS: usize = 50;

/// The cases of a `route` share a label, and a step may choose its queue for each item. Each is judged apart.
#[derive(PartialEq, Eq, Hash)]
pub struct StepKey {
    pub label: Arc<str>,
    pub number: usize,
    pub queue: QueueName,
}

#[derive(Default)]
pub struct FailingSteps {
    /// What an earlier leader counted, in the pages that are not read again.
    inherited: Tally,
    /// Absent for a step that has had a success.
    steps: FxHashMap<StepKey, Option<FailingStep>>,
}

struct FailingStep {
    failures: usize,
    /// Those that had not failed before a `resume`. Only they stop a batch early, so each `resume` gets further.
    new_failures: usize,
    first_fallback_row: Option<usize>,
    example: StepFailure,
}

pub struct Failed {
    pub failure: StepFailure,
    pub row: usize,
    pub is_new: bool,
    pub falls_back: bool,
}

impl FailingSteps {
    pub fn new(inherited: Tally) -> Self {
        Self { inherited, ..Self::default() }
    }

    pub fn note_success(&mut self, step: StepKey) {
        self.steps.insert(step, None);
    }

    pub fn note_failure(&mut self, step: StepKey, Failed { failure, row, is_new, falls_back }: Failed) {
        let earlier = self.inherited.steps.get(&step.label).copied().unwrap_or_default();
        let first = || {
            let failures = earlier.failed + earlier.fell_back;
            let failing = FailingStep { failures, new_failures: 0, first_fallback_row: None, example: failure };
            let successes = earlier.succeeded - if falls_back { earlier.reused } else { 0 };
            (successes == 0).then_some(failing)
        };
        let Some(failing) = self.steps.entry(step).or_insert_with(first) else { return };
        failing.failures += 1;
        failing.new_failures += usize::from(is_new);
        if falls_back {
            failing.first_fallback_row = Some(failing.first_fallback_row.map_or(row, |first| first.min(row)));
        }
    }

    fn all(&self) -> impl Iterator<Item = (&Arc<str>, &FailingStep)> {
        self.steps.iter().filter_map(|(step, failing)| Some((&step.label, failing.as_ref()?)))
    }

    /// Whether nothing more should start, unless an item that is running succeeds.
    pub fn forbid_more(&self) -> bool {
        self.all().any(|(_, failing)| failing.new_failures >= FAILURES_WITHOUT_SUCCESS)
    }

    /// The steps whose items `resume` should run again, even those that fell back.
    pub fn failing_steps(&self) -> Vec<Arc<str>> {
        let failing = self.all().filter(|(_, failing)| failing.failures >= FAILURES_WITHOUT_SUCCESS);
        failing.map(|(path, _)| path.clone()).collect()
    }

    pub fn reason_to_pause(&self) -> Option<String> {
        let (path, FailingStep { failures, example, .. }) = self.all().max_by_key(|(_, failing)| failing.failures)?;
        (*failures >= FAILURES_WITHOUT_SUCCESS).then(|| {
            format!(
                "{failures} items of `{path}` have failed and none has succeeded, such as {example}; mend the cause \
                 and resume, or take the rows as they are with `fanfold result --partial`"
            )
        })
    }

    /// The first row whose fallback may yet be run again. A row that has been printed cannot be taken back.
    pub fn first_unsure_row(&self) -> Option<usize> {
        self.all().filter_map(|(_, failing)| failing.first_fallback_row).min()
    }
}
