//! Tells a handler's answers from whatever else it prints.

use std::sync::LazyLock;

use fanfold_common::Json;
use regex::bytes::Regex;
use serde::Deserialize;
use serde_json::Value;

#[derive(Deserialize)]
pub struct Answer {
    pub id: u64,
    #[serde(default, deserialize_with = "fanfold_common::present")]
    pub output: Option<Json>,
    pub error: Option<Value>,
    #[serde(default)]
    pub retry: bool,
}

pub enum Line<'l> {
    /// With any text before it, as from a print that had no line end.
    Answer(Answer, &'l [u8]),
    /// It names an item that waits for its answer, and is not that item's request.
    FaultyAnswer,
    Log,
}

impl<'l> Line<'l> {
    pub fn read(line: &'l [u8], is_pending: impl Fn(u64) -> bool) -> Self {
        static START: LazyLock<Regex> = LazyLock::new(|| pattern(r#"\{\s*"(id|output|error)""#));
        static ID: LazyLock<Regex> = LazyLock::new(|| pattern(r#"^\s*\{.*?["']id["']\s*:\s*["']?(\d+)"#));
        static REQUEST: LazyLock<Regex> = LazyLock::new(|| pattern(r#"["']attempt["']\s*:\s*\d+,\s*["']key["']"#));
        let answer_at = |start: usize| {
            let answer = serde_json::from_slice::<Answer>(&line[start..]).ok()?;
            (answer.output.is_some() || answer.error.is_some()).then(|| Self::Answer(answer, &line[..start]))
        };
        answer_at(0).or_else(|| answer_at(START.find(line)?.start())).unwrap_or_else(|| {
            let id = ID.captures(line).and_then(|found| std::str::from_utf8(&found[1]).ok()?.parse().ok());
            if id.is_some_and(is_pending) && !REQUEST.is_match(line) { Self::FaultyAnswer } else { Self::Log }
        })
    }
}

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_an_answer_a_faulty_one_or_a_log() {
        for (line, kind) in [
            (r#"{"output": null, "id": 7}"#, "answer"),
            (r#"50%... {"id": 7, "error": "no"}"#, "answer"),
            (r#"{"id": 7, "output": NaN}"#, "faulty"),
            (r#"{'id': 7, 'output': 1}"#, "faulty"),
            (r#"{"id": 7, "result": 1}"#, "faulty"),
            (r#"{'id': 7, 'input': 'x', 'attempt': 1, 'key': 'k'}"#, "log"),
            (r#"{"id": 8, "name": "a row"}"#, "log"),
            ("loading the model", "log"),
        ] {
            let read = match Line::read(line.as_bytes(), |id| id == 7) {
                Line::Answer(..) => "answer",
                Line::FaultyAnswer => "faulty",
                Line::Log => "log",
            };
            assert_eq!(read, kind, "{line}");
        }
    }
}
