//! From rows of cells to rows with named fields: finds the header, under any title, and holds each row to it.

use anyhow::{Result, bail};
use csv::StringRecord;
use fanfold_common::run::Row;
use fanfold_common::to_json;
use fanfold_orchestrator::language::input::same_column;
use serde::Serialize;

use super::{Layout, Sink, Wanted};

pub const SAMPLE_RECORDS: usize = 50;
const MOST_TITLE_RECORDS: usize = 12;

pub struct Record {
    pub line: u64,
    pub cells: StringRecord,
}

impl Record {
    fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.trim().is_empty()).count()
    }

    /// Up to the last cell that is not empty.
    fn width(&self) -> usize {
        self.cells.len() - self.cells.iter().rev().take_while(|cell| cell.trim().is_empty()).count()
    }

    /// A lone `""` is how an empty cell is written in a table of one column, so that is a row.
    fn is_blank(&self) -> bool {
        self.cells.as_slice().trim().is_empty() && !(self.cells.len() == 1 && self.cells[0].is_empty())
    }

    fn names(&self, columns: &[String]) -> usize {
        columns.iter().filter(|column| self.cells.iter().any(|cell| same_column(cell, column))).count()
    }

    fn last_line(&self) -> u64 {
        self.line + self.cells.as_slice().matches('\n').count() as u64
    }
}

/// The position of the header among the first records, none of them blank.
fn find_header(records: &[&Record], wanted: &Wanted) -> usize {
    // Anything above a header must look like a title, or a row of data that happens to name a column would become one.
    let follows_gap = |at: usize| records[at].line > records[at - 1].last_line() + 1;
    let is_under_title = |at: usize| {
        let (above, cells) = (&records[..at], records[at].filled());
        let is_another_table = at > 1 && above.iter().all(|record| record.filled() == cells);
        above.iter().all(|title| title.filled() < cells) || follows_gap(at) && !is_another_table
    };
    let candidates = || (0..records.len().min(MOST_TITLE_RECORDS)).filter(|at| *at == 0 || is_under_title(*at));
    let named = |at: &usize| records[*at].names(&wanted.required) + records[*at].names(&wanted.optional);
    // A title may be the name of a column too, but it is narrower.
    if let Some(best) = candidates().rev().max_by_key(|at| (named(at), records[*at].width())).filter(|at| named(at) > 0)
    {
        return best;
    }
    // With no names to go by, a title is narrower than the table, and either padded or set off by a blank line.
    let widest = records.iter().map(|record| record.width()).max().unwrap_or(0);
    let is_title = |at: usize| {
        let is_padded = |title: &&Record| title.width() == 1 && title.cells.len() > 1;
        records[..at].iter().all(|title| title.width() < widest)
            && (follows_gap(at) || records[..at].iter().all(is_padded))
    };
    candidates().find(|at| records[*at].width() == widest && (*at == 0 || is_title(*at))).unwrap_or(0)
}

/// How well some records read as a table. The greater is the better.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fit {
    named: usize,
    /// Whether most records have several cells, or else the header is one wanted column.
    is_plausible: bool,
    is_even: bool,
    columns: usize,
}

impl Fit {
    pub fn of(sample: &[Record], wanted: &Wanted) -> Self {
        let records = Vec::from_iter(sample.iter().filter(|record| !record.is_blank()));
        let table = &records[find_header(&records, wanted)..];
        let Some(header) = table.first() else { return Self::default() };
        let named = header.names(&wanted.required) + header.names(&wanted.optional);
        let split = table.iter().filter(|record| record.cells.len() > 1).count();
        Self {
            named,
            is_plausible: named > 0 || header.cells.len() > 1 || split * 2 > table.len(),
            is_even: table.iter().all(|record| fits(record, header.width())),
            columns: header.cells.len(),
        }
    }

    pub fn has_names(self) -> bool {
        self.named > 0
    }

    pub fn is_one_column(self) -> bool {
        self.columns == 1 && self.is_even
    }

    pub fn splits(self) -> bool {
        self.columns > 1
    }
}

fn fits(record: &Record, columns: usize) -> bool {
    record.cells.len() >= columns && record.width() <= columns
}

pub fn read(records: impl Iterator<Item = Result<Record>>, wanted: &Wanted, sink: Sink) -> Result<Layout> {
    let mut records = records.filter(|record| !record.as_ref().is_ok_and(Record::is_blank)).peekable();
    let sample = Vec::from_iter(std::iter::from_fn(|| records.next_if(Result::is_ok)?.ok()).take(SAMPLE_RECORDS));
    let at = find_header(&Vec::from_iter(&sample), wanted);
    let mut records = sample.into_iter().skip(at).map(Ok).chain(records);
    let Some(header) = records.next().transpose()? else { return Ok(Layout::default()) };
    if at > 0 {
        tracing::info!("taking line {} for the header, and what is above it for a title", header.line);
    }
    let columns = columns(&header, wanted)?;
    for record in records {
        let record = record?;
        if !fits(&record, columns.len()) {
            let remedy = match record.cells.len() < columns.len() {
                true => "give it a cell for every column, even an empty one",
                false => {
                    "name every column, put a cell that holds the separator in quotes with no space before them, and leave a blank line under a title"
                }
            };
            let (line, cells) = (record.line, record.cells.len());
            bail!(
                "line {line} has {cells} cells, but the header on line {} names {} columns; {remedy}",
                header.line,
                columns.len()
            );
        }
        if sink(Row(record.line, to_json(&Fields(&columns, &record.cells))))?.is_break() {
            break;
        }
    }
    Ok(Layout { columns, ..Layout::default() })
}

fn columns(header: &Record, wanted: &Wanted) -> Result<Vec<String>> {
    let name = |(at, cell): (usize, &str)| {
        if cell.trim().is_empty() { format!("column_{}", at + 1) } else { cell.trim().to_owned() }
    };
    let columns = Vec::from_iter(header.cells.iter().take(header.width()).enumerate().map(name));
    let mut seen = std::collections::HashSet::new();
    let is_ambiguous = |name: &&String| {
        !columns.contains(name) && columns.iter().filter(|column| same_column(column, name)).count() > 1
    };
    let twice = columns.iter().find(|column| !seen.insert(*column));
    if let Some(name) = twice.or_else(|| wanted.required.iter().chain(&wanted.optional).find(is_ambiguous)) {
        bail!("the header on line {} has two columns named `{name}`; rename one", header.line);
    }
    wanted.check(&columns)?;
    Ok(columns)
}

struct Fields<'r>(&'r [String], &'r StringRecord);

impl Serialize for Fields<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().zip(self.1))
    }
}
