//! Reads a table's rows as JSON. What is ambiguous is refused, never guessed.

mod delimited;
mod grid;
mod json;
mod quotes;
mod xlsx;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;
use fanfold_common::limits::ROW_BYTES;
use fanfold_common::run::Row;
use fanfold_common::to_json;
use fanfold_orchestrator::language::input::same_column;
use fanfold_orchestrator::language::suggest;

use super::Format;

const NOT_UTF8: &str = "is not UTF-8; save the file as UTF-8, or name its encoding, such as --encoding windows-1252";

#[derive(Clone, Debug)]
pub struct Source {
    /// `-` is standard input.
    pub path: PathBuf,
    pub format: Format,
    pub delimiter: Option<u8>,
    pub encoding: Option<&'static Encoding>,
    pub sheet: Option<String>,
}

/// The columns that the workflow reads. They help to tell a header from a title, and one separator from another.
#[derive(Clone, Debug, Default)]
pub struct Wanted {
    pub required: Vec<String>,
    pub optional: Vec<String>,
}

impl Wanted {
    pub fn check(&self, columns: &[String]) -> Result<()> {
        match self.required.iter().find(|name| !columns.iter().any(|column| same_column(column, name))) {
            Some(name) => {
                let hint = suggest(name, columns.iter().map(|column| &column[..column.floor_char_boundary(60)]));
                bail!(
                    "it has no column `{name}`, which the workflow reads ({hint}); rename one, or supply it with --set"
                )
            }
            None => Ok(()),
        }
    }
}

/// What was learnt of a table by reading it.
#[derive(Debug, Default)]
pub struct Layout {
    pub columns: Vec<String>,
    /// The columns in which a spreadsheet had only numbers.
    pub numeric: Vec<String>,
}

/// Takes each row, and says whether it wants more.
pub type Sink<'s> = &'s mut dyn FnMut(Row) -> Result<ControlFlow<()>>;

impl Source {
    pub fn read(&self, wanted: &Wanted, sink: Sink) -> Result<Layout> {
        let layout = match self.format {
            Format::Xlsx => xlsx::read(self, wanted, sink),
            Format::Csv | Format::Tsv => delimited::read(self, wanted, sink),
            Format::Json => json::read_array(self.text()?, sink),
            Format::Jsonl => json::read_lines(self.text()?, sink),
            Format::Lines => {
                let row = |text: &str| to_json(&serde_json::json!({ "line": text }));
                each_line(self.text()?, |line, text| sink(Row(line, row(text))))
                    .map(|()| Layout { columns: vec!["line".into()], ..Layout::default() })
            }
        };
        layout.with_context(|| self.name())
    }

    pub fn name(&self) -> String {
        if self.is_standard_input() { "standard input".into() } else { self.path.display().to_string() }
    }

    pub fn is_standard_input(&self) -> bool {
        self.path == Path::new("-")
    }

    fn bytes(&self) -> Result<Box<dyn Read>> {
        Ok(match self.is_standard_input() {
            true => Box::new(io::stdin()),
            false => Box::new(File::open(&self.path).with_context(|| format!("cannot read {}", self.name()))?),
        })
    }

    /// UTF-8, unless a byte-order mark or `encoding` says otherwise. Bad bytes are passed on, to be refused by line.
    pub fn text(&self) -> Result<impl BufRead + use<>> {
        let mut decoder = DecodeReaderBytesBuilder::new();
        decoder.encoding(self.encoding.filter(|encoding| *encoding != encoding_rs::UTF_8));
        Ok(BufReader::with_capacity(
            1 << 16,
            decoder.bom_override(true).utf8_passthru(true).strip_bom(true).build(self.bytes()?),
        ))
    }
}

/// Visits the lines that are not blank.
fn each_line(mut text: impl BufRead, mut visit: impl FnMut(u64, &str) -> Result<ControlFlow<()>>) -> Result<()> {
    let mut bytes = Vec::new();
    for line in 1.. {
        bytes.clear();
        match text.by_ref().take(ROW_BYTES as u64 + 1).read_until(b'\n', &mut bytes)? {
            0 => break,
            length if length > ROW_BYTES => {
                bail!("too_large: line {line} is over the limit of {} MiB", ROW_BYTES >> 20)
            }
            _ => {}
        }
        let content = std::str::from_utf8(&bytes)
            .ok()
            .with_context(|| format!("line {line} {NOT_UTF8}"))?
            .trim_end_matches(['\r', '\n']);
        if !content.trim().is_empty() && visit(line, content)?.is_break() {
            break;
        }
    }
    Ok(())
}
