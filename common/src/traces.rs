//! Optional OpenTelemetry traces. A run's trace and root span are derived from its key, so that every process and
//! every leader adds to the same trace without storing anything.

use std::fmt;
use std::str::FromStr;
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use opentelemetry::trace::{SpanContext, SpanId, SpanKind, Status, TraceFlags, TraceId};
use opentelemetry::{InstrumentationScope, KeyValue};
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{BatchSpanProcessor, SpanData, SpanProcessor};

use crate::clock::Millis;
use crate::config::ConfigError;
use crate::ids::{Digest, RunKey};

static EXPORT: OnceLock<BatchSpanProcessor> = OnceLock::new();

/// A span's place in a trace. As text it is a W3C `traceparent`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TraceParent(TraceId, SpanId);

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
        crate::tls::install_provider();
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

impl TraceParent {
    /// Absent when traces are off.
    pub fn of_run(run: RunKey) -> Option<Self> {
        EXPORT.get()?;
        let (trace, span) = (Digest::of(run.hex().as_str().as_bytes()).hex(), run.hex());
        Some(Self(TraceId::from_hex(trace.as_str()).ok()?, SpanId::from_hex(span.as_str()).ok()?))
    }

    pub fn child(self) -> Self {
        Self(self.0, fastrand::u64(1..).into())
    }
}

impl fmt::Display for TraceParent {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "00-{}-{}-01", self.0, self.1)
    }
}

impl FromStr for TraceParent {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let part = |at| text.split('-').nth(at).unwrap_or_default();
        Ok(Self(TraceId::from_hex(part(1))?, SpanId::from_hex(part(2))?))
    }
}

impl Span {
    pub fn record(self) {
        let Some(export) = EXPORT.get() else { return };
        let time = |ms| SystemTime::UNIX_EPOCH + Duration::from_millis(ms);
        export.on_end(SpanData {
            span_context: SpanContext::new(self.id.0, self.id.1, TraceFlags::SAMPLED, false, Default::default()),
            parent_span_id: self.parent.map_or(SpanId::INVALID, |parent| parent.1),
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
