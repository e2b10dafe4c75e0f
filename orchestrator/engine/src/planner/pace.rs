//! Estimates, from which the longest remaining path is known.

use std::time::Duration;

use fanfold_common::time::{Millis, millis};
use fanfold_language::data::Value;
use fanfold_language::program::{Action, Group, Step};

use crate::renderer::IfQuick;

#[derive(Clone, Copy, Default)]
pub struct Pace {
    /// Of an item here, or of any item inside that has none of its own.
    pub estimate: Millis,
    /// The longest path from the end of this node to the end of its row.
    tail: Millis,
}

impl Pace {
    pub fn remaining(self) -> Millis {
        self.estimate.saturating_add(self.tail)
    }

    pub fn set_estimate(&mut self, estimate: Duration) {
        self.estimate = millis(estimate);
    }

    /// The pace of each member of a group that has this one.
    pub fn of_members(self, group: &Group, scope: &IfQuick) -> Vec<Self> {
        tails(group, scope, self.estimate)
            .0
            .into_iter()
            .map(|tail| Self { tail: self.tail.saturating_add(tail), ..self })
            .collect()
    }
}

/// The longest path after each member, and the longest through the whole group.
fn tails(group: &Group, scope: &IfQuick, inherited: Millis) -> (Vec<Millis>, Millis) {
    let mut tails = vec![0; group.names.len()];
    let mut longest = 0;
    for &member in group.order.iter().rev() {
        let own = group.steps.get(member).map_or(0, |step| length(step, scope, inherited));
        let from_here = own.saturating_add(tails[member]);
        longest = from_here.max(longest);
        for &awaited in &group.waits_for[member] {
            tails[awaited] = from_here.max(tails[awaited]);
        }
    }
    (tails, longest)
}

/// An estimate that reads something still unknown, or is slow, counts as absent until its step starts.
fn length(step: &Step, scope: &IfQuick, inherited: Millis) -> Millis {
    let estimate = step.estimate.as_ref().and_then(|estimate| estimate.get(scope).ok()).map_or(inherited, millis);
    match &step.action {
        Action::Queued(_) => estimate,
        Action::Value(_) | Action::Vote(_) => 0,
        Action::Group(group) => tails(group, scope, estimate).1,
        Action::Workflow { workflow, .. } => tails(&workflow.group, &IfQuick(Value::UNDEFINED), estimate).1,
        Action::Route { cases, default, .. } => {
            cases.values().chain(default).map(|case| length(case, scope, estimate)).max().unwrap_or(0)
        }
    }
}
