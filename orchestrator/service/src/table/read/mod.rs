//! Reads a table's rows as JSON. What is ambiguous is refused, never guessed.

mod content;
mod delimited;
mod dialect;
mod grid;
mod json;
mod nan;
mod xlsx;

use std::collections::BTreeMap;
use std::io::{BufRead, Read};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use encoding_rs::Encoding;
use fanfold_common::limits::ROW_BYTES;
use fanfold_common::run::{DecimalMark, FileFacts, Row};
use fanfold_common::to_json;
use fanfold_language::input::same_column;
use fanfold_language::suggest;

use self::content::Content;
use self::dialect::Dialect;
pub use self::dialect::{Quotes, Spaces};
use super::Format;

const NOT_UTF8: &str = "is not UTF-8; save the file as UTF-8, or name its encoding, such as --encoding windows-1252";

#[derive(Clone, Debug)]
pub struct Source {
    /// `-` is standard input.
    pub path: PathBuf,
    pub format: Format,
    pub delimiter: Option<u8>,
    pub quotes: Option<Quotes>,
    pub spaces: Option<Spaces>,
    pub decimal: Option<DecimalMark>,
    pub encoding: Option<&'static Encoding>,
    pub sheet: Option<String>,
}

/// The columns that the workflow reads. They help to tell a header from a title, and one separator from another.
#[derive(Clone, Debug, Default)]
pub struct Wanted {
    pub required: Vec<String>,
    pub optional: Vec<String>,
    /// Those of them that it declares to be numbers.
    pub numbers: Vec<String>,
    /// Whether it also reads each row as a whole.
    pub reads_all: bool,
}

impl Wanted {
    fn names(&self) -> impl Iterator<Item = &String> {
        self.required.iter().chain(&self.optional)
    }

    fn has(&self, column: &str) -> bool {
        self.names().any(|name| same_column(name, column))
    }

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
    /// What a person should know of how it was read.
    pub notes: Vec<String>,
    pub file: FileFacts,
}

/// Takes each row, bad ones too, and says whether it wants more.
pub type Sink<'s> = &'s mut dyn FnMut(Row) -> Result<ControlFlow<()>>;

/// A table whose dialect is known.
pub struct Table<'t> {
    source: &'t Source,
    wanted: &'t Wanted,
    content: Content,
    /// Only of CSV and TSV.
    dialect: Option<Dialect>,
    pub decimal_marks: BTreeMap<String, DecimalMark>,
}

/// The format that a file's name tells.
pub fn format_of(path: &Path) -> Result<Format> {
    if let Some(format) = Format::of(path) {
        return Ok(format);
    }
    if path.is_file() {
        Content::open(path, None, None).with_context(|| path.display().to_string())?;
    }
    bail!("cannot tell the format of {}; add --format csv, tsv, jsonl, json, xlsx or lines", path.display())
}

impl Source {
    pub fn open<'t>(&'t self, wanted: &'t Wanted) -> Result<Table<'t>> {
        let open = || {
            let content = self.content()?;
            let is_delimited = matches!(self.format, Format::Csv | Format::Tsv);
            let dialect = is_delimited.then(|| delimited::dialect(self, &content, wanted)).transpose()?;
            let for_all = |mark| wanted.numbers.iter().map(|name| (name.clone(), mark)).collect();
            let decimal_marks = match (self.decimal, dialect) {
                (Some(DecimalMark::Comma), _) if self.format == Format::Xlsx => for_all(DecimalMark::CommaOrPoint),
                (Some(mark), _) => for_all(mark),
                (None, Some(dialect)) => delimited::decimal_marks(&content, dialect, wanted)?,
                (None, None) => BTreeMap::new(),
            };
            anyhow::Ok(Table { source: self, wanted, content, dialect, decimal_marks })
        };
        open().with_context(|| self.name())
    }

    /// All of a JSON file. It is cut off a byte past the limit for an input.
    pub fn document(&self) -> Result<String> {
        self.content().and_then(|content| json::read_document(content.text())).with_context(|| self.name())
    }

    pub fn name(&self) -> String {
        if self.is_standard_input() { "standard input".into() } else { self.path.display().to_string() }
    }

    pub fn is_standard_input(&self) -> bool {
        self.path == Path::new("-")
    }

    fn content(&self) -> Result<Content> {
        Content::open(&self.path, Some(self.format), self.encoding)
    }
}

impl Table<'_> {
    pub fn read(self, sink: Sink) -> Result<Layout> {
        let Self { source, wanted, content, dialect, .. } = self;
        let has_byte_order_mark = content.has_byte_order_mark();
        let layout = match (dialect, source.format) {
            (Some(dialect), _) => delimited::read(source, content.text(), dialect, wanted, sink),
            (_, Format::Xlsx) => xlsx::read(content.bytes(), source.sheet.as_deref(), wanted, sink),
            (_, Format::Json) => json::read_array(content.text(), sink),
            (_, Format::Jsonl) => json::read_lines(content.text(), sink),
            _ => read_lines(content.text(), sink),
        };
        let mut layout = layout.with_context(|| source.name())?;
        layout.notes.iter().for_each(|note| tracing::info!("{note}"));
        layout.file.has_byte_order_mark = has_byte_order_mark;
        Ok(layout)
    }
}

fn read_lines(text: impl BufRead, sink: Sink) -> Result<Layout> {
    let row = |text: &str| to_json(&serde_json::json!({ "line": text }));
    let file = each_line(text, |line, text, problem| sink(Row(line, row(text), problem)))?;
    Ok(Layout { columns: vec!["line".into()], file, ..Layout::default() })
}

/// Visits the lines that are not blank, each with what is wrong with it.
fn each_line(
    mut text: impl BufRead,
    mut visit: impl FnMut(u64, &str, Option<String>) -> Result<ControlFlow<()>>,
) -> Result<FileFacts> {
    let mut bytes = Vec::new();
    let mut facts = FileFacts::default();
    for line in 1.. {
        bytes.clear();
        match text.by_ref().take(ROW_BYTES as u64 + 1).read_until(b'\n', &mut bytes)? {
            0 => break,
            length if length > ROW_BYTES => {
                bail!("too_large: line {line} is over the limit of {} MiB", ROW_BYTES >> 20)
            }
            _ => {}
        }
        let (content, problem) = match std::str::from_utf8(&bytes) {
            Ok(content) => (content.into(), None),
            Err(_) => (String::from_utf8_lossy(&bytes), Some(format!("line {line} {NOT_UTF8}"))),
        };
        if content.trim().is_empty() {
            facts.blank_rows += 1;
        } else if visit(line, content.trim_end_matches(['\r', '\n']), problem)?.is_break() {
            break;
        }
    }
    Ok(facts)
}
