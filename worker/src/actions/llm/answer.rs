//! What a chat completion used, and whether it holds a whole, valid answer.

use fanfold_common::action::Llm;
use fanfold_common::failure::{Code, Failure};
use fanfold_common::money::Tokens;
use fanfold_common::signals::Signals;
use fanfold_common::slot::Outcome;
use fanfold_common::to_json;
use serde_json::Value;

use super::reasoning;
use super::schema::AnswerSchema;
use crate::actions::secrets::Secrets;
use crate::actions::{Execution, excerpt, succeeded};

/// The finish reasons by which servers say that the model chose to stop.
const NATURAL_ENDS: [&str; 7] = ["stop", "eos", "eos_token", "end_turn", "stop_sequence", "end", "complete"];
const CAPPED_ENDS: [&str; 2] = ["length", "max_tokens"];
const FILTERED_ENDS: [&str; 3] = ["content_filter", "refusal", "safety"];

/// Nothing if the reply does not say. No prompt has zero tokens, so a server that says so is not counting.
pub fn tokens(body: &Value) -> Option<Tokens> {
    let usage = &body["usage"];
    let count = |field: &Value| field.as_f64().filter(|count| *count >= 0.0).map(|count| count as u64);
    let input_tokens = count(&usage["prompt_tokens"]).or(count(&usage["input_tokens"])).filter(|count| *count > 0)?;
    // Gemini and Grok bill thinking as output, but leave it out of `completion_tokens`.
    let beyond_prompt = count(&usage["total_tokens"]).map(|total| total.saturating_sub(input_tokens));
    let completion = count(&usage["completion_tokens"]).or(count(&usage["output_tokens"])).map(|completion| {
        let thinking = count(&usage["completion_tokens_details"]["reasoning_tokens"]).unwrap_or(0);
        if thinking > completion { completion.saturating_add(thinking) } else { completion }
    });
    Some(Tokens { input_tokens, output_tokens: completion.max(beyond_prompt)? })
}

pub fn judge(body: &Value, llm: &Llm, schema: Option<&AnswerSchema>, secrets: &Secrets) -> Execution {
    let outcome = outcome_of(body, llm, schema, secrets);
    let is_cut_off = outcome.failure().is_some_and(|failure| failure.code == Code::CutOff) && is_at_the_cap(body, llm);
    Execution { signals: Signals { is_cut_off, ..Signals::default() }, ..outcome.into() }
}

fn finish_reason(body: &Value) -> Option<&str> {
    body["choices"][0]["finish_reason"].as_str().filter(|reason| !reason.is_empty())
}

/// With no finish reason, the count is the only sign that the answer ran into its cap.
fn is_at_the_cap(body: &Value, llm: &Llm) -> bool {
    let max_tokens = u64::from(llm.max_tokens);
    match finish_reason(body) {
        Some(reason) => CAPPED_ENDS.iter().any(|known| reason.eq_ignore_ascii_case(known)),
        None => {
            body["usage"]["completion_tokens"].as_u64() >= Some(max_tokens)
                || tokens(body).is_some_and(|tokens| tokens.output_tokens == max_tokens)
        }
    }
}

fn outcome_of(body: &Value, llm: &Llm, schema: Option<&AnswerSchema>, secrets: &Secrets) -> Outcome {
    let again = |code, cause: String| Outcome::retryable(Failure::new(code, cause));
    let message = &body["choices"][0]["message"];
    let max_tokens = llm.max_tokens;
    let reason = finish_reason(body);
    let ends_with =
        |reasons: &[&str]| reasons.iter().any(|known| reason.is_some_and(|r| r.eq_ignore_ascii_case(known)));

    let refusal = message["refusal"].as_str().map_or_else(|| parts(message, "refusal"), str::to_owned);
    if !refusal.trim().is_empty() || ends_with(&FILTERED_ENDS) {
        return Outcome::Failed(Failure::new(
            Code::Refusal,
            format!("the model refused{}", excerpt(&refusal, secrets)),
        ));
    }
    if is_at_the_cap(body, llm) {
        let cause = format!("the answer was cut off at `max_tokens` {max_tokens}; raise that, or ask for less");
        return again(Code::CutOff, cause);
    }
    if let Some(reason) = reason.filter(|_| !ends_with(&NATURAL_ENDS)) {
        return again(Code::CutOff, format!("the answer ended early, with the reason{}", excerpt(reason, secrets)));
    }

    let content = message["content"].as_str().map_or_else(|| parts(message, "text"), str::to_owned);
    let Some(answer) = reasoning::answer_in(&content, llm) else {
        return again(Code::CutOff, "the answer ended before the model's reasoning did; raise `max_tokens`".into());
    };
    if answer.trim().is_empty() {
        return again(Code::EmptyAnswer, "the answer is empty".into());
    }
    let Some(schema) = schema else { return succeeded(to_json(&answer)) };
    // A closing tag inside a JSON string is part of the answer.
    match schema.read(answer).or_else(|cause| schema.read_bare(&content).map_err(|_| cause)) {
        Ok(json) => succeeded(json),
        Err(cause) => again(
            Code::InvalidOutput,
            format!("{}. The answer was{}", secrets.redact(&cause), excerpt(answer, secrets)),
        ),
    }
}

/// The parts of one kind, joined, where `content` is a list of parts.
fn parts(message: &Value, kind: &str) -> String {
    let is_of_kind = |part: &&Value| part["type"].as_str().is_none_or(|name| name.ends_with(kind));
    let parts = message["content"].as_array().into_iter().flatten().filter(is_of_kind);
    parts.filter(|part| part["thought"] != true).filter_map(|part| part[kind].as_str()).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn output_is_all_that_is_billed_beyond_the_prompt() {
        let thinking = json!({"reasoning_tokens": 700});
        for (usage, output) in [
            (json!({"prompt_tokens": 20, "completion_tokens": 10}), Some(10)),
            (json!({"prompt_tokens": 20, "completion_tokens": 10, "total_tokens": 1020}), Some(1000)),
            (json!({"prompt_tokens": 20, "completion_tokens": 10, "total_tokens": 0}), Some(10)),
            (json!({"prompt_tokens": 20, "completion_tokens": null, "total_tokens": 25}), Some(5)),
            (json!({"prompt_tokens": 20, "completion_tokens": 10, "completion_tokens_details": thinking}), Some(710)),
            (json!({"prompt_tokens": 20, "completion_tokens": 710, "completion_tokens_details": thinking}), Some(710)),
            (json!({"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}), None),
            (json!({"input_tokens": 20, "output_tokens": 1000}), Some(1000)),
            (json!({"prompt_tokens": 20}), None),
            (json!(null), None),
        ] {
            assert_eq!(tokens(&json!({"usage": usage})).map(|tokens| tokens.output_tokens), output, "{usage}");
        }
    }
}
