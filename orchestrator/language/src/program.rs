//! A checked workflow, in the shape that the planner runs.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use fanfold_common::action::QueueName;
use fanfold_common::failure::Failure;
use fanfold_common::run::Bundle;
use indexmap::{IndexMap, IndexSet};
use strum::VariantNames;

use super::data::{Fields, Value};
use super::field::{Field, Items, number, typed, words};
use super::input::{Declared, Need};
use super::policy::Policy;
use super::queued::Queued;
use super::reducer::Reducer;
use super::rules::Rules;
use super::template::Expr;
use super::vote::Vote;

#[derive(Debug)]
pub struct Program {
    pub name: String,
    pub bundle: Bundle,
    pub rules: Rules,
    pub workflow: Workflow,
    /// The `concurrency` of each step that has one.
    pub gates: Vec<NonZeroU32>,
    pub features: Features,
    /// The fields of the input that the workflow declares or reads.
    pub input_fields: IndexMap<Arc<str>, Need>,
    /// Those of them that some condition takes for true or false as they are.
    pub tested_fields: IndexSet<Arc<str>>,
    /// Each name that some template reads, with the fields that it takes from it.
    pub reads: Vec<Vec<String>>,
    /// The services, providers and handlers that are named outright, rather than by a template.
    pub queues: IndexSet<QueueName>,
}

/// What some step of a program uses.
#[derive(Debug, Default)]
pub struct Features {
    pub has_estimates: bool,
    pub has_deadlines: bool,
    /// Whether later runs can find the answers of some step. A model's can be found even under `cache: false`.
    pub has_findable_answers: bool,
    /// Whether some step, in a batch, takes the answers of kept runs.
    pub has_cached_steps: bool,
}

/// One file.
#[derive(Debug)]
pub struct Workflow {
    pub input: Option<Declared>,
    pub files: Arc<Fields>,
    pub group: Arc<Group>,
}

/// A group's members are its steps, in declared order, and then its shared keys.
#[derive(Debug)]
pub struct Group {
    pub names: IndexSet<Arc<str>>,
    pub steps: Vec<Arc<Step>>,
    pub keys: Vec<SharedKey>,
    pub output: Option<Expr>,
    /// The members of outer groups that `output` reads.
    pub output_waits: Vec<Wait>,
    pub tolerance: Tolerance,
    /// For each member, the members of this group that it, or anything inside it, waits for.
    pub waits_for: Vec<Vec<usize>>,
    /// Every member, each after all that it waits for.
    pub order: Vec<usize>,
}

#[derive(Debug)]
pub struct SharedKey {
    /// Without one there is a single writer, whose result is the key's.
    pub reducer: Option<Reducer>,
    pub writers: Vec<usize>,
}

#[derive(Debug)]
pub struct Step {
    /// Its path, without indices.
    pub label: Arc<str>,
    /// No other step of the program has the same.
    pub number: usize,
    /// What the step's own templates and `needs` name. Steps nested in it wait for themselves.
    pub waits: Vec<Wait>,
    pub when: Option<Field<bool>>,
    pub fan_out: Option<FanOut>,
    pub estimate: Option<Field<Duration>>,
    pub fallback: Option<Expr>,
    /// The member that is the shared key this step writes.
    pub into: Option<usize>,
    pub policy: Policy,
    pub action: Action,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Wait {
    /// How many groups out from the nearest.
    pub outward: usize,
    pub member: usize,
    /// False when only `errors.STEP` is read.
    pub inherits_failure: bool,
}

#[derive(Debug)]
pub struct FanOut {
    pub source: Source,
    pub max_items: usize,
    pub on_empty: OnError,
    pub tolerance: Tolerance,
}

impl FanOut {
    /// How many elements it has, if the workflow writes that out.
    pub fn written_count(&self) -> Option<usize> {
        match &self.source {
            Source::ForEach { list, .. } => list.fixed().map(|items| items.as_slice().len()),
            Source::Repeat(count) => count.fixed().copied(),
        }
    }
}

#[derive(Debug)]
pub enum Source {
    ForEach { list: Field<Items>, name: Arc<str> },
    Repeat(Field<usize>),
}

#[derive(Debug)]
pub enum Action {
    Queued(Queued),
    Value(Expr),
    Vote(Vote),
    Group(Arc<Group>),
    Workflow { workflow: Workflow, with: Expr },
    Route { by: Field<String>, cases: IndexMap<Arc<str>, Arc<Step>>, default: Option<Arc<Step>> },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum OnError {
    #[default]
    Fail,
    Continue,
}

words!(OnError);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Tolerance {
    #[default]
    None,
    UpTo(FailureLimit),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FailureLimit {
    Count(usize),
    Percent(f64),
}

impl FailureLimit {
    pub fn allows(self, failures: usize, total: usize) -> bool {
        match self {
            Self::Count(most) => failures <= most,
            // The margin keeps an exact share, such as 7 of 1,000 at 0.7%, from being lost to rounding.
            Self::Percent(most) => failures as f64 * 100.0 <= most * total as f64 + 1e-6,
        }
    }

    fn parse(value: &Value) -> Option<Self> {
        match value.as_str().and_then(|text| text.strip_suffix('%')) {
            Some(share) => share.trim().parse().ok().filter(|share| (0.0..=100.0).contains(share)).map(Self::Percent),
            None => number(value).map(Self::Count),
        }
    }
}

typed!(
    FailureLimit,
    "a count, or a share such as \"5%\"",
    { "anyOf": [{ "type": "integer", "minimum": 0 }, { "type": "string", "pattern": "%$" }] },
    FailureLimit::parse
);

impl Workflow {
    pub fn accept(&self, input: Value) -> Result<Value, Failure> {
        self.input.as_ref().map_or(Ok(input.clone()), |declared| declared.accept(&input))
    }
}

impl Group {
    /// The members that make up the result when there is no `output`: each step, or at its first writer a shared key.
    pub fn shown(&self) -> impl Iterator<Item = usize> {
        self.steps.iter().enumerate().filter_map(|(member, step)| match step.into {
            Some(key) => (self.keys[key - self.steps.len()].writers[0] == member).then_some(key),
            None => Some(member),
        })
    }
}

impl Program {
    /// The fields of the result, where the workflow names them.
    pub fn result_columns(&self) -> Option<Vec<String>> {
        let group = &self.workflow.group;
        match &group.output {
            None => Some(group.shown().map(|member| group.names[member].to_string()).collect()),
            Some(Expr::Map(fields)) => Some(fields.iter().map(|(name, _)| name.to_string()).collect()),
            Some(Expr::Literal(value)) => {
                Some(super::data::as_object(value)?.keys().map(|name| name.to_string()).collect())
            }
            Some(_) => None,
        }
    }
}
