//! `show`: all that is known of the items under one path.

use anyhow::{Context, Result};
use fanfold_common::Json;
use fanfold_common::action::{MORE_ROOM, QueueName};
use fanfold_common::ids::{Path, RunId};
use fanfold_common::run::{Page, Row};
use fanfold_common::slot::{Outcome, Slot};
use fanfold_language::data;
use fanfold_language::model::Dropped;
use fanfold_runtime::config::Config;
use fanfold_service::history::History;
use fanfold_service::{RunHandle, printable};

use super::inspect::time;
use super::{Exit, note, print};

const RESULT_SHOWN: usize = 4096;

pub async fn show(id: &RunId, path: &str, config: Config) -> Result<Exit> {
    let handle = RunHandle::open(id, config).await?;
    let spec = handle.run().await?.spec;
    let path = &if spec.batch.is_some() && path.parse::<usize>().is_ok() { format!("[{path}]") } else { path.into() };
    let wanted_row = path
        .strip_prefix('[')
        .and_then(|rest| rest.split(']').next()?.parse::<usize>().ok())
        .filter(|_| spec.batch.is_some());
    let history = History::of(&handle.client, &spec).await?;
    let mut has_shown = false;
    for page in spec.pages().filter(|page| wanted_row.is_none_or(|row| Page::of(row) == *page)) {
        for row in history.page(page).await?.filter(|row| wanted_row.is_none_or(|wanted| wanted == row.row)) {
            // In a batch, a path without a row means that step in every row.
            let whole_row = spec.batch.as_ref().map_or_else(Path::default, |_| Path::default().element(row.row));
            let under = if wanted_row.is_some() {
                path.as_str().into()
            } else if path.is_empty() {
                whole_row.clone()
            } else {
                whole_row.step(path)
            };
            let mut lines = Vec::new();
            for (item, attempts) in row.items.iter().filter(|(item, _)| item.path.is_under(&under)) {
                lines.push(format!("{}\n{}", item.path, describe(&item.rendered.action)));
                lines.extend(
                    attempts
                        .iter()
                        .map(|slot| attempt(slot, (!item.spares.is_empty()).then(|| item.queue_of(slot))))
                        .chain(attempts.is_empty().then(|| "  no attempt has ended".into())),
                );
                let dropped = row.outcome.dropped.iter().filter(|(plan, _)| *plan == item.path);
                for Dropped { section, reason } in dropped.flat_map(|(_, dropped)| dropped) {
                    lines.push(format!("  dropped as {reason}: {}", data::text(section)));
                }
            }
            lines.extend(
                row.outcome
                    .errors
                    .iter()
                    .filter(|error| error.path.is_under(&under))
                    .map(|error| format!("error: {error}")),
            );
            if spec.batch.is_some() && (!lines.is_empty() || under == whole_row) {
                let Row(line, fields, _) =
                    serde_json::from_str(row.input.get()).context("a stored row cannot be read")?;
                lines.insert(0, format!("{whole_row} is line {line} of the input: {fields}"));
            }
            if !lines.is_empty() {
                has_shown = true;
                print(printable(&lines.join("\n")) + "\n")?;
            }
        }
    }
    if !has_shown {
        note(format!(
            "run {id} has no item under `{path}`; a path reads like `answers[1]` or, in a batch, `[17].summary`"
        ));
    }
    Ok(Exit::Succeeded)
}

/// A rendered action, a field to a line.
pub fn describe(action: &Json) -> String {
    let action = data::parse(action.get()).unwrap_or_default();
    let mut lines = Vec::new();
    for (kind, fields) in data::as_object(&action).into_iter().flatten() {
        for (name, value) in data::as_object(fields).into_iter().flatten() {
            if !value.is_none() && data::as_list(value).is_none_or(|list| !list.is_empty()) {
                lines.push(format!("  {kind}.{name}: {}", indented(&data::text(value))));
            }
        }
    }
    printable(&lines.join("\n"))
}

/// The provider is given if the step has several.
fn attempt(slot: &Slot, provider: Option<&QueueName>) -> String {
    let mut facts = vec![format!("  attempt {}", slot.attempt.number)];
    if slot.attempt.generation > 0 {
        facts.push(format!("after resume {}", slot.attempt.generation));
    }
    facts.extend(provider.map(ToString::to_string));
    if slot.attempt.has_more_room {
        facts.push(format!("{MORE_ROOM} times the `max_tokens`"));
    }
    facts.extend(slot.worker.map(|worker| format!("worker {worker}")));
    facts.push(format!("from {} for {}ms", time(slot.started_ms), slot.ended_ms.saturating_sub(slot.started_ms)));
    facts.extend(slot.version.as_ref().map(|version| format!("version {version}")));
    facts.extend(slot.usage.map(|tokens| tokens.at(slot.attempt.price)).filter(|usage| usage.tokens() > 0).map(
        |usage| {
            let cost = slot.attempt.price.map(|_| format!(", {}", usage.cost)).unwrap_or_default();
            format!("{} tokens in, {} out{cost}", usage.input_tokens, usage.output_tokens)
        },
    ));
    let outcome = match &slot.outcome {
        Outcome::Succeeded(json) => {
            let start = json.get().ceil_char_boundary(json.get().len().saturating_sub(RESULT_SHOWN));
            format!(
                "{}: {}{}",
                if slot.worker.is_some() { "result" } else { "reused" },
                if start > 0 { "…" } else { "" },
                &json.get()[start..]
            )
        }
        Outcome::Lost => "its worker was lost".into(),
        other => other.failure().map_or("it was stopped".into(), |failure| format!("error: {failure}")),
    };
    let output = slot.output.as_ref().map(|output| format!("\n    output: {}", indented(output)));
    format!("{}\n    {outcome}{}", facts.join(", "), output.unwrap_or_default())
}

fn indented(text: &str) -> String {
    text.trim_end().replace('\n', "\n      ")
}
