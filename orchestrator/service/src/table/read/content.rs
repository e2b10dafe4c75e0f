//! The bytes of a file or a pipe, whose start can be looked at before they are read.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::table::Format;

const SAMPLE_BYTES: usize = 256 << 10;
const SIGNATURE_BYTES: usize = 8;
/// How files that are not text begin, and what to do with each.
const SIGNATURES: [(&[u8], &str); 7] = [
    (b"\x1f\x8b", "is compressed with gzip; decompress it first, with gunzip"),
    (b"\x28\xb5\x2f\xfd", "is compressed with zstd; decompress it first, with unzstd"),
    (b"\xfd7zXZ", "is compressed with xz; decompress it first, with unxz"),
    (b"BZh91AY", "is compressed with bzip2; decompress it first, with bunzip2"),
    (b"PK\x03\x04", "is a workbook or a zip archive; add --format xlsx, or unzip it first"),
    (b"\xd0\xcf\x11\xe0", "is an .xls workbook, or has a password; save it as .xlsx without one, or as CSV"),
    (b"PAR1\x15", "is a Parquet file; convert it to CSV or JSON Lines"),
];

pub struct Content {
    head: Vec<u8>,
    is_all_in_head: bool,
    rest: Box<dyn Read>,
    /// Absent for a pipe, which can be read only once.
    regular_file: Option<PathBuf>,
    encoding: Option<&'static Encoding>,
}

impl Content {
    /// `-` is standard input. Without a format, this only refuses what no format could read.
    pub fn open(path: &Path, format: Option<Format>, encoding: Option<&'static Encoding>) -> Result<Self> {
        let (mut rest, is_regular): (Box<dyn Read>, _) = match path == Path::new("-") {
            true => (Box::new(io::stdin()), false),
            false => (Box::new(File::open(path).context("it cannot be read")?), path.is_file()),
        };
        let wanted = if matches!(format, Some(Format::Csv | Format::Tsv)) { SAMPLE_BYTES } else { SIGNATURE_BYTES };
        let mut head = Vec::new();
        rest.by_ref().take(wanted as u64).read_to_end(&mut head)?;
        let is_workbook = format == Some(Format::Xlsx) && head.starts_with(b"PK");
        if let Some((_, advice)) = SIGNATURES.iter().find(|(start, _)| head.starts_with(start) && !is_workbook) {
            bail!("it {advice}");
        }
        let is_wide = encoding.is_none() && Encoding::for_bom(&head).is_none() && head.iter().take(4).any(|b| *b == 0);
        if is_wide && format.is_some_and(|format| format != Format::Xlsx) {
            let order = if head[0] == 0 { "be" } else { "le" };
            bail!("it is not UTF-8 text; if it is UTF-16, add --encoding utf-16{order}");
        }
        Ok(Self {
            is_all_in_head: head.len() < wanted,
            head,
            rest,
            regular_file: is_regular.then(|| path.into()),
            encoding,
        })
    }

    pub fn has_byte_order_mark(&self) -> bool {
        Encoding::for_bom(&self.head).is_some()
    }

    /// The first whole lines.
    pub fn sample(&self) -> Result<Vec<u8>> {
        let mut sample = Vec::new();
        decoded(self.head.as_slice(), self.encoding).read_to_end(&mut sample)?;
        if let Some(end) = sample.iter().rposition(|byte| b"\r\n".contains(byte)).filter(|_| !self.is_all_in_head) {
            sample.truncate(end + 1);
        }
        Ok(sample)
    }

    /// As much of the text as can be read ahead: all of a file, but only the start of a pipe.
    pub fn preview(&self) -> Result<Box<dyn BufRead>> {
        Ok(match &self.regular_file {
            Some(path) => Box::new(decoded(File::open(path)?, self.encoding)),
            None => Box::new(Cursor::new(self.sample()?)),
        })
    }

    pub fn has_whole_preview(&self) -> bool {
        self.is_all_in_head || self.regular_file.is_some()
    }

    pub fn bytes(self) -> impl Read {
        Cursor::new(self.head).chain(self.rest)
    }

    pub fn text(self) -> impl BufRead {
        let encoding = self.encoding;
        decoded(self.bytes(), encoding)
    }
}

/// UTF-8, unless a byte-order mark or `encoding` says otherwise. Bad bytes are passed on, to be refused by line.
fn decoded<R: Read>(bytes: R, encoding: Option<&'static Encoding>) -> impl BufRead + use<R> {
    let mut decoder = DecodeReaderBytesBuilder::new();
    decoder.encoding(encoding.filter(|encoding| *encoding != encoding_rs::UTF_8));
    BufReader::with_capacity(1 << 16, decoder.bom_override(true).utf8_passthru(true).strip_bom(true).build(bytes))
}
