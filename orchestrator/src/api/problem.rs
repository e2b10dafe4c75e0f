//! Every error of the API, as JSON with a code.

use axum::Json;
use axum::extract::rejection::{BytesRejection, PathRejection, QueryRejection};
use axum::extract::{FromRequestParts, Path};
use axum::http::StatusCode;
use axum::http::header::RETRY_AFTER;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use fanfold_common::ids::RunId;
use fanfold_service::catalog::SubmitError;
use fanfold_service::client::ClientError;
use fanfold_store::StoreError;
use serde::Serialize;
use utoipa::ToSchema;

const RETRY_AFTER_SECONDS: &str = "5";

pub type Result<T> = std::result::Result<T, Problem>;

#[derive(Serialize, ToSchema)]
pub struct Problem {
    #[serde(skip)]
    status: StatusCode,
    code: &'static str,
    /// The cause and the remedy.
    message: String,
}

impl Problem {
    pub fn new(status: StatusCode, code: &'static str, message: impl ToString) -> Self {
        Self { status, code, message: message.to_string() }
    }

    pub fn bad_request(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "bad_request", message)
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let wait = (self.status == StatusCode::TOO_MANY_REQUESTS).then_some([(RETRY_AFTER, RETRY_AFTER_SECONDS)]);
        (self.status, wait, Json(self)).into_response()
    }
}

impl From<ClientError> for Problem {
    fn from(error: ClientError) -> Self {
        let (status, code) = match &error {
            ClientError::Unknown(_) | ClientError::Lost(_) => (StatusCode::NOT_FOUND, "unknown_run"),
            ClientError::Conflict(_) => (StatusCode::CONFLICT, "conflict"),
            ClientError::Busy => (StatusCode::TOO_MANY_REQUESTS, "busy"),
            ClientError::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "too_large"),
            ClientError::Store(StoreError::Unreadable(_)) => (StatusCode::INTERNAL_SERVER_ERROR, "unknown_format"),
            ClientError::Store(_) | ClientError::Uncertain(..) => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
        };
        match error {
            ClientError::Conflict(id) => Self::new(
                status,
                code,
                format!("the id `{id}` belongs to another workflow or input; choose another id"),
            ),
            error => Self::new(status, code, error),
        }
    }
}

impl From<SubmitError> for Problem {
    fn from(error: SubmitError) -> Self {
        match error {
            SubmitError::UnknownWorkflow(_) => Self::new(StatusCode::NOT_FOUND, "unknown_workflow", error),
            SubmitError::Input(_) => Self::new(StatusCode::BAD_REQUEST, "invalid_input", error),
            SubmitError::Client(error) => error.into(),
        }
    }
}

impl From<QueryRejection> for Problem {
    fn from(rejection: QueryRejection) -> Self {
        Self::bad_request(rejection.body_text())
    }
}

impl From<BytesRejection> for Problem {
    fn from(rejection: BytesRejection) -> Self {
        match rejection.status() {
            status @ StatusCode::PAYLOAD_TOO_LARGE => {
                Self::new(status, "too_large", "the body is over the limit of 8 MiB")
            }
            _ => Self::bad_request(rejection.body_text()),
        }
    }
}

/// The run in a request's path.
pub struct Named(pub RunId);

impl<S: Send + Sync> FromRequestParts<S> for Named {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let text: std::result::Result<Path<String>, PathRejection> = Path::from_request_parts(parts, state).await;
        let id = text.ok().and_then(|Path(text)| text.parse().ok());
        id.map(Self).ok_or_else(|| Problem::new(StatusCode::NOT_FOUND, "unknown_run", "no run can have that id"))
    }
}
