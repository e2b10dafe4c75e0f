//! What a Rust program implements to serve `call` steps from a worker that it embeds.

use async_trait::async_trait;
use fanfold_common::action::{Call, Parse};
use fanfold_common::failure::{Code, Failure};
use fanfold_common::json::long_integers_as_text;
use fanfold_common::message::Message;
use fanfold_common::slot::Outcome;
use serde_json::Value;

use super::secrets::Secrets;
use super::{excerpt, result_of};

#[async_trait]
pub trait Handler: Send + Sync {
    /// The future is dropped when the item must stop, as on a timeout or a cancel.
    async fn handle(&self, request: Request) -> Result<Value, HandlerError>;

    /// Recorded on each attempt. `--reuse` takes only results of the same version.
    fn version(&self) -> Option<&str> {
        None
    }
}

pub struct Request {
    /// The step's `with`. An integer that is past 64 bits comes as text, so that it keeps its digits.
    pub input: Value,
    /// Counts from 1.
    pub attempt: u32,
    /// The same for every attempt of an item, for idempotent side effects.
    pub key: String,
}

pub struct HandlerError {
    pub message: String,
    /// Whether another attempt could help.
    pub retry: bool,
}

impl HandlerError {
    pub(super) fn outcome(self, name: &str, secrets: &Secrets) -> Outcome {
        let failure = Failure::new(Code::Handler, format!("`{name}` failed{}", excerpt(&self.message, secrets)));
        if self.retry { Outcome::retryable(failure) } else { Outcome::Failed(failure) }
    }
}

pub(super) async fn call(handler: &dyn Handler, call: Call, message: &Message, secrets: &Secrets) -> Outcome {
    let input = serde_json::from_str(&long_integers_as_text(call.with.get())).unwrap_or_default();
    match handler
        .handle(Request { input, attempt: message.attempt.number, key: message.idempotency_key().to_string() })
        .await
    {
        Ok(output) => result_of("the output", &output.to_string(), Parse::Json, secrets),
        Err(error) => error.outcome(&call.handler, secrets),
    }
}
