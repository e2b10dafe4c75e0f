//! The sections that say what a worker can call.

use std::num::{NonZeroU32, NonZeroU64};
use std::sync::Arc;

use fanfold_common::action::QueueName;
use fanfold_common::money::Price;
use fanfold_common::records::{Limits, Offer};
use indexmap::IndexMap;
use serde::Deserialize;

use super::{Address, fingerprint};

/// An HTTP API that `http` steps may call.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Service {
    pub base_url: Address,
    #[serde(default)]
    pub headers: IndexMap<String, Setting>,
    #[serde(default)]
    pub query: IndexMap<String, Setting>,
    pub concurrency: Option<NonZeroU32>,
    pub rpm: Option<NonZeroU32>,
}

/// One model on an OpenAI-compatible server.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Provider {
    pub base_url: Address,
    pub model: Arc<str>,
    pub api_key_env: Option<String>,
    #[serde(default)]
    pub headers: IndexMap<String, Setting>,
    #[serde(default)]
    pub query: IndexMap<String, Setting>,
    pub concurrency: Option<NonZeroU32>,
    pub rpm: Option<NonZeroU32>,
    pub tpm: Option<NonZeroU64>,
    pub price: Option<Price>,
    pub max_tokens_field: Option<String>,
    /// Whether a step's `schema` is sent as `response_format`. It is always described in the prompt.
    pub structured_output: Option<bool>,
}

/// A long-lived program that `call` steps send items to.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Handler {
    pub command: Vec<String>,
    pub version: Option<Arc<str>>,
    /// How many items each process takes at once.
    pub in_flight: Option<NonZeroU32>,
    /// Variables for its processes. A secret reaches them only by being named here.
    #[serde(default)]
    pub env: IndexMap<String, Setting>,
    pub concurrency: Option<NonZeroU32>,
    pub rpm: Option<NonZeroU32>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, deny_unknown_fields, expecting = "text, or { env = 'VARIABLE' } for a secret")]
pub enum Setting {
    Text(String),
    Secret { env: String },
}

/// Whether a header, a query field or a variable of this name may hold a secret, even if that is written out.
pub fn names_a_secret(name: &str) -> bool {
    ["auth", "key", "password", "secret", "token"].iter().any(|word| name.to_lowercase().contains(word))
}

impl Setting {
    pub fn variable(&self) -> Option<&str> {
        match self {
            Self::Text(_) => None,
            Self::Secret { env } => Some(env),
        }
    }
}

impl Service {
    pub fn offer(&self, name: &str, slots: u32) -> Offer {
        let limits = Limits { concurrency: self.concurrency, rpm: self.rpm, ..Limits::default() };
        let fingerprint = Some(fingerprint::of_server(&self.base_url, &self.headers, &self.query));
        Offer { limits, fingerprint, ..Offer::new(QueueName::Service(name.into()), slots) }
    }
}

impl Provider {
    /// The default provider that the `OPENAI_` variables define, if they do.
    pub(super) fn of_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>, String> {
        let base_url = variable("OPENAI_BASE_URL");
        let has_key = variable("OPENAI_API_KEY").is_some();
        let usual_model = (base_url.is_none() && has_key).then(|| "gpt-4o-mini".into());
        let Some(model) = variable("OPENAI_MODEL").or(usual_model).filter(|_| has_key || base_url.is_some()) else {
            return Ok(None);
        };
        let base_url = base_url
            .as_deref()
            .unwrap_or("https://api.openai.com/v1")
            .parse()
            .map_err(|cause| format!("OPENAI_BASE_URL is {cause}"))?;
        let model = model.into();
        let api_key_env = has_key.then(|| "OPENAI_API_KEY".into());
        Ok(Some(Self {
            base_url,
            model,
            api_key_env,
            headers: Default::default(),
            query: Default::default(),
            concurrency: Default::default(),
            rpm: Default::default(),
            tpm: Default::default(),
            price: Default::default(),
            max_tokens_field: Default::default(),
            structured_output: Default::default(),
        }))
    }

    pub fn offer(&self, name: &str, slots: u32) -> Offer {
        let limits = Limits { concurrency: self.concurrency, rpm: self.rpm, tpm: self.tpm, price: self.price };
        let fingerprint = Some(fingerprint::of_server(&self.base_url, &self.headers, &self.query));
        let version = Some(self.model.clone());
        Offer { limits, fingerprint, version, ..Offer::new(QueueName::Provider(name.into()), slots) }
    }

    /// OpenAI's newer models refuse `max_tokens`, and Ollama silently ignores its replacement.
    pub fn max_tokens_field(&self) -> &str {
        let host = self.base_url.expose().host_str().unwrap_or_default();
        let is_openai = [".openai.com", ".openai.azure.com", ".cognitiveservices.azure.com"]
            .iter()
            .any(|domain| host.ends_with(domain));
        self.max_tokens_field.as_deref().unwrap_or(if is_openai { "max_completion_tokens" } else { "max_tokens" })
    }
}

impl Handler {
    pub fn offer(&self, name: &str, slots: u32) -> Offer {
        let limits = Limits { concurrency: self.concurrency, rpm: self.rpm, ..Limits::default() };
        let fingerprint = self.version.is_none().then(|| fingerprint::of_handler(self));
        Offer {
            limits,
            fingerprint,
            version: self.version.clone(),
            ..Offer::new(QueueName::Handler(name.into()), slots)
        }
    }
}
