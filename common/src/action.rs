//! Queued actions as a worker gets them: fully rendered, with nothing of the workflow language left.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use crate::Json;
use crate::money::{Price, Usage};

/// The hash of an action's JSON decides whether a stored result still answers it. A new field must therefore be left
/// out of the JSON while it has its default, or every stored run would be paid for again on `resume`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Llm(Llm),
    Http(Http),
    Call(Call),
    Exec(Exec),
    Sleep(Sleep),
}

impl Action {
    pub fn queue(&self) -> QueueName {
        match self {
            Self::Llm(llm) => QueueName::Provider(llm.provider.clone()),
            Self::Http(http) => QueueName::Service(http.service.clone()),
            Self::Call(call) => QueueName::Handler(call.handler.clone()),
            Self::Exec(_) => QueueName::Exec,
            Self::Sleep(_) => QueueName::Sleep,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Llm {
    pub provider: Arc<str>,
    pub system: Option<String>,
    pub prompt: String,
    pub schema: Option<Json>,
    pub max_tokens: u32,
    pub params: Option<Json>,
}

/// Where a step sets no `max_tokens`, an answer that is cut off is asked for once more with so many times the room.
pub const MORE_ROOM: u32 = 4;

/// The size of a call to a model, before it is made.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub input_bytes: usize,
    pub max_tokens: u32,
}

impl Llm {
    pub fn demand(&self) -> Demand {
        // A schema is both described in the prompt, in a sentence, and sent as the response format.
        let schema = self.schema.as_ref().map_or(0, |schema| 2 * (schema.get().len() + 64));
        let others =
            self.system.as_ref().map_or(0, String::len) + self.params.as_ref().map_or(0, |params| params.get().len());
        Demand { input_bytes: self.prompt.len() + schema + others, max_tokens: self.max_tokens }
    }
}

impl Demand {
    /// What a chat template adds around the messages.
    const FRAMING_TOKENS: u64 = 8;
    const MOST_FRAMING_TOKENS: u64 = 64;

    /// What was wrong with an answer is said in at most this many bytes.
    pub const LONGEST_CORRECTION: usize = 2048;

    /// For an attempt whose prompt also says, in this many bytes, what was wrong with the last answer.
    pub fn corrected(self, bytes: usize) -> Self {
        Self { input_bytes: self.input_bytes + bytes + 64, ..self }
    }

    pub fn with_more_room(self) -> Self {
        Self { max_tokens: self.max_tokens * MORE_ROOM, ..self }
    }

    /// With the usual four bytes to a token, and an answer of full length.
    pub fn estimate(self, price: Option<Price>) -> Usage {
        Usage::at(price, self.input_bytes.div_ceil(4) as u64 + Self::FRAMING_TOKENS, self.max_tokens.into())
    }

    /// The estimated tokens, at a cost that no tokenizer can exceed: one token for every byte.
    pub fn reservation(self, price: Option<Price>) -> Usage {
        let worst = Usage::at(price, self.input_bytes as u64 + Self::MOST_FRAMING_TOKENS, self.max_tokens.into());
        Usage { cost: worst.cost, ..self.estimate(price) }
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Call {
    pub handler: Arc<str>,
    pub with: Json,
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
    Provider(Arc<str>),
    Handler(Arc<str>),
}

impl fmt::Display for QueueName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Sleep => f.write_str("sleep"),
            Self::Exec => f.write_str("exec"),
            Self::Service(name) => write!(f, "service.{name}"),
            Self::Provider(name) => write!(f, "provider.{name}"),
            Self::Handler(name) => write!(f, "handler.{name}"),
        }
    }
}

impl QueueName {
    /// Whether its items start only once the store knows it. A call to a model is charged if its worker is lost, so
    /// one that was never made must be told apart.
    pub fn records_starts(&self) -> bool {
        matches!(self, Self::Provider(_))
    }

    /// The section of the configuration that makes a worker offer it.
    pub fn section(&self) -> Option<String> {
        match self {
            Self::Sleep | Self::Exec => None,
            Self::Service(name) => Some(format!("[services.{name}]")),
            Self::Provider(name) => Some(format!("[providers.{name}]")),
            Self::Handler(name) => Some(format!("[handlers.{name}]")),
        }
    }
}

/// Makes text safe in any part of a URL.
pub fn percent_encode(text: &str) -> impl fmt::Display {
    const ALL_BUT_UNRESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
    utf8_percent_encode(text, ALL_BUT_UNRESERVED)
}
