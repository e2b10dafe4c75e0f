//! A step's schema: as it is sent to a model, and as it is enforced here. Servers ignore or loosen what they are
//! sent, so only the local check counts.

use jsonschema::Validator;
use serde_json::{Value, json};

/// Providers want an object at the root, so any other is sent as this field of one.
const WRAPPER: &str = "value";
/// OpenAI's strict mode refuses a schema with any other keyword.
const STRICT_KEYWORDS: [&str; 20] = [
    "type",
    "enum",
    "const",
    "title",
    "description",
    "properties",
    "required",
    "additionalProperties",
    "items",
    "anyOf",
    "$defs",
    "$ref",
    "pattern",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "minItems",
    "maxItems",
];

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
        let validator = jsonschema::validator_for(&schema).map_err(|error| error.to_string())?;
        let is_wrapped = schema["type"] != "object";
        if is_wrapped {
            let shared = Vec::from_iter(
                ["$defs", "definitions"].into_iter().filter_map(|key| schema.as_object_mut()?.shift_remove_entry(key)),
            );
            schema = json!({ "type": "object", "properties": { WRAPPER: schema }, "required": [WRAPPER] });
            shared.into_iter().for_each(|(key, definitions)| schema[key] = definitions);
        }
        let instruction = format!("Reply with only a JSON object that fits this JSON Schema:\n{schema}");
        let mut tightened = schema.clone();
        let (strict, schema) = if tighten(&mut tightened) { (true, tightened) } else { (false, schema) };
        let response_format =
            json!({ "type": "json_schema", "json_schema": { "name": "answer", "strict": strict, "schema": schema } });
        Ok(Self { validator, is_wrapped, response_format, instruction })
    }

    /// The value that an answer holds, or what is wrong with it.
    pub fn read(&self, answer: &str) -> Result<Value, String> {
        let fenced = answer.trim().strip_prefix("```").and_then(|rest| rest.strip_suffix("```"));
        let json = fenced.map_or(answer, |inside| inside.strip_prefix("json").unwrap_or(inside));
        let whole: Value = serde_json::from_str(json).map_err(|error| format!("it is not JSON ({error})"))?;
        let value = whole.get(WRAPPER).filter(|_| self.is_wrapped).cloned().unwrap_or(whole);
        let explain = |error: jsonschema::ValidationError| {
            let place = Some(error.instance_path().to_string())
                .filter(|path| !path.is_empty())
                .map(|path| format!(" at {path}"));
            let cause = error.to_string();
            let cause = if cause.len() < 300 { cause } else { error.masked().to_string().chars().take(300).collect() };
            format!("it breaks the schema{}: {cause}", place.unwrap_or_default())
        };
        self.validator.validate(&value).map_err(explain)?;
        Ok(value)
    }
}

/// Puts a schema in strict form. Returns false if it has none, as when a property is optional.
fn tighten(schema: &mut Value) -> bool {
    let Some(fields) =
        schema.as_object_mut().filter(|fields| fields.keys().all(|key| STRICT_KEYWORDS.contains(&key.as_str())))
    else {
        return false;
    };
    if fields.get("enum").and_then(Value::as_array).is_some_and(|choices| choices.iter().all(Value::is_string)) {
        fields.entry("type").or_insert("string".into());
    }
    let may_be = |kind: &str| {
        fields
            .get("type")
            .is_some_and(|kinds| kinds == kind || kinds.as_array().is_some_and(|kinds| kinds.contains(&kind.into())))
    };
    if !["type", "anyOf", "$ref"].iter().any(|key| fields.contains_key(*key))
        || may_be("array") && !fields.contains_key("items")
    {
        return false;
    }
    if may_be("object") {
        let is_required = |name: &String| {
            fields
                .get("required")
                .and_then(Value::as_array)
                .is_some_and(|names| names.iter().any(|required| required == name))
        };
        let is_closed = fields
            .get("properties")
            .and_then(Value::as_object)
            .is_some_and(|properties| properties.keys().all(is_required));
        if !is_closed || *fields.entry("additionalProperties").or_insert(false.into()) != false {
            return false;
        }
    }
    fields.iter_mut().all(|(key, inner)| match (key.as_str(), inner) {
        ("properties" | "$defs", Value::Object(named)) => named.values_mut().all(tighten),
        ("anyOf", Value::Array(choices)) => choices.iter_mut().all(tighten),
        ("items", items) => tighten(items),
        _ => true,
    })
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
        for answer in ["{\"value\": [1]}", "[1]", "```json\n[1]\n```"] {
            assert_eq!(schema.read(answer), Ok(json!([1])));
        }
        assert!(schema.read("[\"x\"]").unwrap_err().contains("at /0"));
    }
}
