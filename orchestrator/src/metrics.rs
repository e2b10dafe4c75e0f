//! What the leader reports of its work: metrics, log lines and each run's span. None holds an input or a result.

use std::collections::BTreeMap;
use std::sync::Arc;

use fanfold_common::action::QueueName;
use fanfold_common::money::Usage;
use fanfold_common::run::{Spec, State};
use fanfold_common::time::Millis;
use fanfold_engine::observation::{EndedAttempt, Load, Observation};
use fanfold_telemetry::traces::Span;
use fanfold_telemetry::{SECONDS_BUCKETS, register, traces};
use parking_lot::Mutex;
use prometheus::{
    CounterVec, Gauge, HistogramOpts, HistogramVec, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry,
};
use rustc_hash::FxHashMap;

/// A template can name any number of queues that no worker offers. Past this many, they share one label.
const MOST_UNOFFERED_LABELS: usize = 100;
const OTHER_QUEUES: &str = "other";

#[derive(Clone)]
pub struct Metrics {
    labels: Arc<Mutex<FxHashMap<QueueName, Arc<str>>>>,
    workers_wanted: IntGauge,
    pub(crate) requests_refused: IntCounterVec,
    pub(crate) replies_refused: IntCounterVec,
    pub(crate) redis_memory: Gauge,
    pub(crate) leader: IntGauge,
    pub(crate) workers: IntGauge,
    pub(crate) runs_paused: IntGauge,
    pub(crate) concurrency_limit: IntGauge,
    items_running: IntGaugeVec,
    items_waiting: IntGaugeVec,
    slots_wanted: IntGaugeVec,
    queue_down: IntGaugeVec,
    found_limit: IntGaugeVec,
    items: IntCounterVec,
    item_wait: HistogramVec,
    runs: IntCounterVec,
    run_duration: HistogramVec,
    tokens: IntCounterVec,
    cost: CounterVec,
}

impl Metrics {
    pub fn new(registry: &Registry) -> Self {
        let named = |name: &str, help: &str| Opts::new(format!("fanfold_{name}"), help);
        let gauge = |name, help| register(registry, IntGauge::with_opts(named(name, help)));
        let by_queue = |name, help| register(registry, IntGaugeVec::new(named(name, help), &["queue"]));
        let counters = |name, help, labels: &[&str]| register(registry, IntCounterVec::new(named(name, help), labels));
        let histograms = |name, help, label| {
            register(
                registry,
                HistogramVec::new(HistogramOpts::from(named(name, help)).buckets(SECONDS_BUCKETS.into()), &[label]),
            )
        };
        let metrics = Self {
            labels: Arc::default(),
            workers_wanted: gauge("workers_wanted", "The workers that the busiest queue needs for its slots wanted."),
            requests_refused: counters("requests_refused_total", "Intake requests that made no run.", &["workflow"]),
            replies_refused: counters(
                "replies_refused_total",
                "Tries of replies that a queue did not take.",
                &["workflow"],
            ),
            redis_memory: register(
                registry,
                Gauge::with_opts(named("redis_memory_ratio", "The share of `maxmemory` in use.")),
            ),
            leader: gauge("leader", "1 while this orchestrator leads."),
            workers: gauge("workers", "Workers with a live lease."),
            runs_paused: gauge("runs_paused", "Runs that wait for `fanfold resume`."),
            concurrency_limit: gauge("concurrency_limit", "The global cap."),
            items_running: by_queue("items_running", "Items that hold a slot."),
            items_waiting: by_queue("items_waiting", "Items that are ready and wait for a slot."),
            slots_wanted: by_queue("slots_wanted", "What could run now under every limit, given workers enough."),
            queue_down: by_queue("queue_down", "1 while a provider or service is down, and is being probed."),
            found_limit: register(
                registry,
                IntGaugeVec::new(named("found_limit", "What a queue was found to allow."), &["queue", "unit"]),
            ),
            items: counters(
                "items_total",
                "Attempts of items that have ended.",
                &["queue", "workflow", "step", "outcome"],
            ),
            item_wait: histograms("item_wait_seconds", "From when an item could run until it is admitted.", "queue"),
            runs: counters("runs_total", "Runs that have ended or paused.", &["workflow", "state"]),
            run_duration: histograms("run_duration_seconds", "From a run's submission to its end.", "workflow"),
            tokens: counters("tokens_total", "Tokens of calls to models.", &["queue", "direction"]),
            cost: register(
                registry,
                CounterVec::new(named("cost_dollars_total", "What calls to models have cost."), &["queue"]),
            ),
        };
        metrics.expect_workflow("");
        metrics.set_loads(vec![(QueueName::Sleep, Load::default())]);
        metrics
    }

    /// Creates its series at zero, since a counter that first appears at 1 shows no increase.
    pub fn expect_workflow(&self, name: &str) {
        for state in [State::Succeeded, State::Partial, State::Failed, State::Cancelled, State::Paused] {
            self.runs.with_label_values(&[name, state.into()]);
        }
        self.requests_refused.with_label_values(&[name]);
    }

    /// A standby reports zero, so that a sum over orchestrators is the leader's figure.
    pub(crate) fn stand_by(&self) {
        self.redis_memory.set(0.0);
        [&self.leader, &self.workers, &self.runs_paused, &self.workers_wanted, &self.concurrency_limit]
            .iter()
            .for_each(|gauge| gauge.set(0));
        [&self.items_running, &self.items_waiting, &self.slots_wanted, &self.queue_down, &self.found_limit]
            .iter()
            .for_each(|gauges| gauges.reset());
    }

    pub(crate) fn record(&self, observation: Observation) {
        match observation {
            Observation::Loads(loads) => self.set_loads(loads),
            Observation::Admitted { queue, waited_ms } => {
                self.item_wait.with_label_values(&[self.label(&queue, true)]).observe(waited_ms as f64 / 1000.0);
            }
            Observation::AttemptEnded(attempt) => self.attempt_ended(attempt),
            Observation::Used(queue, usage) => self.used(&queue, usage),
            Observation::RunStopped { run, state, at_ms } => self.run_stopped(&run, state, at_ms),
        }
    }

    fn label(&self, queue: &QueueName, is_offered: bool) -> Arc<str> {
        let mut labels = self.labels.lock();
        match labels.get(queue) {
            Some(label) => label.clone(),
            None if !is_offered && labels.len() >= MOST_UNOFFERED_LABELS => OTHER_QUEUES.into(),
            None => labels.entry(queue.clone()).or_insert(queue.to_string().into()).clone(),
        }
    }

    fn set_loads(&self, loads: Vec<(QueueName, Load)>) {
        // Until a worker has said how many slots it has, one is enough to ask for.
        let workers = |load: &Load| match load.slots_per_worker {
            0 => load.wanted.min(1),
            slots => load.wanted.div_ceil(slots),
        };
        self.workers_wanted.set(loads.iter().map(|(_, load)| workers(load)).max().unwrap_or(0) as i64);
        // A queue that is no longer in use goes back to zero.
        let known = Vec::from_iter(self.labels.lock().values().cloned().chain([OTHER_QUEUES.into()]));
        let mut by_label = BTreeMap::from_iter(known.into_iter().map(|label| (label, Load::default())));
        for (queue, load) in loads {
            let sum = by_label.entry(self.label(&queue, load.slots_per_worker > 0)).or_default();
            *sum = Load { waiting: sum.waiting + load.waiting, wanted: sum.wanted + load.wanted, ..load };
            if let QueueName::Provider(_) = queue {
                self.used(&queue, Usage::default());
            }
        }
        by_label.iter().for_each(|(label, load)| self.set_load(label, load));
    }

    fn set_load(&self, label: &str, load: &Load) {
        for (gauges, value) in [
            (&self.items_running, load.running),
            (&self.items_waiting, load.waiting),
            (&self.slots_wanted, load.wanted),
            (&self.queue_down, load.is_down.into()),
        ] {
            gauges.with_label_values(&[label]).set(value as i64);
        }
        for (unit, limit) in [("at_once", load.found.at_once), ("rpm", load.found.rpm), ("tpm", load.found.tpm)] {
            match limit {
                Some(limit) => self.found_limit.with_label_values(&[label, unit]).set(limit as i64),
                None => drop(self.found_limit.remove_label_values(&[label, unit])),
            }
        }
    }

    fn attempt_ended(&self, EndedAttempt { run, queue, step, path, number, outcome, code }: EndedAttempt) {
        let outcome = <&str>::from(outcome);
        match code {
            Some(code) => {
                tracing::info!(run = %run.id, %path, attempt = number, outcome, %code, "an attempt has failed")
            }
            None => tracing::debug!(run = %run.id, %path, attempt = number, "an attempt has succeeded"),
        }
        // Only a configured workflow is named in labels, since users can submit any number of others.
        let (workflow, step) = run.configured_name().map_or(("", ""), |name| (name, &step));
        if let Some(queue) = queue {
            self.items.with_label_values(&[&*self.label(&queue, false), workflow, step, outcome]).inc();
        }
    }

    fn used(&self, queue: &QueueName, usage: Usage) {
        let queue = self.label(queue, false);
        self.tokens.with_label_values(&[&*queue, "input"]).inc_by(usage.input_tokens);
        self.tokens.with_label_values(&[&*queue, "output"]).inc_by(usage.output_tokens);
        self.cost.with_label_values(&[queue]).inc_by(usage.cost.dollars());
    }

    fn run_stopped(&self, spec: &Spec, state: State, now: Millis) {
        let workflow = spec.configured_name().unwrap_or_default();
        tracing::info!(run = %spec.id, %state, "a run has stopped");
        self.runs.with_label_values(&[workflow, state.into()]).inc();
        if !state.has_ended() {
            return;
        }
        self.run_duration.with_label_values(&[workflow]).observe(now.saturating_sub(spec.created_ms) as f64 / 1000.0);
        if let Some(id) = traces::root_of(spec.key) {
            let attributes = vec![("fanfold.run", spec.id.to_string())];
            let error = (state != State::Succeeded).then(|| state.to_string());
            Span {
                id,
                parent: None,
                name: spec.name.clone(),
                started_ms: spec.created_ms,
                ended_ms: now,
                attributes,
                error,
            }
            .record();
        }
    }
}

impl Default for Metrics {
    fn default() -> Self {
        Self::new(&Registry::new())
    }
}
