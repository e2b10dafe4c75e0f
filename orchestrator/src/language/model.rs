//! The actions that ask a model: `llm`, and `plan`, which reaches a worker as an `llm` with a schema.

use std::collections::HashSet;
use std::num::NonZeroU32;
use std::sync::Arc;

use fanfold_common::action::Llm;
use fanfold_common::failure::Failure;
use fanfold_common::{Json, to_json};
use serde_json::json;

use super::data::{self, Value};
use super::field::{Field, typed};

const USUAL_PADDING: [&str; 2] = ["introduction", "conclusion"];
/// Fanfold sets these itself, and counts on them for its limits and its reading of the answer.
const RESERVED_PARAMS: [&str; 7] =
    ["model", "messages", "stream", "n", "max_tokens", "max_completion_tokens", "response_format"];

#[derive(Debug)]
pub struct ModelCall {
    pub provider: Field<Arc<str>>,
    pub max_tokens: Field<NonZeroU32>,
    pub params: Option<Field<Params>>,
    pub question: Question,
}

#[derive(Debug)]
pub enum Question {
    Prompt { prompt: Field<String>, system: Option<Field<String>>, schema: Option<Field<AnswerSchema>> },
    Plan { goal: Field<String>, instructions: Option<Field<String>>, padding: Option<Field<Vec<String>>> },
}

#[derive(Clone, Debug)]
pub struct Params(Json);

typed!(Params, format!("a map of request fields other than `{}`", RESERVED_PARAMS.join("`, `")), { "type": "object" }, |value| {
    data::as_object(value)?.keys().all(|name| !RESERVED_PARAMS.contains(&&**name)).then(|| Params(to_json(value)))
});

#[derive(Clone, Debug)]
pub struct AnswerSchema(Json);

typed!(AnswerSchema, "a valid JSON Schema that refers to no other file", { "type": "object" }, |value| {
    data::as_object(value)?;
    jsonschema::validator_for(&data::to_serde(value)).ok().map(|_| AnswerSchema(to_json(value)))
});

impl ModelCall {
    pub fn render(&self, scope: &Value) -> Result<Llm, Failure> {
        let (prompt, system, schema) = match &self.question {
            Question::Prompt { prompt, system, schema } => (
                prompt.get(scope)?,
                Field::optional(system, scope)?,
                Field::optional(schema, scope)?.map(|schema| schema.0),
            ),
            Question::Plan { goal, instructions, .. } => {
                let brief = plan_brief(&self.padding(scope)?, Field::optional(instructions, scope)?);
                (goal.get(scope)?, Some(brief), Some(plan_schema()))
            }
        };
        let (provider, max_tokens) = (self.provider.get(scope)?, self.max_tokens.get(scope)?.get());
        Ok(Llm {
            provider,
            prompt,
            system,
            schema,
            max_tokens,
            params: Field::optional(&self.params, scope)?.map(|params| params.0),
        })
    }

    fn padding(&self, scope: &Value) -> Result<Vec<String>, Failure> {
        let Question::Plan { padding, .. } = &self.question else { return Ok(Vec::new()) };
        Ok(Field::optional(padding, scope)?.unwrap_or_else(|| USUAL_PADDING.map(String::from).into()))
    }

    /// The step's result. A plan loses its padding and its repeats, whatever the model was told.
    pub fn result(&self, answer: Value, scope: &Value) -> Result<Value, Failure> {
        let Question::Plan { .. } = self.question else { return Ok(answer) };
        let plain = |name: &str| name.trim().to_lowercase();
        let mut taken = HashSet::<String>::from_iter(self.padding(scope)?.iter().map(|name| plain(name)));
        let sections = answer.get_attr("sections").unwrap_or_default();
        let kept = data::as_list(&sections).unwrap_or_default().iter().filter_map(|section| {
            let (name, description) = section.get_attr("name").ok().zip(section.get_attr("description").ok())?;
            taken.insert(plain(name.as_str()?)).then(|| data::record([("name", name), ("description", description)]))
        });
        Ok(data::list(kept.collect()))
    }
}

fn plan_brief(padding: &[String], instructions: Option<String>) -> String {
    let mut brief = String::from(
        "Split the user's goal into sections that can be worked on independently. Make exactly one section for each \
         distinct question or task in it, so a goal with one question has one section. Give each a short name, and a \
         description that makes sense without the others. Do not answer anything, and add no padding",
    );
    brief += &if padding.is_empty() { ".".into() } else { format!(", such as: {}.", padding.join(", ")) };
    brief + &instructions.map(|more| format!("\n\n{more}")).unwrap_or_default()
}

/// It has no `maxItems`, which some providers refuse; `max_items` bounds the fan-out instead.
fn plan_schema() -> Json {
    let text = json!({ "type": "string" });
    let section = json!({ "type": "object", "properties": { "name": text, "description": text }, "required": ["name", "description"] });
    to_json(
        &json!({ "type": "object", "properties": { "sections": { "type": "array", "items": section } }, "required": ["sections"] }),
    )
}
