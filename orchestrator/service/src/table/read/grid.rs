//! From rows of cells to rows with named fields: finds the header, under any title, and holds each row to it.

use std::borrow::Cow;
use std::cell::Cell;
use std::collections::{HashMap, HashSet};

use anyhow::{Result, bail};
use csv::StringRecord;
use fanfold_common::run::{FileFacts, Row};
use fanfold_common::to_json;
use fanfold_language::input::same_column;
use serde::Serialize;

use super::dialect::Marks;
use super::{Layout, Sink, Wanted};

pub const SAMPLE_RECORDS: usize = 50;
const MOST_TITLE_RECORDS: usize = 12;

pub struct Record {
    pub line: u64,
    pub cells: StringRecord,
    /// Why it could not be read as it was meant.
    pub problem: Option<String>,
    pub marks: Marks,
}

impl Record {
    pub fn new(line: u64, cells: StringRecord) -> Self {
        Self { line, cells, problem: None, marks: Marks::default() }
    }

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

    /// A table that was copied out of Markdown stands between two of these.
    fn is_fence(&self) -> bool {
        self.width() == 1 && self.cells[0].starts_with("```") && !self.cells[0].trim_end().contains([' ', '\n'])
    }

    /// What it looks like, if not like data. Only a person can tell, so it is still a row.
    fn likeness(&self, is_first: bool) -> Option<&'static str> {
        let mut filled = self.cells.iter().map(str::trim).filter(|cell| !cell.is_empty());
        if is_first {
            let is_unit =
                |cell: &str| cell.starts_with('(') && cell.ends_with(')') || !cell.contains(char::is_alphanumeric);
            return (self.cells.len() > 1 && filled.all(is_unit)).then_some("units");
        }
        let label = filled.next()?.trim_end_matches(':');
        ["total", "totals", "grand total", "sum"]
            .iter()
            .any(|word| label.eq_ignore_ascii_case(word))
            .then_some("totals")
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
        let above = &records[..at];
        let cells = records[at].filled();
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

/// Whether a space follows each separator of the header and most below it, or all below it where some cell is quoted.
pub fn is_spaced(sample: &[Record], wanted: &Wanted) -> bool {
    let records = Vec::from_iter(sample.iter().filter(|record| !record.is_blank()));
    let Some((header, rows)) = records[find_header(&records, wanted)..].split_first() else { return false };
    let spaced: usize = rows.iter().map(|row| row.marks.spaced_cells).sum();
    let unspaced: usize = rows.iter().map(|row| row.marks.unspaced_cells).sum();
    match header.marks {
        Marks { spaced_cells: 1.., unspaced_cells: 0, .. } => spaced >= unspaced,
        _ => unspaced == 0 && rows.iter().any(|row| row.marks.has_quote_after_space),
    }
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
    let last_line = Cell::new(0);
    let records = records.inspect(|record| record.iter().for_each(|record| last_line.set(record.line)));
    let mut records = records.filter(|record| !record.as_ref().is_ok_and(Record::is_blank)).peekable();
    let sample = Vec::from_iter(std::iter::from_fn(|| records.next_if(Result::is_ok)?.ok()).take(SAMPLE_RECORDS));
    let at = find_header(&Vec::from_iter(&sample), wanted);
    let is_fenced = sample[..at].iter().any(Record::is_fence);
    let records = sample.into_iter().skip(at).map(Ok).chain(records);
    let mut records = records.filter(|record| !(is_fenced && record.as_ref().is_ok_and(Record::is_fence))).peekable();
    let Some(header) = records.next().transpose()? else { return Ok(Layout::default()) };
    let columns = columns(&header, wanted)?;
    let mut file = FileFacts::default();
    let mut read_through = header.last_line();
    let mut notes = Vec::from_iter(
        (at > 0).then(|| format!("taking line {} for the header, and what is above it for a title", header.line)),
    );
    while let Some(record) = records.next().transpose()? {
        let is_first = read_through == header.last_line();
        if let Some(likeness) = (is_first || records.peek().is_none()).then(|| record.likeness(is_first)).flatten() {
            notes.push(format!(
                "line {} looks like {likeness}, but is run as a row; delete it if it is none",
                record.line
            ));
        }
        file.blank_rows += record.line.saturating_sub(read_through + 1);
        read_through = record.last_line();
        let problem = record.problem.clone().or_else(|| misfit(&record, &columns, header.line, wanted));
        file.short_rows += u64::from(problem.is_none() && record.cells.len() < columns.len());
        if sink(Row(record.line, to_json(&Fields(&columns, &record)), problem))?.is_break() {
            last_line.set(read_through);
            break;
        }
    }
    file.blank_rows += last_line.get().saturating_sub(read_through + u64::from(is_fenced));
    Ok(Layout { columns, notes, file, ..Layout::default() })
}

/// A row may omit its last cells, as some programs do when they are empty, unless the workflow reads one.
fn misfit(record: &Record, columns: &[String], header_line: u64, wanted: &Wanted) -> Option<String> {
    let omitted = columns.get(record.cells.len()..).unwrap_or_default();
    let remedy = match omitted.iter().find(|column| wanted.reads_all || wanted.has(column)) {
        Some(column) => format!("the workflow reads `{column}`, so give it that cell, even an empty one"),
        None if record.width() <= columns.len() => return None,
        None if ['"', '\\'].iter().all(|mark| record.cells.as_slice().contains(*mark)) => {
            "if a backslash escapes its quotes, add --quotes backslash".into()
        }
        None => {
            "name every column, put a cell that holds the separator in quotes, and leave a blank line under a title"
                .into()
        }
    };
    let line = record.line;
    let cells = record.cells.len();
    let count = columns.len();
    Some(format!("line {line} has {cells} cells, but the header on line {header_line} names {count} columns; {remedy}"))
}

/// A column with no name gets one, and so does each after the first of those that share a name.
fn columns(header: &Record, wanted: &Wanted) -> Result<Vec<String>> {
    if let Some(problem) = &header.problem {
        bail!("{problem}");
    }
    let name = |(at, cell): (usize, &str)| {
        if cell.trim().is_empty() { format!("column_{}", at + 1) } else { cell.trim().to_owned() }
    };
    let written = Vec::from_iter(header.cells.iter().take(header.width()).enumerate().map(name));
    for name in wanted.names() {
        let count = |is_match: &dyn Fn(&String) -> bool| written.iter().filter(|column| is_match(column)).count();
        let line = header.line;
        let exact = count(&|column| column == name);
        if exact > 1 {
            bail!(
                "the header on line {line} has two columns named `{name}`; read `{name}_1` or `{name}_2`, or rename one"
            );
        }
        if exact == 0 && count(&|column| same_column(column, name)) > 1 {
            bail!(
                "the header on line {line} has two columns named `{name}`; spell it as the one that is meant is spelt"
            );
        }
    }
    let mut taken = HashSet::<String>::from_iter(written.clone());
    let mut copies = HashMap::new();
    let mut columns = Vec::new();
    for name in &written {
        let copy = copies.entry(name).and_modify(|copy| *copy += 1).or_insert(1);
        let is_numbered = |first: &String| {
            wanted.has(first) && !taken.contains(first) && written.iter().filter(|other| *other == name).count() > 1
        };
        if *copy == 1 && !is_numbered(&format!("{name}_1")) {
            columns.push(name.clone());
            continue;
        }
        while !taken.insert(format!("{name}_{copy}")) {
            *copy += 1;
        }
        columns.push(format!("{name}_{copy}"));
    }
    wanted.check(&columns)?;
    Ok(columns)
}

struct Fields<'r>(&'r [String], &'r Record);

/// A row that has too many cells keeps them all in its last column.
impl Serialize for Fields<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(columns, record) = *self;
        let cell = |at: usize| match record.cells.get(at) {
            Some(_) if at + 1 == columns.len() && record.width() > columns.len() => {
                Cow::Owned(Vec::from_iter(record.cells.iter().skip(at)).join(","))
            }
            cell => Cow::Borrowed(cell.unwrap_or_default()),
        };
        serializer.collect_map(columns.iter().enumerate().map(|(at, column)| (column, cell(at))))
    }
}
