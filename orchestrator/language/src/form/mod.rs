//! The keys of a workflow file. Their doc comments are what editors show, through the JSON Schema.

mod read;

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use fanfold_common::action::{Method, Parse};
use schemars::generate::SchemaSettings;
use schemars::{Schema, SchemaGenerator, json_schema};

use self::read::form;
pub use self::read::{Key, Named, Read, Templated};
use super::data::Value;
use super::document::{At, Node, Tree};
use super::field::{Command, Items, Pairs, Typed};
use super::model::{AnswerSchema, Params, Prompt, Providers};
use super::policy::Retry;
use super::problem::{Problem, suggest};
use super::program::{FailureLimit, OnError};
use super::reducer::Reducer;
use super::vote::Threshold;

form! {
    /// A Fanfold workflow.
    #[schemars(rename = "Workflow")]
    FileForm needs ["steps"] {
        /// Where an editor finds this schema.
        _schema "$schema": String,
        /// What `fanfold runs` calls this workflow.
        name "name": String,
        /// The JSON Schema of each field of the input. A field without a `default` is required.
        input "input": Named<At<Value>>,
        /// Names for files that are read once, when the run is submitted.
        files "files": Named<At<Arc<str>>>,
        /// Steps that do not name each other run side by side.
        steps "steps": Named<Box<StepForm>>,
        /// The result. Without it, the result is an object of the steps' results.
        output "output": Templated<Value>,
        /// How the steps that write `into` each shared key are combined.
        reducers "reducers": Named<Reducer>,
        /// Whether a failed step fails the workflow, or becomes null.
        on_error "on_error": OnError,
        /// With `on_error: continue`, how many steps may fail.
        max_failures "max_failures": FailureLimit,
    }
}

form! {
    /// One action, and any modifiers.
    #[schemars(rename = "Step")]
    StepForm needs [] {
        /// Asks a model.
        llm "llm": LlmForm,
        /// Asks a model to split a goal into sections.
        plan "plan": PlanForm,
        /// Sends an item to a handler from the configuration.
        call "call": CallForm,
        /// Calls a service from the configuration.
        http "http": HttpForm,
        /// Runs a program on a worker.
        exec "exec": ExecForm,
        /// Waits on a worker.
        sleep "sleep": SleepForm,
        /// Any value, rendered.
        value "value": Templated<Value>,
        /// A nested group. Steps that do not name each other are parallel branches.
        steps "steps": Named<Box<StepForm>>,
        /// Runs another workflow file.
        workflow "workflow": WorkflowForm,
        /// Runs one of several steps.
        route "route": RouteForm,
        /// Counts ballots against a threshold.
        vote "vote": VoteForm,
        /// The result of the nested `steps`.
        output "output": Templated<Value>,
        /// How the nested steps that write `into` each shared key are combined.
        reducers "reducers": Named<Reducer>,
        /// Steps to wait for, besides those that the templates name.
        needs "needs": At<Vec<Arc<str>>>,
        /// A boolean or one `{{ }}`. False skips the step.
        when "when": Templated<bool>,
        /// A list. The action runs once for each element.
        for_each "for_each": Templated<Items>,
        /// A count. The action runs that many times.
        repeat "repeat": Templated<usize>,
        /// Another name for `item`.
        alias "as": At<Arc<str>>,
        /// A longer list fails before any of it runs. The default is 100.
        max_items "max_items": At<usize>,
        /// Whether an empty list fails, or gives `[]`.
        on_empty "on_empty": OnError,
        /// At most this many of the step's items at once.
        concurrency "concurrency": NonZeroU32,
        /// The expected duration. The longest remaining path starts first.
        estimate "estimate": Templated<Duration>,
        /// For each attempt, from when it starts running.
        timeout "timeout": Duration,
        /// For the whole item, with its waits and retries.
        deadline "deadline": Duration,
        /// Attempts in all.
        retry "retry": Retry,
        /// Whether an answer that a kept run has is reused. By default only a batch's calls to a model are.
        cache "cache": bool,
        /// Whether equal actions in one run make one call.
        dedupe "dedupe": bool,
        /// The result to use in place of a final failure.
        fallback "fallback": Templated<Value>,
        /// Whether a failed element or nested step fails this step, or becomes null.
        on_error "on_error": OnError,
        /// With `on_error: continue`, how many may fail: a count or a share such as "5%".
        max_failures "max_failures": FailureLimit,
        /// The shared key of this group that the result goes to.
        into "into": At<Arc<str>>,
    }
}

form! {
    #[schemars(rename = "Llm")]
    LlmForm needs ["prompt"] {
        prompt "prompt": Templated<Prompt>,
        system "system": Templated<Prompt>,
        /// A JSON Schema. The result is then JSON that fits it, and not text.
        schema "schema": Templated<AnswerSchema>,
        /// The name of a `[providers.NAME]` section, or several to use in order. The default is `default`.
        provider "provider": Templated<Providers>,
        /// The longest answer. The default is 1024, and 4096 after an answer that is cut off.
        max_tokens "max_tokens": Templated<NonZeroU32>,
        /// Further fields of the request, such as `temperature`.
        params "params": Templated<Params>,
    }
}

form! {
    #[schemars(rename = "Plan")]
    PlanForm needs ["goal"] {
        /// What to split into sections.
        goal "goal": Templated<Prompt>,
        /// Further guidance for the model.
        instructions "instructions": Templated<Prompt>,
        /// Names of sections to drop. The default is introduction and conclusion.
        padding "padding": Templated<Vec<String>>,
        /// The name of a `[providers.NAME]` section, or several to use in order. The default is `default`.
        provider "provider": Templated<Providers>,
        /// The longest answer. The default is 1024, and 4096 after an answer that is cut off.
        max_tokens "max_tokens": Templated<NonZeroU32>,
        /// Further fields of the request, such as `temperature`.
        params "params": Templated<Params>,
    }
}

form! {
    #[schemars(rename = "Call")]
    CallForm needs ["handler"] {
        /// The name of a `[handlers.NAME]` section.
        handler "handler": Templated<Arc<str>>,
        /// The handler's input.
        with "with": Templated<Value>,
    }
}

form! {
    #[schemars(rename = "Http")]
    HttpForm needs ["service"] {
        /// The name of a `[services.NAME]` section.
        service "service": Templated<Arc<str>>,
        /// Relative to the service's base URL. Values placed in it are percent-encoded.
        path "path": Templated<String>,
        /// GET, or POST when there is `json`.
        method "method": Templated<Method>,
        query "query": Templated<Pairs>,
        headers "headers": Templated<Pairs>,
        /// The request's body.
        json "json": Templated<Value>,
        /// Statuses that succeed with null.
        accept "accept": Templated<Vec<u16>>,
    }
}

form! {
    #[schemars(rename = "Exec")]
    ExecForm needs ["command"] {
        /// A program and its arguments, never a shell line.
        command "command": Templated<Command>,
        /// Text is sent as it is, and anything else as JSON.
        stdin "stdin": Templated<Value>,
        /// How to read standard output.
        parse "parse": Templated<Parse>,
    }
}

form! {
    #[schemars(rename = "Sleep")]
    SleepForm needs ["for"] {
        duration "for": Templated<Duration>,
        /// The result.
        then "then": Templated<Value>,
    }
}

form! {
    #[schemars(rename = "Subworkflow")]
    WorkflowForm needs ["file"] {
        /// Relative to this file.
        file "file": At<Arc<str>>,
        /// The other workflow's input, and all that it sees.
        with "with": Templated<Value>,
    }
}

form! {
    #[schemars(rename = "Route")]
    RouteForm needs ["by", "cases"] {
        /// Matched, as text, against the names of the cases.
        by "by": Templated<String>,
        cases "cases": Named<Box<StepForm>>,
        /// The step to run when no case matches.
        default "default": At<Box<StepForm>>,
    }
}

form! {
    #[schemars(rename = "Vote")]
    VoteForm needs ["ballots"] {
        /// Booleans, or objects with `flagged` and an optional `reason`. Null is a missing ballot.
        ballots "ballots": Templated<Items>,
        /// How many flags carry the vote. The default is `majority`.
        threshold "threshold": Templated<Threshold>,
        /// Flags that agree on this field count once.
        distinct "distinct": Templated<Arc<str>>,
    }
}

form! {
    #[schemars(rename = "Retry")]
    RetryForm needs [] {
        /// Attempts in all. The default is 3.
        attempts "attempts": NonZeroU32,
        /// The first wait, which then doubles. The default is 1s.
        backoff "backoff": Duration,
        /// The longest wait. The default is 1m.
        max_backoff "max_backoff": Duration,
    }
}

impl Read for Box<StepForm> {
    fn read(key: &str, node: &Node, problems: &mut Vec<Problem>) -> Option<Self> {
        StepForm::read(key, node, problems).map(Box::new)
    }

    fn schema(generator: &mut SchemaGenerator) -> Schema {
        StepForm::schema(generator)
    }
}

impl Read for Retry {
    fn read(key: &str, node: &Node, problems: &mut Vec<Problem>) -> Option<Self> {
        let Tree::Map(_) = node.value else {
            return NonZeroU32::read(key, node, problems).map(|attempts| Self::times(attempts.get()));
        };
        let form = RetryForm::read(key, node, problems)?;
        let usual = Self::times(3);
        let backoff = form.backoff.copied().unwrap_or(usual.backoff);
        Some(Self {
            attempts: form.attempts.copied().map_or(usual.attempts, NonZeroU32::get),
            backoff,
            max_backoff: form.max_backoff.copied().unwrap_or(usual.max_backoff.max(backoff)),
            ..usual
        })
    }

    fn schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({ "anyOf": [<NonZeroU32 as Typed>::schema(), RetryForm::schema(generator)] })
    }
}

fn stray_key(name: &At<Arc<str>>, within: &str, known: &[&str]) -> Problem {
    let At { value: name, span } = name;
    let homes = [
        ("llm", LlmForm::KEYS),
        ("plan", PlanForm::KEYS),
        ("http", HttpForm::KEYS),
        ("exec", ExecForm::KEYS),
        ("sleep", SleepForm::KEYS),
        ("retry", RetryForm::KEYS),
    ];
    let remedy = match homes.iter().find(|(_, keys)| keys.contains(&&**name)) {
        _ if StepForm::KEYS.contains(&&**name) => {
            format!("`{name}` is a key of a step: write it beside the step's action")
        }
        Some((home, _)) if known == StepForm::KEYS => format!("`{name}` is a key of `{home}`: indent it under that"),
        _ => suggest(name, known.iter().copied()),
    };
    Problem::invalid(span.clone(), format!("`{within}` has the unknown key `{name}`"), remedy)
}

/// The key of the action, if a value is written as a step is. Data may have a field such as `plan`, so that field
/// must also hold the action's own keys.
pub fn written_action(value: &Tree) -> Option<&At<Arc<str>>> {
    let Tree::Map(entries) = value else { return None };
    let is_action = |name: &str, value: &Tree| {
        let Tree::Map(fields) = value else { return false };
        let keys = match name {
            "llm" => LlmForm::KEYS,
            "plan" => PlanForm::KEYS,
            "call" => CallForm::KEYS,
            "http" => HttpForm::KEYS,
            "exec" => ExecForm::KEYS,
            "sleep" => SleepForm::KEYS,
            "workflow" => WorkflowForm::KEYS,
            "route" => RouteForm::KEYS,
            "vote" => VoteForm::KEYS,
            "steps" => return fields.iter().any(|(_, step)| written_action(&step.value).is_some()),
            _ => return false,
        };
        !fields.is_empty() && fields.iter().all(|(key, _)| keys.contains(&&*key.value))
    };
    let is_step = entries.iter().all(|(key, _)| StepForm::KEYS.contains(&&*key.value));
    entries.iter().find(|(key, node)| is_step && is_action(&key.value, &node.value)).map(|(key, _)| key)
}

/// The JSON Schema of a workflow file, in the draft that editors know best.
pub fn json_schema() -> serde_json::Value {
    SchemaSettings::draft07().into_generator().into_root_schema_for::<FileForm>().into()
}
