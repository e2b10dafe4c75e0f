//! The HTTP API and the page. They need only the store, so every orchestrator serves them, leader or not.

mod events;
mod guard;
mod page;
mod problem;
mod runs;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::StatusCode;
use axum::routing::{get, post};
use fanfold_service::catalog::{Catalog, REQUEST_BYTES};
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};

pub use self::guard::Guard;
use self::problem::Problem;

#[derive(OpenApi)]
#[openapi(
    info(title = "Fanfold", description = "Submits, follows and steers runs of the configured workflows."),
    paths(runs::submit, runs::list, runs::read, runs::delete, runs::pause, runs::cancel, runs::resume, events::stream),
    security(("token" = []), ())
)]
struct Description;

/// `cap` is the configured one, which the page shows unless a live one overrides it.
pub fn routes(catalog: Catalog, guard: Guard, cap: usize) -> Router {
    let mut description = Description::openapi();
    let components = description.components.get_or_insert_default();
    components.add_security_scheme("token", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    Router::new()
        .route("/", get(move |catalog, query| page::overview(catalog, query, cap)))
        .route("/runs/{id}", get(page::run))
        .route("/v1/runs", get(runs::list).post(runs::submit))
        .route("/v1/runs/{id}", get(runs::read).delete(runs::delete))
        .route("/v1/runs/{id}/events", get(events::stream))
        .route("/v1/runs/{id}/pause", post(runs::pause))
        .route("/v1/runs/{id}/cancel", post(runs::cancel))
        .route("/v1/runs/{id}/resume", post(runs::resume))
        .route_layer(axum::middleware::from_fn_with_state(guard, guard::check))
        .route("/openapi.json", get(axum::Json(description)))
        .fallback(async || Problem::new(StatusCode::NOT_FOUND, "unknown_path", "/openapi.json lists the paths"))
        .layer(DefaultBodyLimit::max(REQUEST_BYTES))
        .with_state(catalog)
}
