//! `--dry-run`: plans every row with stand-ins for results, and says what the real run would call, cost and take.

mod report;
mod stand_ins;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use fanfold_common::Json;
use fanfold_common::action::{Action, Demand, QueueName};
use fanfold_common::failure::{Failure, StepFailure};
use fanfold_common::ids::Path;
use fanfold_common::money::{Money, Usage};
use fanfold_common::records::{Limits, Offer, Wanted};
use fanfold_common::run::Run;
use fanfold_common::slot::Attempt;
use fanfold_engine::{PlannedItem, Replay};
use fanfold_language::data::Value;
use fanfold_language::rows::RowReader;
use fanfold_language::{Program, data};
use fanfold_runtime::config::Config;
use fanfold_store::reuse::{NewRows, PrivateCache};
use serde_json::json;

use self::stand_ins::{example, shapes};
use crate::Client;
use crate::client::Options;
use crate::input::Input;

const REQUESTS_SHOWN: usize = 5;
const MODEL_SECONDS: f64 = 2.0;
const OTHER_SECONDS: f64 = 0.2;

pub struct DryRun {
    /// The first few rendered actions.
    pub requests: Vec<(Path, Json)>,
    /// The counts, the cost and the time, each with its label.
    pub findings: Vec<(String, String)>,
}

#[derive(Default)]
struct Load {
    items: usize,
    usage: Usage,
    /// What the budget would reserve for one attempt of each item, and for every attempt.
    most_without_retries: Money,
    most: Money,
    busy_seconds: f64,
}

struct Forecast<'c> {
    config: &'c Config,
    program: Arc<Program>,
    offers: Vec<Offer>,
    cache: Option<PrivateCache>,
    shapes: serde_json::Value,
    reused: usize,
    requests: Vec<(Path, Json)>,
    loads: BTreeMap<QueueName, Load>,
    rows: usize,
    cut_short: usize,
    first_error: Option<StepFailure>,
}

pub async fn dry_run(
    program: Arc<Program>,
    input: &Input,
    options: &Options,
    reused: Option<(Client, Run)>,
    config: &Config,
) -> Result<DryRun> {
    let mut forecast = Forecast::new(program.clone(), config);
    let mut replay = Replay::new(program.clone());
    // Which answer goes to which row is known only once all rows are, so with `--reuse` they wait here.
    let mut waiting = Vec::new();
    let mut new_rows = NewRows::default();
    match &input.each {
        Some(path) => {
            input.rows(path, &program, &mut |row, reader| {
                let path = Path::default().element(forecast.rows + waiting.len());
                if reused.is_some() {
                    new_rows.push(&row);
                    waiting.push((path, reader.row(&row)));
                } else {
                    forecast.plan(&mut replay, path, reader.row(&row));
                }
                Ok(())
            })?;
        }
        None => {
            let whole = data::parse_stored(input.whole(&program)?.get())?;
            waiting.push((Path::default(), RowReader::new(program, None, input.text_input()).whole(whole)));
        }
    }
    if let Some((client, run)) = reused {
        forecast.cache = Some(PrivateCache::copy(client.store(), &run, new_rows).await?);
    }
    waiting.into_iter().for_each(|(path, input)| forecast.plan(&mut replay, path, input));
    Ok(DryRun { findings: forecast.findings(options), requests: forecast.requests })
}

impl<'c> Forecast<'c> {
    fn new(program: Arc<Program>, config: &'c Config) -> Self {
        Self {
            config,
            shapes: shapes(&program),
            program,
            offers: config.offers().collect(),
            cache: None,
            reused: 0,
            requests: Vec::new(),
            loads: BTreeMap::new(),
            rows: 0,
            cut_short: 0,
            first_error: None,
        }
    }

    fn offer(&self, queue: &QueueName) -> Option<&Offer> {
        self.offers.iter().find(|offer| offer.queue == *queue)
    }

    fn limits(&self, queue: &QueueName) -> Limits {
        self.offer(queue).map(|offer| offer.limits).unwrap_or_default()
    }

    fn plan(&mut self, replay: &mut Replay, path: Path, input: Result<Value, Failure>) {
        let errors = replay.row(self.rows, path, input, |item| Some((0, Ok(self.count(&item))))).errors;
        self.rows += 1;
        self.cut_short += usize::from(!errors.is_empty());
        self.first_error = self.first_error.take().or(errors.into_iter().next());
    }

    fn reusable(&self, item: &PlannedItem) -> Option<Json> {
        let cache = self.cache.as_ref()?;
        let offer = self.offer(&item.queue);
        let attempt = Attempt { copy: item.copy, ..Attempt::first(item.rendered.digest(), 0) };
        cache.take(Wanted {
            key: attempt.reuse_key(offer.and_then(|offer| offer.version.as_deref())),
            path: item.path.clone(),
            fingerprints: offer.and_then(|offer| offer.fingerprint).into_iter().collect(),
        })
    }

    /// Returns a stand-in for the item's result.
    fn count(&mut self, item: &PlannedItem) -> Value {
        if let Some(result) = self.reusable(item) {
            self.reused += 1;
            return data::parse(result.get()).unwrap_or_default();
        }
        if self.requests.len() < REQUESTS_SHOWN {
            self.requests.push((item.path.clone(), item.rendered.action.clone()));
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
        if let Some(demand) = item.rendered.demand {
            let retries = f64::from(item.rendered.retry.attempts - 1);
            let first = demand.reservation(price).cost;
            let later = demand.corrected(Demand::LONGEST_CORRECTION).reservation(price).cost;
            load.usage += demand.estimate(price);
            load.most_without_retries += first;
            load.most += first + Money::from_dollars(retries * later.dollars());
        }
        load.busy_seconds += if item.estimate > 0 { item.estimate as f64 / 1000.0 } else { seconds };
        data::parse(&result.to_string()).unwrap_or_default()
    }
}
