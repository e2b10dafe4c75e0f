//! Queued actions as a worker gets them: fully rendered, with nothing of the workflow language left.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use crate::Json;

/// The hash of an action's JSON decides whether a stored result still answers it. A new field must therefore be left
/// out of the JSON while it has its default, or every stored run would be paid for again on `resume`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Http(Http),
    Exec(Exec),
    Sleep(Sleep),
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Http {
    pub service: Arc<str>,
    pub method: Method,
    /// Relative to the service's base URL, with data already percent-encoded.
    pub path: String,
    pub query: Vec<(String, String)>,
    pub headers: Vec<(String, String)>,
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "crate::present")]
    pub json: Option<Json>,
    pub accept: Vec<u16>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::EnumString, strum::IntoStaticStr, strum::VariantNames,
)]
#[serde(rename_all = "UPPERCASE")]
#[strum(serialize_all = "UPPERCASE", ascii_case_insensitive)]
pub enum Method {
    Get,
    Post,
    Put,
    Patch,
    Delete,
    Head,
    Options,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Exec {
    pub command: Vec<String>,
    pub stdin: Option<String>,
    pub parse: Parse,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, strum::EnumString, strum::VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Parse {
    #[default]
    Text,
    Json,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sleep {
    pub micros: u64,
    pub then: Json,
}

impl Sleep {
    pub fn duration(&self) -> Duration {
        Duration::from_micros(self.micros)
    }
}

/// The queue that an action travels on. There is one for each thing that a worker can offer.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum QueueName {
    Sleep,
    Exec,
    Service(Arc<str>),
}

impl fmt::Display for QueueName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Sleep => f.write_str("sleep"),
            Self::Exec => f.write_str("exec"),
            Self::Service(name) => write!(f, "service.{name}"),
        }
    }
}

/// Makes text safe in any part of a URL.
pub fn percent_encode(text: &str) -> impl fmt::Display {
    const ALL_BUT_UNRESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
    utf8_percent_encode(text, ALL_BUT_UNRESERVED)
}
