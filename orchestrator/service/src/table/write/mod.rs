//! Writes one output row for each input row: its own fields, then its result's, then `_error`.

mod delimited;
mod json;
mod xlsx;

use std::borrow::Cow;
use std::io::Write;

use anyhow::{Result, bail};
use fanfold_common::run::{Batch, FileFacts, Row, RowResult};
use indexmap::IndexMap;
use serde_json::value::RawValue;

pub use self::xlsx::check_fit as check_xlsx_fit;
use super::{ERROR_COLUMN, Format, INPUT_COLUMN, RESULT_COLUMN};

pub trait Writer {
    /// Without a result, the row is written as it was read.
    fn write(&mut self, row: &RawValue, result: Option<&RowResult>) -> Result<()>;
    /// Passes on what has been written so far, where the format allows.
    fn flush(&mut self) -> Result<()>;
    /// Returns how many cells were marked with `'`.
    fn finish(self: Box<Self>) -> Result<u64>;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Content {
    WithResults,
    /// The table is valid input again.
    InputOnly,
}

pub fn writer(format: Format, batch: &Batch, content: Content, out: Box<dyn Write + Send>) -> Result<Box<dyn Writer>> {
    let columns = Columns::of(batch, content);
    let has_mark = batch.file.has_byte_order_mark;
    Ok(match format {
        Format::Jsonl | Format::Json => Box::new(json::JsonWriter::new(columns, format, out)),
        Format::Csv => Box::new(delimited::DelimitedWriter::new(columns, b',', has_mark, out)?),
        Format::Tsv => Box::new(delimited::DelimitedWriter::new(columns, b'\t', has_mark, out)?),
        Format::Xlsx => Box::new(xlsx::XlsxWriter::new(columns, batch, out)?),
        Format::Lines => bail!("a batch cannot be written as plain lines"),
    })
}

type Fields<'j> = IndexMap<Cow<'j, str>, &'j RawValue>;

/// The fields of an object, or else the value itself under the name `otherwise`.
fn fields<'j>(json: &'j RawValue, otherwise: &'static str) -> Fields<'j> {
    let of_object = json.get().starts_with('{').then(|| serde_json::from_str(json.get()).ok()).flatten();
    of_object.unwrap_or_else(|| [(otherwise.into(), json)].into())
}

fn error_text(result: &RowResult) -> Option<String> {
    (!result.errors.is_empty()).then(|| Vec::from_iter(result.errors.iter().map(ToString::to_string)).join("; "))
}

struct Columns {
    own: Vec<String>,
    /// What the input's own `_error` is called, if it has one that says something.
    earlier_error: Option<String>,
    results: Option<Vec<String>>,
    with_results: bool,
}

enum Cell<'j> {
    Empty,
    Text(Cow<'j, str>),
    /// A number, a boolean, a list or an object.
    Json(&'j str),
}

/// Notes what a row means for the output: an earlier run's error, or a cell that no sheet can hold.
pub fn note_row(facts: &mut FileFacts, Row(line, row, _): &Row) {
    let may_have_error = !facts.has_errors && row.get().contains("\"_error\"");
    let may_be_oversize = facts.oversize_cell.is_none() && row.get().len() > xlsx::LONGEST_CELL;
    if !may_have_error && !may_be_oversize {
        return;
    }
    for (name, value) in fields(row, INPUT_COLUMN) {
        let text = Cell::of(Some(value)).into_text();
        facts.has_errors |= name == ERROR_COLUMN && !text.is_empty();
        if may_be_oversize && text.encode_utf16().count() > xlsx::LONGEST_CELL {
            facts.oversize_cell = Some((*line, name.into_owned()));
        }
    }
}

impl<'j> Cell<'j> {
    fn into_text(self) -> Cow<'j, str> {
        match self {
            Self::Empty => "".into(),
            Self::Text(text) => text,
            Self::Json(json) => json.into(),
        }
    }

    fn of(json: Option<&'j RawValue>) -> Self {
        match json.map(RawValue::get) {
            None | Some("null") => Self::Empty,
            Some(text) if text.starts_with('"') && !text.contains('\\') => Self::Text(text[1..text.len() - 1].into()),
            Some(json) => serde_json::from_str::<String>(json).map_or(Self::Json(json), |text| Self::Text(text.into())),
        }
    }
}

impl Columns {
    fn of(batch: &Batch, content: Content) -> Self {
        let with_results = content == Content::WithResults;
        let mut own = batch.columns.clone();
        let results = batch.result_columns.clone();
        own.retain(|name| name != ERROR_COLUMN || batch.file.has_errors || !with_results);
        let is_free = |name: &String| !own.iter().chain(results.iter().flatten()).any(|taken| taken == name);
        let free_name = (1..).map(|number| format!("{ERROR_COLUMN}_{number}")).find(is_free);
        Self { earlier_error: free_name.filter(|_| with_results && batch.file.has_errors), own, results, with_results }
    }

    /// The names under which the row's own columns are written.
    fn own_names(&self) -> impl Iterator<Item = &str> {
        self.own
            .iter()
            .map(|name| self.earlier_error.as_ref().filter(|_| name == ERROR_COLUMN).unwrap_or(name).as_str())
    }

    /// The names of the columns after the row's own.
    fn generated(&self) -> Vec<&str> {
        let results =
            self.results.as_ref().map_or(vec![RESULT_COLUMN], |names| names.iter().map(String::as_str).collect());
        results.into_iter().chain([ERROR_COLUMN]).filter(|_| self.with_results).collect()
    }

    fn own_cells<'j>(&self, row: &'j RawValue) -> impl Iterator<Item = Cell<'j>> {
        let fields = fields(row, INPUT_COLUMN);
        self.own.iter().map(move |name| Cell::of(fields.get(name.as_str()).copied()))
    }

    fn generated_cells<'j>(&self, result: Option<&'j RowResult>) -> Vec<Cell<'j>> {
        let Some(result) = result else { return Vec::new() };
        let value = result.value.as_deref();
        let mut cells = match &self.results {
            Some(names) => {
                let fields = value.map(|value| fields(value, RESULT_COLUMN)).unwrap_or_default();
                names.iter().map(|name| Cell::of(fields.get(name.as_str()).copied())).collect()
            }
            None => vec![Cell::of(value)],
        };
        cells.push(error_text(result).map_or(Cell::Empty, |text| Cell::Text(text.into())));
        cells
    }
}
