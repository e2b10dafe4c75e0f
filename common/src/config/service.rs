use std::num::NonZeroU32;

use indexmap::IndexMap;
use serde::Deserialize;

use super::Address;

/// An HTTP API that `http` steps may call.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Service {
    pub base_url: Address,
    #[serde(default)]
    pub headers: IndexMap<String, Setting>,
    #[serde(default)]
    pub query: IndexMap<String, Setting>,
    /// At most this many calls at once, over the whole fleet.
    pub concurrency: Option<NonZeroU32>,
    /// At most this many calls a minute, over the whole fleet, evenly paced.
    pub rpm: Option<NonZeroU32>,
}

/// A model server. No action calls one yet; its section is read so that its secrets are kept from child processes.
#[derive(Clone, Debug, Deserialize)]
pub struct Provider {
    pub api_key_env: Option<String>,
    #[serde(default)]
    pub headers: IndexMap<String, Setting>,
    #[serde(default)]
    pub query: IndexMap<String, Setting>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, deny_unknown_fields, expecting = "text, or { env = 'VARIABLE' } for a secret")]
pub enum Setting {
    Text(String),
    Secret { env: String },
}

impl Setting {
    pub fn variable(&self) -> Option<&str> {
        match self {
            Self::Text(_) => None,
            Self::Secret { env } => Some(env),
        }
    }
}
