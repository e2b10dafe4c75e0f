//! A step: its waits, its `when`, and its action.

use std::sync::Arc;

use fanfold_common::event::EventKind;
use fanfold_common::failure::{Code, Failure};
use fanfold_language::data::Value;
use fanfold_language::program::{Action, Step, Wait};
use fanfold_language::suggest;

use super::{Effect, NodeId, Parent, Place, Planner, State, Task};
use crate::ended::Ended;
use crate::events::Source;
use crate::renderer::Rendering;
use crate::scope::Scope;

impl Planner {
    pub(super) fn add_step(&mut self, parent: Parent, step: &Arc<Step>, place: Place) -> NodeId {
        let scope = place.scope.clone();
        let id = self.add(parent, Some(step.clone()), place);
        self.wait(id, &step.waits, &scope);
        if self.nodes[id].waiting_for == 0 {
            self.tasks.push_back(Task::Wake(id));
        }
        id
    }

    pub(super) fn start_step(&mut self, id: NodeId) {
        let node = &self.nodes[id];
        let step = node.step.clone().expect("only a row's root has no step");
        let wanted = check_upstream(&step.waits, &node.place.scope)
            .and_then(|()| step.when.as_ref().map_or(Ok(true), |when| when.get(&node.names(&*self.renderer))));
        if self.puts_off(|| Task::Wake(id)) {
            return;
        }
        match (wanted, &step.fan_out) {
            (Err(failure), _) => self.fail(id, failure),
            (Ok(false), _) => self.end(id, Ended::Skipped),
            (Ok(true), Some(fan_out)) => self.start_fan_out(id, &step, fan_out),
            (Ok(true), None) => {
                if !matches!(step.action, Action::Queued(_)) || self.may_add(id, 0, 1) {
                    self.act(id, &step);
                }
            }
        }
    }

    /// Runs a step's action once.
    pub(super) fn act(&mut self, id: NodeId, step: &Step) {
        if let Err(failure) = self.try_act(id, step)
            && !self.puts_off(|| Task::Act(id))
        {
            self.fail(id, failure);
        }
    }

    fn try_act(&mut self, id: NodeId, step: &Step) -> Result<(), Failure> {
        let node = &mut self.nodes[id];
        let scope = node.place.scope.clone();
        let names = Rendering(&*self.renderer, &scope);
        if let Some(estimate) = &step.estimate {
            node.place.pace.set_estimate(estimate.get(&names)?);
        }
        match &step.action {
            Action::Queued(_) => {
                node.state = State::Item;
                self.effects.push_back(Effect::Ready(id));
            }
            Action::Value(value) => {
                let result = value.render(&names);
                self.run_inline(id, result, scope);
            }
            Action::Vote(vote) => {
                let result = vote.count(&names);
                self.run_inline(id, result, scope);
            }
            Action::Group(group) => self.start_group(id, group, &scope),
            Action::Workflow { workflow, with } => {
                let input = workflow.accept(with.render(&names)?)?;
                self.start_group(id, &workflow.group, &Scope::of_file(input, workflow.files.clone()));
            }
            Action::Route { by, cases, default } => {
                let by = by.get(&names)?;
                let case = cases.get(by.as_str()).or(default.as_ref()).ok_or_else(|| {
                    let (by, hint) =
                        (&by[..by.floor_char_boundary(80)], suggest(&by, cases.keys().map(|name| &**name)));
                    Failure::new(
                        Code::NoRoute,
                        format!("no case matches `{by}` ({hint}); add that case or a `default`"),
                    )
                })?;
                let place = node.place.clone();
                self.nodes[id].state = State::Route(self.add_step(Parent::Route(id), case, place));
            }
        }
        Ok(())
    }

    fn run_inline(&mut self, id: NodeId, result: Result<Value, Failure>, scope: Scope) {
        // The result's memory is counted once nothing holds the node's scope.
        drop(scope);
        if self.puts_off(|| Task::Act(id)) {
            return;
        }
        self.events.record(EventKind::Started, &self.nodes[id].place.path, Source::INLINE, None, None);
        self.complete(id, result, Some(Source::INLINE));
    }
}

pub(super) fn check_upstream(waits: &[Wait], scope: &Scope) -> Result<(), Failure> {
    for wait in waits.iter().filter(|wait| wait.inherits_failure) {
        let holder = scope.holder(wait);
        if let Some(Ended::Failed(_)) = holder.ended(wait.member) {
            let message = format!("it waits for `{}`, which failed", holder.group.names[wait.member]);
            return Err(Failure::new(Code::UpstreamFailed, message));
        }
    }
    Ok(())
}
