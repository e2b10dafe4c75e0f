//! CSV and TSV: works out a file's dialect, and reads its records.

use std::collections::BTreeMap;
use std::io::BufRead;
use std::ops::ControlFlow;

use anyhow::{Result, bail};
use csv::{ByteRecord, ReaderBuilder, StringRecord};
use fanfold_common::run::{DecimalMark, Row};
use fanfold_language::cell::Readings;
use fanfold_language::input::same_column;

use super::content::Content;
use super::dialect::{Dialect, Filter, Quotes, RecordStart, Spaces};
use super::grid::{Fit, Record};
use super::{Layout, NOT_UTF8, Sink, Source, Wanted, grid};
use crate::table::Format;

const SEPARATORS: [u8; 4] = *b",;\t|";
/// Splits nothing, so that in a table of one column a comma is only a comma.
const NO_SEPARATOR: u8 = 0;

pub fn read(source: &Source, text: impl BufRead, dialect: Dialect, wanted: &Wanted, sink: Sink) -> Result<Layout> {
    let may_be_plain = dialect.delimiter == b'\t' && source.quotes.is_none();
    let checked = records(text, dialect).map(|record| match record {
        Ok(Record { line, cells, .. }) if may_be_plain && could_be_several_rows(&cells) => bail!(
            "line {line} opens a quote that a later line closes, so the lines between could be one row or several; \
             say which with --quotes double or --quotes none"
        ),
        record => record,
    });
    grid::read(checked, wanted, sink)
}

fn records(text: impl BufRead, dialect: Dialect) -> impl Iterator<Item = Result<Record>> {
    let mut reader = ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(dialect.delimiter)
        .quoting(dialect.quotes != Quotes::None)
        .from_reader(Filter::new(text, dialect));
    let mut bytes = ByteRecord::new();
    let mut has_ended = false;
    let mut next = move || {
        if has_ended || !reader.read_byte_record(&mut bytes)? {
            // The crate passes over empty lines, so a blank record marks where the last of them is.
            let last = Record::new(reader.get_ref().lines(), StringRecord::new());
            return Ok((!std::mem::replace(&mut has_ended, true)).then_some(last));
        }
        let RecordStart { line, problem, marks } = reader.get_mut().next_record().unwrap_or_default();
        Ok(Some(match StringRecord::from_byte_record(bytes.clone()) {
            Ok(cells) => Record { line, cells, problem, marks },
            Err(error) => {
                let cells = StringRecord::from_byte_record_lossy(error.into_byte_record());
                Record { line, cells, problem: Some(format!("line {line} {NOT_UTF8}")), marks }
            }
        }))
    };
    std::iter::from_fn(move || next().transpose())
}

/// Some programs write TSV with quoting, and others take a quote for any other character.
fn could_be_several_rows(cells: &StringRecord) -> bool {
    let is_whole_row = |line: &str| line.is_empty() || line.split('\t').count() == cells.len();
    cells.as_slice().contains('\t')
        && cells.as_slice().contains('\n')
        && Vec::from_iter(cells).join("\t").lines().all(is_whole_row)
}

/// Takes what the options say, and works out the rest.
pub fn dialect(source: &Source, content: &Content, wanted: &Wanted) -> Result<Dialect> {
    let sample = content.sample()?;
    let quotes = source.quotes.unwrap_or(Quotes::Double);
    let first = |dialect| Vec::from_iter(records(&*sample, dialect).map_while(Result::ok).take(grid::SAMPLE_RECORDS));
    let with = |delimiter| {
        let skipping = Dialect { delimiter, quotes, spaces: Some(Spaces::Skip) };
        let shown = || match delimiter {
            b'\t' => Some(Spaces::Keep),
            _ => grid::is_spaced(&first(skipping), wanted).then_some(Spaces::Skip),
        };
        Dialect { spaces: source.spaces.or_else(shown), ..skipping }
    };
    let fit = |delimiter| Fit::of(&first(with(delimiter)), wanted);
    let dialect = with(source.delimiter.map_or_else(|| choose_delimiter(fit, source.format), Ok)?);
    let plain = Dialect { quotes: Quotes::None, ..dialect };
    let is_plain = dialect.delimiter == b'\t'
        && source.quotes.is_none()
        && has_stray_quotes(content, dialect)?
        && reads_evenly(content, plain, wanted)?;
    Ok(if is_plain { plain } else { dialect })
}

fn choose_delimiter(fit: impl Fn(u8) -> Fit, format: Format) -> Result<u8> {
    let usual = if format == Format::Tsv { b'\t' } else { b',' };
    let fits = SEPARATORS.map(|delimiter| (fit(delimiter), delimiter));
    let best = fits.iter().map(|(fit, _)| *fit).max().unwrap_or_default();
    match Vec::from_iter(fits.iter().filter(|(fit, _)| *fit == best).map(|(_, delimiter)| *delimiter))[..] {
        // A TSV file of one column may still be plain.
        _ if best.is_one_column() && format != Format::Tsv => Ok(NO_SEPARATOR),
        _ if best.is_one_column() => Ok(usual),
        [only] => Ok(only),
        [first, second, ..] if best.splits() && format != Format::Tsv => {
            bail!(
                "its columns could be separated by {:?} or by {:?}; say which with --delimiter",
                first as char,
                second as char
            )
        }
        _ => Ok(usual),
    }
}

/// Whether some quote of a TSV file cannot be quoting: it is malformed, is inside a bare cell, or swallows a tab.
fn has_stray_quotes(content: &Content, dialect: Dialect) -> Result<bool> {
    let mut widest = 0;
    Ok(records(content.preview()?, dialect).any(|record| match record {
        Ok(Record { cells, problem, marks, .. }) => {
            widest = widest.max(cells.len());
            let swallows_a_tab = cells.len() < widest && cells.as_slice().contains('\t');
            problem.is_some() || swallows_a_tab || marks.has_quote_in_unquoted_cell
        }
        // A preview that is only the start of a pipe may end inside a quoted cell.
        Err(_) => content.has_whole_preview(),
    }))
}

/// Whether every row has every cell, and none is written as only a program that quotes would write it.
fn reads_evenly(content: &Content, plain: Dialect, wanted: &Wanted) -> Result<bool> {
    let is_escaped = |cell: &str| {
        let inside = cell.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
        inside.is_some_and(|inside| inside.contains("\"\"") && !inside.replace("\"\"", "").contains('"'))
    };
    let mut has_escapes = false;
    let mut has_bad_rows = false;
    let records = records(content.preview()?, plain)
        .inspect(|record| has_escapes |= record.as_ref().is_ok_and(|record| record.cells.iter().any(is_escaped)));
    let layout = grid::read(records, wanted, &mut |row| {
        has_bad_rows |= row.2.is_some();
        Ok(ControlFlow::Continue(()))
    });
    Ok(layout.is_ok_and(|layout| layout.file.short_rows == 0) && !has_escapes && !has_bad_rows)
}

/// For each declared number, the decimal mark that its column shows. Only a file that is separated by semicolons is
/// asked, since that is how spreadsheets save where the comma is that mark.
pub fn decimal_marks(content: &Content, dialect: Dialect, wanted: &Wanted) -> Result<BTreeMap<String, DecimalMark>> {
    if dialect.delimiter != b';' || wanted.numbers.is_empty() {
        return Ok(BTreeMap::new());
    }
    let mut shown = BTreeMap::<&String, Vec<DecimalMark>>::new();
    if !content.has_whole_preview() {
        shown.extend(wanted.numbers.iter().map(|name| (name, Vec::new())));
    }
    let _the_real_reading_reports_errors = grid::read(records(content.preview()?, dialect), wanted, &mut |row| {
        let Row(_, fields, None) = row else { return Ok(ControlFlow::Continue(())) };
        for (column, cell) in serde_json::from_str::<BTreeMap<String, String>>(fields.get())? {
            let name = wanted.numbers.iter().find(|name| same_column(name, &column));
            if let Some(name) = name.filter(|_| cell.trim().contains(|c: char| !c.is_ascii_digit() && c != '-')) {
                let marks = shown.entry(name).or_default();
                marks.extend(Readings::of(&cell).evidence().filter(|mark| !marks.contains(mark)));
            }
        }
        Ok(ControlFlow::Continue(()))
    });
    let only = |marks: &[DecimalMark]| if let [mark] = marks { *mark } else { DecimalMark::Unknown };
    Ok(shown.into_iter().map(|(name, marks)| (name.clone(), only(&marks))).collect())
}
