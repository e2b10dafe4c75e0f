use fanfold_common::action::QueueName;
use fanfold_telemetry::{SECONDS_BUCKETS, register};
use prometheus::{Histogram, HistogramOpts, HistogramVec, Registry};

#[derive(Clone)]
pub struct Metrics {
    item_duration: HistogramVec,
}

impl Metrics {
    pub fn new(registry: &Registry) -> Self {
        let options = HistogramOpts::new("fanfold_item_duration_seconds", "How long each attempt ran.");
        Self {
            item_duration: register(registry, HistogramVec::new(options.buckets(SECONDS_BUCKETS.into()), &["queue"])),
        }
    }

    pub(crate) fn item_duration(&self, queue: &QueueName) -> Histogram {
        self.item_duration.with_label_values(&[queue.to_string()])
    }
}

impl Default for Metrics {
    fn default() -> Self {
        Self::new(&Registry::new())
    }
}
