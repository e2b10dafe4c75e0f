//! The `csv` crate accepts any quoting, so one stray quote would silently swallow the rows after it. This checks the
//! bytes on their way to it, and notes the line on which each record starts.

use std::collections::VecDeque;
use std::io::{self, Read};

#[derive(Clone, Copy, PartialEq)]
enum At {
    RecordStart,
    FieldStart,
    Unquoted,
    Quoted,
    /// After a quote in a quoted field: either its end, or the first of a pair.
    Quote,
}

pub struct QuoteCheck<R> {
    inner: R,
    delimiter: u8,
    at: At,
    line: u64,
    follows_return: bool,
    quote_opened: u64,
    /// It is raised only once the records before it have been read.
    mistake: Option<String>,
    pub record_lines: VecDeque<u64>,
}

impl<R> QuoteCheck<R> {
    pub fn new(inner: R, delimiter: u8) -> Self {
        let (mistake, record_lines) = Default::default();
        Self {
            inner,
            delimiter,
            at: At::RecordStart,
            line: 1,
            follows_return: false,
            quote_opened: 0,
            mistake,
            record_lines,
        }
    }

    fn accepts(&mut self, byte: u8) -> bool {
        let ends_line = matches!(byte, b'\r' | b'\n');
        if self.at == At::RecordStart && !ends_line {
            self.record_lines.push_back(self.line);
        }
        self.at = match (self.at, byte) {
            (At::Quoted, b'"') => At::Quote,
            (At::Quoted, _) | (At::Quote, b'"') => At::Quoted,
            _ if ends_line => At::RecordStart,
            _ if byte == self.delimiter => At::FieldStart,
            (At::Quote, _) => return false,
            (At::RecordStart | At::FieldStart, b'"') => {
                self.quote_opened = self.line;
                At::Quoted
            }
            _ => At::Unquoted,
        };
        self.line += u64::from(ends_line && !(byte == b'\n' && self.follows_return));
        self.follows_return = byte == b'\r';
        true
    }

    fn refuse(&mut self, what: &str) {
        let remedy = "put the whole cell in quotes, and double each quote inside it";
        self.mistake = Some(format!("line {} opens a quote that {what}; {remedy}", self.quote_opened));
    }
}

impl<R: Read> Read for QuoteCheck<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = if self.mistake.is_some() { 0 } else { self.inner.read(buffer)? };
        let sound = buffer[..length].iter().take_while(|byte| self.accepts(**byte)).count();
        if sound < length {
            self.refuse("closes in the middle of a cell");
        } else if length == 0 && self.at == At::Quoted {
            self.refuse("never closes");
        }
        match &self.mistake {
            Some(mistake) if sound == 0 => Err(io::Error::new(io::ErrorKind::InvalidData, mistake.clone())),
            _ => Ok(sound),
        }
    }
}
