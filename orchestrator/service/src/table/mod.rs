//! Tables in and out, a row at a time.

pub mod read;
pub mod write;

use std::path::Path;

#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Format {
    Csv,
    Tsv,
    Jsonl,
    Json,
    Xlsx,
    /// Each line is the row `{line}`
    Lines,
}

impl Format {
    pub fn of(path: &Path) -> Option<Self> {
        Some(match path.extension()?.to_str()?.to_ascii_lowercase().as_str() {
            "csv" => Self::Csv,
            "tsv" | "tab" => Self::Tsv,
            "jsonl" | "ndjson" => Self::Jsonl,
            "json" => Self::Json,
            "xlsx" | "xlsm" => Self::Xlsx,
            "txt" => Self::Lines,
            _ => return None,
        })
    }

    /// Whether its fields hold only text.
    pub fn has_cells(self) -> bool {
        !matches!(self, Self::Jsonl | Self::Json)
    }
}

/// The column that holds a row which is not an object.
pub const INPUT_COLUMN: &str = "input";
/// The column that holds a result which is not an object.
pub const RESULT_COLUMN: &str = "result";
pub const ERROR_COLUMN: &str = "_error";
