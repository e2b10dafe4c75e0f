//! The actions that ask a model: `llm`, and `plan`, which reaches a worker as an `llm` with a schema.

use std::collections::HashSet;
use std::num::NonZeroU32;
use std::sync::Arc;

use fanfold_common::action::{Llm, QueueName};
use fanfold_common::failure::{Code, Failure};
use fanfold_common::{Json, to_json};
use serde_json::json;

use super::data;
use super::data::Value;
use super::field::{Field, Typed, typed};
use super::rules::Rules;
use super::template::Names;

const USUAL_MAX_TOKENS: u32 = 1024;
const USUAL_PADDING: [&str; 2] = ["introduction", "conclusion"];
/// Fanfold sets these itself, and counts on them for its limits and its reading of the answer.
const RESERVED_PARAMS: [&str; 7] =
    ["model", "messages", "stream", "n", "max_tokens", "max_completion_tokens", "response_format"];

#[derive(Debug)]
pub struct ModelCall {
    pub providers: Field<Providers>,
    pub max_tokens: Option<Field<NonZeroU32>>,
    pub params: Option<Field<Params>>,
    pub question: Question,
    pub rules: Rules,
}

#[derive(Debug)]
pub enum Question {
    Prompt { prompt: Field<Prompt>, system: Option<Field<Prompt>>, schema: Option<Field<AnswerSchema>> },
    Plan { goal: Field<Prompt>, instructions: Option<Field<Prompt>>, padding: Option<Field<Vec<String>>> },
}

/// Only the first is part of the action, so that adding a spare does not make its answers be bought again.
#[derive(Clone, Debug)]
pub struct Providers {
    pub first: Arc<str>,
    pub spares: Arc<[QueueName]>,
}

impl Providers {
    pub fn only(name: Arc<str>) -> Self {
        Self { first: name, spares: Arc::default() }
    }

    pub fn queues(&self) -> impl Iterator<Item = QueueName> {
        [QueueName::Provider(self.first.clone())].into_iter().chain(self.spares.iter().cloned())
    }

    fn parse(value: &Value) -> Option<Self> {
        let Some(names) = data::as_list(value) else { return Typed::from_value(value).map(Self::only) };
        let (first, spares) = names.split_first()?;
        let spares = spares.iter().map(|name| Typed::from_value(name).map(QueueName::Provider)).collect::<Option<_>>();
        Some(Self { first: Typed::from_value(first)?, spares: spares? })
    }
}

typed!(
    Providers,
    "a name, or a list of names",
    { "anyOf": [{ "type": "string" }, { "type": "array", "items": { "type": "string" }, "minItems": 1 }] },
    Providers::parse
);

/// Any value, which is sent as its text.
#[derive(Clone, Debug)]
pub struct Prompt(Value);

typed!(Prompt, "text", { "type": ["string", "number", "boolean"] }, |value| Some(Prompt(value.clone())));

pub const CHAT_REMEDY: &str = "write it as one text; to show the model this JSON itself, pass it through `| tojson`";

pub fn chat_as_prompt(key: &str) -> String {
    format!("`{key}` is text, so these chat parts or messages would be sent as JSON, pictures too")
}

/// Whether a value is, or lists, the parts or the messages of a chat API.
pub fn is_chat(value: &Value) -> bool {
    let is_part = |value: &Value| {
        let Some(fields) = data::as_object(value) else { return false };
        let content = match fields.get("type").and_then(Value::as_str) {
            Some("text" | "input_text") => "text",
            Some("image_url" | "input_image") => "image_url",
            Some("image" | "document") => "source",
            Some(kind @ ("file" | "input_audio")) => kind,
            _ => return fields.contains_key("role") && fields.contains_key("content"),
        };
        fields.contains_key(content)
    };
    data::as_list(value).map_or_else(|| is_part(value), |parts| parts.iter().any(is_part))
}

/// A section that a model planned and that its step leaves out.
pub struct Dropped {
    pub section: Value,
    pub reason: DropReason,
}

#[derive(Clone, Copy, strum::Display)]
pub enum DropReason {
    #[strum(to_string = "padding")]
    Padding,
    #[strum(to_string = "a repeat")]
    Repeat,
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
    pub fn render(&self, scope: &dyn Names) -> Result<Llm, Failure> {
        let text = |key: &str, field: &Field<Prompt>| match field.get(scope)? {
            Prompt(value) if self.rules == Rules::Current && is_chat(&value) => {
                Err(Failure::new(Code::InvalidAction, format!("{}; {CHAT_REMEDY}", chat_as_prompt(key))))
            }
            Prompt(value) => Ok(data::text(&value).into_owned()),
        };
        let optional = |key, field: &Option<Field<Prompt>>| field.as_ref().map(|field| text(key, field)).transpose();
        let (prompt, system, schema) = match &self.question {
            Question::Prompt { prompt, system, schema } => (
                text("prompt", prompt)?,
                optional("system", system)?,
                Field::optional(schema, scope)?.map(|schema| schema.0),
            ),
            Question::Plan { goal, instructions, .. } => {
                let brief = plan_brief(&self.padding(scope)?, optional("instructions", instructions)?);
                (text("goal", goal)?, Some(brief), Some(plan_schema()))
            }
        };
        let provider = self.providers.get(scope)?.first;
        let max_tokens = Field::optional(&self.max_tokens, scope)?.map_or(USUAL_MAX_TOKENS, NonZeroU32::get);
        Ok(Llm {
            provider,
            prompt,
            system,
            schema,
            max_tokens,
            params: Field::optional(&self.params, scope)?.map(|params| params.0),
        })
    }

    fn padding(&self, scope: &dyn Names) -> Result<Vec<String>, Failure> {
        let Question::Plan { padding, .. } = &self.question else { return Ok(Vec::new()) };
        Ok(Field::optional(padding, scope)?.unwrap_or_else(|| USUAL_PADDING.map(String::from).into()))
    }

    /// The step's result, and what was dropped from it. A plan loses its padding and its repeats, whatever the model
    /// was told.
    pub fn result(&self, answer: Value, scope: &dyn Names) -> Result<(Value, Vec<Dropped>), Failure> {
        let Question::Plan { .. } = self.question else { return Ok((answer, Vec::new())) };
        let plain = |text: &str| match self.rules {
            Rules::Format1 => text.trim().to_lowercase(),
            Rules::Current => Vec::from_iter(text.split_whitespace()).join(" ").to_lowercase(),
        };
        let padding = HashSet::<String>::from_iter(self.padding(scope)?.iter().map(|name| plain(name)));
        let mut seen = HashSet::new();
        let mut kept = Vec::new();
        let mut dropped = Vec::new();
        let sections = answer.get_attr("sections").unwrap_or_default();
        for section in data::as_list(&sections).unwrap_or_default() {
            let [name, description] = ["name", "description"].map(|key| section.get_attr(key).unwrap_or_default());
            let plain_name = plain(name.as_str().unwrap_or_default());
            let plain_description = description.as_str().filter(|_| self.rules == Rules::Current).map(plain);
            let section = data::record([("name", name), ("description", description)]);
            if padding.contains(&plain_name) {
                dropped.push(Dropped { section, reason: DropReason::Padding });
            } else if seen.insert((plain_name, plain_description)) {
                kept.push(section);
            } else {
                dropped.push(Dropped { section, reason: DropReason::Repeat });
            }
        }
        Ok((data::list(kept), dropped))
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
