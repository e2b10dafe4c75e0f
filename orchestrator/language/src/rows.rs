//! From what a user supplies to the `input` that templates see. The command line calls this to refuse bad input before
//! anything runs, and the planner calls it again to build each row's input.

use std::sync::Arc;

use fanfold_common::Json;
use fanfold_common::failure::Failure;
use fanfold_common::ids::Path;
use fanfold_common::run::{Batch, Row, Spec, TextInput};

use super::data::{Fields, Value};
use super::input::{Declared, invalid, same_column};
use super::problem::suggest;
use super::program::Program;
use super::rules::Rules;
use super::{cell, data};

/// Builds the input of each row of one run. A run that is not a batch has one row.
pub struct RowReader {
    program: Arc<Program>,
    batch: Option<Batch>,
    text_input: TextInput,
    /// The fields that a batch supplies to every row.
    shared: Fields,
}

impl RowReader {
    pub fn new(program: Arc<Program>, batch: Option<Batch>, text_input: TextInput) -> Self {
        let shared = batch.as_ref().and_then(|batch| data::parse(batch.shared.get()).ok());
        let shared = shared.map(|shared| with_marks(shared, &text_input));
        let shared = shared.as_ref().and_then(data::as_object).cloned().unwrap_or_default();
        Self { program, batch, text_input, shared }
    }

    pub fn of(program: Arc<Program>, spec: &Spec) -> Self {
        Self::new(program, spec.batch.clone(), spec.text_input.clone())
    }

    /// The path and the input of a row as it is stored.
    pub fn stored(&self, row: usize, stored: &Json) -> (Path, Result<Value, Failure>) {
        let stored = data::parse_stored(stored.get());
        if self.batch.is_none() {
            return (Path::default(), stored.and_then(|input| self.whole(input)));
        }
        let accept = |stored: Value| match data::as_list(&stored) {
            Some([_line, fields]) => self.fields(fields),
            Some([_line, _fields, problem]) => Err(invalid(data::text(problem).into())),
            _ => Err(invalid("the stored row cannot be read".into())),
        };
        (Path::default().element(row), stored.and_then(accept))
    }

    /// The input of a run that is not a batch.
    pub fn whole(&self, input: Value) -> Result<Value, Failure> {
        self.program.workflow.accept(with_marks(input, &self.text_input))
    }

    /// The input of one row of a batch.
    pub fn row(&self, Row(_, fields, problem): &Row) -> Result<Value, Failure> {
        match problem {
            Some(problem) => Err(invalid(problem.clone())),
            None => self.fields(&data::parse_stored(fields.get())?),
        }
    }

    fn fields(&self, row: &Value) -> Result<Value, Failure> {
        let Program { workflow, input_fields, .. } = &*self.program;
        let Some(row) = data::as_object(row) else {
            return match input_fields.is_empty() {
                true => workflow.accept(row.clone()),
                false => Err(invalid(format!("the workflow reads fields, but this row is {}", data::kind(row)))),
            };
        };
        let mut fields = Fields::with_capacity(row.len() + self.shared.len());
        for (column, value) in row {
            // A field takes the workflow's spelling of its name.
            let respelt = || input_fields.keys().find(|name| same_column(name, column) && !row.contains_key(*name));
            let name = if input_fields.contains_key(column) { column } else { respelt().unwrap_or(column) };
            if let Some(value) = self.field(name, column, value)? {
                fields.insert(name.clone(), value);
            }
        }
        fields.extend(self.shared.iter().map(|(name, value)| (name.clone(), value.clone())));
        workflow.accept(data::object(fields))
    }

    /// A cell takes its declared type. Nothing is returned if the field should take its default.
    fn field(&self, name: &Arc<str>, column: &str, value: &Value) -> Result<Option<Value>, Failure> {
        // A cell that has passed through JSON, as in an earlier run's output, may still be meant as a boolean.
        let is_cell = |batch: &Batch, text: &str| {
            let is_boolean = ["true", "false"].iter().any(|word| text.eq_ignore_ascii_case(word));
            batch.cells || is_boolean && self.program.rules == Rules::Current
        };
        let Some((batch, text)) = self.batch.as_ref().zip(value.as_str()).filter(|(batch, text)| is_cell(batch, text))
        else {
            return Ok(Some(value.clone()));
        };
        let typed = match self.program.workflow.input.as_ref().and_then(|declared| declared.0.get(name)) {
            Some(declared) => declared
                .read_cell(text, batch.decimal_marks.get(&**name).copied())
                .map_err(|doubt| invalid(format!("`{text}` in the column `{column}` {doubt}")))?,
            None => Some(value.clone()),
        };
        Ok(typed.map(|value| if self.program.rules == Rules::Current { cell::marked(&value) } else { value }))
    }
}

fn with_marks(input: Value, text_input: &TextInput) -> Value {
    let mark = |holder: &Value, is_text: &dyn Fn(&str) -> bool| {
        let Some(fields) = data::as_object(holder) else { return holder.clone() };
        let field = |name: &Arc<str>, value: &Value| if is_text(name) { cell::marked(value) } else { value.clone() };
        data::object(fields.iter().map(|(name, value)| (name.clone(), field(name, value))).collect())
    };
    match (text_input, data::as_list(&input)) {
        (TextInput::Fields(names), _) => mark(&input, &|name| names.iter().any(|known| known == name)),
        (TextInput::Table, Some(rows)) => data::list(rows.iter().map(|row| mark(row, &|_| true)).collect()),
        _ => input,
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

    /// Finds before a run what a condition would refuse in the middle of it.
    pub fn check_tests(&self, input: &Value) -> Result<(), Failure> {
        for name in &self.tested_fields {
            let value = input.get_attr(name).unwrap_or_default();
            cell::check_test(&value).map_err(|cause| invalid(format!("in `{name}`, {cause}")))?;
        }
        Ok(())
    }

    /// Whether some template reads all of the input at once, rather than fields that it names.
    pub fn reads_whole_input(&self) -> bool {
        self.reads.iter().any(|path| path == &["input"])
    }
}
