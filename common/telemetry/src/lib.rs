//! The probes and metrics that both of the fleet's processes serve.

mod trace_settings;
pub mod traces;

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use prometheus::core::Collector;
use prometheus::{Registry, TEXT_FORMAT, TextEncoder};
use tokio::sync::watch;

/// From a millisecond to an hour.
pub const SECONDS_BUCKETS: [f64; 15] =
    [0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 900.0, 3600.0];

/// The part that the HTTP API needs.
pub const STORE: &str = "Redis";
/// The part without which a process is of no use until it is restarted.
pub const MAIN_THREAD: &str = "its main thread";

/// Whether a process is doing its job: it is once every one of its parts says so.
#[derive(Clone, Default)]
pub struct Health(watch::Sender<BTreeMap<Arc<str>, bool>>);

#[derive(Clone)]
pub struct Part(Health, Arc<str>);

impl Health {
    /// A part starts out as not working.
    pub fn part(&self, name: &str) -> Part {
        let part = Part(self.clone(), name.into());
        part.set(false);
        part
    }

    pub fn working_part(&self, name: &str) -> Part {
        let part = Part(self.clone(), name.into());
        part.set(true);
        part
    }

    /// Like [`check`](Self::check), for one part. A process that has no such part passes.
    fn check_part(&self, name: &str) -> Result<(), String> {
        self.0.borrow().get(name).is_none_or(|works| *works).then_some(()).ok_or_else(|| format!("not using {name}"))
    }

    pub fn check(&self) -> Result<(), String> {
        verdict(&self.0.borrow())
    }

    pub async fn ready(&self) {
        let _sender_lives = self.0.subscribe().wait_for(|parts| verdict(parts).is_ok()).await.is_ok();
    }
}

fn verdict(parts: &BTreeMap<Arc<str>, bool>) -> Result<(), String> {
    // Without the store, a process may not know how its other parts stand.
    match parts.get_key_value(STORE).into_iter().chain(parts).find(|(_, works)| !**works) {
        Some((name, _)) => Err(format!("not using {name}")),
        None if parts.is_empty() => Err("starting".into()),
        None => Ok(()),
    }
}

impl Part {
    /// Returns whether that is a change.
    pub fn set(&self, works: bool) -> bool {
        self.0.0.send_if_modified(|parts| parts.insert(self.1.clone(), works) != Some(works))
    }
}

pub fn register<M: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<M>) -> M {
    let metric = metric.expect("metric names and labels are valid");
    registry.register(Box::new(metric.clone())).expect("each metric is registered once");
    metric
}

pub fn routes(registry: Registry, health: Health) -> Router {
    let probe = |answer: &'static str, check: fn(&Health) -> Result<(), String>| {
        let health = health.clone();
        get(async move || check(&health).map(|()| answer).map_err(|reason| (StatusCode::SERVICE_UNAVAILABLE, reason)))
    };
    let metrics = async move || {
        let text = TextEncoder::new().encode_to_string(&registry.gather());
        text.map(|text| ([(CONTENT_TYPE, TEXT_FORMAT)], text)).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
    };
    Router::new()
        .route("/healthz", probe("alive", |health| health.check_part(MAIN_THREAD)))
        .route("/readyz", probe("ready", Health::check))
        .route("/readyz/api", probe("ready", |health| health.check_part(STORE)))
        .route("/metrics", get(metrics))
}
