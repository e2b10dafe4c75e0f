use std::num::NonZeroU32;
use std::time::Duration;

use axum::Json;
use axum::body::Bytes;
use axum::extract::rejection::{BytesRejection, QueryRejection};
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::http::header::LOCATION;
use axum::response::IntoResponse;
use fanfold_common::money::Money;
use fanfold_common::report::Report;
use fanfold_common::run::{Origin, Run};
use fanfold_service::catalog::{Catalog, RunView};
use fanfold_service::client::{Options, Resume};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::problem::{Named, Problem, Result};

const LONGEST_WAIT: Duration = Duration::from_secs(300);
/// How long `pause` and `cancel` wait to see their request carried out. It is stored, so it holds either way.
const LEADER_PATIENCE: Duration = Duration::from_secs(2);
const USUAL_PAGE: usize = 100;
const LARGEST_PAGE: usize = 1000;

type Parsed<T> = std::result::Result<Query<T>, QueryRejection>;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewRun {
    /// A name under `[workflows]` in the configuration.
    workflow: String,
    /// The default is `{}`.
    #[serde(default, deserialize_with = "fanfold_common::present")]
    #[schema(value_type = serde_json::Value)]
    input: Option<fanfold_common::Json>,
    /// The same id with the same input joins that run, and repeats nothing.
    #[schema(pattern = "^[A-Za-z0-9_][A-Za-z0-9_.:-]{0,99}$")]
    id: Option<String>,
    /// Higher goes first.
    #[serde(default)]
    #[schema(value_type = i32, minimum = -2147483648, maximum = 2147483647)]
    priority: f64,
    /// US dollars.
    #[schema(minimum = 0, exclusive_maximum = 1000000000)]
    budget: Option<f64>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Waiting {
    /// Answer once the run has stopped, or after this long: `500ms`, `10s`. Five minutes is the most.
    #[param(pattern = "^(0|[0-9]{1,6}(ms|s|m|h))$")]
    wait: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// The default is 100, and 1,000 is the most that is given.
    #[param(value_type = Option<u64>, minimum = 1, maximum = 4294967295u32)]
    limit: Option<NonZeroU32>,
    /// The `next` of the page before.
    before: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Resuming {
    /// Also run again what fell back.
    fallbacks: Option<bool>,
    /// The run's new total, in US dollars.
    #[param(minimum = 0, exclusive_maximum = 1000000000)]
    budget: Option<f64>,
}

#[derive(Serialize, ToSchema)]
pub struct RunList {
    /// Newest first.
    runs: Vec<Report>,
    /// Null on the last page.
    next: Option<String>,
}

impl Waiting {
    fn duration(&self) -> Result<Duration> {
        let parse = |text| {
            humantime::parse_duration(text)
                .map_err(|_| Problem::bad_request("`wait` must be a duration, such as `10s`"))
        };
        Ok(self.wait.as_deref().map(parse).transpose()?.unwrap_or_default().min(LONGEST_WAIT))
    }
}

/// To JSON Schema, `2.0` is an integer too.
fn priority(number: f64) -> Result<i32> {
    let whole = Some(number as i32).filter(|whole| f64::from(*whole) == number);
    whole.ok_or_else(|| Problem::bad_request("`priority` must be a whole number of at most 32 bits"))
}

fn budget(dollars: Option<f64>) -> Result<Option<Money>> {
    dollars.map(Money::try_from).transpose().map_err(|remedy| Problem::bad_request(format!("`budget`: {remedy}")))
}

async fn view_after(
    catalog: &Catalog,
    run: Run,
    wait: Duration,
    is_ready: impl Fn(&Run) -> bool,
) -> Result<Json<RunView>> {
    let run = catalog.client.wait_up_to(run, wait, is_ready).await?;
    Ok(Json(catalog.view(&catalog.client.explained(run).await?).await?))
}

/// Start a run, or join the one that has its id
#[utoipa::path(post, path = "/v1/runs", params(Waiting), request_body = NewRun, responses(
    (status = 200, description = "It ended within `wait`", body = RunView),
    (status = 202, description = "It was accepted", body = RunView),
    (status = 409, description = "The id belongs to other content", body = Problem),
    (status = 429, description = "Too many runs are under way; repeat it after `Retry-After`", body = Problem),
    (status = "4XX", description = "The request was refused", body = Problem),
    (status = 503, description = "Redis is unreachable or full", body = Problem),
))]
pub async fn submit(
    State(catalog): State<Catalog>,
    waiting: Parsed<Waiting>,
    body: std::result::Result<Bytes, BytesRejection>,
) -> Result<impl IntoResponse> {
    let wait = waiting?.duration()?;
    let body = body?;
    // serde would also take the fields as a list.
    let fields = Some(&body)
        .filter(|body| body.trim_ascii_start().starts_with(b"{"))
        .ok_or_else(|| Problem::bad_request("the body must be a JSON object"))?;
    let new: NewRun = serde_json::from_slice(fields).map_err(Problem::bad_request)?;
    let id =
        new.id.map(|id| id.parse()).transpose().map_err(|remedy| Problem::bad_request(format!("`id`: {remedy}")))?;
    let options = Options {
        id,
        priority: priority(new.priority)?,
        budget: budget(new.budget)?,
        events: true,
        origin: Origin::Api,
        ..Options::default()
    };
    let run =
        catalog.submit(&new.workflow, new.input.as_deref().map_or("{}", |json| json.get()).as_bytes(), options).await?;
    let view = view_after(&catalog, run, wait, Run::is_inactive).await?;
    let status = if view.report.state.has_ended() && !wait.is_zero() { StatusCode::OK } else { StatusCode::ACCEPTED };
    Ok((status, [(LOCATION, format!("/v1/runs/{}", view.report.id))], view))
}

/// List the runs
#[utoipa::path(get, path = "/v1/runs", params(Paging), responses(
    (status = 200, description = "One page", body = RunList),
    (status = "4XX", description = "The request was refused", body = Problem),
))]
pub async fn list(State(catalog): State<Catalog>, paging: Parsed<Paging>) -> Result<Json<RunList>> {
    let Query(Paging { limit, before }) = paging?;
    let limit = limit.map_or(USUAL_PAGE, |limit| limit.get() as usize).min(LARGEST_PAGE);
    let (runs, next) = catalog.client.runs(before.as_deref(), limit).await?;
    Ok(Json(RunList { runs: runs.iter().map(fanfold_service::report).collect(), next }))
}

/// Declares a path that acts on one run and answers with it.
macro_rules! on_a_run {
    ($(#[$doc:meta])* $method:ident $path:literal $(with $params:ident)? => $handler:item) => {
        $(#[$doc])*
        #[utoipa::path($method, path = $path, params(("id" = String, Path, description = "The run's id") $(, $params)?), responses(
            (status = 200, description = "The run", body = RunView),
            (status = "4XX", description = "There is no such run, or the request was refused", body = Problem),
        ))]
        $handler
    };
}

on_a_run! {
    /// Read a run's status, and its result or error
    get "/v1/runs/{id}" with Waiting =>
    pub async fn read(State(catalog): State<Catalog>, Named(id): Named, waiting: Parsed<Waiting>) -> Result<Json<RunView>> {
        let wait = waiting?.duration()?;
        view_after(&catalog, catalog.client.run(&id).await?, wait, Run::is_inactive).await
    }
}

on_a_run! {
    /// Start nothing more of a run
    post "/v1/runs/{id}/pause" =>
    pub async fn pause(State(catalog): State<Catalog>, Named(id): Named) -> Result<Json<RunView>> {
        view_after(&catalog, catalog.client.pause(&id).await?, LEADER_PATIENCE, Run::has_stopped_as_asked).await
    }
}

on_a_run! {
    /// Start nothing more of a run, and stop what is running
    post "/v1/runs/{id}/cancel" =>
    pub async fn cancel(State(catalog): State<Catalog>, Named(id): Named) -> Result<Json<RunView>> {
        view_after(&catalog, catalog.client.cancel(&id).await?, LEADER_PATIENCE, Run::has_stopped_as_asked).await
    }
}

on_a_run! {
    /// Run what has not succeeded
    post "/v1/runs/{id}/resume" with Resuming =>
    pub async fn resume(State(catalog): State<Catalog>, Named(id): Named, resuming: Parsed<Resuming>) -> Result<Json<RunView>> {
        let Query(resuming) = resuming?;
        let resume = Resume { fallbacks: resuming.fallbacks == Some(true), budget: budget(resuming.budget)?, ..Resume::default() };
        Ok(Json(catalog.view(&catalog.client.resume(&id, &resume).await?).await?))
    }
}

/// Cancel a run and erase all of its data
#[utoipa::path(delete, path = "/v1/runs/{id}", params(("id" = String, Path, description = "The run's id")), responses(
    (status = 204, description = "It is erased"),
    (status = "4XX", description = "There is no such run, or the request was refused", body = Problem),
))]
pub async fn delete(State(catalog): State<Catalog>, Named(id): Named) -> Result<StatusCode> {
    catalog.client.delete(&id).await?;
    Ok(StatusCode::NO_CONTENT)
}
