//! JSON Lines, and a JSON array. Rows are passed on as they were written, so no number or key order changes.

use std::borrow::Cow;
use std::fmt;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::ControlFlow;

use anyhow::{Context, Result, anyhow, bail};
use fanfold_common::json::without_lone_surrogates;
use fanfold_common::limits::{MIB, ROW_BYTES};
use fanfold_common::run::Row;
use fanfold_common::{Json, to_json};
use indexmap::{IndexMap, IndexSet};
use serde::de::{Deserializer, IgnoredAny, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::nan::NanAsNull;
use super::{Layout, Sink, each_line};
use crate::table::INPUT_COLUMN;

const NOT_ROWS: &str = "it is a JSON object, not an array of rows; take out the array that holds them, as with \
                        `jq .KEY`, or give the file to --input for a single run";

struct Rows<'s> {
    sink: Sink<'s>,
    columns: IndexSet<String>,
    /// Why an array was not read to its end.
    stopped: Option<Result<()>>,
}

impl Rows<'_> {
    fn add(&mut self, line: u64, json: Json, problem: Option<String>) -> Result<ControlFlow<()>> {
        let json = match without_lone_surrogates(json.get()) {
            Cow::Owned(mended) => RawValue::from_string(mended)?,
            Cow::Borrowed(_) => json,
        };
        if json.get().starts_with('{') {
            let fields: IndexMap<Cow<str>, IgnoredAny> =
                serde_json::from_str(json.get()).with_context(|| format!("line {line}"))?;
            self.columns.extend(fields.into_keys().map(Cow::into_owned));
        } else {
            self.columns.insert(INPUT_COLUMN.into());
        }
        (self.sink)(Row(line, json, problem))
    }

    fn layout(self) -> Layout {
        Layout { columns: self.columns.into_iter().collect(), ..Layout::default() }
    }
}

pub fn read_lines(text: impl BufRead, sink: Sink) -> Result<Layout> {
    let mut rows = Rows { sink, columns: IndexSet::new(), stopped: None };
    let file = each_line(text, |line, text, problem| {
        let with_nulls = || serde_json::from_reader(NanAsNull::new(text.as_bytes()));
        let error = match serde_json::from_str(text).or_else(|_| with_nulls()) {
            Ok(json) => return rows.add(line, json, problem),
            Err(error) => error,
        };
        let opens_a_document = rows.columns.is_empty() && text.trim_end().ends_with(['{', '[', ',']) && error.is_eof();
        match text.trim_start().starts_with('[') {
            true if opens_a_document => bail!("it is a JSON array, not one value a line; add --format json"),
            false if opens_a_document => bail!(NOT_ROWS),
            _ => {}
        }
        let cause = error.to_string().replace(" at line 1 column ", " at column ");
        let problem = format!("line {line} is not JSON ({cause}); each line must hold one whole value");
        rows.add(line, to_json(&text), Some(problem))
    })?;
    Ok(Layout { file, ..rows.layout() })
}

pub fn read_array(text: impl BufRead, sink: Sink) -> Result<Layout> {
    let mut text = BufReader::new(NanAsNull::new(text));
    let mut start = Vec::new();
    text.by_ref().take(MIB as u64).read_to_end(&mut start)?;
    if start.trim_ascii_start().starts_with(b"{") {
        let mut lines = start.trim_ascii().split(|byte| *byte == b'\n');
        let is_whole = lines.next().is_some_and(|first| serde_json::from_slice::<IgnoredAny>(first).is_ok());
        bail!(if is_whole && lines.next().is_some() {
            "it has one value a line; add --format jsonl"
        } else {
            NOT_ROWS
        });
    }
    let mut rows = Rows { sink, columns: IndexSet::new(), stopped: None };
    let mut parser = serde_json::Deserializer::from_reader(BufReader::new(start.as_slice().chain(text)));
    let parsed = parser.deserialize_seq(&mut rows).and_then(|()| parser.end());
    let malformed = |error| anyhow!("it is not one JSON array ({error}); correct it there");
    rows.stopped.take().unwrap_or_else(|| parsed.map_err(malformed))?;
    Ok(rows.layout())
}

pub fn read_document(text: impl BufRead) -> Result<String> {
    let mut document = io::read_to_string(text.take(ROW_BYTES as u64 + 1))?;
    // Looking at every byte for it would take longer than parsing does.
    if document.contains("NaN") {
        document = io::read_to_string(NanAsNull::new(document.as_bytes()))?;
    }
    Ok(match without_lone_surrogates(&document) {
        Cow::Owned(mended) => mended,
        Cow::Borrowed(_) => document,
    })
}

impl<'de> Visitor<'de> for &mut Rows<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an array of rows")
    }

    /// An element's "line" is its place in the array.
    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<(), A::Error> {
        for place in 1.. {
            let Some(json) = elements.next_element::<Json>()? else { break };
            // In JSON a line break can only be white space, and a row must fit on one line of JSON Lines.
            let on_one_line =
                RawValue::from_string(json.get().split(['\r', '\n']).map(str::trim_ascii_start).collect())
                    .unwrap_or(json);
            let flow = self.add(place, on_one_line, None);
            if !matches!(flow, Ok(ControlFlow::Continue(()))) {
                self.stopped = Some(flow.map(drop));
                break;
            }
        }
        Ok(())
    }
}
