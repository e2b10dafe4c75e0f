use std::io::Write;

use anyhow::{Context, Result};
use fanfold_common::run::RowResult;
use rust_xlsxwriter::Workbook;
use serde_json::value::RawValue;

use super::{Cell, Columns, Writer};

/// Under the header.
pub const MOST_ROWS: usize = (1 << 20) - 1;
/// A spreadsheet keeps 15 digits, so a longer integer is written as text.
const LARGEST_EXACT: f64 = 1e15;

pub struct XlsxWriter {
    columns: Columns,
    /// For each of the row's own columns, whether it held numbers in the sheet that it came from.
    is_numeric: Vec<bool>,
    workbook: Workbook,
    next_row: u32,
    out: Box<dyn Write + Send>,
}

impl XlsxWriter {
    pub fn new(columns: Columns, numeric: &[String], out: Box<dyn Write + Send>) -> Result<Self> {
        let mut workbook = Workbook::new();
        let sheet = workbook.add_worksheet_with_constant_memory()?;
        sheet.set_freeze_panes(1, 0)?.write_row(
            0,
            0,
            columns.own.iter().map(String::as_str).chain(columns.generated()),
        )?;
        let is_numeric = columns.own.iter().map(|name| numeric.contains(name)).collect();
        Ok(Self { columns, is_numeric, workbook, next_row: 1, out })
    }
}

impl Writer for XlsxWriter {
    fn write(&mut self, row: &RawValue, result: Option<&RowResult>) -> Result<()> {
        let (sheet, line) = (self.workbook.worksheet_from_index(0)?, self.next_row);
        for (cell, column) in self.columns.own_cells(row).chain(self.columns.generated_cells(result)).zip(0..) {
            let (text, is_typed) = match &cell {
                Cell::Empty => continue,
                Cell::Text(text) => (&**text, self.is_numeric.get(usize::from(column)) == Some(&true)),
                Cell::Json(json) => (*json, true),
            };
            let number = text
                .parse::<f64>()
                .ok()
                .filter(|number| number.is_finite() && (number.abs() < LARGEST_EXACT || text.contains(['.', 'e'])));
            match (is_typed, number, text.parse::<bool>()) {
                (true, Some(number), _) => sheet.write_number(line, column, number),
                (true, _, Ok(truth)) => sheet.write_boolean(line, column, truth),
                _ => sheet.write_string(line, column, text),
            }
            .with_context(|| format!("row {line} does not fit in a sheet, so write CSV or JSON Lines instead"))?;
        }
        self.next_row += 1;
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        Ok(self.out.write_all(&self.workbook.save_to_buffer()?)?)
    }
}
