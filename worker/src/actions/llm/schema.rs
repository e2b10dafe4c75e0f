//! A step's schema: as it is sent to a model, and as it is enforced here. Servers ignore or loosen what they are
//! sent, so only the local check counts.

use fanfold_common::Json;
use fanfold_common::json::without_lone_surrogates;
use indexmap::IndexMap;
use jsonschema::Validator;
use serde_json::{Value, json};

use super::strict::strict_form;

/// Providers want an object at the root, so any other is sent as this field of one.
const WRAPPER: &str = "value";
const FENCE: &str = "```";

pub struct AnswerSchema {
    validator: Validator,
    is_wrapped: bool,
    pub response_format: Value,
    /// For the prompt, since some servers never show the model the schema.
    pub instruction: String,
}

impl AnswerSchema {
    pub fn new(text: &str) -> Result<Self, String> {
        let mut schema: Value = serde_json::from_str(text).map_err(|error| error.to_string())?;
        let validator =
            jsonschema::options().should_validate_formats(true).build(&schema).map_err(|error| error.to_string())?;
        let is_wrapped = schema["type"] != "object";
        if is_wrapped {
            let shared = Vec::from_iter(
                ["$defs", "definitions"].into_iter().filter_map(|key| schema.as_object_mut()?.shift_remove_entry(key)),
            );
            schema = json!({ "type": "object", "properties": { WRAPPER: schema }, "required": [WRAPPER] });
            shared.into_iter().for_each(|(key, definitions)| schema[key] = definitions);
        }
        let instruction = format!("Reply with only a JSON object that fits this JSON Schema:\n{schema}");
        let tightened = strict_form(&schema);
        let strict = tightened.is_some();
        let schema = tightened.unwrap_or(schema);
        let response_format =
            json!({ "type": "json_schema", "json_schema": { "name": "answer", "strict": strict, "schema": schema } });
        Ok(Self { validator, is_wrapped, response_format, instruction })
    }

    /// The value that an answer holds, alone or in one fenced block, or else what is wrong with it.
    pub fn read(&self, answer: &str) -> Result<Json, String> {
        let is_json = |text: &str| serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok();
        let fenced = answer.split_once(FENCE).and_then(|(_, rest)| rest.rsplit_once(FENCE));
        match fenced.filter(|_| !is_json(answer)) {
            Some((inside, _)) if is_json(inside) => self.read_bare(inside),
            Some((inside, _)) => self.read_bare(inside.trim_start().trim_start_matches(char::is_alphabetic)),
            None => self.read_bare(answer),
        }
    }

    /// The value is kept as the model wrote it, because parsing rounds a long integer.
    pub fn read_bare(&self, answer: &str) -> Result<Json, String> {
        let not_json = |error: serde_json::Error| format!("it is not JSON ({error})");
        let whole: Json = serde_json::from_str(&without_lone_surrogates(answer)).map_err(not_json)?;
        let unwrapped = || serde_json::from_str::<IndexMap<String, Json>>(whole.get()).ok()?.swap_remove(WRAPPER);
        let json = self.is_wrapped.then(unwrapped).flatten().unwrap_or(whole);
        let value: Value = serde_json::from_str(json.get()).map_err(not_json)?;
        let explain = |error: jsonschema::ValidationError| {
            let place = Some(error.instance_path().to_string())
                .filter(|path| !path.is_empty())
                .map(|path| format!(" at {path}"));
            let cause = error.to_string();
            let cause = if cause.len() < 300 { cause } else { error.masked().to_string().chars().take(300).collect() };
            format!("it breaks the schema{}: {cause}", place.unwrap_or_default())
        };
        self.validator.validate(&value).map_err(explain)?;
        Ok(json)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sent(schema: Value) -> Value {
        AnswerSchema::new(&schema.to_string()).unwrap().response_format["json_schema"].clone()
    }

    #[test]
    fn a_schema_is_strict_only_where_that_means_the_same() {
        let wrapped = json!({"type": "object", "properties": {"value": {"enum": ["a"], "type": "string"}}, "required": ["value"], "additionalProperties": false});
        assert_eq!(sent(json!({"enum": ["a"]})), json!({"name": "answer", "strict": true, "schema": wrapped}));
        for loose in
            [json!({"type": "object"}), json!({"type": "object", "properties": {"optional": {"type": "string"}}})]
        {
            assert_eq!(sent(loose.clone()), json!({"name": "answer", "strict": false, "schema": loose}));
        }
    }

    #[test]
    fn an_answer_may_be_wrapped_bare_or_fenced() {
        let schema = AnswerSchema::new(r#"{"type": "array", "items": {"type": "integer"}}"#).unwrap();
        for answer in ["{\"value\": [1]}", "[1]", "```json\n[1]\n```", "Here:\n```JSON\n[1]\n```\nEnjoy!", "```[1]```"]
        {
            assert_eq!(schema.read(answer).unwrap().get(), "[1]");
        }
        assert!(schema.read("```json\n[1]\n```\nor\n```json\n[2]\n```").is_err());
        assert!(schema.read("[\"x\"]").unwrap_err().contains("at /0"));
    }
}
