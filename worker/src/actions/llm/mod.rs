//! A chat completion on an OpenAI-compatible server. Nothing but a whole, valid answer becomes a result.

mod answer;
mod errors;
mod reasoning;
mod schema;
mod strict;

use std::sync::Arc;

use fanfold_common::action::{Http, Llm, Method};
use fanfold_common::failure::{Code, Failure};
use fanfold_common::json::without_lone_surrogates;
use fanfold_common::message::Message;
use fanfold_common::signals::Signals;
use fanfold_common::slot::Outcome;
use fanfold_common::{Json, to_json};
use fanfold_runtime::config;
use fanfold_runtime::config::ConfigError;
use indexmap::IndexMap;
use quick_cache::sync::Cache;
use serde_json::{Value, json};

use self::errors::ProviderError;
use self::schema::AnswerSchema;
use super::http::{Context, Service};
use super::rate_headers::stated_limits;
use super::reply::Reply;
use super::secrets::Secrets;
use super::{Execution, secrets};

const PROBE_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(10);
const SCHEMAS_KEPT: usize = 64;

pub struct Provider {
    name: String,
    settings: config::Provider,
    service: Service,
    schemas: Cache<String, Arc<AnswerSchema>>,
}

impl Provider {
    pub fn new(name: &str, settings: &config::Provider) -> Result<Self, ConfigError> {
        let section = format!("providers.{name}");
        let key = settings.api_key_env.as_deref().map(|variable| secrets::variable(variable, &section)).transpose()?;
        let mut headers = settings.headers.clone();
        headers.extend(key.map(|key| ("authorization".into(), config::Setting::Text(format!("Bearer {key}")))));
        let service = Service::new(name, &section, &settings.base_url, &headers, &settings.query)?;
        Ok(Self { name: name.into(), settings: settings.clone(), service, schemas: Cache::new(SCHEMAS_KEPT) })
    }

    pub async fn ask(&self, llm: Llm, message: &Message, secrets: &Secrets) -> Execution {
        let schema = match llm.schema.as_ref().map(|schema| self.schema(schema.get())).transpose() {
            Ok(schema) => schema,
            Err(cause) => {
                return Execution::free(Outcome::Failed(Failure::new(
                    Code::InvalidAction,
                    format!("`schema` is invalid: {cause}"),
                )));
            }
        };
        let json = Some(self.request(&llm, schema.as_deref(), message.correction.as_deref()));
        // It has no idempotency key: a gateway that honoured one would answer a retry with the same bad answer.
        let context = Context { key: None, trace: message.trace };
        let reply = match self.service.send(&self.call(Method::Post, "chat/completions", json), context).await {
            Ok(reply) => reply,
            Err(execution) => return *execution,
        };
        let body = body_of(&reply, secrets);
        let execution = match ProviderError::of(&reply, &body) {
            Some(error) => error.judge(self, secrets),
            None => answer::judge(&body, &llm, schema.as_deref(), secrets),
        };
        // Failed answers are billed too. Where the usage stays unknown, the leader takes the worst case.
        let usage = answer::tokens(&body).or(execution.usage);
        let Signals { trouble, is_cut_off, .. } = execution.signals;
        Execution { usage, signals: Signals { trouble, is_cut_off, ..stated_limits(&reply.headers) }, ..execution }
            .noting_if_failed(&reply.body, secrets)
    }

    /// Lists the server's models, which is free, to see whether it is there and takes the key.
    pub async fn probe(&self, secrets: &Secrets) -> Result<String, String> {
        let explain = |outcome: Outcome| outcome.failure().map(|failure| failure.message.clone()).unwrap_or_default();
        let call = self.call(Method::Get, "models", None);
        let model = &self.settings.model;
        let answer = tokio::time::timeout(PROBE_TIMEOUT, self.service.send(&call, Context::default())).await;
        let reply = answer
            .map_err(|_| "it does not answer; check its `base_url`")?
            .map_err(|execution| explain(execution.outcome))?;
        let listed = body_of(&reply, secrets);
        if let Some(error) = ProviderError::of(&reply, &listed)
            && (matches!(reply.status.as_u16(), 401 | 403 | 500..) || error.is_about_the_account())
        {
            return Err(explain(error.judge(self, secrets).outcome));
        }
        match listed["data"].as_array().is_some_and(|models| models.iter().any(|listed| listed["id"] == **model)) {
            true => Ok(format!("it serves {model}")),
            false => Ok(format!("it answers, but does not list {model}; if runs pause, check `model` and `base_url`")),
        }
    }

    fn call(&self, method: Method, path: &str, json: Option<Json>) -> Http {
        Http {
            service: self.name.as_str().into(),
            method,
            path: path.into(),
            query: Default::default(),
            headers: Default::default(),
            json,
            accept: Default::default(),
        }
    }

    fn schema(&self, text: &str) -> Result<Arc<AnswerSchema>, String> {
        self.schemas.get_or_insert_with(text, || AnswerSchema::new(text).map(Arc::new))
    }

    /// It has no optional field that the step did not ask for: each is refused by some model.
    fn request(&self, llm: &Llm, schema: Option<&AnswerSchema>, correction: Option<&str>) -> Json {
        let system = Vec::from_iter(llm.system.as_deref().into_iter().chain(schema.map(|schema| &*schema.instruction)))
            .join("\n\n");
        let prompt = match correction.filter(|_| schema.is_some()) {
            Some(correction) => {
                format!("{}\n\nAn earlier reply was rejected, so do not repeat its mistake: {correction}", llm.prompt)
            }
            None => llm.prompt.clone(),
        };
        let system = (!system.is_empty()).then(|| json!({ "role": "system", "content": system }));
        let messages = Vec::from_iter(system.into_iter().chain([json!({ "role": "user", "content": prompt })]));
        let mut request: IndexMap<String, Json> =
            llm.params.as_ref().and_then(|params| serde_json::from_str(params.get()).ok()).unwrap_or_default();
        request.insert("model".into(), to_json(&self.settings.model));
        request.insert("messages".into(), to_json(&messages));
        request.insert(self.settings.max_tokens_field().into(), to_json(&llm.max_tokens));
        if let Some(schema) = schema.filter(|_| self.settings.structured_output != Some(false)) {
            request.insert("response_format".into(), to_json(&schema.response_format));
        }
        to_json(&request)
    }
}

/// Null if it is not JSON. Gemini wraps an error in an array, which is taken off.
fn body_of(reply: &Reply, secrets: &Secrets) -> Value {
    match serde_json::from_str(&without_lone_surrogates(&secrets.redact_result(&reply.body))).unwrap_or_default() {
        Value::Array(wrapped) => wrapped.into_iter().next().unwrap_or_default(),
        body => body,
    }
}
