//! The names that a template sees. A scope is a chain of shared frames, so entering one copies no data.

use std::sync::{Arc, OnceLock, Weak};

use fanfold_language::data;
use fanfold_language::data::{Fields, Value};
use fanfold_language::program::{Group, Wait};
use minijinja::value::Object;

use crate::ended::Ended;
use crate::node::NodeId;

#[derive(Clone, Debug)]
pub struct Scope(Arc<Frame>);

/// Tells a scope from all others, without keeping its values alive.
#[derive(Clone)]
pub struct ScopeId(Weak<Frame>);

impl ScopeId {
    pub fn address(&self) -> usize {
        self.0.as_ptr().addr()
    }

    pub fn has_ended(&self) -> bool {
        self.0.strong_count() == 0
    }
}

#[derive(Debug)]
enum Frame {
    File { input: Value, files: Arc<Fields> },
    Group(Scope, Members),
    Element { outer: Scope, name: Option<Arc<str>>, item: Value, index: usize },
}

/// One run of a group, with the members that have ended so far.
#[derive(Debug)]
pub struct Members {
    pub group: Arc<Group>,
    pub node: NodeId,
    cells: Box<[OnceLock<Cell>]>,
}

#[derive(Debug)]
struct Cell {
    ended: Ended,
    /// `errors.STEP`, built when it is first read.
    errors: OnceLock<Value>,
}

impl Members {
    pub fn ended(&self, member: usize) -> Option<&Ended> {
        self.cells[member].get().map(|cell| &cell.ended)
    }
}

impl Scope {
    pub fn of_file(input: Value, files: Arc<Fields>) -> Self {
        Self(Arc::new(Frame::File { input, files }))
    }

    pub fn with_group(&self, group: Arc<Group>, node: NodeId) -> Self {
        let cells = group.names.iter().map(|_| OnceLock::new()).collect();
        Self(Arc::new(Frame::Group(self.clone(), Members { group, node, cells })))
    }

    pub fn with_element(&self, name: Option<Arc<str>>, item: Value, index: usize) -> Self {
        Self(Arc::new(Frame::Element { outer: self.clone(), name, item, index }))
    }

    pub fn value(&self) -> Value {
        Value::from_dyn_object(self.0.clone())
    }

    pub fn id(&self) -> ScopeId {
        ScopeId(Arc::downgrade(&self.0))
    }

    /// The group that holds the awaited member.
    pub fn holder(&self, wait: &Wait) -> &Members {
        self.0.groups().nth(wait.outward).expect("waits were resolved against these groups")
    }

    fn nearest(&self) -> &Members {
        self.0.groups().next().expect("only a group has members")
    }

    /// A member of the nearest group, which must have ended.
    pub fn member(&self, member: usize) -> &Ended {
        self.nearest().ended(member).expect("a member is read only after it has ended")
    }

    pub fn end_member(&self, member: usize, ended: Ended) {
        self.nearest().cells[member].set(Cell { ended, errors: OnceLock::new() }).expect("a member ends once");
    }

    /// Whether `name` is a step that failed, tolerated a failure or was skipped, or a shared key that one writes.
    pub fn is_gap(&self, name: &str) -> bool {
        let found = self.0.groups().find_map(|members| Some((members, members.group.names.get_index_of(name)?)));
        found.is_some_and(|(members, member)| {
            let key = member.checked_sub(members.group.steps.len()).map(|key| &members.group.keys[key]);
            let sources = key.map_or(std::slice::from_ref(&member), |key| &key.writers);
            sources.iter().any(|source| !matches!(members.ended(*source), Some(Ended::Succeeded(success)) if success.tolerated.is_empty()))
        })
    }
}

impl Frame {
    fn outward(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |frame| match frame {
            Self::File { .. } => None,
            Self::Group(outer, _) | Self::Element { outer, .. } => Some(&*outer.0),
        })
    }

    fn groups(&self) -> impl Iterator<Item = &Members> {
        self.outward().filter_map(|frame| if let Self::Group(_, members) = frame { Some(members) } else { None })
    }

    /// A member that has not ended is undefined. Only an estimate is ever tried that early.
    fn own(&self, wanted: &str) -> Option<Value> {
        match self {
            Self::File { input, .. } if wanted == "input" => Some(input.clone()),
            Self::File { files, .. } => files.get(wanted).cloned(),
            Self::Group(_, members) => {
                Some(members.ended(members.group.names.get_index_of(wanted)?).map_or(Value::UNDEFINED, Ended::value))
            }
            Self::Element { index, .. } if wanted == "index" => Some((*index).into()),
            Self::Element { name, item, .. } => (name.as_deref() == Some(wanted)).then(|| item.clone()),
        }
    }
}

impl Object for Frame {
    fn get_value(self: &Arc<Self>, name: &Value) -> Option<Value> {
        self.get_value_by_str(name.as_str()?)
    }

    fn get_value_by_str(self: &Arc<Self>, name: &str) -> Option<Value> {
        match name {
            "errors" => Some(Value::from_object(Errors(self.clone()))),
            _ => self.outward().find_map(|frame| frame.own(name)),
        }
    }
}

#[derive(Debug)]
struct Errors(Arc<Frame>);

impl Object for Errors {
    fn get_value(self: &Arc<Self>, step: &Value) -> Option<Value> {
        let (members, member) = self.0.groups().find_map(|members| {
            let member = members.group.names.get_index_of(step.as_str()?)?;
            (member < members.group.steps.len()).then_some((members, member))
        })?;
        let cell = members.cells[member].get()?;
        let errors = cell.ended.errors().iter().map(|error| {
            let path = error.path.as_str();
            let code = error.code.to_string();
            let message = error.message.as_str();
            data::record([("path", path.into()), ("code", code.into()), ("message", message.into())])
        });
        Some(cell.errors.get_or_init(|| data::list(errors.collect())).clone())
    }
}
