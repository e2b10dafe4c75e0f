//! The rows of `--each`: checks them all, and chooses those that `--limit` or `--sample` asks for.

use std::collections::BinaryHeap;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use fanfold_common::ids::Digest;
use fanfold_common::run::{Batch, FileFacts, Row};
use fanfold_common::to_json;
use fanfold_language::input::{Need, same_column};
use fanfold_language::rows::RowReader;
use fanfold_language::{Program, data};

use super::{BadRows, Input};
use crate::printable;
use crate::table::read::{Source, Wanted, format_of};
use crate::table::write::note_row;
use crate::table::{ERROR_COLUMN, Format, RESULT_COLUMN};

const PROBLEMS_SHOWN: usize = 5;

/// How many rows of a table are bad, and what is wrong with the first few.
#[derive(Default)]
pub struct Problems {
    count: usize,
    first: Vec<String>,
}

impl Extend<String> for Problems {
    fn extend<I: IntoIterator<Item = String>>(&mut self, problems: I) {
        for problem in problems {
            self.count += 1;
            if self.first.len() < PROBLEMS_SHOWN {
                self.first.push(printable(&problem));
            }
        }
    }
}

impl Problems {
    pub fn refuse(&self, source: &Source, rows: usize, remedy: &str) -> Result<()> {
        let Self { count, first } = self;
        let noun = if *count == 1 { "row" } else { "rows" };
        let more = count - first.len();
        let more = if more > 0 { format!("\n  and {more} more") } else { String::new() };
        let name = source.name();
        let first = first.join("\n  ");
        anyhow::ensure!(
            *count == 0,
            "{name} has {count} bad {noun} of {rows}:\n  {first}{more}\nnothing ran; {remedy}"
        );
        Ok(())
    }
}

impl Input {
    /// Checks the rows and passes them to `take`. Nothing may run unless this then succeeds.
    pub fn rows(
        &self,
        path: &Path,
        program: &Arc<Program>,
        take: &mut dyn FnMut(Row, &RowReader) -> Result<()>,
    ) -> Result<Batch> {
        let source = self.source(path, self.format.map_or_else(|| format_of(path), Ok)?);
        anyhow::ensure!(
            !source.is_standard_input() || self.input.as_deref() != Some(path),
            "--input and --each cannot both be `-`"
        );
        let shared = self.given(program)?;
        let supplied = Vec::from_iter(
            data::as_object(&shared).into_iter().flat_map(|fields| fields.keys()).map(|name| name.to_string()),
        );
        let wanted = wanted_by(program, &supplied);
        let table = source.open(&wanted)?;
        let batch = Batch {
            columns: Vec::new(),
            numeric_columns: Vec::new(),
            result_columns: program.result_columns(),
            cells: source.format.has_cells(),
            shared: to_json(&shared),
            decimal_marks: table.decimal_marks.clone(),
            file: FileFacts::default(),
        };
        let reader = RowReader::new(program.clone(), Some(batch.clone()), self.text_input());
        let can_refuse = program.workflow.input.is_some() || !batch.cells || !program.tested_fields.is_empty();

        let mut problems = Problems::default();
        let mut noted = FileFacts::default();
        let mut take = |row: Row| {
            note_row(&mut noted, &row);
            take(row, &reader)
        };
        // The sample is the rows with the lowest hashes of their places, so a larger sample contains a smaller one.
        let mut count = 0_usize;
        let mut sample = BinaryHeap::new();
        let mut starts_as_array = false;
        let layout = table.read(&mut |row| {
            let problem = match &row.2 {
                None if can_refuse => check(&row, &reader, program)?,
                problem => problem.clone(),
            };
            problems.extend(problem.filter(|_| self.bad_rows == BadRows::Refuse));
            starts_as_array |= count == 0 && source.format == Format::Jsonl && row.1.get().starts_with('[');
            count += 1;
            match self.sample {
                _ if problems.count > 0 => {}
                Some(size) => {
                    sample.push((Digest::of(&count.to_le_bytes()), row.0, Box::<str>::from(row.1), row.2));
                    (sample.len() > size.get()).then(|| sample.pop());
                }
                None => take(row)?,
            }
            let is_enough = self.limit.is_some_and(|limit| count == limit.get());
            Ok(if is_enough { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        let remedy = match count == 1 && starts_as_array {
            true => "if the file is one JSON array, add --format json",
            false => "correct them, or add --bad-rows fail to run the others and let these fail",
        };
        problems.refuse(&source, count, remedy)?;
        let mut sample = sample.into_vec();
        sample.sort_by_key(|(_, line, ..)| *line);
        for (_, line, json, problem) in sample {
            take(Row(line, serde_json::from_str(&json)?, problem))?;
        }

        let file = FileFacts { has_errors: noted.has_errors, oversize_cell: noted.oversize_cell, ..layout.file };
        let batch = Batch { columns: layout.columns, numeric_columns: layout.numeric, file, ..batch };
        anyhow::ensure!(count > 0, "{} has no rows; check the file and its --format", source.name());
        wanted.check(&batch.columns).and_then(|()| check_clashes(&batch, &supplied)).with_context(|| source.name())?;
        Ok(batch)
    }
}

fn wanted_by(program: &Program, supplied: &[String]) -> Wanted {
    let needed = |need| {
        let fields = program.input_fields.iter().filter(|(_, known)| **known == need).map(|(name, _)| name.to_string());
        fields.filter(|name| !supplied.contains(name)).collect()
    };
    let declared = program.workflow.input.iter().flat_map(|declared| &declared.0);
    Wanted {
        required: needed(Need::Required),
        optional: needed(Need::Optional),
        numbers: declared.filter(|(_, field)| field.is_number()).map(|(name, _)| name.to_string()).collect(),
        reads_all: program.reads_whole_input(),
    }
}

/// What is wrong with a row. An error is the workflow's to mend, so it cannot be left to that row alone.
fn check(row: &Row, reader: &RowReader, program: &Program) -> Result<Option<String>> {
    match reader.row(row) {
        Ok(input) => program.check_tests(&input).map(|()| None).with_context(|| format!("line {}", row.0)),
        Err(failure) => Ok(Some(format!("line {}: {failure}", row.0))),
    }
}

fn check_clashes(batch: &Batch, supplied: &[String]) -> Result<()> {
    let is_column = |name: &&String| batch.columns.iter().any(|column| same_column(column, name));
    let results = batch.result_columns.clone().unwrap_or_else(|| vec![RESULT_COLUMN.into()]);
    if results.iter().any(|name| name == ERROR_COLUMN) {
        bail!("the workflow's result has a field `{ERROR_COLUMN}`, which is where failures go; rename it");
    }
    if let Some(name) = results.iter().find(is_column) {
        bail!(
            "it has a column `{name}`, and so has the output; rename the column, or name the result's fields in `output`"
        );
    }
    if let Some(name) = supplied.iter().find(is_column) {
        bail!("it has a column `{name}`, which --set or --input also supplies; leave out one of the two");
    }
    Ok(())
}
