//! One request, from its delivery to its reply.

use std::sync::Arc;
use std::time::Duration;

use fanfold_common::encode;
use fanfold_common::failure::{Code, Failure};
use fanfold_common::ids::{Digest, Path, RunId};
use fanfold_common::records::Reply;
use fanfold_common::run::{Origin, Run};
use fanfold_runtime::backoff::until_answered;
use fanfold_service::catalog::{Catalog, REQUEST_BYTES, Refusal, SubmitError};
use fanfold_service::client::{ClientError, Options};
use fanfold_store::StoreError;
use lapin::message::Delivery;
use tokio_util::sync::CancellationToken;

use super::replies::Replies;

/// A request is acknowledged after this long even if its run goes on. By then Redis has the run on disk, and the
/// broker's timeout on deliveries is still far off.
pub const PARK_AFTER: Duration = Duration::from_secs(2);

pub struct RequestHandler {
    pub catalog: Catalog,
    pub workflow: String,
    pub queue: Arc<str>,
    pub replies: Replies,
}

impl RequestHandler {
    pub async fn handle(&self, delivery: Delivery, stop: &CancellationToken) {
        let text = |property: &Option<lapin::types::ShortString>| {
            property.as_ref().map(ToString::to_string).filter(|text| !text.is_empty())
        };
        let properties = &delivery.properties;
        let named = |message_id| RunId::from(Digest::of(&encode(&(&self.queue, message_id))));
        let run = text(properties.message_id()).map_or_else(RunId::random, named);
        let reply = Reply {
            run,
            queue: self.queue.clone(),
            to: text(properties.reply_to()),
            correlation_id: text(properties.correlation_id()).or(text(properties.message_id())),
        };
        let Some(submitted) =
            stop.run_until_cancelled(until_answered(|| self.submit(&reply.run, &delivery.data))).await
        else {
            return;
        };
        let is_a_run = submitted.is_ok();
        let mut answering = std::pin::pin!(async {
            let body = match submitted {
                Ok(run) => self.outcome(run).await,
                Err(failure) => encode(&Refusal::new(None, failure)),
            };
            self.replies.send(&reply, &body).await;
        });
        let is_answered = tokio::select! {
            () = &mut answering => true,
            () = tokio::time::sleep(PARK_AFTER), if is_a_run => false,
            () = stop.cancelled() => false,
        };
        if !is_answered {
            if !is_a_run {
                return;
            }
            until_answered(|| self.catalog.client.add_reply(&reply)).await;
        }
        // Dying before this causes a redelivery, which joins the same run if the message has an id.
        let _else_it_is_redelivered = delivery.acker.ack(Default::default()).await;
        if !is_answered && stop.run_until_cancelled(answering).await.is_some() {
            until_answered(|| self.catalog.client.remove_reply(&reply)).await;
        }
    }

    /// Sends a reply that an earlier leader owed.
    pub async fn send_owed_reply(&self, reply: &Reply) {
        let body = match until_answered(async || retried(self.catalog.client.run(&reply.run).await)).await {
            Ok(run) => self.outcome(run).await,
            Err(failure) => encode(&Refusal::new(Some(reply.run.clone()), failure)),
        };
        self.replies.send(reply, &body).await;
        until_answered(|| self.catalog.client.remove_reply(reply)).await;
    }

    /// The outer error may pass, as when Redis is full. The inner one is the request's own.
    async fn submit(&self, id: &RunId, input: &[u8]) -> Result<Result<Run, Failure>, ClientError> {
        let options =
            Options { id: Some(id.clone()), origin: Origin::Intake(self.queue.clone()), ..Options::default() };
        match self.catalog.submit(&self.workflow, input, options).await {
            Ok(run) => Ok(Ok(run)),
            Err(SubmitError::Input(failure)) => Ok(Err(failure)),
            Err(SubmitError::UnknownWorkflow(message)) => Ok(Err(Failure::new(Code::InvalidInput, message))),
            Err(SubmitError::Client(ClientError::Conflict(_))) => {
                Ok(Err(Failure::new(Code::InvalidInput, "this `message_id` was used before, with another body")))
            }
            Err(SubmitError::Client(error)) => retried(Err(error)),
        }
    }

    /// A paused run is answered once it has been resumed and has ended.
    async fn outcome(&self, run: Run) -> Vec<u8> {
        let viewed = until_answered(|| async {
            let ended = self.catalog.client.wait(run.clone(), |run| run.status.state.has_ended());
            retried(async { self.catalog.view(&ended.await?).await }.await)
        });
        match viewed.await.map(|view| (encode(&view), view)) {
            Ok((body, _)) if body.len() <= REQUEST_BYTES => body,
            Ok((_, mut view)) => {
                let error = Failure::new(
                    Code::TooLarge,
                    "the result is too large for a message; get it with `fanfold result` or the HTTP API",
                );
                view.result = None;
                view.tolerated = Vec::new();
                view.error = Some(error.at(&Path::default()));
                encode(&view)
            }
            Err(failure) => encode(&Refusal::new(Some(run.spec.id), failure)),
        }
    }
}

fn retried<T>(answer: Result<T, ClientError>) -> Result<Result<T, Failure>, ClientError> {
    match answer {
        Err(error @ ClientError::Store(StoreError::Unavailable(_) | StoreError::Refused(_))) => Err(error),
        Err(error @ ClientError::Uncertain(..)) => Err(error),
        answer => Ok(answer.map_err(|error| Failure::new(Code::RunLost, error.to_string()))),
    }
}
