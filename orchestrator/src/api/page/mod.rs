//! The read-only page. It is rendered here and has no scripts, so users' text can never run.

mod timeline;

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_SECURITY_POLICY;
use axum::response::{Html, IntoResponse, Response};
use fanfold_common::money::Money;
use fanfold_common::run::{Page, Run};
use fanfold_language::data;
use fanfold_runtime::clock::Clock;
use fanfold_service::catalog::Catalog;
use fanfold_service::history::History;
use minijinja::{AutoEscape, Environment};
use serde::Deserialize;
use serde_json::{Value, json};

use self::timeline::Timeline;
use super::problem::{Named, Problem, Result};

/// The page shares its process with the leader.
const MOST_BYTES_DRAWN: usize = 64 * fanfold_common::limits::MIB;
const RUNS_PER_PAGE: usize = 50;
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'";
const OVERVIEW: &str = concat!(include_str!("head.html"), include_str!("overview.html"));
const RUN: &str = concat!(include_str!("head.html"), include_str!("run.html"));

static TEMPLATES: LazyLock<Environment> = LazyLock::new(|| {
    let mut templates = Environment::new();
    templates.set_auto_escape_callback(|_| AutoEscape::Html);
    templates.add_filter("time", |ms: u64| {
        humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_millis(ms)).to_string()
    });
    templates.add_filter("duration", |ms: u64| {
        humantime::format_duration(Duration::from_millis(if ms < 60_000 { ms } else { ms / 1000 * 1000 })).to_string()
    });
    templates.add_filter("dollars", |dollars: f64| Money::from_dollars(dollars).to_string());
    templates
});

#[derive(Deserialize)]
pub struct Position {
    before: Option<String>,
    /// The page of a batch's rows, and the first of its items to draw.
    #[serde(default)]
    page: usize,
    #[serde(default)]
    from: usize,
    #[serde(default)]
    critical: bool,
}

fn internal(error: impl ToString) -> Problem {
    Problem::new(StatusCode::INTERNAL_SERVER_ERROR, "page", error)
}

fn render(template: &str, context: &Value) -> Result<Response> {
    let html =
        TEMPLATES.render_str(template, data::parse(&context.to_string()).map_err(internal)?).map_err(internal)?;
    Ok(([(CONTENT_SECURITY_POLICY, POLICY)], Html(html)).into_response())
}

fn summary(run: &Run) -> Value {
    let report = fanfold_service::report(run);
    let (done, total) = report.progress();
    let mut summary = json!(report);
    summary["done"] = done.into();
    summary["total"] = total.into();
    summary
}

pub async fn overview(
    State(Catalog { client, .. }): State<Catalog>,
    Query(position): Query<Position>,
    cap: usize,
) -> Result<Response> {
    let ((runs, next), snapshot) =
        futures::try_join!(client.runs(position.before.as_deref(), RUNS_PER_PAGE), client.snapshot())?;
    let workers = &snapshot.workers;
    let running = snapshot.running();
    let live = workers.live.iter().map(|(id, registration)| {
        let offers = Vec::from_iter(registration.offers.iter().map(|offer| format!("{} × {}", offer.queue, offer.slots)));
        json!({ "id": id, "offers": offers, "running": running.iter().filter(|admission| admission.worker == Some(*id)).count() })
    });
    let context = json!({
        "title": "Runs",
        "refreshes": true,
        "runs": Vec::from_iter(runs.iter().map(summary)),
        "next": next,
        "cap": workers.cap.map_or(cap, |cap| cap.get() as usize),
        "held": running.len(),
        "has_leader": client.has_leader().await?,
        "workers": Vec::from_iter(live),
    });
    render(OVERVIEW, &context)
}

pub async fn run(
    State(Catalog { client, .. }): State<Catalog>,
    Named(id): Named,
    Query(position): Query<Position>,
) -> Result<Response> {
    let run = client.explained(client.run(&id).await?).await?;
    let (history, snapshot) = futures::try_join!(History::of(&client, &run.spec), client.snapshot())?;
    let pages = run.spec.pages().count();
    let page = Page(position.page.min(pages - 1));
    let too_large = "this run is too large to draw here; `fanfold status` and `fanfold show` have it";
    let rows = history.page_within(page, MOST_BYTES_DRAWN).await?;
    let rows = rows.ok_or_else(|| Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", too_large))?;
    // Planning a large run again takes a while, and a leader may share this thread.
    let drawing = tokio::task::spawn_blocking(move || {
        let timeline = Timeline::of(&run, rows, &snapshot.running(), Clock::system().now());
        let context = json!({
            "title": run.spec.id,
            "refreshes": !run.is_inactive() && timeline.is_small(),
            "run": summary(&run),
            "page": page,
            "pages": pages,
            "rows": page.rows(run.spec.rows),
            "timeline": timeline.window(position.from, position.critical),
        });
        render(RUN, &context)
    });
    drawing.await.map_err(internal)?
}
