//! Fan-in: from results that arrive in any order to one result in plan order.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Add;

use fanfold_common::failure::{Code, Failure, StepFailure};
use fanfold_common::ids::Path;
use fanfold_common::limits::VALUE_BYTES;
use fanfold_language::data;
use fanfold_language::data::{Missing, Value};
use fanfold_language::program::{Group, SharedKey, Step, Tolerance};
use fanfold_language::reducer::{Reducer, Reduction};
use fanfold_language::template::{Names, Template};

use super::scope::Scope;
use crate::ended::{Ended, Success};
use crate::renderer::Rendering;

/// Counts failures against what a fan-out or a group tolerates.
pub struct Failures {
    tolerance: Tolerance,
    total: usize,
    count: usize,
}

impl Failures {
    pub fn new(tolerance: Tolerance, total: usize) -> Self {
        Self { tolerance, total, count: 0 }
    }

    /// The error is the failure of the whole, which is at `path`.
    pub fn add(&mut self, failure: &StepFailure, path: &Path) -> Result<(), StepFailure> {
        self.count += 1;
        match self.tolerance {
            Tolerance::None => Err(failure.clone()),
            Tolerance::UpTo(limit) if limit.allows(self.count, self.total) => Ok(()),
            Tolerance::UpTo(_) => {
                let message = format!(
                    "{} of {} failed, which is over `max_failures`; the last was {failure}",
                    self.count, self.total
                );
                Err(Failure::new(Code::TooManyFailures, message).at(path))
            }
        }
    }
}

/// The ordered slots of one fan-out.
pub struct Elements {
    values: Vec<Option<Value>>,
    unfilled: usize,
    /// Of the values so far, as JSON.
    pub bytes: usize,
    errors: BTreeMap<usize, Vec<StepFailure>>,
    gaps: BTreeSet<usize>,
    failures: Failures,
    /// What the list that it fans out over lacks, and so its result lacks too.
    pub missing: Missing,
}

impl Elements {
    pub fn new(count: usize, tolerance: Tolerance) -> Self {
        Self {
            values: vec![None; count],
            unfilled: count,
            bytes: 0,
            errors: Default::default(),
            gaps: Default::default(),
            failures: Failures::new(tolerance, count),
            missing: Missing::default(),
        }
    }

    /// Returns the end of the whole fan-out, which is at `path`, once that is known. A repeat changes nothing.
    pub fn fill(&mut self, index: usize, ended: Ended, path: &Path) -> Option<Ended> {
        let slot = self.values.get_mut(index).filter(|slot| slot.is_none())?;
        self.bytes += data::bytes(slot.insert(ended.value()));
        self.unfilled -= 1;
        if !ended.errors().is_empty() {
            self.errors.insert(index, ended.errors().to_vec());
        }
        if !matches!(ended, Ended::Succeeded(_)) {
            self.gaps.insert(index);
        }
        if let Ended::Failed(failure) = &ended
            && let Err(failure) = self.failures.add(failure, path)
        {
            self.values.clear();
            return Some(Ended::Failed(failure));
        }
        if self.bytes > VALUE_BYTES {
            self.values.clear();
            return Some(Ended::Failed(data::too_large("a value", VALUE_BYTES).at(path)));
        }
        (self.unfilled == 0).then(|| self.merge(path).unwrap_or_else(Ended::Failed))
    }

    fn merge(&mut self, path: &Path) -> Result<Ended, StepFailure> {
        let tolerated = Vec::from_iter(std::mem::take(&mut self.errors).into_values().flatten());
        if self.failures.count == self.values.len() {
            let message = format!("every element failed; the first was {}", tolerated[0]);
            return Err(Failure::new(Code::TooManyFailures, message).at(path));
        }
        let value = data::with_missing(data::list(self.values.drain(..).flatten().collect()), self.missing);
        let value = data::within(value, VALUE_BYTES).map_err(|failure| failure.at(path))?;
        Ok(Ended::Succeeded(Success {
            value,
            tolerated,
            gaps: std::mem::take(&mut self.gaps),
            failed: self.failures.count,
        }))
    }
}

/// Combines what a shared key's writers gave, in declared and plan order. `scope` is that of the group at `path`.
pub fn reduce(group: &Group, key: &SharedKey, scope: &Scope, path: &Path) -> Result<Ended, StepFailure> {
    let Some(reducer) = key.reducer else {
        return Ok(match scope.member(key.writers[0]) {
            Ended::Succeeded(success) => Ended::with(success.value.clone()),
            Ended::Skipped => Ended::Skipped,
            Ended::Failed(_) => Ended::with(data::null()),
        });
    };
    let mut reduction = Reduction::new(reducer);
    for &writer in &key.writers {
        let Ended::Succeeded(Success { value, gaps, .. }) = scope.member(writer) else { continue };
        let elements = group.steps[writer].fan_out.as_ref().and(data::as_list(value));
        let contributions = elements.unwrap_or(std::slice::from_ref(value)).iter().enumerate();
        for (index, contribution) in contributions.filter(|(index, _)| elements.is_none() || !gaps.contains(index)) {
            reduction.add(contribution).map_err(|expected| {
                let message =
                    format!("the `{reducer}` reducer needs {expected}, but this gave {}", data::kind(contribution));
                let step = path.step(&group.names[writer]);
                Failure::new(Code::InvalidContribution, message)
                    .at(&elements.map_or(step.clone(), |_| step.element(index)))
            })?;
        }
    }
    let missing = key.writers.iter().map(|&writer| missing_from(&group.steps[writer], scope.member(writer), reducer));
    let reduced = data::with_missing(reduction.finish(), missing.fold(Missing::default(), Missing::add));
    data::within(reduced, VALUE_BYTES).map(Ended::with).map_err(|failure| failure.at(path))
}

/// The elements that a writer's failures have left out of a gathered list.
fn missing_from(writer: &Step, ended: &Ended, reducer: Reducer) -> Missing {
    let gives_many = matches!(reducer, Reducer::Concat | Reducer::Merge);
    let contributions = |count: usize| Missing { count, is_uncounted: gives_many && count > 0 };
    match (ended, &writer.fan_out) {
        (Ended::Skipped, _) => Missing::default(),
        (Ended::Failed(_), None) => contributions(1),
        (Ended::Failed(_), Some(fan_out)) => {
            fan_out.written_count().map_or(Missing { count: 1, is_uncounted: true }, contributions)
        }
        (Ended::Succeeded(success), None) if gives_many => data::missing(&success.value),
        (Ended::Succeeded(_), None) => Missing::default(),
        (Ended::Succeeded(success), Some(_)) => contributions(success.failed) + data::missing(&success.value),
    }
}

/// The result of a group whose members have all ended.
pub fn conclude(group: &Group, names @ Rendering(_, scope): Rendering) -> Result<Ended, Failure> {
    let value = match &group.output {
        Some(output) => {
            let reads_a_gap = |template: &Template| template.reads.iter().any(|read| scope.is_gap(read.name()));
            output.render_with(&|template| match names.render(template) {
                Err(failure)
                    if failure.code == Code::Template
                        && group.tolerance != Tolerance::None
                        && reads_a_gap(template) =>
                {
                    Ok(data::null())
                }
                rendered => rendered,
            })?
        }
        None => {
            let shown = group.shown().filter(|member| !matches!(scope.member(*member), Ended::Skipped));
            let fields = shown.map(|member| (group.names[member].clone(), scope.member(member).value()));
            data::within(data::object(fields.collect()), VALUE_BYTES)?
        }
    };
    let tolerated = (0..group.steps.len()).flat_map(|member| scope.member(member).errors()).cloned();
    Ok(Ended::tolerating(value, tolerated.collect()))
}

#[cfg(test)]
mod tests {
    use fanfold_language::program::FailureLimit;
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    fn failed(index: usize) -> Ended {
        Ended::Failed(Failure::new(Code::Timeout, "").at(&Path::from("a").element(index)))
    }

    /// Whether each element fails, and an order of arrival in which each comes at least once.
    fn arrivals() -> impl Strategy<Value = (Vec<bool>, Vec<usize>)> {
        prop::collection::vec((prop::bool::weighted(0.2), 1..4_usize), 1..40).prop_flat_map(|elements| {
            let order = elements.iter().enumerate().flat_map(|(index, (_, copies))| vec![index; *copies]);
            (Just(Vec::from_iter(elements.iter().map(|(fails, _)| *fails))), Just(Vec::from_iter(order)).prop_shuffle())
        })
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn any_order_and_any_repeats_release_plan_order_once_after_the_last_slot((fails, order) in arrivals()) {
            let mut slots = Elements::new(fails.len(), Tolerance::UpTo(FailureLimit::Percent(100.0)));
            let mut reported = BTreeSet::new();
            let mut releases = Vec::new();
            for index in order {
                let ended = match reported.insert(index) {
                    true if fails[index] => failed(index),
                    true => Ended::with(index.into()),
                    false => Ended::with("a repeat".into()),
                };
                releases.extend(slots.fill(index, ended, &"a".into()).map(|whole| (reported.len(), whole)));
            }
            let [(landed_by_then, whole)] = &releases[..] else { panic!("released {} times", releases.len()) };
            prop_assert_eq!(*landed_by_then, fails.len());
            if fails.iter().all(|fails| *fails) {
                prop_assert_eq!(whole.errors()[0].code, Code::TooManyFailures);
            } else {
                let values = Vec::from_iter(fails.iter().enumerate().map(|(index, fails)| (!fails).then_some(index)));
                let errors = (0..fails.len()).filter(|index| fails[*index]).flat_map(|index| failed(index).errors().to_vec());
                prop_assert_eq!(data::to_serde(&whole.value()), serde_json::json!(values));
                prop_assert_eq!(whole.errors(), Vec::from_iter(errors));
            }
        }
    }
}
