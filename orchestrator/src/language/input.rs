//! From what a user supplies to the `input` that templates see. The command line calls this to refuse bad input before
//! anything runs, and the planner calls it again to build each row's input.

use std::sync::Arc;

use fanfold_common::Json;
use fanfold_common::failure::{Code, Failure};
use fanfold_common::ids::Path;
use fanfold_common::run::Batch;
use indexmap::IndexMap;
use jsonschema::Validator;

use super::data::{self, Fields, Value};
use super::problem::suggest;
use super::program::{Program, Workflow};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    Required,
    Optional,
}

/// A workflow's `input` section.
#[derive(Debug, Default)]
pub struct Declared(pub IndexMap<Arc<str>, DeclaredField>);

#[derive(Debug)]
pub struct DeclaredField {
    validator: Validator,
    pub default: Option<Value>,
}

impl DeclaredField {
    pub fn new(schema: &Value) -> Result<Self, String> {
        let validator = jsonschema::validator_for(&data::to_serde(schema)).map_err(|error| error.to_string())?;
        Ok(Self { validator, default: data::as_object(schema).and_then(|schema| schema.get("default")).cloned() })
    }

    /// Text stays text wherever the schema allows that. Otherwise it becomes what it spells. Empty means absent.
    fn read_text(&self, text: &str) -> Option<Value> {
        let (trimmed, as_text) = (text.trim(), Value::from(text));
        let fits = |value: &Value| self.validator.is_valid(&data::to_serde(value));
        if trimmed.is_empty() && self.default.is_some() {
            return None;
        }
        let spellings = || {
            let integer = trimmed.parse::<i64>().map(Value::from).or_else(|_| trimmed.parse::<u64>().map(Value::from));
            let float = trimmed.parse::<f64>().ok().filter(|float| float.is_finite());
            let boolean = trimmed.to_ascii_lowercase().parse::<bool>().map(Value::from);
            let json = data::parse(if trimmed.is_empty() { "null" } else { trimmed });
            [integer.ok(), float.map(Value::from), boolean.ok(), json.ok()].into_iter().flatten()
        };
        if fits(&as_text) {
            return Some(as_text);
        }
        // A number that is out of range should be reported as such, rather than as text.
        let is_wrong_type = |error: jsonschema::ValidationError| {
            matches!(error.kind(), jsonschema::error::ValidationErrorKind::Type { .. })
        };
        let has_type = |value: &Value| !self.validator.iter_errors(&data::to_serde(value)).any(is_wrong_type);
        Some(
            spellings()
                .find(fits)
                .or_else(|| std::iter::once(as_text.clone()).chain(spellings()).find(has_type))
                .unwrap_or(as_text),
        )
    }
}

fn invalid(message: String) -> Failure {
    Failure::new(Code::InvalidInput, message)
}

impl Declared {
    /// Fills in defaults, and checks every declared field.
    pub fn accept(&self, input: &Value) -> Result<Value, Failure> {
        let given = data::as_object(input);
        let mut fields =
            given.ok_or_else(|| invalid(format!("the input must be an object, not {}", data::kind(input))))?.clone();
        for (name, declared) in &self.0 {
            match (fields.get(name), &declared.default) {
                (Some(value), _) => declared.validator.validate(&data::to_serde(value)).map_err(|error| {
                    let cause = if data::bytes(value) < 100 { error.to_string() } else { error.masked().to_string() };
                    invalid(format!("the input's `{name}{}` does not fit its schema: {cause}", error.instance_path()))
                })?,
                (None, Some(default)) => drop(fields.insert(name.clone(), default.clone())),
                (None, None) => return Err(invalid(format!("the input has no `{name}`, which the workflow requires"))),
            }
        }
        Ok(data::object(fields))
    }
}

/// Whether two column names are the same to a person.
pub fn same_column(a: &str, b: &str) -> bool {
    a.trim().chars().flat_map(char::to_lowercase).eq(b.trim().chars().flat_map(char::to_lowercase))
}

impl Workflow {
    pub fn accept(&self, input: Value) -> Result<Value, Failure> {
        self.input.as_ref().map_or(Ok(input.clone()), |declared| declared.accept(&input))
    }
}

impl Program {
    /// The value of `--set NAME=TEXT`, or nothing if the field should take its default.
    pub fn read_setting(&self, name: &str, text: &str) -> Result<Option<Value>, Failure> {
        let Some(Declared(declared)) = &self.workflow.input else { return Ok(Some(text.into())) };
        let unknown = || {
            invalid(format!("the workflow has no input `{name}`; {}", suggest(name, declared.keys().map(|key| &**key))))
        };
        Ok(declared.get(name).ok_or_else(unknown)?.read_text(text))
    }

    /// Gives a row's fields the workflow's spelling of their names and, if they are cells, its declared types.
    pub fn read_row(&self, row: &Fields, are_cells: bool) -> Fields {
        let field = |(column, value): (&Arc<str>, &Value)| {
            let respelt =
                || self.input_fields.keys().find(|name| same_column(name, column) && !row.contains_key(*name));
            let name = if self.input_fields.contains_key(column) { column } else { respelt().unwrap_or(column) };
            let declared = self.workflow.input.as_ref().and_then(|declared| declared.0.get(name));
            match (declared, value.as_str()) {
                (Some(declared), Some(text)) if are_cells => Some((name.clone(), declared.read_text(text)?)),
                _ => Some((name.clone(), value.clone())),
            }
        };
        row.iter().filter_map(field).collect()
    }

    /// The fields that a batch supplies to every row.
    pub fn shared_fields(batch: Option<&Batch>) -> Value {
        batch.and_then(|batch| data::parse(batch.shared.get()).ok()).unwrap_or_default()
    }

    /// The path and the input of a row as it is stored.
    pub fn stored_row(
        &self,
        batch: Option<&Batch>,
        shared: &Value,
        row: usize,
        stored: &Json,
    ) -> (Path, Result<Value, Failure>) {
        let stored = data::parse_stored(stored.get());
        let Some(batch) = batch else { return (Path::default(), stored.and_then(|input| self.workflow.accept(input))) };
        let fields =
            stored.map(|with_line| data::as_list(&with_line).and_then(<[_]>::last).cloned().unwrap_or_default());
        (Path::default().element(row), fields.and_then(|fields| self.accept_row(&fields, shared, batch.cells)))
    }

    /// The input of one row of a batch.
    pub fn accept_row(&self, row: &Value, shared: &Value, are_cells: bool) -> Result<Value, Failure> {
        let mut fields = match data::as_object(row) {
            Some(row) => self.read_row(row, are_cells),
            None if self.input_fields.is_empty() => return self.workflow.accept(row.clone()),
            None => return Err(invalid(format!("the workflow reads fields, but this row is {}", data::kind(row)))),
        };
        fields.extend(data::as_object(shared).into_iter().flatten().map(|(name, value)| (name.clone(), value.clone())));
        self.workflow.accept(data::object(fields))
    }
}
