use std::io::Write;

use anyhow::{Context, Result, bail};
use fanfold_common::run::{Batch, RowResult};
use rust_xlsxwriter::{ExcelDateTime, Format, Workbook};
use serde_json::value::RawValue;

use super::{Cell, Columns, Writer};

/// Under the header.
const MOST_ROWS: usize = (1 << 20) - 1;
const MOST_COLUMNS: usize = 1 << 14;
pub const LONGEST_CELL: usize = 32_767;
/// A spreadsheet keeps 15 digits, so a longer integer is written as text.
const LARGEST_EXACT: f64 = 1e15;
/// In a narrower column a spreadsheet shows a date and time as `####`.
const DATE_WIDTH: u8 = 20;

pub struct XlsxWriter {
    columns: Columns,
    /// For each of the row's own columns, what it held in the sheet that it came from.
    kinds: Vec<Kind>,
    workbook: Workbook,
    next_row: u32,
    out: Box<dyn Write + Send>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Text,
    Numbers,
    Dates,
}

/// Fails if the input already shows that its output cannot be a sheet.
pub fn check_fit(batch: &Batch, rows: usize) -> Result<()> {
    let columns = Columns::of(batch, super::Content::WithResults);
    let excess = match &batch.file.oversize_cell {
        _ if rows > MOST_ROWS => format!("a sheet holds at most {MOST_ROWS} rows"),
        _ if columns.own.len() + columns.generated().len() > MOST_COLUMNS => {
            format!("a sheet holds at most {MOST_COLUMNS} columns")
        }
        Some((line, column)) => {
            format!("`{column}` on line {line} is longer than the {LONGEST_CELL} characters that an xlsx cell holds")
        }
        None => return Ok(()),
    };
    bail!("{excess}; write .csv or .jsonl instead")
}

impl XlsxWriter {
    pub fn new(columns: Columns, batch: &Batch, out: Box<dyn Write + Send>) -> Result<Self> {
        let kind = |name| match name {
            _ if batch.file.date_columns.contains(name) => Kind::Dates,
            _ if batch.numeric_columns.contains(name) => Kind::Numbers,
            _ => Kind::Text,
        };
        let kinds = Vec::from_iter(columns.own.iter().map(kind));
        let mut workbook = Workbook::new();
        let sheet = workbook.add_worksheet_with_constant_memory()?;
        for (_, column) in kinds.iter().zip(0..).filter(|(kind, _)| **kind == Kind::Dates) {
            sheet.set_column_width(column, DATE_WIDTH)?;
        }
        sheet.set_freeze_panes(1, 0)?.write_row(0, 0, columns.own_names().chain(columns.generated()))?;
        Ok(Self { columns, kinds, workbook, next_row: 1, out })
    }
}

/// The number and the format of a date, a time or a duration, in the form in which a sheet's are read.
fn moment(text: &str) -> Option<(f64, Format)> {
    let numbers = Vec::from_iter(text.split(['-', 'T', ':']).map(|part| part.parse::<f64>().ok()));
    let date = |year, month, day| Some(ExcelDateTime::from_ymd(year as u16, month as u8, day as u8).ok()?.to_excel());
    let time = |hours: f64, minutes: f64, seconds: f64| (hours * 3600.0 + minutes * 60.0 + seconds) / 86_400.0;
    let (number, format) = match numbers.into_iter().collect::<Option<Vec<_>>>()?[..] {
        [hours, minutes, seconds] if !text.contains('-') => (time(hours, minutes, seconds), "[hh]:mm:ss"),
        [year, month, day] if text.len() == 10 => (date(year, month, day)?, "yyyy-mm-dd"),
        [year, month, day, hours, minutes, seconds] => {
            (date(year, month, day)? + time(hours, minutes, seconds), "yyyy-mm-dd hh:mm:ss")
        }
        _ => return None,
    };
    let format = if format.starts_with('[') && number < 1.0 { "hh:mm:ss" } else { format };
    Some((number, Format::new().set_num_format(format)))
}

impl Writer for XlsxWriter {
    fn write(&mut self, row: &RawValue, result: Option<&RowResult>) -> Result<()> {
        let sheet = self.workbook.worksheet_from_index(0)?;
        let line = self.next_row;
        for (cell, column) in self.columns.own_cells(row).chain(self.columns.generated_cells(result)).zip(0..) {
            let (text, kind) = match &cell {
                Cell::Empty => continue,
                Cell::Text(text) => (&**text, self.kinds.get(usize::from(column)).copied().unwrap_or(Kind::Text)),
                Cell::Json(json) => (*json, Kind::Numbers),
            };
            let number = text
                .parse::<f64>()
                .ok()
                .filter(|number| number.is_finite() && (number.abs() < LARGEST_EXACT || text.contains(['.', 'e'])));
            match (kind, number, text.parse::<bool>()) {
                (Kind::Dates, ..) if let Some((number, format)) = moment(text) => {
                    sheet.write_number_with_format(line, column, number, &format)
                }
                (Kind::Numbers, Some(number), _) => sheet.write_number(line, column, number),
                (Kind::Numbers, _, Ok(truth)) => sheet.write_boolean(line, column, truth),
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

    fn finish(mut self: Box<Self>) -> Result<u64> {
        self.out.write_all(&self.workbook.save_to_buffer()?)?;
        Ok(0)
    }
}
