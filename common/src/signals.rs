//! What an attempt showed of its provider or service. Workers report these facts, and the leader alone acts on them.

use std::num::NonZeroU64;

use serde::{Deserialize, Serialize};

use crate::time::Millis;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Signals {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trouble: Option<Trouble>,
    /// The limits that the provider states in its headers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rpm: Option<NonZeroU64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tpm: Option<NonZeroU64>,
    /// How much of its limit on tokens was used up, this call included.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens_counted: Option<u64>,
    /// Whether the answer ran into `max_tokens`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_cut_off: bool,
}

/// A failure that may be the server's rather than the item's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Trouble {
    /// The request surely never arrived.
    Unreachable,
    /// The server says that it is overloaded or out of service, which no one request brings about.
    Unavailable { retry_after_ms: Option<Millis> },
    /// Another server error, a timeout or a broken connection, any of which a request can cause.
    Failing { retry_after_ms: Option<Millis> },
    /// It was turned away for a rate limit, under a status other than 429.
    RateLimited { retry_after_ms: Option<Millis> },
}

impl Signals {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}
