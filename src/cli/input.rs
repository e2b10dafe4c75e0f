//! Gathers a run's input from `--input`, `--set` and `--each`, and refuses whatever the workflow could not use.

use std::collections::BinaryHeap;
use std::io::Read;
use std::ops::ControlFlow;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use fanfold::table::read::{Source, Wanted};
use fanfold::table::{ERROR_COLUMN, Format, RESULT_COLUMN};
use fanfold_common::ids::Digest;
use fanfold_common::limits::ROW_BYTES;
use fanfold_common::run::{Batch, Row};
use fanfold_common::{Json, to_json};
use fanfold_orchestrator::language::Program;
use fanfold_orchestrator::language::data::{self, Value};
use fanfold_orchestrator::language::input::{Need, same_column};

use super::args::InputArgs;

impl InputArgs {
    fn source(&self, path: &Path, format: Format) -> Source {
        Source {
            path: path.into(),
            format,
            delimiter: self.delimiter,
            encoding: self.encoding,
            sheet: self.sheet.clone(),
        }
    }

    pub fn each_source(&self, path: &Path) -> Result<Source> {
        let unknown = || {
            format!("cannot tell the format of {}; add --format csv, tsv, jsonl, json, xlsx or lines", path.display())
        };
        Ok(self.source(path, self.format.or(Format::of(path)).with_context(unknown)?))
    }

    /// The input of a single run, checked.
    pub fn whole(&self, program: &Program) -> Result<Json> {
        let input = self.given(program)?;
        let hint = |cause: String| {
            anyhow!("{cause}; supply it with --input FILE or --set KEY=VALUE, or rows with --each FILE")
        };
        let accepted = program.workflow.accept(input.clone()).map_err(|failure| hint(failure.to_string()))?;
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
        let format = self.format.filter(|_| self.each.is_none()).or(Format::of(path)).unwrap_or(Format::Json);
        let source = self.source(path, format);
        let too_large =
            || anyhow!("too_large: {} is over the limit of {} MiB; use --each", source.name(), ROW_BYTES >> 20);
        if format == Format::Json {
            let mut text = String::new();
            source.text()?.take(ROW_BYTES as u64 + 1).read_to_string(&mut text).with_context(|| source.name())?;
            anyhow::ensure!(text.len() <= ROW_BYTES, too_large());
            let parsed = data::parse(&text)
                .map_err(|error| anyhow!("{} is not JSON ({error}); for a table, give its --format", source.name()))?;
            return Ok(data::within(parsed, usize::MAX)?);
        }
        let (mut rows, mut bytes) = (Vec::new(), 0);
        source.read(&Wanted::default(), &mut |Row(line, json)| {
            bytes += json.get().len();
            rows.push(data::parse_stored(json.get()).with_context(|| format!("line {line}"))?);
            if bytes > ROW_BYTES { Err(too_large()) } else { Ok(ControlFlow::Continue(())) }
        })?;
        Ok(data::list(rows))
    }

    /// Checks the rows of `--each` and passes them to `take`. Nothing may run unless this then succeeds.
    pub fn rows(&self, path: &Path, program: &Program, take: &mut dyn FnMut(Row) -> Result<()>) -> Result<Batch> {
        let source = self.each_source(path)?;
        anyhow::ensure!(
            !source.is_standard_input() || self.input.as_deref() != Some(path),
            "--input and --each cannot both be `-`"
        );
        let (shared, cells) = (self.given(program)?, source.format.has_cells());
        let supplied = Vec::from_iter(
            data::as_object(&shared).into_iter().flat_map(|fields| fields.keys()).map(|name| name.to_string()),
        );
        let needed = |need| {
            let fields =
                program.input_fields.iter().filter(|(_, known)| **known == need).map(|(name, _)| name.to_string());
            fields.filter(|name| !supplied.contains(name)).collect()
        };
        let wanted = Wanted { required: needed(Need::Required), optional: needed(Need::Optional) };

        // The sample is the rows with the lowest hashes of their places, so a larger sample contains a smaller one.
        let (mut count, mut sample) = (0_usize, BinaryHeap::new());
        let layout = source.read(&wanted, &mut |row| {
            if program.workflow.input.is_some() || !cells {
                let accepted =
                    data::parse_stored(row.1.get()).and_then(|fields| program.accept_row(&fields, &shared, cells));
                accepted.with_context(|| format!("line {}", row.0))?;
            }
            count += 1;
            match self.sample {
                Some(size) => {
                    sample.push((Digest::of(&count.to_le_bytes()), row.0, Box::<str>::from(row.1)));
                    (sample.len() > size.get()).then(|| sample.pop());
                }
                None => take(row)?,
            }
            Ok(if self.limit.is_some_and(|limit| count == limit.get()) {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            })
        })?;
        let mut sample = sample.into_vec();
        sample.sort_by_key(|(_, line, _)| *line);
        sample.into_iter().try_for_each(|(_, line, json)| take(Row(line, serde_json::from_str(&json)?)))?;

        let batch = Batch {
            columns: layout.columns,
            numeric_columns: layout.numeric,
            result_columns: program.result_columns(),
            cells,
            shared: to_json(&shared),
        };
        anyhow::ensure!(count > 0, "{} has no rows; check the file and its --format", source.name());
        wanted.check(&batch.columns).and_then(|()| check_clashes(&batch, &supplied)).with_context(|| source.name())?;
        Ok(batch)
    }
}

fn check_clashes(batch: &Batch, supplied: &[String]) -> Result<()> {
    let is_column = |name: &&String| batch.columns.iter().any(|column| same_column(column, name));
    let results = batch.result_columns.clone().unwrap_or_else(|| vec![RESULT_COLUMN.into()]);
    if results.iter().any(|name| name == ERROR_COLUMN) {
        bail!("the workflow's result has a field `{ERROR_COLUMN}`, which is where failures go; rename it");
    }
    if let Some(name) = results.iter().chain([&ERROR_COLUMN.into()]).find(is_column) {
        bail!(
            "it has a column `{name}`, and so has the output; rename the column, or name the result's fields in `output`"
        );
    }
    if let Some(name) = supplied.iter().find(is_column) {
        bail!("it has a column `{name}`, which --set or --input also supplies; leave out one of the two");
    }
    Ok(())
}
