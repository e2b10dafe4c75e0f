//! `--dry-run`: plans every row with stand-ins for results, and says what the real run would call, cost and take.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use fanfold_common::action::{Action, QueueName};
use fanfold_common::config::Config;
use fanfold_common::failure::{Failure, StepFailure};
use fanfold_common::ids::{Digest, Path};
use fanfold_common::money::{Money, Usage};
use fanfold_common::run::Run;
use fanfold_common::slot::Attempt;
use fanfold_common::store::Limits;
use fanfold_common::{Client, Json};
use fanfold_orchestrator::engine::{PlannedItem, Rehearsal};
use fanfold_orchestrator::language::Program;
use fanfold_orchestrator::language::data::{self, Value};
use fanfold_orchestrator::language::rows::RowReader;
use serde_json::json;

use super::args::{InputArgs, RunningArgs};
use super::inspect::columns;
use super::show::describe;
use super::{Exit, print};

const REQUESTS_SHOWN: usize = 5;
/// Stand-ins for what only a real run can tell.
const LIST_LENGTH: usize = 3;
const MODEL_SECONDS: f64 = 2.0;
const OTHER_SECONDS: f64 = 0.2;

#[derive(Default)]
struct Load {
    items: usize,
    usage: Usage,
    busy_seconds: f64,
}

struct Forecast<'c> {
    config: &'c Config,
    stock: HashMap<Digest, Json>,
    /// By step, a stand-in that has the fields which templates take from its result.
    shapes: serde_json::Value,
    reused: usize,
    requests: Vec<String>,
    loads: BTreeMap<QueueName, Load>,
    rows: usize,
    cut_short: usize,
    first_error: Option<StepFailure>,
}

pub async fn dry_run(
    program: Arc<Program>,
    input: &InputArgs,
    running: &RunningArgs,
    reused: Option<(Client, Run)>,
    config: &Config,
) -> Result<Exit> {
    let mut stock = HashMap::new();
    if let Some((client, run)) = reused {
        let keep = async |results| {
            stock.extend(results);
            Ok(())
        };
        client.each_reusable(&run, keep).await?;
    }
    let (requests, loads, first_error) = Default::default();
    let (mut forecast, mut rehearsal) = (
        Forecast {
            config,
            stock,
            shapes: shapes(&program),
            reused: 0,
            requests,
            loads,
            rows: 0,
            cut_short: 0,
            first_error,
        },
        Rehearsal::new(program.clone()),
    );
    match &input.each {
        Some(path) => {
            input.rows(path, &program, &mut |row, reader| {
                forecast.plan(&mut rehearsal, Path::default().element(forecast.rows), reader.row(&row));
                Ok(())
            })?;
        }
        None => forecast.plan(
            &mut rehearsal,
            Path::default(),
            RowReader::new(program.clone(), None, input.text_input())
                .whole(data::parse_stored(input.whole(&program)?.get())?),
        ),
    }
    print(forecast.report(running))
}

impl Forecast<'_> {
    fn limits(&self, queue: &QueueName) -> Limits {
        self.config.offer(queue).map(|offer| offer.limits).unwrap_or_default()
    }

    fn plan(&mut self, rehearsal: &mut Rehearsal, path: Path, input: Result<Value, Failure>) {
        let errors = rehearsal.row(self.rows, path, input, |item| Some((0, Ok(self.count(&item))))).errors;
        self.rows += 1;
        self.cut_short += usize::from(!errors.is_empty());
        self.first_error = self.first_error.take().or(errors.into_iter().next());
    }

    /// Returns a stand-in for the item's result.
    fn count(&mut self, item: &PlannedItem) -> Value {
        let (attempt, offer) =
            (Attempt { copy: item.copy, ..Attempt::first(item.rendered.digest(), 0) }, self.config.offer(&item.queue));
        if let Some(result) = self.stock.get(&attempt.reuse_key(offer.and_then(|offer| offer.version).as_deref())) {
            self.reused += 1;
            return data::parse(result.get()).unwrap_or_default();
        }
        if self.requests.len() < REQUESTS_SHOWN {
            self.requests.push(format!("{}\n{}", item.path, describe(&item.rendered.action)));
        }
        let unknown = json!(format!("<the result of {}>", item.path));
        let (seconds, result) = match serde_json::from_str(item.rendered.action.get()) {
            Ok(Action::Sleep(sleep)) => {
                (sleep.duration().as_secs_f64(), serde_json::from_str(sleep.then.get()).unwrap_or(unknown))
            }
            Ok(Action::Llm(llm)) => {
                let schema = llm.schema.and_then(|schema| serde_json::from_str(schema.get()).ok());
                (MODEL_SECONDS, schema.map_or(unknown, |schema| example(&schema, item.path.as_str())))
            }
            _ => {
                let shape = item.path.as_str().rsplit('.').next().and_then(|step| self.shapes.get(step));
                (OTHER_SECONDS, shape.filter(|shape| shape.is_object()).cloned().unwrap_or(unknown))
            }
        };
        let price = self.limits(&item.queue).price;
        let load = self.loads.entry(item.queue.clone()).or_default();
        load.items += 1;
        load.usage += item.rendered.demand.map(|demand| demand.estimate(price)).unwrap_or_default();
        load.busy_seconds += if item.estimate > 0 { item.estimate as f64 / 1000.0 } else { seconds };
        data::parse(&result.to_string()).unwrap_or_default()
    }

    fn report(&self, running: &RunningArgs) -> String {
        let global = self.config.concurrency;
        let cap =
            running.jobs.map_or(global, |jobs| if self.config.redis_url.is_some() { jobs.min(global) } else { jobs });
        let (items, busy) =
            self.loads.values().fold((0, 0.0), |(items, busy), load| (items + load.items, busy + load.busy_seconds));
        let mut bounds =
            vec![(busy / f64::from(cap.get()).min(items.max(1) as f64), format!("the cap of {cap} at once"))];
        let (mut lines, mut cost) =
            (vec![["rows".into(), self.rows.to_string()], ["items".into(), items.to_string()]], Money::ZERO);
        for (queue, Load { items, usage, busy_seconds }) in &self.loads {
            let Limits { concurrency, rpm, tpm, price } = self.limits(queue);
            bounds.extend(
                concurrency
                    .map(|most| (busy_seconds / f64::from(most.get()), format!("{queue}'s `concurrency` of {most}"))),
            );
            bounds.extend(
                rpm.map(|rpm| (*items as f64 * 60.0 / f64::from(rpm.get()), format!("{queue}'s `rpm` of {rpm}"))),
            );
            bounds.extend(
                tpm.map(|tpm| (usage.tokens() as f64 * 60.0 / tpm.get() as f64, format!("{queue}'s `tpm` of {tpm}"))),
            );
            let priced = if price.is_some() { format!("up to {}", usage.cost) } else { "no `price` is set".into() };
            let tokens = (usage.tokens() > 0).then(|| {
                format!(", about {} tokens in and at most {} out; {priced}", usage.input_tokens, usage.output_tokens)
            });
            lines.push([format!("  {queue}"), format!("{items} calls{}", tokens.unwrap_or_default())]);
            cost += usage.cost;
        }
        lines.extend((self.reused > 0).then(|| ["reused".into(), format!("{} more items", self.reused)]));
        let (seconds, limit) = bounds.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default();
        let over = running
            .budget
            .filter(|budget| cost > *budget)
            .map(|budget| format!("; the budget of {budget} may pause it"));
        lines.extend((cost > Money::ZERO).then(|| {
            [
                "cost".into(),
                format!("up to {cost}, if every answer uses all of `max_tokens`{}", over.unwrap_or_default()),
            ]
        }));
        lines.push([
            "time".into(),
            format!(
                "about {}, bound by {limit}",
                humantime::format_duration(Duration::from_secs(seconds.ceil() as u64))
            ),
        ]);
        let assumed = format!(
            "no retries; {LIST_LENGTH} elements in a model's list; without `estimate`, {MODEL_SECONDS}s a model call and {OTHER_SECONDS}s any other"
        );
        lines.push(["assumed".into(), assumed]);
        lines.extend(self.first_error.iter().map(|error| {
            [
                "uncounted".into(),
                format!(
                    "planning stopped early in {} of the rows, perhaps for want of real results: {error}",
                    self.cut_short
                ),
            ]
        }));
        format!(
            "A dry run: nothing was called. The first requests:\n\n{}\n\n{}",
            self.requests.join("\n\n"),
            columns(lines.into_iter())
        )
    }
}

fn shapes(program: &Program) -> serde_json::Value {
    let (mut shapes, mut reads) = (json!({}), Vec::from_iter(&program.reads));
    // The longest come first, so that a field which is also read whole stays an object.
    reads.sort_by_key(|path| Reverse((path.len(), *path)));
    for path in reads {
        let field = path.iter().fold(&mut shapes, |holder, name| &mut holder[name]);
        if field.is_null() {
            *field = json!(format!("<{}>", path.join(".")));
        }
    }
    shapes
}

/// Something of the shape that a schema describes.
fn example(schema: &serde_json::Value, name: &str) -> serde_json::Value {
    match (schema["enum"].get(0), schema["type"].as_str().or(schema["type"][0].as_str())) {
        (Some(choice), _) => choice.clone(),
        (_, Some("object")) => {
            let properties = schema["properties"].as_object().into_iter().flatten();
            serde_json::Value::Object(
                properties.map(|(key, inner)| (key.clone(), example(inner, &format!("{name}.{key}")))).collect(),
            )
        }
        (_, Some("array")) => {
            (0..LIST_LENGTH).map(|index| example(&schema["items"], &format!("{name}[{index}]"))).collect()
        }
        (_, Some("integer" | "number")) => json!(1),
        (_, Some("boolean")) => json!(true),
        _ => json!(format!("<{name}>")),
    }
}
