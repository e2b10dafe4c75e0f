use fanfold_common::telemetry::{SECONDS_BUCKETS, register};
use prometheus::{Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, Opts, Registry};

#[derive(Clone)]
pub struct Metrics {
    pub(crate) leader: IntGauge,
    pub(crate) workers: IntGauge,
    pub(crate) concurrency_limit: IntGauge,
    pub(crate) items_running: IntGauge,
    pub(crate) items_waiting: IntGauge,
    pub(crate) items_succeeded: IntCounter,
    pub(crate) items_failed: IntCounter,
    pub(crate) items_retried: IntCounter,
    pub(crate) runs: IntCounterVec,
    pub(crate) run_duration: Histogram,
}

impl Metrics {
    pub fn new(registry: &Registry) -> Self {
        let gauge = |name: &str, help: &str| register(registry, IntGauge::new(format!("fanfold_{name}"), help));
        let counters = |name: &str, help: &str, label: &str| {
            register(registry, IntCounterVec::new(Opts::new(format!("fanfold_{name}"), help), &[label]))
        };
        let items = counters("items_total", "Attempts of items that have ended.", "outcome");
        let duration = HistogramOpts::new("fanfold_run_duration_seconds", "From a run's submission to its end.");
        Self {
            leader: gauge("leader", "1 while this orchestrator leads."),
            workers: gauge("workers", "Workers with a live lease."),
            concurrency_limit: gauge("concurrency_limit", "The global cap."),
            items_running: gauge("items_running", "Items that hold a slot."),
            items_waiting: gauge("items_waiting", "Items that are ready and wait for a slot."),
            items_succeeded: items.with_label_values(&["succeeded"]),
            items_failed: items.with_label_values(&["failed"]),
            items_retried: items.with_label_values(&["retried"]),
            runs: counters("runs_total", "Runs that have ended.", "state"),
            run_duration: register(registry, Histogram::with_opts(duration.buckets(SECONDS_BUCKETS.into()))),
        }
    }

    /// A standby reports zero, so that a sum over orchestrators is the leader's figure.
    pub(crate) fn stand_by(&self) {
        for gauge in [&self.leader, &self.workers, &self.concurrency_limit, &self.items_running, &self.items_waiting] {
            gauge.set(0);
        }
    }
}

impl Default for Metrics {
    fn default() -> Self {
        Self::new(&Registry::new())
    }
}
