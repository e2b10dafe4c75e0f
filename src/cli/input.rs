//! Gathers a run's input from `--input` and `--set`, and refuses whatever the workflow could not use.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use fanfold_common::limits::ROW_BYTES;
use fanfold_common::run::{Row, TextInput};
use fanfold_common::{Json, to_json};
use fanfold_language::data::Value;
use fanfold_language::input::Need;
use fanfold_language::rows::RowReader;
use fanfold_language::{Program, data};
use fanfold_service::table::Format;
use fanfold_service::table::read::{Source, Wanted};

use super::args::InputArgs;
use super::rows::Problems;

impl InputArgs {
    pub fn source(&self, path: &Path, format: Format) -> Source {
        let Self { delimiter, quotes, spaces, decimal, encoding, .. } = *self;
        Source { path: path.into(), format, delimiter, quotes, spaces, decimal, encoding, sheet: self.sheet.clone() }
    }

    fn input_format(&self, path: &Path) -> Format {
        self.format.filter(|_| self.each.is_none()).or(Format::of(path)).unwrap_or(Format::Json)
    }

    pub fn text_input(&self) -> TextInput {
        match &self.input {
            Some(path) if self.input_format(path).has_cells() => TextInput::Table,
            _ if self.set.is_empty() => TextInput::None,
            _ => TextInput::Fields(self.set.iter().map(|(name, _)| name.clone()).collect()),
        }
    }

    /// The input of a single run, checked.
    pub fn whole(&self, program: &Arc<Program>) -> Result<Json> {
        let input = self.given(program)?;
        let hint = |cause: String| {
            anyhow!("{cause}; supply it with --input FILE or --set KEY=VALUE, or rows with --each FILE")
        };
        let accepted = RowReader::new(program.clone(), None, self.text_input()).whole(input.clone());
        let accepted = accepted.map_err(|failure| hint(failure.to_string()))?;
        program.check_tests(&accepted)?;
        let is_missing = |name: &str| data::as_object(&accepted).is_none_or(|fields| !fields.contains_key(name));
        let missing = program.input_fields.iter().find(|(name, need)| **need == Need::Required && is_missing(name));
        // A JSON object may lack a field that only some branch reads. A table as the whole input never has one.
        match missing.filter(|_| self.input.is_none() || data::as_list(&accepted).is_some()) {
            Some((name, _)) => Err(hint(format!("invalid_input: the input has no `{name}`, which the workflow reads"))),
            None => Ok(to_json(&input)),
        }
    }

    /// What `--input` and `--set` give.
    pub fn given(&self, program: &Program) -> Result<Value> {
        let input = self.input.as_deref().map_or(Ok(data::record([])), |path| self.read_input(path))?;
        if self.set.is_empty() && self.each.is_none() {
            return Ok(input);
        }
        let not_object =
            || format!("with --set or --each, --input must be an object of fields, not {}", data::kind(&input));
        let mut fields = data::as_object(&input).with_context(not_object)?.clone();
        for (name, text) in &self.set {
            match program.read_setting(name, text)? {
                Some(value) => fields.insert(name.as_str().into(), value),
                None => fields.shift_remove(name.as_str()),
            };
        }
        Ok(data::object(fields))
    }

    fn read_input(&self, path: &Path) -> Result<Value> {
        let format = self.input_format(path);
        let source = self.source(path, format);
        let too_large =
            || anyhow!("too_large: {} is over the limit of {} MiB; use --each", source.name(), ROW_BYTES >> 20);
        if format == Format::Json {
            let text = source.document()?;
            anyhow::ensure!(text.len() <= ROW_BYTES, too_large());
            let parsed = data::parse(&text)
                .map_err(|error| anyhow!("{} is not JSON ({error}); for a table, give its --format", source.name()))?;
            return Ok(data::within(parsed, usize::MAX)?);
        }
        let (mut rows, mut bytes, mut problems) = (Vec::new(), 0, Problems::default());
        let wanted = Wanted { reads_all: true, ..Wanted::default() };
        source.open(&wanted)?.read(&mut |Row(line, json, problem)| {
            bytes += json.get().len();
            problems.extend(problem);
            rows.push(data::parse_stored(json.get()).with_context(|| format!("line {line}"))?);
            if bytes > ROW_BYTES { Err(too_large()) } else { Ok(ControlFlow::Continue(())) }
        })?;
        problems.refuse(&source, rows.len(), "correct them")?;
        Ok(data::list(rows))
    }
}
