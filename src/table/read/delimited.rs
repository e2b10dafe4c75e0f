//! CSV and TSV.

use std::io::Read;

use anyhow::{Context, Result, bail};
use csv::{ByteRecord, ReaderBuilder, StringRecord};

use super::grid::{self, Fit, Record};
use super::quotes::QuoteCheck;
use super::{Layout, NOT_UTF8, Sink, Source, Wanted};
use crate::table::Format;

const SAMPLE_BYTES: u64 = 256 << 10;
const SEPARATORS: [u8; 4] = *b",;\t|";
/// Splits nothing, so that in a table of one column a comma is only a comma.
const NO_SEPARATOR: u8 = 0;

pub fn read(source: &Source, wanted: &Wanted, sink: Sink) -> Result<Layout> {
    let (mut text, mut sample) = (source.text()?, Vec::new());
    text.by_ref().take(SAMPLE_BYTES).read_to_end(&mut sample)?;
    if sample.iter().take(4).any(|byte| *byte == 0) || sample.starts_with(b"PK\x03\x04") {
        bail!("it is not UTF-8 text; for a workbook use --format xlsx, and for UTF-16 use --encoding utf-16le");
    }
    let delimiter = source.delimiter.map_or_else(|| choose_delimiter(&sample, source.format, wanted), Ok)?;
    grid::read(records(sample.as_slice().chain(text), delimiter), wanted, sink)
}

fn records(text: impl Read, delimiter: u8) -> impl Iterator<Item = Result<Record>> {
    let mut reader = ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(delimiter)
        .from_reader(QuoteCheck::new(text, delimiter));
    let mut bytes = ByteRecord::new();
    let mut next = move || {
        if !reader.read_byte_record(&mut bytes)? {
            return Ok(None);
        }
        let line = reader.get_mut().record_lines.pop_front().unwrap_or_default();
        let cells =
            StringRecord::from_byte_record(bytes.clone()).ok().with_context(|| format!("line {line} {NOT_UTF8}"))?;
        anyhow::ensure!(
            delimiter != b'\t' || !could_be_several_rows(&cells),
            "line {line} opens a quote that a later line closes, so the lines between could be one row or several; \
             put each cell that has a quote in quotes and double those inside it, or save the file as CSV"
        );
        Ok(Some(Record { line, cells }))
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

fn choose_delimiter(sample: &[u8], format: Format, wanted: &Wanted) -> Result<u8> {
    let usual = if format == Format::Tsv { b'\t' } else { b',' };
    let fit = |delimiter| {
        Fit::of(&Vec::from_iter(records(sample, delimiter).map_while(Result::ok).take(grid::SAMPLE_RECORDS)), wanted)
    };
    let fits = SEPARATORS.map(|delimiter| (fit(delimiter), delimiter));
    let best = fits.iter().map(|(fit, _)| *fit).max().unwrap_or_default();
    match Vec::from_iter(fits.iter().filter(|(fit, _)| *fit == best).map(|(_, delimiter)| *delimiter))[..] {
        _ if best.is_one_column() => Ok(NO_SEPARATOR),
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
