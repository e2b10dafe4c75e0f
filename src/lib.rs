//! Fanfold as a library: submit runs with a [`Client`], or embed a [`Worker`] or an [`Orchestrator`].

pub mod fleet;
pub mod local;

pub use async_trait::async_trait;
pub use fanfold_common::money::Money;
pub use fanfold_common::run::{RowResult, Run, State};
pub use fanfold_common::{Json, to_json};
pub use fanfold_language::Program;
pub use fanfold_orchestrator::Orchestrator;
pub use fanfold_runtime::config::Config;
pub use fanfold_service::client::{Client, ClientError, Options, Resume};
pub use fanfold_service::{self as service, table};
pub use fanfold_worker::actions::{Capacity, Handler, HandlerError, Request};
pub use fanfold_worker::{Actions, Executor, Shutdown, Worker};

/// Has the tests compile the manual's Rust.
#[cfg(doctest)]
#[doc = include_str!("../docs/api.md")]
struct Manual;
