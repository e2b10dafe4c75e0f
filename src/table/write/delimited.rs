use std::borrow::Cow;
use std::io::Write;

use anyhow::Result;
use fanfold_common::run::RowResult;
use serde_json::value::RawValue;

use super::{Cell, Columns, Writer};

pub struct DelimitedWriter {
    columns: Columns,
    out: csv::Writer<Box<dyn Write + Send>>,
}

impl DelimitedWriter {
    pub fn new(columns: Columns, delimiter: u8, out: Box<dyn Write + Send>) -> Result<Self> {
        let mut out = csv::WriterBuilder::new().delimiter(delimiter).buffer_capacity(1 << 16).from_writer(out);
        columns.own.iter().try_for_each(|name| out.write_field(name))?;
        out.write_record(columns.generated().into_iter().map(|name| defused(name.into()).into_owned()))?;
        Ok(Self { columns, out })
    }
}

/// A leading apostrophe keeps a spreadsheet from running text as a formula. A signed number is no formula.
fn defused(text: Cow<str>) -> Cow<str> {
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@']) || text.starts_with(['\t', '\r']);
    if is_formula && !text.parse::<f64>().is_ok_and(f64::is_finite) { format!("'{text}").into() } else { text }
}

fn text(cell: Cell) -> Cow<str> {
    match cell {
        Cell::Empty => "".into(),
        Cell::Text(text) => text,
        Cell::Json(json) => json.into(),
    }
}

impl Writer for DelimitedWriter {
    fn write(&mut self, row: &RawValue, result: Option<&RowResult>) -> Result<()> {
        let generated = self.columns.generated_cells(result).into_iter().map(text).map(defused);
        for cell in self.columns.own_cells(row).map(text).chain(generated) {
            self.out.write_field(cell.as_bytes())?;
        }
        Ok(self.out.write_record(None::<&[u8]>)?)
    }

    fn flush(&mut self) -> Result<()> {
        Ok(self.out.flush()?)
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        self.flush()
    }
}
