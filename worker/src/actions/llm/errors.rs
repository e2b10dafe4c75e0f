//! Whose failure a provider's error is, and whether the call may have been billed. These lists will always lag, so the
//! leader also judges by how other items fare.

use fanfold_common::failure::{Code, Failure};
use fanfold_common::money::Tokens;
use fanfold_common::signals::Trouble;
use fanfold_common::slot::Outcome;
use fanfold_common::time::millis;
use reqwest::StatusCode;
use serde_json::Value;

use super::Provider;
use crate::actions::reply::Reply;
use crate::actions::secrets::Secrets;
use crate::actions::{Execution, excerpt};

/// The labels of errors that no other item would fare better with.
const ACCOUNT_LABELS: [&str; 24] = [
    "insufficient_quota",
    "credit_balance_exhausted",
    "organization_spend_limit_exceeded",
    "project_spend_limit_exceeded",
    "organization_usage_limit_exceeded",
    "enforced_spend_limit_reached",
    "billing_error",
    "billing_hard_limit_reached",
    "billing_disabled",
    "budget_exceeded",
    "blocked_api_access",
    "account_deactivated",
    "model_not_found",
    "model_not_available",
    "model_decommissioned",
    "invalid_model",
    "unknown_model",
    "deploymentnotfound",
    "invalid_api_key",
    "api_key_invalid",
    "api_key_expired",
    "authentication_error",
    "failed_precondition",
    "unsupported_country_region_territory",
];
/// How the messages of such errors start, where they have no label. Later words may quote the prompt.
const ACCOUNT_MESSAGES: [&str; 11] = [
    "your credit balance is too low",
    "you have reached your specified api usage limits",
    "you have reached your specified workspace api usage limits",
    "budget has been exceeded",
    "api key not valid",
    "api key expired",
    "incorrect api key",
    "invalid api key",
    "invalid model",
    "model not found",
    "model not exist",
];
const MISSED_SCHEMA_LABELS: [&str; 3] = ["json_validate_failed", "output_parse_failed", "tool_use_failed"];
const FILTER_LABELS: [&str; 3] = ["content_filter", "content_policy_violation", "moderation_blocked"];
const THROTTLE_LABELS: [&str; 3] = ["rate_limit_exceeded", "rate_limit_error", "resource_exhausted"];

pub struct ProviderError<'r> {
    reply: &'r Reply,
    error: &'r Value,
}

impl<'r> ProviderError<'r> {
    /// A gateway that has sent its 200 before the model fails can only put the error in the body.
    pub fn of(reply: &'r Reply, body: &'r Value) -> Option<Self> {
        let error = body.get("error").filter(|error| !error.is_null());
        if !reply.status.is_success() {
            return Some(Self { reply, error: error.filter(|error| error.is_object()).unwrap_or(body) });
        }
        // It may have sent the start of an answer too.
        let choice = &body["choices"][0];
        let error = error.or(choice.get("error")).filter(|error| is_filled(error));
        let is_finished = choice["finish_reason"].as_str().is_some_and(|reason| !["", "error"].contains(&reason));
        error.filter(|_| !is_finished).map(|error| Self { reply, error })
    }

    pub fn judge(&self, provider: &Provider, secrets: &Secrets) -> Execution {
        let name = &provider.name;
        let status = self.status();
        let told = excerpt(&self.reply.body, secrets);
        let with_remedy =
            |remedy: &str| Failure::new(Code::HttpStatus, format!("`{name}` answered {status}{told}; {remedy}"));
        if self.has_label(&MISSED_SCHEMA_LABELS) {
            // The model has written an answer, so this may be billed.
            let cause = format!("it breaks the schema{}", excerpt(self.message(), secrets));
            return Outcome::retryable(Failure::new(Code::InvalidOutput, cause)).into();
        }
        let refuses_the_cap = self.error["code"] == "unsupported_parameter"
            && self.error["param"] == provider.settings.max_tokens_field();
        let is_moderated = self.has_label(&FILTER_LABELS) || self.error["metadata"]["reasons"].is_array();
        Execution::free(match status.as_u16() {
            400 if refuses_the_cap => Outcome::Blocked(with_remedy("set `max_tokens_field` for the provider")),
            404 => Outcome::Blocked(with_remedy("check the provider's `model` and `base_url`")),
            401 | 402 => Outcome::Blocked(with_remedy("check the provider's key and account")),
            _ if self.is_about_the_account() => {
                Outcome::Blocked(with_remedy("check the provider's key, account and `model`"))
            }
            400 | 403 if is_moderated => {
                Outcome::Failed(Failure::new(Code::Refusal, format!("`{name}` filtered the request{told}")))
            }
            403 if !self.reply.asks_to_wait() => {
                Outcome::Forbidden(Failure::new(Code::HttpStatus, format!("`{name}` answered {status}{told}")))
            }
            200..300 => {
                let failure = Failure::new(Code::EmptyAnswer, format!("`{name}` sent no answer{told}"));
                let trouble = Trouble::Failing { retry_after_ms: None };
                return Execution::from(Outcome::retryable(failure)).with_trouble(Some(trouble));
            }
            // A gateway gave up on the model, which may have finished the answer all the same.
            408 | 499 | 502 | 504 | 520..=524 => return self.reply.refusal(status, name, secrets),
            _ => {
                return Execution {
                    usage: Some(Tokens::default()),
                    ..self.with_asked_wait(self.reply.refusal(status, name, secrets))
                };
            }
        })
    }

    /// Gemini gives the wait after a 429 in the body.
    fn with_asked_wait(&self, mut execution: Execution) -> Execution {
        if let Outcome::Throttled { retry_after_ms: wait @ None, .. } = &mut execution.outcome {
            let delay = self.error["details"].as_array().into_iter().flatten().find_map(|it| it["retryDelay"].as_str());
            *wait = delay.and_then(|delay| humantime::parse_duration(delay).ok()).map(millis);
        }
        execution
    }

    /// Goes by exact labels, since some providers use the words "insufficient quota" for a passing limit.
    pub fn is_about_the_account(&self) -> bool {
        let message = self.message().to_lowercase();
        self.has_label(&ACCOUNT_LABELS)
            || ACCOUNT_MESSAGES.iter().any(|start| message.starts_with(start))
            || message.ends_with("is not a valid model id")
    }

    /// For an error inside a 200, the status that it stands for.
    fn status(&self) -> StatusCode {
        if !self.reply.status.is_success() {
            return self.reply.status;
        }
        let as_status = |field: &Value| field.to_string().trim_matches('"').parse::<StatusCode>().ok();
        let named = [&self.error["code"], &self.error["status"]].into_iter().find_map(as_status);
        let throttled = self.has_label(&THROTTLE_LABELS).then_some(StatusCode::TOO_MANY_REQUESTS);
        named.filter(|status| (400..600).contains(&status.as_u16())).or(throttled).unwrap_or(self.reply.status)
    }

    fn message(&self) -> &str {
        [&self.error["message"], &self.error["error"], self.error].into_iter().find_map(Value::as_str).unwrap_or("")
    }

    fn has_label(&self, known: &[&str]) -> bool {
        let error = self.error;
        let reasons = error["details"].as_array().into_iter().flatten().map(|detail| &detail["reason"]);
        let labels = [&error["code"], &error["type"], &error["status"], &error["details"]["error_code"]];
        let mut labels = labels.into_iter().chain(reasons).filter_map(Value::as_str);
        labels.any(|label| known.iter().any(|known| label.eq_ignore_ascii_case(known)))
    }
}

/// Some servers send an empty `error` with every answer.
fn is_filled(error: &Value) -> bool {
    error.as_object().is_some_and(|fields| !fields.is_empty()) || error.as_str().is_some_and(|text| !text.is_empty())
}
