//! Writes one output row for each input row: its own fields, then its result's, then `_error`.

mod delimited;
mod json;
mod xlsx;

use std::borrow::Cow;
use std::io::Write;

use anyhow::{Result, bail};
use fanfold_common::run::{Batch, RowResult};
use indexmap::IndexMap;
use serde_json::value::RawValue;

pub use self::xlsx::MOST_ROWS as MOST_XLSX_ROWS;
use super::{ERROR_COLUMN, Format, INPUT_COLUMN, RESULT_COLUMN};

pub trait Writer {
    /// Without a result, the row is written as it was read.
    fn write(&mut self, row: &RawValue, result: Option<&RowResult>) -> Result<()>;
    /// Passes on what has been written so far, where the format allows.
    fn flush(&mut self) -> Result<()>;
    fn finish(self: Box<Self>) -> Result<()>;
}

/// Without `with_results`, the table is valid input again.
pub fn writer(
    format: Format,
    batch: &Batch,
    with_results: bool,
    out: Box<dyn Write + Send>,
) -> Result<Box<dyn Writer>> {
    let columns = Columns { own: batch.columns.clone(), results: batch.result_columns.clone(), with_results };
    Ok(match format {
        Format::Jsonl | Format::Json => Box::new(json::JsonWriter::new(columns, format == Format::Json, out)),
        Format::Csv => Box::new(delimited::DelimitedWriter::new(columns, b',', out)?),
        Format::Tsv => Box::new(delimited::DelimitedWriter::new(columns, b'\t', out)?),
        Format::Xlsx => Box::new(xlsx::XlsxWriter::new(columns, &batch.numeric_columns, out)?),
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
    results: Option<Vec<String>>,
    with_results: bool,
}

enum Cell<'j> {
    Empty,
    Text(Cow<'j, str>),
    /// A number, a boolean, a list or an object.
    Json(&'j str),
}

impl<'j> Cell<'j> {
    fn of(json: Option<&'j RawValue>) -> Self {
        match json.map(RawValue::get) {
            None | Some("null") => Self::Empty,
            Some(text) if text.starts_with('"') && !text.contains('\\') => Self::Text(text[1..text.len() - 1].into()),
            Some(json) => serde_json::from_str::<String>(json).map_or(Self::Json(json), |text| Self::Text(text.into())),
        }
    }
}

impl Columns {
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
