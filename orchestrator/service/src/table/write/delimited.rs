use std::borrow::Cow;
use std::io::Write;

use anyhow::Result;
use fanfold_common::run::RowResult;
use serde_json::value::RawValue;

use super::{Cell, Columns, Writer};

pub struct DelimitedWriter {
    columns: Columns,
    out: csv::Writer<Box<dyn Write + Send>>,
    marked: u64,
}

impl DelimitedWriter {
    /// Without a byte-order mark, Excel takes the file for one in the system's own encoding.
    pub fn new(
        columns: Columns,
        delimiter: u8,
        has_byte_order_mark: bool,
        mut out: Box<dyn Write + Send>,
    ) -> Result<Self> {
        if has_byte_order_mark {
            out.write_all("\u{feff}".as_bytes())?;
        }
        let mut out = csv::WriterBuilder::new().delimiter(delimiter).buffer_capacity(1 << 16).from_writer(out);
        let mut marked = 0;
        columns.own_names().try_for_each(|name| out.write_field(name))?;
        out.write_record(columns.generated().into_iter().map(|name| as_text(name.into(), &mut marked).into_owned()))?;
        Ok(Self { columns, out, marked })
    }
}

/// A leading apostrophe keeps a spreadsheet from running text as a formula. A signed number is no formula.
fn as_text<'t>(text: Cow<'t, str>, marked: &mut u64) -> Cow<'t, str> {
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@']) || text.starts_with(['\t', '\r']);
    if !is_formula || text.parse::<f64>().is_ok_and(f64::is_finite) {
        return text;
    }
    *marked += 1;
    format!("'{text}").into()
}

impl Writer for DelimitedWriter {
    fn write(&mut self, row: &RawValue, result: Option<&RowResult>) -> Result<()> {
        let generated = self.columns.generated_cells(result).into_iter();
        let generated = generated.map(|cell| as_text(cell.into_text(), &mut self.marked));
        for cell in self.columns.own_cells(row).map(Cell::into_text).chain(generated) {
            self.out.write_field(cell.as_bytes())?;
        }
        Ok(self.out.write_record(None::<&[u8]>)?)
    }

    fn flush(&mut self) -> Result<()> {
        Ok(self.out.flush()?)
    }

    fn finish(mut self: Box<Self>) -> Result<u64> {
        self.flush().map(|()| self.marked)
    }
}
