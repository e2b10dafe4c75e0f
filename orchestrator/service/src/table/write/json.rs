use std::io::{BufWriter, Write};

use anyhow::Result;
use fanfold_common::run::RowResult;
use fanfold_common::to_json;
use serde_json::value::RawValue;

use super::{Columns, Writer, error_text, fields};
use crate::table::{ERROR_COLUMN, Format, INPUT_COLUMN, RESULT_COLUMN};

pub struct JsonWriter {
    columns: Columns,
    is_array: bool,
    has_rows: bool,
    out: BufWriter<Box<dyn Write + Send>>,
}

impl JsonWriter {
    pub fn new(columns: Columns, format: Format, out: Box<dyn Write + Send>) -> Self {
        Self { columns, is_array: format == Format::Json, has_rows: false, out: BufWriter::with_capacity(1 << 16, out) }
    }

    fn write_joined(&mut self, row: &RawValue, result: &RowResult) -> Result<()> {
        let error = error_text(result).map(|text| to_json(&text));
        let mut joined = fields(row, INPUT_COLUMN);
        if let Some((earlier, name)) = joined.shift_remove(ERROR_COLUMN).zip(self.columns.earlier_error.as_deref()) {
            joined.insert(name.into(), earlier);
        }
        joined.extend(self.columns.results.iter().flatten().map(|name| (name.as_str().into(), RawValue::NULL)));
        for (name, value) in result.value.iter().flat_map(|value| fields(value, RESULT_COLUMN)) {
            // Fields that the workflow names were checked before the run. Others are known only now.
            let is_taken = self.columns.results.is_none()
                && (name == ERROR_COLUMN || self.columns.own_names().any(|own| own == name));
            joined.insert(if is_taken { format!("{RESULT_COLUMN}.{name}").into() } else { name }, value);
        }
        joined.insert(ERROR_COLUMN.into(), error.as_deref().unwrap_or(RawValue::NULL));
        Ok(serde_json::to_writer(&mut self.out, &joined).map_err(std::io::Error::from)?)
    }
}

impl Writer for JsonWriter {
    fn write(&mut self, row: &RawValue, result: Option<&RowResult>) -> Result<()> {
        if self.is_array {
            self.out.write_all(if std::mem::replace(&mut self.has_rows, true) { b",\n" } else { b"[\n" })?;
        }
        match result {
            Some(result) => self.write_joined(row, result)?,
            None => self.out.write_all(row.get().as_bytes())?,
        }
        Ok(self.out.write_all(if self.is_array { b"" } else { b"\n" })?)
    }

    fn flush(&mut self) -> Result<()> {
        Ok(self.out.flush()?)
    }

    fn finish(mut self: Box<Self>) -> Result<u64> {
        if self.is_array {
            self.out.write_all(if self.has_rows { b"\n]\n" } else { b"[]\n" })?;
        }
        self.flush().map(|()| 0)
    }
}
