//! What an attempt comes to, with its output bounded and cleared of secrets.

use std::time::Duration;

use fanfold_common::action::Parse;
use fanfold_common::failure::{Code, Failure};
use fanfold_common::json::without_lone_surrogates;
use fanfold_common::limits::{ITEM_BYTES, MIB};
use fanfold_common::message::Message;
use fanfold_common::money::Tokens;
use fanfold_common::signals::{Signals, Trouble};
use fanfold_common::slot::Outcome;
use fanfold_common::{Json, to_json};

use super::secrets::Secrets;

/// How much of a response or of standard error goes into a failure's message, and how much is kept for `show`.
const EXCERPT_BYTES: usize = 500;
pub const OUTPUT_KEPT: usize = 4096;

pub struct Execution {
    pub outcome: Outcome,
    /// Absent if it is unknown.
    pub usage: Option<Tokens>,
    pub output: Option<String>,
    pub signals: Signals,
}

impl From<Outcome> for Execution {
    fn from(outcome: Outcome) -> Self {
        Self { outcome, usage: None, output: None, signals: Signals::default() }
    }
}

impl Execution {
    /// For a call that was never made, or that no provider bills.
    pub(super) fn free(outcome: Outcome) -> Self {
        Self { usage: Some(Tokens::default()), ..outcome.into() }
    }

    pub fn with_trouble(self, trouble: Option<Trouble>) -> Self {
        Self { signals: Signals { trouble, ..self.signals }, ..self }
    }

    pub(super) fn noting(self, output: &str, secrets: &Secrets) -> Self {
        let output = secrets.redact(output);
        let tail = &output[output.ceil_char_boundary(output.len().saturating_sub(OUTPUT_KEPT))..];
        Self { output: (!tail.trim().is_empty()).then(|| tail.into()), ..self }
    }

    /// For a response, which on success is the result already.
    pub(super) fn noting_if_failed(self, output: &str, secrets: &Secrets) -> Self {
        if self.outcome.failure().is_some() { self.noting(output, secrets) } else { self }
    }
}

/// Completes when an attempt that starts now has used up its `timeout`.
pub async fn timed_out(message: &Message) -> Outcome {
    let Some(limit) = message.timeout_ms.map(Duration::from_millis) else { return std::future::pending().await };
    tokio::time::sleep(limit).await;
    let cause = format!("it was still running after its `timeout` of {}", humantime::format_duration(limit));
    Outcome::retryable(Failure::new(Code::Timeout, cause))
}

pub fn too_large(what: &str) -> Outcome {
    Outcome::Failed(Failure::new(
        Code::TooLarge,
        format!("{what} is over the limit of {} MiB for a result", ITEM_BYTES / MIB),
    ))
}

pub fn succeeded(json: Json) -> Outcome {
    if json.get().len() > ITEM_BYTES { too_large("the result, as JSON,") } else { Outcome::Succeeded(json) }
}

/// The result that some output makes, as text or as JSON. `what` names the output.
pub fn result_of(what: &str, output: &str, parse: Parse, secrets: &Secrets) -> Outcome {
    let output = secrets.redact_result(output);
    if let Parse::Text = parse {
        return succeeded(to_json(&output));
    }
    match serde_json::from_str(&without_lone_surrogates(&output)) {
        Ok(json) => succeeded(json),
        Err(error) => Outcome::Failed(Failure::new(
            Code::InvalidOutput,
            format!("{what} is not JSON ({error}){}", excerpt(&output, secrets)),
        )),
    }
}

/// The end of some output, on one line, to follow a failure's cause.
pub fn excerpt(output: &str, secrets: &Secrets) -> String {
    let output = secrets.redact(output.trim());
    let start = output.ceil_char_boundary(output.len().saturating_sub(EXCERPT_BYTES));
    let words = output[start..].split(|c: char| c.is_whitespace() || c.is_control()).filter(|word| !word.is_empty());
    match Vec::from_iter(words).join(" ") {
        text if text.is_empty() => text,
        text => format!(": {}{text}", if start > 0 { "…" } else { "" }),
    }
}
