use std::fmt;

use serde::{Deserialize, Serialize};

use crate::ids::Path;

/// Why a step failed. `docs/errors.md` gives the remedy for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Code {
    Template,
    InvalidInput,
    InvalidAction,
    InvalidOutput,
    InvalidBallot,
    InvalidContribution,
    EmptyPlan,
    PlanTooLarge,
    TooLarge,
    NoRoute,
    VoteUndecided,
    UpstreamFailed,
    TooManyFailures,
    Timeout,
    Deadline,
    Connection,
    HttpStatus,
    ExitStatus,
    CannotStart,
    Refusal,
    CutOff,
    EmptyAnswer,
    Handler,
    HandlerDied,
    WorkerLost,
    UnknownFormat,
    Cancelled,
    RunLost,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{code}: {message}")]
pub struct Failure {
    pub code: Code,
    pub message: String,
}

impl Failure {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    pub fn at(self, path: &Path) -> StepFailure {
        StepFailure { path: path.clone(), code: self.code, message: self.message }
    }
}

/// A failure and its place in the plan.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct StepFailure {
    pub path: Path,
    pub code: Code,
    pub message: String,
}

impl fmt::Display for StepFailure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.path.as_str() {
            "" => write!(f, "{}: {}", self.code, self.message),
            path => write!(f, "{path}: {}: {}", self.code, self.message),
        }
    }
}
