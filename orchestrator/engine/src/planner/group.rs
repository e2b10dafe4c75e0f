//! A group: its members start as their waits end, and it ends when all of them have.

use std::sync::Arc;

use fanfold_language::program::{Group, Wait};

use super::step::check_upstream;
use super::{NodeId, Parent, Planner, State, Task};
use crate::ended::Ended;
use crate::renderer::{IfQuick, Rendering};
use crate::scope::Scope;
use crate::synthesizer;
use crate::synthesizer::Failures;

pub struct GroupState {
    group: Arc<Group>,
    /// The scope inside the group.
    scope: Scope,
    pub steps: Vec<NodeId>,
    /// For each member, the nodes that wait for it. They may be deep inside other members.
    waiters: Vec<Vec<NodeId>>,
    /// For each shared key, how many of its writers have not ended.
    writing: Vec<usize>,
    failures: Failures,
}

impl Planner {
    pub(super) fn start_group(&mut self, id: NodeId, group: &Arc<Group>, outer: &Scope) {
        if !self.may_add(id, group.steps.len(), 0) {
            return;
        }
        let scope = outer.with_group(group.clone(), id);
        let node = &mut self.nodes[id];
        node.waiting_for = group.steps.len();
        node.state = State::Group(Box::new(GroupState {
            group: group.clone(),
            scope: scope.clone(),
            steps: Vec::new(),
            waiters: vec![Vec::new(); group.names.len()],
            writing: group.keys.iter().map(|key| key.writers.len()).collect(),
            failures: Failures::new(group.tolerance, group.steps.len()),
        }));
        let whole = node.place.clone();
        let paces = self.program.features.has_estimates.then(|| whole.pace.of_members(group, &IfQuick(scope.value())));
        self.wait(id, &group.output_waits, &scope);
        let steps = group.steps.iter().zip(&group.names).enumerate().map(|(member, (step, name))| {
            let mut place = whole.child(member, whole.path.step(name), scope.clone());
            place.pace = paces.as_ref().map_or(whole.pace, |paces| paces[member]);
            self.add_step(Parent::Group(id, member), step, place)
        });
        let steps = steps.collect();
        self.group_state(id).steps = steps;
    }

    pub(super) fn wait(&mut self, waiter: NodeId, waits: &[Wait], scope: &Scope) {
        for wait in waits {
            let holder = scope.holder(wait);
            if holder.ended(wait.member).is_none() {
                self.group_state(holder.node).waiters[wait.member].push(waiter);
                self.nodes[waiter].waiting_for += 1;
            }
        }
    }

    pub(super) fn end_member(&mut self, id: NodeId, member: usize, ended: Ended) {
        let path = self.nodes[id].place.path.clone();
        let state = self.group_state(id);
        if let Ended::Failed(failure) = &ended
            && let Err(failure) = state.failures.add(failure, &path)
        {
            return self.finish(id, Ended::Failed(failure));
        }
        let GroupState { group, scope, waiters, writing, .. } = state;
        scope.end_member(member, ended);
        let mut woken = std::mem::take(&mut waiters[member]);
        if let Some(shared) = group.steps[member].into {
            let key = shared - group.steps.len();
            writing[key] -= 1;
            if writing[key] == 0 {
                match synthesizer::reduce(group, &group.keys[key], scope, &path) {
                    Ok(reduced) => scope.end_member(shared, reduced),
                    Err(failure) => return self.finish(id, Ended::Failed(failure)),
                }
                woken.append(&mut waiters[shared]);
            }
        }
        for waiter in woken.into_iter().chain([id]) {
            let Some(node) = self.nodes.get_mut(waiter) else { continue };
            node.waiting_for -= 1;
            if node.waiting_for == 0 {
                self.tasks.push_back(Task::Wake(waiter));
            }
        }
    }

    pub(super) fn conclude_group(&mut self, id: NodeId) {
        let State::Group(state) = &self.nodes[id].state else { return };
        let GroupState { group, scope, .. } = &**state;
        let conclude = |()| synthesizer::conclude(group, Rendering(&*self.renderer, scope));
        let concluded = check_upstream(&group.output_waits, scope).and_then(conclude);
        if self.puts_off(|| Task::Wake(id)) {
            return;
        }
        match concluded {
            Ok(ended) => self.end(id, ended),
            Err(failure) => {
                let failure = failure.at(&self.nodes[id].place.path.step("output"));
                self.finish(id, Ended::Failed(failure));
            }
        }
    }

    fn group_state(&mut self, id: NodeId) -> &mut GroupState {
        match &mut self.nodes[id].state {
            State::Group(state) => state,
            _ => unreachable!("a group outlasts everything inside it"),
        }
    }
}
