//! The plain types that all of Fanfold shares: ids, actions, records, failures and money. Nothing here does I/O.

pub mod action;
pub mod event;
pub mod failure;
pub mod found_limit;
pub mod ids;
pub mod json;
pub mod limits;
pub mod message;
pub mod money;
pub mod records;
pub mod report;
pub mod reuse;
pub mod run;
pub mod signals;
pub mod slot;
pub mod tally;
pub mod time;
pub mod trace;
pub mod waiting;

/// JSON text that is carried without being parsed, so that nothing in it changes on the way.
pub type Json = Box<serde_json::value::RawValue>;

/// The version in which runs are stored. Those of every earlier one can still be read and resumed.
pub const FORMAT: u32 = 2;

/// The version of what orchestrators and workers say to each other. Processes of two versions do not work together.
pub const PROTOCOL: u32 = 2;

/// Serializes one of our own records, which have only text keys and so cannot fail to.
pub fn encode(record: &impl serde::Serialize) -> Vec<u8> {
    serde_json::to_vec(record).expect("records have only text keys")
}

/// Like [`encode`], for a value that goes inside another record.
pub fn to_json(value: &impl serde::Serialize) -> Json {
    serde_json::value::to_raw_value(value).expect("values have only text keys")
}

/// Reads an optional field so that an explicit `null` stays apart from an absent one.
pub fn present<'de, D: serde::Deserializer<'de>>(field: D) -> Result<Option<Json>, D::Error> {
    serde::Deserialize::deserialize(field).map(Some)
}

/// Reads a field that only informs, as absent if a later version wrote something that this one does not know.
pub fn if_readable<'de, D, T>(field: D) -> Result<Option<T>, D::Error>
where
    D: serde::Deserializer<'de>,
    T: serde::de::DeserializeOwned,
{
    serde::Deserialize::deserialize(field).map(|value: serde_json::Value| serde_json::from_value(value).ok())
}
