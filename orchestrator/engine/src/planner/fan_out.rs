//! A `for_each` or a `repeat`.

use std::sync::Arc;

use fanfold_common::failure::{Code, Failure};
use fanfold_language::data;
use fanfold_language::field::Items;
use fanfold_language::program::{Action, FanOut, OnError, Source, Step};
use fanfold_language::template::Names;

use super::memory::{ELEMENT_BYTES, Forecast};
use super::{NodeId, Parent, Planner, State, Task};
use crate::ended::Ended;
use crate::synthesizer::Elements;

/// A prime above the limit on items, so that nested `repeat`s number their copies apart.
const NESTED_COPIES: u32 = 1_000_003;

pub struct FanOutState {
    plan: Plan,
    /// Those that have been started.
    pub elements: Vec<NodeId>,
    slots: Elements,
    /// Whether each element is one item.
    is_of_items: bool,
    ended: usize,
    /// Whether the next element waits until one has ended.
    is_full: bool,
    /// What its node held before any element had ended.
    bytes_at_start: usize,
}

impl FanOutState {
    pub fn unplanned_items(&self) -> usize {
        if self.is_of_items { self.plan.len() - self.elements.len() } else { 0 }
    }
}

enum Plan {
    List(Arc<str>, Items),
    Copies(usize),
}

impl Plan {
    fn of(fan_out: &FanOut, scope: &dyn Names) -> Result<Self, Failure> {
        let plan = match &fan_out.source {
            Source::ForEach { list, name } => Self::List(name.clone(), list.get(scope)?),
            Source::Repeat(count) => Self::Copies(count.get(scope)?),
        };
        match plan.len() {
            0 if fan_out.on_empty == OnError::Fail => Err(Failure::new(
                Code::EmptyPlan,
                "there is nothing to fan out over; to allow that, add `on_empty: continue`",
            )),
            count if count > fan_out.max_items => {
                let message = format!(
                    "the plan has {count} items, and `max_items` is {}; raise that, or slice the list",
                    fan_out.max_items
                );
                Err(Failure::new(Code::PlanTooLarge, message))
            }
            _ => Ok(plan),
        }
    }

    fn len(&self) -> usize {
        match self {
            Self::List(_, items) => items.as_slice().len(),
            Self::Copies(count) => *count,
        }
    }
}

impl Planner {
    pub(super) fn start_fan_out(&mut self, id: NodeId, step: &Step, fan_out: &FanOut) {
        let plan = Plan::of(fan_out, &self.nodes[id].names(&*self.renderer));
        if self.puts_off(|| Task::Wake(id)) {
            return;
        }
        let plan = match plan {
            Ok(plan) if plan.len() == 0 => return self.end(id, Ended::with(data::list(Vec::new()))),
            Ok(plan) => plan,
            Err(failure) => return self.fail(id, failure),
        };
        let count = plan.len();
        let is_of_items = matches!(step.action, Action::Queued(_));
        if self.may_add(id, count, if is_of_items { count } else { 0 }) {
            let mut slots = Elements::new(count, fan_out.tolerance);
            if let Plan::List(_, items) = &plan {
                slots.missing = items.missing();
                self.hold(id, items.own_memory());
            }
            self.hold(id, count * ELEMENT_BYTES);
            let bytes_at_start = self.nodes[id].bytes;
            let state = FanOutState {
                plan,
                elements: Vec::new(),
                slots,
                is_of_items,
                ended: 0,
                is_full: false,
                bytes_at_start,
            };
            self.unplanned_items += state.unplanned_items();
            self.nodes[id].state = State::FanOut(Box::new(state));
            self.tasks.push_back(Task::AddElements(id));
        }
    }

    pub(super) fn add_elements(&mut self, id: NodeId) {
        let Some(node) = self.nodes.get(id) else { return };
        let (State::FanOut(state), Some(step)) = (&node.state, node.step.clone()) else { return };
        let whole = &node.place;
        let index = state.elements.len();
        let scope = match &state.plan {
            Plan::List(name, items) => {
                whole.scope.with_element(Some(name.clone()), items.as_slice()[index].clone(), index)
            }
            Plan::Copies(_) => whole.scope.with_element(None, data::null(), index),
        };
        // An `estimate` may put a late element first, and a `deadline` runs from when its item is planned.
        let may_wait = state.is_of_items && step.estimate.is_none() && step.policy.deadline.is_none();
        let has_more = index + 1 < state.plan.len();
        let is_full = has_more && may_wait && index + 1 - state.ended >= self.most_open_elements;
        if has_more && !is_full {
            self.tasks.push_front(Task::AddElements(id));
        }
        let mut place = whole.child(index, whole.path.element(index), scope);
        if let Plan::Copies(_) = state.plan {
            // It depends on no count, so raising `repeat` keeps the earlier copies reusable.
            place.copy = place.copy.wrapping_mul(NESTED_COPIES).wrapping_add(index as u32);
        }
        let element = self.add(Parent::FanOut(id, index), Some(step.clone()), place);
        if let State::FanOut(state) = &mut self.nodes[id].state {
            state.elements.push(element);
            state.is_full = is_full;
            self.unplanned_items -= usize::from(state.is_of_items);
        }
        self.act(element, &step);
    }

    pub(super) fn end_element(&mut self, id: NodeId, index: usize, ended: Ended) {
        let node = &mut self.nodes[id];
        let State::FanOut(state) = &mut node.state else { return };
        state.ended += 1;
        self.memory.forecast = Some(Forecast {
            memory: node.bytes - state.bytes_at_start,
            json_bytes: state.slots.bytes,
            growth: state.plan.len() as f64 / state.ended as f64,
        });
        if let Some(whole) = state.slots.fill(index, ended, &node.place.path) {
            self.end(id, whole);
        } else if std::mem::take(&mut state.is_full) {
            self.tasks.push_back(Task::AddElements(id));
        }
    }
}
