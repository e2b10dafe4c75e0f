//! Optional OpenTelemetry traces.

use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use fanfold_common::ids::RunKey;
use fanfold_common::time::Millis;
use fanfold_common::trace::TraceParent;
use fanfold_runtime::config::ConfigError;
use opentelemetry::trace::{SpanContext, SpanId, SpanKind, Status, TraceFlags};
use opentelemetry::{InstrumentationScope, KeyValue};
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::resource::{EnvResourceDetector, ResourceDetector};
use opentelemetry_sdk::trace::{BatchSpanProcessor, SpanData, SpanProcessor};

use crate::trace_settings::share_to_trace;

static EXPORT: OnceLock<Export> = OnceLock::new();

struct Export {
    processor: BatchSpanProcessor,
    /// The share of runs that are traced.
    sampled: f64,
}

pub struct Span {
    pub id: TraceParent,
    pub parent: Option<TraceParent>,
    pub name: String,
    pub started_ms: Millis,
    pub ended_ms: Millis,
    /// Never an input or a result.
    pub attributes: Vec<(&'static str, String)>,
    pub error: Option<String>,
}

/// Starts exporting over OTLP/HTTP, if the standard variables name a collector.
pub fn start(service: &'static str) -> Result<(), ConfigError> {
    let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
    let Some(sampled) = share_to_trace(variable).map_err(ConfigError)? else { return Ok(()) };
    fanfold_runtime::tls::install_provider();
    let exporter = SpanExporter::builder()
        .with_http()
        .build()
        .map_err(|error| ConfigError(format!("the OTEL_ variables: {error}")))?;
    let mut processor = BatchSpanProcessor::builder(exporter).build();
    let in_attributes = || Some(EnvResourceDetector::new().detect().get(&"service.name".into())?.to_string());
    let service = variable("OTEL_SERVICE_NAME").or_else(in_attributes).unwrap_or(service.into());
    processor.set_resource(&Resource::builder().with_service_name(service).build());
    let _started_once = EXPORT.set(Export { processor, sampled });
    Ok(())
}

pub fn flush() {
    let _collector_may_be_down = EXPORT.get().map(|export| export.processor.shutdown());
}

/// The root span of a run. Absent when it is not traced. A key is random, so every leader samples the same runs.
pub fn root_of(run: RunKey) -> Option<TraceParent> {
    let place = u64::from(run) as f64 / u64::MAX as f64;
    EXPORT.get().filter(|export| place <= export.sampled).map(|_| TraceParent::of_run(run))
}

impl Span {
    pub fn record(self) {
        let Some(export) = EXPORT.get() else { return };
        let time = |ms| SystemTime::UNIX_EPOCH + Duration::from_millis(ms);
        export.processor.on_end(SpanData {
            span_context: SpanContext::new(
                self.id.trace.into(),
                self.id.span.into(),
                TraceFlags::SAMPLED,
                false,
                Default::default(),
            ),
            parent_span_id: self.parent.map_or(SpanId::INVALID, |parent| parent.span.into()),
            parent_span_is_remote: self.parent.is_some(),
            span_kind: if self.parent.is_some() { SpanKind::Consumer } else { SpanKind::Producer },
            name: self.name.into(),
            start_time: time(self.started_ms),
            end_time: time(self.ended_ms),
            attributes: self.attributes.into_iter().map(|(key, value)| KeyValue::new(key, value)).collect(),
            dropped_attributes_count: 0,
            events: Default::default(),
            links: Default::default(),
            status: self.error.map_or(Status::Unset, Status::error),
            instrumentation_scope: InstrumentationScope::builder("fanfold").build(),
        });
    }
}
