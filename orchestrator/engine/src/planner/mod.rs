//! Decides which items exist. It unfolds a program into a tree of nodes, one small task at a time, and folds the tree
//! up again as items end. It knows nothing of attempts, slots or workers.

mod fan_out;
mod group;
mod memory;
mod pace;
mod step;

use std::collections::VecDeque;
use std::sync::Arc;

use fanfold_common::action::QueueName;
use fanfold_common::event::EventKind;
use fanfold_common::failure::{Code, Failure, StepFailure};
use fanfold_common::ids::Path;
use fanfold_common::limits::{EVALUATIONS, ITEMS};
use fanfold_common::time::Millis;
use fanfold_language::Program;
use fanfold_language::data;
use fanfold_language::data::Value;
use fanfold_language::model::Dropped;
use fanfold_language::program::{Action, Step};
use fanfold_language::queued::{Queued, Rendered};
use rustc_hash::FxHashMap;
use slotmap::SlotMap;
use smallvec::SmallVec;

use self::fan_out::FanOutState;
use self::group::GroupState;
use self::memory::NODE_BYTES;
pub use self::memory::{Forecast, Memory};
use self::pace::Pace;
use super::events::{EventLog, Source};
use super::scheduler::Order;
use super::scope::Scope;
use crate::ended::Ended;
use crate::node::NodeId;
use crate::renderer::{Renderer, Rendering};

/// What the planner has decided, for its run to act on.
pub enum Effect {
    /// The node is an item that can run. It stays until it is completed or dropped.
    Ready(NodeId),
    /// The item is no longer wanted, because something around it has failed.
    Dropped(NodeId, Path),
    /// The plan at this path has lost these sections.
    Trimmed(Path, Vec<Dropped>),
    /// Something in this row has taken its `fallback`.
    FellBack(usize),
    RowEnded(usize, Ended),
}

pub struct Planner {
    program: Arc<Program>,
    nodes: SlotMap<NodeId, Node>,
    rows: FxHashMap<usize, Row>,
    tasks: VecDeque<Task>,
    pub effects: VecDeque<Effect>,
    pub events: EventLog,
    pub renderer: Box<dyn Renderer>,
    pub memory: Memory,
    /// A large fan-out of items is planned only this far ahead, so that its first items need not wait for its last.
    pub most_open_elements: usize,
    unplanned_items: usize,
}

struct Row {
    root: NodeId,
    items: usize,
    evaluations: usize,
    bytes: usize,
}

enum Task {
    /// All that the node waits for has ended.
    Wake(NodeId),
    /// Starts the next element of a fan-out.
    AddElements(NodeId),
    /// These do again what was put off while a template was being rendered.
    Act(NodeId),
    Announce(NodeId),
    CompleteItem(NodeId, Value, Option<Source>),
    Fail(NodeId, StepFailure, Option<Source>),
}

pub struct Node {
    parent: Parent,
    /// Absent for the root of a row.
    step: Option<Arc<Step>>,
    pub place: Place,
    /// How many of the things that it waits for have not ended.
    waiting_for: usize,
    state: State,
    /// The memory that goes when it does, besides that of the nodes under it.
    bytes: usize,
}

#[derive(Clone, Copy)]
enum Parent {
    Row,
    Group(NodeId, usize),
    FanOut(NodeId, usize),
    Route(NodeId),
}

enum State {
    Unstarted,
    Item,
    FanOut(Box<FanOutState>),
    Group(Box<GroupState>),
    Route(NodeId),
}

#[derive(Clone)]
pub struct Place {
    pub path: Path,
    pub scope: Scope,
    /// The row, then each member's or element's index on the way here. It sorts in plan order.
    position: SmallVec<u32, 4>,
    pace: Pace,
    /// Which copy this is, under the `repeat`s around it.
    pub copy: u32,
}

impl Place {
    pub fn row(&self) -> usize {
        self.position[0] as usize
    }

    pub fn estimate(&self) -> Millis {
        self.pace.estimate
    }

    pub fn order(&self) -> Order {
        Order::new(self.pace.remaining(), self.position.clone())
    }

    fn child(&self, index: usize, path: Path, scope: Scope) -> Self {
        let position = self.position.iter().copied().chain([index as u32]).collect();
        Self { path, scope, position, pace: self.pace, copy: self.copy }
    }
}

impl Node {
    /// The step and the action of an item.
    pub fn item(&self) -> (&Step, &Queued) {
        match self.step.as_deref() {
            Some(step @ Step { action: Action::Queued(queued), .. }) => (step, queued),
            _ => unreachable!("only a queued action becomes an item"),
        }
    }

    pub fn queues(&self, renderer: &dyn Renderer) -> Result<(QueueName, Arc<[QueueName]>), Failure> {
        self.item().1.queues(&self.names(renderer))
    }

    pub fn render(&self, renderer: &dyn Renderer) -> Result<Rendered, Failure> {
        let (step, queued) = self.item();
        queued.render(&self.names(renderer), &step.policy)
    }

    fn names<'n>(&'n self, renderer: &'n dyn Renderer) -> Rendering<'n> {
        Rendering(renderer, &self.place.scope)
    }

    /// The step whose action this node runs once: as the step itself, or as one element of its fan-out.
    fn acting_step(&self) -> Option<&Step> {
        self.step.as_deref().filter(|step| step.fan_out.is_none() || matches!(self.parent, Parent::FanOut(..)))
    }
}

impl Planner {
    pub fn new(program: Arc<Program>, renderer: Box<dyn Renderer>) -> Self {
        Self {
            program,
            nodes: Default::default(),
            rows: Default::default(),
            tasks: Default::default(),
            effects: Default::default(),
            events: Default::default(),
            renderer,
            memory: Memory::default(),
            most_open_elements: usize::MAX,
            unplanned_items: 0,
        }
    }

    pub fn node(&self, id: NodeId) -> Option<&Node> {
        self.nodes.get(id)
    }

    pub fn open_rows(&self) -> usize {
        self.rows.len()
    }

    /// The items of fan-outs that have yet to be planned.
    pub fn unplanned_items(&self) -> usize {
        self.unplanned_items
    }

    pub fn is_busy(&self) -> bool {
        !self.tasks.is_empty()
    }

    pub fn start_row(&mut self, row: usize, path: Path, input: Result<Value, Failure>) {
        let input = match input {
            Ok(input) => input,
            Err(failure) => return self.effects.push_back(Effect::RowEnded(row, Ended::Failed(failure.at(&path)))),
        };
        let group = self.program.workflow.group.clone();
        let files = self.program.workflow.files.clone();
        let input_bytes = data::own_memory(&input);
        let scope = Scope::of_file(input, files);
        let place =
            Place { path, scope: scope.clone(), position: [row as u32][..].into(), pace: Pace::default(), copy: 0 };
        let root = self.add(Parent::Row, None, place);
        self.rows.insert(row, Row { root, items: 0, evaluations: 0, bytes: NODE_BYTES });
        self.hold(root, input_bytes);
        self.start_group(root, &group, &scope);
    }

    /// Does one task, which takes at most a few templates' work.
    pub fn advance(&mut self) {
        match self.tasks.pop_front() {
            Some(Task::Wake(id)) => match self.nodes.get(id).map(|node| &node.state) {
                Some(State::Group(_)) => self.conclude_group(id),
                Some(_) => self.start_step(id),
                None => {}
            },
            Some(Task::AddElements(id)) => self.add_elements(id),
            Some(Task::Act(id)) => {
                if let Some(step) = self.nodes.get(id).and_then(|node| node.step.clone()) {
                    self.act(id, &step);
                }
            }
            Some(Task::Announce(id)) => self.effects.push_back(Effect::Ready(id)),
            Some(Task::CompleteItem(id, answer, source)) => self.complete_item(id, Ok(answer), source),
            Some(Task::Fail(id, failure, source)) => self.fail_from(id, failure, source),
            None => {}
        }
    }

    /// Returns whether a slow template is still being rendered, in which case the task is done again afterwards.
    fn puts_off(&mut self, task: impl FnOnce() -> Task) -> bool {
        let is_waiting = self.renderer.is_waiting();
        self.tasks.extend(is_waiting.then(task));
        is_waiting
    }

    /// Likewise for an item that was [ready](Effect::Ready), which will be so again.
    pub fn puts_off_item(&mut self, id: NodeId) -> bool {
        self.puts_off(|| Task::Announce(id))
    }

    /// Drops a row that is not going to end.
    pub fn abandon_row(&mut self, row: usize) {
        if let Some(root) = self.rows.get(&row).map(|row| row.root) {
            self.remove(root);
            self.rows.remove(&row);
        }
        self.effects.clear();
    }

    /// Ends an item with what its worker gave.
    pub fn complete_item(&mut self, id: NodeId, result: Result<Value, Failure>, source: Option<Source>) {
        let Some(node) = self.nodes.get(id) else { return };
        let (call, answer) = match (node.item().1, result) {
            (Queued::Model(call), Ok(answer)) => (call, answer),
            (_, result) => return self.complete(id, result, source),
        };
        let path = node.place.path.clone();
        let trimmed = call.result(answer.clone(), &node.names(&*self.renderer));
        if self.puts_off(|| Task::CompleteItem(id, answer, source)) {
            return;
        }
        let result = trimmed.map(|(result, dropped)| {
            self.effects.extend((!dropped.is_empty()).then(|| Effect::Trimmed(path, dropped)));
            result
        });
        self.complete(id, result, source);
    }

    /// Ends an item, a `value` or a `vote`. Without a source it ended before this leader's time, and emits no event.
    fn complete(&mut self, id: NodeId, result: Result<Value, Failure>, source: Option<Source>) {
        let Some(node) = self.nodes.get_mut(id) else { return };
        node.state = State::Unstarted;
        match result {
            Ok(value) => {
                if let Some(source) = source {
                    self.events.record(EventKind::Succeeded, &node.place.path, source, Some(&value), None);
                }
                self.end(id, Ended::with(value));
            }
            Err(failure) => {
                let failure = failure.at(&node.place.path);
                self.fail_from(id, failure, source);
            }
        }
    }

    /// Like [`complete_item`](Self::complete_item), for a caller that cannot act on effects just now.
    pub fn fail_later(&mut self, id: NodeId, failure: Failure) {
        let node = &mut self.nodes[id];
        node.state = State::Unstarted;
        self.tasks.push_back(Task::Fail(id, failure.at(&node.place.path), Some(Source::INLINE)));
    }

    fn add(&mut self, parent: Parent, step: Option<Arc<Step>>, place: Place) -> NodeId {
        let id = self.nodes.insert(Node { parent, step, place, waiting_for: 0, state: State::Unstarted, bytes: 0 });
        self.hold(id, NODE_BYTES);
        id
    }

    fn finish(&mut self, id: NodeId, ended: Ended) {
        match ended {
            Ended::Failed(failure) => self.fail_from(id, failure, Some(Source::INLINE)),
            ended => self.end(id, ended),
        }
    }

    fn fail(&mut self, id: NodeId, failure: Failure) {
        self.complete(id, Err(failure), Some(Source::INLINE));
    }

    /// Fails a node, unless it has a fallback.
    fn fail_from(&mut self, id: NodeId, failure: StepFailure, source: Option<Source>) {
        let Some(node) = self.nodes.get(id) else { return };
        let fallback = node.acting_step().and_then(|step| step.fallback.as_ref());
        let fallback = fallback.map(|fallback| fallback.render(&node.names(&*self.renderer)));
        if fallback.is_some() && self.puts_off(|| Task::Fail(id, failure.clone(), source)) {
            return;
        }
        let node = &self.nodes[id];
        let path = &node.place.path;
        let step = node.acting_step();
        let cause = Failure::new(failure.code, &failure.message);
        let (ended, event) = match fallback {
            Some(Ok(value)) => {
                self.effects.push_back(Effect::FellBack(node.place.row()));
                (Ended::with(value), Some(EventKind::FellBack))
            }
            unusable => {
                let also = unusable
                    .and_then(Result::err)
                    .map(|second| format!("; then its `fallback` failed too, with {second}"));
                let is_leaf = step
                    .is_some_and(|step| matches!(step.action, Action::Queued(_) | Action::Value(_) | Action::Vote(_)));
                let message = failure.message + &also.unwrap_or_default();
                (Ended::Failed(StepFailure { message, ..failure }), is_leaf.then_some(EventKind::Failed))
            }
        };
        if let Some((event, source)) = event.zip(source) {
            let value = (event == EventKind::FellBack).then(|| ended.value());
            self.events.record(event, path, source, value.as_ref(), Some(&cause));
        }
        self.end(id, ended);
    }

    fn end(&mut self, id: NodeId, ended: Ended) {
        let Some((parent, row)) = self.remove(id) else { return };
        if let Parent::Group(holder, _) | Parent::FanOut(holder, _) = parent {
            self.hold_result(holder, &ended);
        }
        match parent {
            Parent::Row => {
                self.rows.remove(&row);
                self.memory.note_row_ended();
                self.effects.push_back(Effect::RowEnded(row, ended));
            }
            Parent::Group(group, member) => self.end_member(group, member, ended),
            Parent::FanOut(fan_out, index) => self.end_element(fan_out, index, ended),
            Parent::Route(route) => self.finish(route, ended),
        }
    }

    /// Removes a node and everything under it. Returns its parent and its row.
    fn remove(&mut self, id: NodeId) -> Option<(Parent, usize)> {
        let Node { parent, place, state, bytes, .. } = self.nodes.remove(id)?;
        self.release(place.row(), bytes);
        let children = match state {
            State::Unstarted => Vec::new(),
            State::Item => {
                self.effects.push_back(Effect::Dropped(id, place.path.clone()));
                Vec::new()
            }
            State::FanOut(state) => {
                self.unplanned_items -= state.unplanned_items();
                state.elements
            }
            State::Group(state) => state.steps,
            State::Route(case) => vec![case],
        };
        for child in children {
            self.remove(child);
        }
        Some((parent, place.row()))
    }

    /// Counts what a node is about to add to its row. Past a limit the whole row fails, whatever it would tolerate,
    /// and this returns false.
    fn may_add(&mut self, id: NodeId, evaluations: usize, items: usize) -> bool {
        let place = &self.nodes[id].place;
        let row = self.rows.get_mut(&place.row()).expect("a row lasts as long as its nodes");
        row.evaluations += evaluations;
        row.items += items;
        let limit = match row {
            _ if row.items > ITEMS => format!("{ITEMS} items"),
            _ if row.evaluations > EVALUATIONS => format!("{EVALUATIONS} steps and elements"),
            _ => return true,
        };
        let message =
            format!("the plan is over the limit of {limit} for one run or row; split it into rows and use --each");
        let root = row.root;
        let failure = Failure::new(Code::TooLarge, message).at(&place.path);
        self.end(root, Ended::Failed(failure));
        false
    }
}
