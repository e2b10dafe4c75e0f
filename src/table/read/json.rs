//! JSON Lines, and a JSON array. Rows are passed on as they were written, so no number or key order changes.

use std::borrow::Cow;
use std::fmt;
use std::io::BufRead;
use std::ops::ControlFlow;

use anyhow::{Context, Result, anyhow};
use fanfold_common::Json;
use fanfold_common::run::Row;
use indexmap::{IndexMap, IndexSet};
use serde::de::{Deserializer, IgnoredAny, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::{Layout, Sink, each_line};
use crate::table::INPUT_COLUMN;

struct Rows<'s> {
    sink: Sink<'s>,
    columns: IndexSet<String>,
    /// Why an array was not read to its end.
    stopped: Option<Result<()>>,
}

impl Rows<'_> {
    fn add(&mut self, line: u64, json: Json) -> Result<ControlFlow<()>> {
        if json.get().starts_with('{') {
            let fields: IndexMap<Cow<str>, IgnoredAny> =
                serde_json::from_str(json.get()).with_context(|| format!("line {line}"))?;
            self.columns.extend(fields.into_keys().map(Cow::into_owned));
        } else {
            self.columns.insert(INPUT_COLUMN.into());
        }
        (self.sink)(Row(line, json))
    }

    fn layout(self) -> Layout {
        Layout { columns: self.columns.into_iter().collect(), ..Layout::default() }
    }
}

pub fn read_lines(text: impl BufRead, sink: Sink) -> Result<Layout> {
    let mut rows = Rows { sink, columns: IndexSet::new(), stopped: None };
    each_line(text, |line, text| {
        let json = serde_json::from_str(text).map_err(|error| {
            let cause = error.to_string().replace(" at line 1 column ", " at column ");
            anyhow!("line {line} is not JSON ({cause}); each line must hold one whole value, or use --format json for an array")
        })?;
        rows.add(line, json)
    })?;
    Ok(rows.layout())
}

pub fn read_array(text: impl BufRead, sink: Sink) -> Result<Layout> {
    let mut rows = Rows { sink, columns: IndexSet::new(), stopped: None };
    let mut parser = serde_json::Deserializer::from_reader(text);
    let parsed = parser.deserialize_seq(&mut rows).and_then(|()| parser.end());
    let malformed = |error| anyhow!("it is not a JSON array ({error}); for one value a line, use --format jsonl");
    rows.stopped.take().unwrap_or_else(|| parsed.map_err(malformed))?;
    Ok(rows.layout())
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
            let flow = self.add(place, on_one_line);
            if !matches!(flow, Ok(ControlFlow::Continue(()))) {
                self.stopped = Some(flow.map(drop));
                break;
            }
        }
        Ok(())
    }
}
