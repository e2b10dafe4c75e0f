//! The workflows that the configuration offers by name, and what other programs are told of their runs.

use std::collections::BTreeMap;
use std::sync::Arc;

use fanfold_common::failure::{Code, Failure, StepFailure};
use fanfold_common::ids::{Path, RunId};
use fanfold_common::report::{ItemCounts, Report};
use fanfold_common::run::{Page, RowResult, Run, State, TextInput};
use fanfold_common::{Json, to_json};
use fanfold_language::{Problems, Program, data, suggest};
use fanfold_runtime::config::Config;
use serde::Serialize;
use utoipa::ToSchema;

use crate::Client;
use crate::client::{ClientError, Options};
use crate::input::check_whole;

/// A request over HTTP or AMQP.
pub const REQUEST_BYTES: usize = fanfold_common::limits::ITEM_BYTES;

#[derive(Clone)]
pub struct Catalog {
    pub client: Client,
    programs: Arc<BTreeMap<String, Arc<Program>>>,
}

#[derive(Debug, thiserror::Error)]
pub enum SubmitError {
    #[error("{0}")]
    UnknownWorkflow(String),
    #[error("{}", .0.message)]
    Input(Failure),
    #[error(transparent)]
    Client(#[from] ClientError),
}

/// A run's status and, once it has ended, its result or its error.
#[derive(Serialize, ToSchema)]
pub struct RunView {
    #[serde(flatten)]
    pub report: Report,
    /// A batch has none here; `fanfold result` gives its rows.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<serde_json::Value>)]
    pub result: Option<Json>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<StepFailure>,
    /// The failures beside a `partial` result.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tolerated: Vec<StepFailure>,
}

/// The reply to a request that has no run to show, in the shape of a [`RunView`].
#[derive(Serialize)]
pub struct Refusal {
    id: Option<RunId>,
    state: State,
    items: ItemCounts,
    error: StepFailure,
}

impl Refusal {
    pub fn new(id: Option<RunId>, failure: Failure) -> Self {
        Self { id, state: State::Failed, items: ItemCounts::default(), error: failure.at(&Path::default()) }
    }
}

impl Catalog {
    pub fn load(client: Client, config: &Config) -> Result<Self, Problems> {
        let programs =
            config.workflows.iter().map(|(name, workflow)| Ok((name.clone(), Program::load(&workflow.file)?.into())));
        Ok(Self { client, programs: Arc::new(programs.collect::<Result<_, _>>()?) })
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.programs.keys().map(String::as_str)
    }

    /// The input as it would be stored, so that other white space makes the same run.
    fn check(&self, workflow: &str, input: &[u8]) -> Result<(&Program, Json), SubmitError> {
        let program = self.programs.get(workflow).ok_or_else(|| {
            let name = &workflow[..workflow.floor_char_boundary(100)];
            SubmitError::UnknownWorkflow(format!(
                "no workflow `{name}` is configured under [workflows]; {}",
                suggest(name, self.names())
            ))
        })?;
        let not_json = |cause: String| Failure::new(Code::InvalidInput, format!("the input is not JSON: {cause}"));
        let accept = || {
            if input.len() > REQUEST_BYTES {
                return Err(data::too_large("the input", REQUEST_BYTES));
            }
            let text = std::str::from_utf8(input).map_err(|error| not_json(error.to_string()))?;
            let value = data::within(data::parse(text).map_err(|error| not_json(error.to_string()))?, usize::MAX)?;
            check_whole(program, &value, TextInput::None).map(|_| to_json(&value))
        };
        Ok((program, accept().map_err(SubmitError::Input)?))
    }

    pub async fn submit(&self, workflow: &str, input: &[u8], options: Options) -> Result<Run, SubmitError> {
        let (program, input) = self.check(workflow, input)?;
        let id = match self
            .client
            .submit(&program.bundle, input.clone(), Options { name: workflow.into(), ..options })
            .await
        {
            Err(ClientError::Conflict(id)) => id,
            submitted => return Ok(submitted?),
        };
        // The workflow may have been edited since the request first came. That is still the same request.
        let run = self.client.run(&id).await?;
        let is_same = run.spec.configured_name() == Some(workflow)
            && self.client.page(&run.spec, Page(0)).await?.0.iter().all(|stored| stored.get() == input.get());
        is_same.then_some(run).ok_or(ClientError::Conflict(id).into())
    }

    pub async fn view(&self, run: &Run) -> Result<RunView, ClientError> {
        let report = crate::report(run);
        let result = self.client.result(run).await?;
        let RowResult { value, mut errors } = result.unwrap_or(RowResult { value: None, errors: Vec::new() });
        let error = match report.state {
            State::Cancelled => Some(Failure::new(Code::Cancelled, "the run was cancelled").at(&Path::default())),
            State::Failed => errors.pop().or_else(|| report.errors.first().map(|errors| errors.example.clone())),
            _ => None,
        };
        Ok(RunView { report, result: value, error, tolerated: errors })
    }
}
