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
use opentelemetry_sdk::trace::{BatchSpanProcessor, SpanData, SpanProcessor};

static EXPORT: OnceLock<BatchSpanProcessor> = OnceLock::new();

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
    if ["OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"]
        .iter()
        .any(|name| std::env::var(name).is_ok_and(|url| !url.is_empty()))
    {
        fanfold_runtime::tls::install_provider();
        let exporter = SpanExporter::builder()
            .with_http()
            .build()
            .map_err(|error| ConfigError(format!("the OTEL_ variables: {error}")))?;
        let mut processor = BatchSpanProcessor::builder(exporter).build();
        let service = std::env::var("OTEL_SERVICE_NAME").unwrap_or(service.into());
        processor.set_resource(&Resource::builder().with_service_name(service).build());
        let _started_once = EXPORT.set(processor);
    }
    Ok(())
}

pub fn flush() {
    let _collector_may_be_down = EXPORT.get().map(SpanProcessor::shutdown);
}

/// The root span of a run. Absent when traces are off.
pub fn root_of(run: RunKey) -> Option<TraceParent> {
    EXPORT.get().map(|_| TraceParent::of_run(run))
}

impl Span {
    pub fn record(self) {
        let Some(export) = EXPORT.get() else { return };
        let time = |ms| SystemTime::UNIX_EPOCH + Duration::from_millis(ms);
        export.on_end(SpanData {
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
