//! How a CSV or TSV file is written, and the filter that its bytes pass on their way to the `csv` crate.
//!
//! That crate accepts any quoting, so one stray quote would silently swallow the rows after it. The filter finds such
//! quotes, notes the line on which each record starts, and rewrites the two things that the crate cannot read: spaces
//! before a quoted cell, and quotes that are escaped with a backslash.

use std::collections::VecDeque;
use std::io::{self, BufRead, Read};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dialect {
    pub delimiter: u8,
    pub quotes: Quotes,
    /// If absent, spaces are kept, and a quote that follows one is a problem of its record.
    pub spaces: Option<Spaces>,
}

#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Quotes {
    /// A quote in a quoted cell is written twice
    Double,
    /// A quote in a quoted cell follows a backslash
    Backslash,
    /// No cell is quoted, and a quote is like any other character
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Spaces {
    /// They are part of the cell
    Keep,
    /// They only set the columns apart
    Skip,
}

#[derive(Clone, Copy, PartialEq)]
enum At {
    RecordStart,
    FieldStart,
    /// In the spaces after a separator.
    Spaces,
    Unquoted,
    Quoted,
    /// After a backslash in a quoted field.
    Escape,
    /// After a quote in a quoted field: either its end, or the first of a pair.
    Quote,
    /// In the spaces after a quoted field.
    Closed,
}

#[derive(Default)]
pub struct RecordStart {
    pub line: u64,
    /// Why its quotes are wrong, though it is clear where it ends.
    pub problem: Option<String>,
    pub marks: Marks,
}

/// What one record shows of its file's dialect. Empty cells, and the first, are not counted.
#[derive(Clone, Copy, Default)]
pub struct Marks {
    pub spaced_cells: usize,
    pub unspaced_cells: usize,
    pub has_quote_after_space: bool,
    /// A program that quotes cells would have quoted this one.
    pub has_quote_in_unquoted_cell: bool,
}

pub struct Filter<R> {
    inner: R,
    state: State,
    /// How much of `state.passed` has been read.
    taken: usize,
}

struct State {
    dialect: Dialect,
    at: At,
    line: u64,
    follows_return: bool,
    quote_opened: u64,
    passed: Vec<u8>,
    records: VecDeque<RecordStart>,
    /// Why the rest cannot be told apart into rows. It is raised only once the records before it have been read.
    mistake: Option<String>,
}

impl<R> Filter<R> {
    pub fn new(inner: R, dialect: Dialect) -> Self {
        let state = State {
            dialect,
            at: At::RecordStart,
            line: 1,
            follows_return: false,
            quote_opened: 0,
            passed: Vec::new(),
            records: VecDeque::new(),
            mistake: None,
        };
        Self { inner, state, taken: 0 }
    }

    pub fn next_record(&mut self) -> Option<RecordStart> {
        self.state.records.pop_front()
    }

    /// How many line ends it has seen.
    pub fn lines(&self) -> u64 {
        self.state.line - 1
    }
}

impl State {
    /// Most bytes are in the middle of a cell and change no state, so they are passed on a stretch at a time.
    fn feed_all(&mut self, mut bytes: &[u8]) {
        let delimiter = self.dialect.delimiter;
        let is_special = |byte: &u8| matches!(byte, b'"' | b'\\' | b'\r' | b'\n') || *byte == delimiter;
        while let Some(byte) = bytes.split_off_first()
            && self.feed(*byte)
        {
            if matches!(self.at, At::Unquoted | At::Quoted) && !self.follows_return {
                let plain;
                (plain, bytes) = bytes.split_at(bytes.iter().position(is_special).unwrap_or(bytes.len()));
                self.passed.extend_from_slice(plain);
            }
        }
    }

    /// Returns false at a mistake.
    fn feed(&mut self, byte: u8) -> bool {
        let Dialect { delimiter, quotes, spaces } = self.dialect;
        let ends_line = matches!(byte, b'\r' | b'\n');
        if self.at == At::RecordStart && !ends_line {
            self.records.push_back(RecordStart { line: self.line, problem: None, marks: Marks::default() });
        }
        if !ends_line && byte != delimiter {
            self.note_marks(byte);
        }
        let skips_spaces = spaces == Some(Spaces::Skip);
        let is_skipped = byte == b' ' && skips_spaces;
        self.at = match (self.at, byte) {
            (At::Quoted, b'"') => At::Quote,
            (At::Quoted, b'\\') if quotes == Quotes::Backslash => return self.drop_byte(At::Escape),
            (At::Escape, _) => {
                self.passed.extend(match byte {
                    b'"' => Some(b'"'),
                    b'\\' => None,
                    _ => Some(b'\\'),
                });
                At::Quoted
            }
            (At::Quoted, _) | (At::Quote, b'"') => At::Quoted,
            _ if ends_line => At::RecordStart,
            (At::FieldStart | At::Spaces, _) if is_skipped => return self.drop_byte(At::Spaces),
            _ if byte == delimiter => At::FieldStart,
            (At::FieldStart | At::Spaces, b' ') => At::Spaces,
            (At::Spaces, b'"') if !skips_spaces => At::Unquoted,
            (At::Quote | At::Closed, _) if is_skipped => return self.drop_byte(At::Closed),
            (At::Quote | At::Closed, _) => {
                let problem = self.describe("closes in the middle of a cell");
                match self.records.back_mut().filter(|record| record.line == self.line) {
                    Some(record) => record.problem = Some(problem),
                    None => self.mistake = Some(problem),
                }
                // Without the space that was dropped, the crate would take a second quote for the rest of a pair.
                if self.at == At::Closed {
                    self.passed.push(b' ');
                }
                At::Unquoted
            }
            (At::RecordStart | At::FieldStart | At::Spaces, b'"') if quotes != Quotes::None => {
                self.quote_opened = self.line;
                At::Quoted
            }
            _ => At::Unquoted,
        };
        self.line += u64::from(ends_line && !(byte == b'\n' && self.follows_return));
        self.follows_return = byte == b'\r';
        self.passed.push(byte);
        self.mistake.is_none()
    }

    fn note_marks(&mut self, byte: u8) {
        if !matches!((self.at, byte), (At::FieldStart, _) | (At::Spaces | At::Unquoted, b'"')) {
            return;
        }
        let Some(RecordStart { line, problem, marks }) = self.records.back_mut() else { return };
        match self.at {
            At::FieldStart if byte == b' ' => marks.spaced_cells += 1,
            At::FieldStart => marks.unspaced_cells += 1,
            At::Spaces => marks.has_quote_after_space = true,
            _ => marks.has_quote_in_unquoted_cell = true,
        }
        if self.at == At::Spaces && self.dialect.spaces.is_none() && self.dialect.quotes != Quotes::None {
            problem.get_or_insert(format!(
                "line {line} has a space before a quote; add --spaces skip if that quote opens a cell, or --spaces keep \
                 if both are part of one"
            ));
        }
    }

    fn drop_byte(&mut self, next: At) -> bool {
        self.at = next;
        self.follows_return = false;
        true
    }

    fn describe(&self, fault: &str) -> String {
        format!(
            "line {} opens a quote that {fault}; put the whole cell in quotes and double each quote inside it, or add \
             --quotes backslash if the file writes \\\" or --quotes none if it quotes no cell",
            self.quote_opened
        )
    }
}

impl<R: BufRead> Read for Filter<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let state = &mut self.state;
        while self.taken == state.passed.len() {
            if let Some(mistake) = &state.mistake {
                return Err(io::Error::new(io::ErrorKind::InvalidData, mistake.clone()));
            }
            state.passed.clear();
            self.taken = 0;
            let bytes = self.inner.fill_buf()?;
            let length = bytes.len();
            match (length, state.at) {
                (0, At::Quoted | At::Escape) => state.mistake = Some(state.describe("never closes")),
                (0, _) => return Ok(0),
                _ => state.feed_all(bytes),
            }
            self.inner.consume(length);
        }
        let length = (&state.passed[self.taken..]).read(buffer)?;
        self.taken += length;
        Ok(length)
    }
}
