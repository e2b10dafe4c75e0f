//! A worksheet. Its cells become the text that they would have in a CSV file, with dates in ISO 8601.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{Cursor, Read};

use anyhow::{Context, Result, bail};
use calamine::{DataRef, ExcelDateTime, Reader, SheetType, SheetVisible, Xlsx, XlsxCellFormula};
use csv::StringRecord;

use super::grid::{self, Fit, Record};
use super::{Layout, Sink, Wanted};

type Workbook = Xlsx<Cursor<Vec<u8>>>;

/// For each column, the last line on which it holds each kind of cell.
#[derive(Default)]
struct LastLines {
    /// Anything but a number or a boolean.
    of_text: RefCell<BTreeMap<usize, u64>>,
    of_dates: RefCell<BTreeMap<usize, u64>>,
}

pub fn read(mut file: impl Read, sheet: Option<&str>, wanted: &Wanted, sink: Sink) -> Result<Layout> {
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    let mut workbook =
        Xlsx::new(Cursor::new(bytes)).context("save it as an .xlsx workbook without a password; it cannot be read")?;
    let sheet = choose_sheet(&mut workbook, sheet, wanted)?;
    let last_lines = LastLines::default();
    let mut first_line = None;
    let mut noting_sink = |row: fanfold_common::run::Row| {
        first_line.get_or_insert(row.0);
        sink(row)
    };
    let mut layout = grid::read(records(&mut workbook, &sheet, &last_lines)?, wanted, &mut noting_sink)?;
    for (at, name) in layout.columns.iter().enumerate() {
        let has = |lines: &RefCell<BTreeMap<usize, u64>>| lines.borrow().get(&at).copied() >= first_line;
        if has(&last_lines.of_dates) {
            layout.file.date_columns.push(name.clone());
        } else if !has(&last_lines.of_text) {
            layout.numeric.push(name.clone());
        }
    }
    Ok(layout)
}

fn choose_sheet(workbook: &mut Workbook, named: Option<&str>, wanted: &Wanted) -> Result<String> {
    let names = workbook.sheet_names();
    if let Some(named) = named {
        let found = names.iter().find(|name| name.eq_ignore_ascii_case(named));
        return found
            .cloned()
            .with_context(|| format!("it has no sheet `{named}`; choose from `{}`", names.join("`, `")));
    }
    let visible = workbook
        .sheets_metadata()
        .iter()
        .filter(|sheet| sheet.visible == SheetVisible::Visible && sheet.typ == SheetType::WorkSheet);
    let mut tables = Vec::new();
    for name in Vec::from_iter(visible.map(|sheet| sheet.name.clone())) {
        let sample: Vec<_> =
            records(workbook, &name, &LastLines::default())?.take(grid::SAMPLE_RECORDS).collect::<Result<_>>()?;
        if sample.len() > 1 {
            tables.push((name, Fit::of(&sample, wanted).has_names()));
        }
    }
    if tables.iter().any(|(_, has_names)| *has_names) {
        tables.retain(|(_, has_names)| *has_names);
    }
    match &tables[..] {
        [] => names.first().cloned().context("it has no sheets"),
        [(only, _)] => Ok(only.clone()),
        _ => bail!(
            "it has tables in `{}`; say which with --sheet",
            Vec::from_iter(tables.iter().map(|(name, _)| &**name)).join("`, `")
        ),
    }
}

fn records<'w>(
    workbook: &'w mut Workbook,
    sheet: &str,
    last_lines: &'w LastLines,
) -> Result<impl Iterator<Item = Result<Record>> + use<'w>> {
    let mut reader = workbook.worksheet_cells_reader(sheet)?;
    let cells = std::iter::from_fn(move || reader.next_cell_with_formula().transpose()).map(|cell| {
        let XlsxCellFormula { pos, value, formula } = cell?;
        let is_uncalculated = formula.is_some() && value == DataRef::Empty;
        anyhow::ensure!(
            !is_uncalculated,
            "line {} has a formula with no value; open the file in a spreadsheet and save it",
            pos.0 + 1
        );
        Ok((pos, value))
    });
    let mut cells = cells.filter(|cell| !matches!(cell, Ok((_, DataRef::Empty)))).peekable();
    // A sheet leaves out empty cells, so rows are padded. At least two cells keep a title from looking like a header.
    let mut width = 2;
    Ok(std::iter::from_fn(move || {
        let row = match cells.peek()? {
            Ok(((row, _), _)) => *row,
            Err(_) => return cells.next()?.err().map(Err),
        };
        let line = u64::from(row) + 1;
        let mut texts = Vec::new();
        while let Some(Ok(((_, at), value))) =
            cells.next_if(|cell| cell.as_ref().is_ok_and(|(place, _)| place.0 == row))
        {
            if !matches!(value, DataRef::Int(_) | DataRef::Float(_) | DataRef::Bool(_)) {
                last_lines.of_text.borrow_mut().insert(at as usize, line);
            }
            if matches!(value, DataRef::DateTime(_) | DataRef::DateTimeIso(_)) {
                last_lines.of_dates.borrow_mut().insert(at as usize, line);
            }
            texts.resize(at as usize, String::new());
            texts.push(text(&value));
        }
        width = width.max(texts.len());
        texts.resize(width, String::new());
        Some(Ok(Record::new(line, StringRecord::from(texts))))
    }))
}

fn text(cell: &DataRef) -> String {
    match cell {
        DataRef::Int(number) => number.to_string(),
        DataRef::Float(number) => number.to_string(),
        DataRef::String(text) | DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => text.clone(),
        DataRef::SharedString(text) => (*text).into(),
        DataRef::Bool(truth) => truth.to_string(),
        DataRef::DateTime(moment) => iso(moment),
        DataRef::Error(error) => error.to_string(),
        DataRef::Empty => String::new(),
    }
}

fn iso(moment: &ExcelDateTime) -> String {
    if moment.is_duration() || moment.as_f64() < 1.0 {
        let seconds = (moment.as_f64().abs() * 86_400.0).round() as u64;
        let sign = if moment.as_f64() < 0.0 { "-" } else { "" };
        return format!("{sign}{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
    }
    let (year, month, day, hour, minute, second, milli) = moment.to_ymd_hms_milli();
    let time = match (hour, minute, second, milli) {
        (0, 0, 0, 0) => String::new(),
        (.., 0) => format!("T{hour:02}:{minute:02}:{second:02}"),
        _ => format!("T{hour:02}:{minute:02}:{second:02}.{milli:03}"),
    };
    format!("{year:04}-{month:02}-{day:02}{time}")
}
