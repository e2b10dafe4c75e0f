//! `--dry-run`: plans every row with stand-ins for results, and says what the real run would call, cost and take.

mod earlier;
mod report;
mod stand_ins;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use fanfold_common::Json;
use fanfold_common::action::{Action, Demand, QueueName};
use fanfold_common::failure::StepFailure;
use fanfold_common::ids::{Digest, Path, RowContent};
use fanfold_common::money::{Money, Usage};
use fanfold_common::records::{Limits, Offer};
use fanfold_common::reuse::{Source, Wanted};
use fanfold_common::run::{Row, Run, Spec};
use fanfold_common::slot::Attempt;
use fanfold_engine::{PlannedItem, Replay};
use fanfold_language::data::Value;
use fanfold_language::rows::RowReader;
use fanfold_language::{Program, data};
use fanfold_runtime::config::Config;
use fanfold_store::sqlite::SqliteStore;
use rustc_hash::FxHashSet;
use serde_json::json;
use tokio::runtime::Handle;

use self::earlier::{Answers, Earlier};
use self::stand_ins::{example, shapes};
use crate::Client;
use crate::client::Options;
use crate::input::Input;
use crate::submit::upload;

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

struct Forecast {
    config: Config,
    program: Arc<Program>,
    spec: Spec,
    offers: Vec<Offer>,
    /// Absent if the store could not be reached.
    earlier: Option<Earlier>,
    answers: Answers,
    shapes: serde_json::Value,
    reused: usize,
    /// The actions that would be called, and how many items repeat one of them, with and without `dedupe`.
    actions: FxHashSet<Digest>,
    deduped: usize,
    repeated: usize,
    requests: Vec<(Path, Json)>,
    loads: BTreeMap<QueueName, Load>,
    rows: usize,
    cut_short: usize,
    first_error: Option<StepFailure>,
}

/// The run is submitted to a store that only this process has, so that its rows and answers are read as real ones are.
pub async fn dry_run(
    program: Arc<Program>,
    input: Input,
    options: Options,
    reused: Option<(Client, Run)>,
    config: Config,
) -> Result<DryRun> {
    let store = SqliteStore::temporary()?;
    let client = Client::new(Arc::new(store.clone()));
    let mut submission = client.begin(&program.bundle);
    if let Some((client, run)) = reused {
        submission.reuse(client, run);
    }
    let options = Options { text_input: input.text_input(), ..options };
    let batch = match input.each {
        Some(_) => Some(upload(input, program.clone(), &mut submission).await?),
        None => submission.push_input(input.whole(&program)?).await.map(|()| None)?,
    };
    let spec = submission.seal(batch, options.clone()).await?.spec;
    let earlier =
        Earlier::of(&config).await.inspect_err(|error| tracing::warn!("no kept run is counted: {error:#}")).ok();
    let mut forecast = Forecast::new(program, spec, Answers::new(store, earlier.as_ref()), earlier, config);
    let runtime = Handle::current();
    let planning = tokio::task::spawn_blocking(move || {
        let mut replay = Replay::new(forecast.program.clone());
        let reader = RowReader::of(forecast.program.clone(), &forecast.spec);
        for page in forecast.spec.pages() {
            for input in runtime.block_on(client.page(&forecast.spec, page))?.0 {
                forecast.plan(&mut replay, &reader, &input);
            }
        }
        Ok(DryRun { findings: forecast.findings(&options), requests: forecast.requests })
    });
    planning.await?
}

impl Forecast {
    fn new(program: Arc<Program>, spec: Spec, answers: Answers, earlier: Option<Earlier>, config: Config) -> Self {
        Self {
            offers: config.offers().collect(),
            config,
            shapes: shapes(&program),
            program,
            spec,
            earlier,
            answers,
            reused: 0,
            actions: FxHashSet::default(),
            deduped: 0,
            repeated: 0,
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

    fn plan(&mut self, replay: &mut Replay, reader: &RowReader, input: &Json) {
        let row = Row::content_of(input, &self.spec);
        let (path, input) = reader.stored(self.rows, input);
        let errors = replay.row(self.rows, path, input, |item| Some((0, Ok(self.count(&item, row))))).errors;
        self.rows += 1;
        self.cut_short += usize::from(!errors.is_empty());
        self.first_error = self.first_error.take().or(errors.into_iter().next());
    }

    fn reusable(&mut self, item: &PlannedItem, attempt: Attempt, row: RowContent) -> Option<Json> {
        let request = item.caching.applies_to(&self.spec).then(|| item.rendered.request());
        if request.is_none() && !self.spec.reuses {
            return None;
        }
        let mut sources = Vec::new();
        for (queue, choice) in item.queues().zip(0..) {
            let offer = self.offer(queue);
            let fingerprints = offer.and_then(|offer| offer.fingerprint).into_iter().collect();
            Source::add(&mut sources, choice, offer.and_then(|offer| offer.version.clone()), fingerprints);
        }
        self.answers
            .take(&self.spec, Wanted { path: item.path.clone(), row, attempt, request, dedupes: false, sources })
    }

    /// Returns the item's result, or a stand-in for it.
    fn count(&mut self, item: &PlannedItem, row: RowContent) -> Value {
        let attempt = Attempt { copy: item.copy, ..Attempt::first(item.rendered.digest(), 0) };
        let is_repeat = (item.dedupes || item.rendered.demand.is_some()) && !self.actions.insert(attempt.dedupe_key());
        if let Some(result) = self.reusable(item, attempt, row) {
            self.reused += 1;
            return data::parse(result.get()).unwrap_or_default();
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
        if is_repeat && item.dedupes {
            self.deduped += 1;
        } else {
            self.repeated += usize::from(is_repeat);
            self.count_call(item, seconds);
        }
        data::parse(&result.to_string()).unwrap_or_default()
    }

    fn count_call(&mut self, item: &PlannedItem, usual_seconds: f64) {
        if self.requests.len() < REQUESTS_SHOWN {
            self.requests.push((item.path.clone(), item.rendered.action.clone()));
        }
        let prices = Vec::from_iter(item.queues().map(|queue| self.limits(queue).price));
        let worst =
            |demand: Demand| prices.iter().map(|price| demand.reservation(*price).cost).max().unwrap_or_default();
        let load = self.loads.entry(item.queue.clone()).or_default();
        load.items += 1;
        if let Some(demand) = item.rendered.demand {
            let retry = item.rendered.retry;
            let later = if retry.may_add_room { demand.with_more_room() } else { demand };
            let later = worst(later.corrected(Demand::LONGEST_CORRECTION));
            load.usage += demand.estimate(prices[0]);
            load.most_without_retries += worst(demand);
            load.most += worst(demand) + Money::from_dollars(f64::from(retry.attempts - 1) * later.dollars());
        }
        load.busy_seconds += if item.estimate > 0 { item.estimate as f64 / 1000.0 } else { usual_seconds };
    }
}
