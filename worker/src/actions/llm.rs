//! A chat completion on an OpenAI-compatible server. Nothing but a whole, valid answer becomes a result.

use std::sync::Arc;

use fanfold_common::action::{Http, Llm, Method};
use fanfold_common::config::{self, ConfigError};
use fanfold_common::failure::{Code, Failure};
use fanfold_common::message::Message;
use fanfold_common::money::Tokens;
use fanfold_common::slot::Outcome;
use fanfold_common::{Json, to_json};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use super::http::{Context, Reply, Service};
use super::schema::AnswerSchema;
use super::secrets::{self, Secrets};
use super::{Performed, excerpt, succeeded};

const PROBE_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(10);
const SCHEMAS_KEPT: usize = 64;
/// The `code` or `type` of errors that no other item would fare better with.
const ACCOUNT_PROBLEMS: [&str; 10] = [
    "insufficient_quota",
    "credit_balance_exhausted",
    "organization_spend_limit_exceeded",
    "project_spend_limit_exceeded",
    "organization_usage_limit_exceeded",
    "enforced_spend_limit_reached",
    "billing_error",
    "billing_hard_limit_reached",
    "model_not_found",
    "invalid_api_key",
];

pub struct Provider {
    name: String,
    settings: config::Provider,
    service: Service,
    schemas: Mutex<FxHashMap<String, Arc<AnswerSchema>>>,
}

impl Provider {
    pub fn new(name: &str, settings: &config::Provider) -> Result<Self, ConfigError> {
        let section = format!("providers.{name}");
        let key = settings.api_key_env.as_deref().map(|variable| secrets::variable(variable, &section)).transpose()?;
        let mut headers = settings.headers.clone();
        headers.extend(key.map(|key| ("authorization".into(), config::Setting::Text(format!("Bearer {key}")))));
        let service = Service::new(name, &section, &settings.base_url, &headers, &settings.query)?;
        Ok(Self { name: name.into(), settings: settings.clone(), service, schemas: Mutex::default() })
    }

    pub async fn ask(&self, llm: Llm, message: &Message, secrets: &Secrets) -> Performed {
        let schema = match llm.schema.as_ref().map(|schema| self.schema(schema.get())).transpose() {
            Ok(schema) => schema,
            Err(cause) => {
                return Performed::free(Outcome::Failed(Failure::new(
                    Code::InvalidAction,
                    format!("`schema` is invalid: {cause}"),
                )));
            }
        };
        let json = Some(to_json(&self.request(&llm, schema.as_deref(), message.correction.as_deref())));
        // It has no idempotency key: a gateway that honoured one would answer a retry with the same bad answer.
        let context = Context { key: None, trace: message.trace };
        let reply = match self.service.send(&self.call(Method::Post, "chat/completions", json), context).await {
            Ok(reply) => reply,
            Err(performed) => return *performed,
        };
        let body: Value = serde_json::from_str(&secrets.redact_result(&reply.body)).unwrap_or_default();
        // Failed answers are billed too. Without `usage`, the leader takes the worst case.
        let tokens = body["usage"]["prompt_tokens"].as_u64().zip(body["usage"]["completion_tokens"].as_u64());
        let usage = tokens.map(|(input, output)| Tokens { input_tokens: input, output_tokens: output });
        let performed = match reply.status.is_success() {
            true => self.read(&body, schema.as_deref(), llm.max_tokens, secrets).into(),
            false => Performed::free(self.refusal(&reply, &body, secrets)),
        };
        Performed { usage: usage.or(performed.usage), ..performed }.noting_if_failed(&reply.body, secrets)
    }

    /// Lists the server's models, which is free, to see whether it is there and takes the key.
    pub async fn probe(&self, secrets: &Secrets) -> Result<String, String> {
        let explain = |outcome: Outcome| outcome.failure().map(|failure| failure.message.clone()).unwrap_or_default();
        let (call, model) = (self.call(Method::Get, "models", None), &self.settings.model);
        let answer = tokio::time::timeout(PROBE_TIMEOUT, self.service.send(&call, Context::default())).await;
        let reply = answer
            .map_err(|_| "it does not answer; check its `base_url`")?
            .map_err(|performed| explain(performed.outcome))?;
        let listed: Value = serde_json::from_str(&reply.body).unwrap_or_default();
        match (reply.status.as_u16(), listed["data"].as_array()) {
            (401 | 403 | 500.., _) => Err(explain(self.refusal(&reply, &listed, secrets))),
            (_, Some(models)) if models.iter().any(|listed| listed["id"] == **model) => {
                Ok(format!("it serves {model}"))
            }
            _ => Ok(format!("it answers, but does not list {model}; if runs pause, check `model` and `base_url`")),
        }
    }

    fn call(&self, method: Method, path: &str, json: Option<Json>) -> Http {
        let (query, headers, accept) = Default::default();
        Http { service: self.name.as_str().into(), method, path: path.into(), query, headers, json, accept }
    }

    fn schema(&self, text: &str) -> Result<Arc<AnswerSchema>, String> {
        let mut schemas = self.schemas.lock();
        if let Some(schema) = schemas.get(text) {
            return Ok(schema.clone());
        }
        if schemas.len() == SCHEMAS_KEPT {
            schemas.clear();
        }
        Ok(schemas.entry(text.into()).or_insert(AnswerSchema::new(text)?.into()).clone())
    }

    /// It has no optional field that the step did not ask for: each is refused by some model.
    fn request(&self, llm: &Llm, schema: Option<&AnswerSchema>, correction: Option<&str>) -> Value {
        let system = Vec::from_iter(llm.system.as_deref().into_iter().chain(schema.map(|schema| &*schema.instruction)))
            .join("\n\n");
        let prompt = match correction.filter(|_| schema.is_some()) {
            Some(correction) => {
                format!("{}\n\nAn earlier reply was rejected, so do not repeat its mistake: {correction}", llm.prompt)
            }
            None => llm.prompt.clone(),
        };
        let system = (!system.is_empty()).then(|| json!({ "role": "system", "content": system }));
        let mut request =
            llm.params.as_ref().and_then(|params| serde_json::from_str(params.get()).ok()).unwrap_or(json!({}));
        request["model"] = (*self.settings.model).into();
        request["messages"] = system.into_iter().chain([json!({ "role": "user", "content": prompt })]).collect();
        request[self.settings.max_tokens_field()] = llm.max_tokens.into();
        if let Some(schema) = schema.filter(|_| self.settings.structured_output != Some(false)) {
            request["response_format"] = schema.response_format.clone();
        }
        request
    }

    fn read(&self, body: &Value, schema: Option<&AnswerSchema>, max_tokens: u32, secrets: &Secrets) -> Outcome {
        let again = |code, cause: String| Outcome::retryable(Failure::new(code, cause));
        let choice = &body["choices"][0];
        let text = |value: &'_ Value| value.as_str().filter(|text| !text.trim().is_empty()).map(str::to_owned);
        match (
            text(&choice["message"]["refusal"]),
            choice["finish_reason"].as_str(),
            text(&choice["message"]["content"]),
        ) {
            _ if choice.is_null() => {
                let failure = Failure::new(
                    Code::EmptyAnswer,
                    format!(
                        "`{}` sent no answer{}",
                        self.name,
                        excerpt(body["error"]["message"].as_str().unwrap_or_default(), secrets)
                    ),
                );
                if is_account_problem(body) { Outcome::Blocked(failure) } else { Outcome::retryable(failure) }
            }
            (refusal @ Some(_), ..) | (refusal, Some("content_filter" | "refusal"), _) => {
                Outcome::Failed(Failure::new(
                    Code::Refusal,
                    format!("the model refused{}", excerpt(&refusal.unwrap_or_default(), secrets)),
                ))
            }
            (_, Some("length"), _) => again(
                Code::CutOff,
                format!("the answer was cut off at `max_tokens` {max_tokens}; raise that, or ask for less"),
            ),
            (_, Some(reason), _) if reason != "stop" => {
                again(Code::CutOff, format!("the answer ended early, with the reason{}", excerpt(reason, secrets)))
            }
            (.., None) => again(Code::EmptyAnswer, "the answer is empty".into()),
            (.., Some(answer)) => match schema.map(|schema| schema.read(&answer)) {
                None => succeeded(to_json(&answer)),
                Some(Ok(value)) => succeeded(to_json(&value)),
                Some(Err(cause)) => again(
                    Code::InvalidOutput,
                    format!("{}. The answer was{}", secrets.redact(&cause), excerpt(&answer, secrets)),
                ),
            },
        }
    }

    fn refusal(&self, reply: &Reply, body: &Value, secrets: &Secrets) -> Outcome {
        let outcome = reply.refusal(&self.name, secrets);
        let Some(Failure { code, message }) = outcome.failure().cloned() else { return outcome };
        let remedy = match reply.status.as_u16() {
            400 if body["error"]["code"] == "unsupported_parameter"
                && body["error"]["param"] == self.settings.max_tokens_field() =>
            {
                "set `max_tokens_field` for the provider"
            }
            404 => "check the provider's `model` and `base_url`",
            401..=403 => "check the provider's key and account",
            _ if is_account_problem(body) => "check the provider's account and `model`",
            _ => return outcome,
        };
        Outcome::Blocked(Failure::new(code, format!("{message}; {remedy}")))
    }
}

/// Goes by exact fields, since some providers use the words "insufficient quota" for a passing limit. Anthropic's
/// empty balance has no field of its own.
fn is_account_problem(body: &Value) -> bool {
    let error = body.get("error").unwrap_or(body);
    let labels = [&error["code"], &error["type"], &error["details"]["error_code"]];
    labels.iter().filter_map(|label| label.as_str()).any(|label| ACCOUNT_PROBLEMS.contains(&label))
        || error["message"].as_str().is_some_and(|message| message.starts_with("Your credit balance is too low"))
}
