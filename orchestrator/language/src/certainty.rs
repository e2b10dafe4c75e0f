//! Which calls to a model can be known in full before anything has run.

use std::sync::Arc;

use super::program::{Action, Group, Program, Step, Wait};
use super::queued::Queued;

impl Program {
    /// The first step whose calls to a model may depend, in their text or their number, on what another item gives.
    pub fn first_uncertain_call(&self) -> Option<Arc<str>> {
        let mut walk = Walk::default();
        walk.group(&self.workflow.group, false);
        walk.found
    }
}

#[derive(Default)]
struct Walk {
    /// For each group around the step in hand, outermost first, which members are known only in a real run.
    unknown: Vec<Vec<bool>>,
    found: Option<Arc<str>>,
}

impl Walk {
    fn reads_unknown(&self, waits: &[Wait]) -> bool {
        waits.iter().any(|wait| self.unknown[self.unknown.len() - 1 - wait.outward][wait.member])
    }

    /// Each of these returns whether the result is known only in a real run.
    fn group(&mut self, group: &Group, is_uncertain: bool) -> bool {
        let depth = self.unknown.len();
        self.unknown.push(vec![false; group.names.len()]);
        for &member in &group.order {
            self.unknown[depth][member] = match group.steps.get(member) {
                Some(step) => self.step(step, is_uncertain),
                None => group.waits_for[member].iter().any(|writer| self.unknown[depth][*writer]),
            };
        }
        let is_unknown = self.reads_unknown(&group.output_waits) || self.unknown[depth].contains(&true);
        self.unknown.pop();
        is_unknown
    }

    fn step(&mut self, step: &Step, is_uncertain: bool) -> bool {
        let is_uncertain = is_uncertain || self.reads_unknown(&step.waits);
        let has_items = match &step.action {
            Action::Queued(queued) => {
                if is_uncertain && matches!(queued, Queued::Model(_)) {
                    self.found.get_or_insert_with(|| step.label.clone());
                }
                true
            }
            Action::Value(_) | Action::Vote(_) => false,
            Action::Group(group) => self.group(group, is_uncertain),
            Action::Workflow { workflow, .. } => self.group(&workflow.group, is_uncertain),
            Action::Route { cases, default, .. } => {
                cases.values().chain(default).filter(|case| self.step(case, is_uncertain)).count() > 0
            }
        };
        is_uncertain || has_items
    }
}
