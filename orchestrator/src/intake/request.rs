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
use prometheus::IntCounter;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::owed::{Claim, Owed};
use super::replies::{Replies, Sent};

/// A request is acknowledged after this long even if its run goes on. By then Redis has the run on disk, and the
/// broker's timeout on deliveries is still far off.
pub const PARK_AFTER: Duration = Duration::from_secs(2);
const REFUSED_REPLY_WAIT: Duration = Duration::from_secs(1);

pub struct RequestHandler {
    pub catalog: Catalog,
    pub workflow: String,
    pub queue: Arc<str>,
    pub replies: Replies,
    pub owed: Owed,
    pub refused: IntCounter,
}

impl RequestHandler {
    pub fn reply_for(&self, delivery: &Delivery) -> Reply {
        let text = |property: &Option<lapin::types::ShortString>| {
            property.as_ref().map(ToString::to_string).filter(|text| !text.is_empty())
        };
        let properties = &delivery.properties;
        let named = |message_id| RunId::from(Digest::of(&encode(&(&self.queue, message_id))));
        Reply {
            run: text(properties.message_id()).map_or_else(RunId::random, named),
            queue: self.queue.clone(),
            to: text(properties.reply_to()),
            correlation_id: text(properties.correlation_id()).or(text(properties.message_id())),
            generation: None,
        }
    }

    /// `turn` ends once the request has been submitted, which lets the next one with its id follow.
    pub async fn handle(
        &self,
        delivery: Delivery,
        reply: Reply,
        turn: impl Future<Output: Send>,
        stop: &CancellationToken,
    ) {
        let Delivery { data, acker, .. } = delivery;
        let submitting = async {
            let (_turn, data) = (turn.await, data);
            until_answered(|| self.submit(&reply, &data)).await
        };
        let Some(submitted) = stop.run_until_cancelled(submitting).await else { return };
        // Dying before the acknowledgement causes a redelivery, which joins the same run if the message has an id.
        let acknowledge = async || drop(acker.ack(Default::default()).await);
        let run = match submitted {
            Ok(run) => run,
            Err(failure) => {
                if stop.run_until_cancelled(self.refuse(&reply, failure)).await.is_some() {
                    acknowledge().await;
                }
                return;
            }
        };
        let mut answering = Box::pin(async { self.replies.send(&reply, &self.outcome(run).await).await });
        let early = stop.run_until_cancelled(timeout(PARK_AFTER, &mut answering)).await.and_then(Result::ok);
        if early == Some(Sent::Done) {
            return acknowledge().await;
        }
        let mut claim = self.owed.claim(&reply);
        until_answered(|| self.catalog.client.add_reply(&reply)).await;
        acknowledge().await;
        let sending = async {
            let sent = if let Some(sent) = early { sent } else { answering.await };
            self.conclude(&reply, sent, &mut claim).await;
        };
        stop.run_until_cancelled(sending).await;
    }

    /// A request that made no run has no record from which to try again.
    async fn refuse(&self, reply: &Reply, failure: Failure) {
        // The failure's message may quote the request.
        let id = reply.correlation_id.as_deref();
        tracing::warn!(queue = %self.queue, correlation_id = id, code = %failure.code, "refusing a request");
        self.refused.inc();
        let body = encode(&Refusal::new(None, failure));
        if self.replies.send(reply, &body).await == Sent::Refused {
            self.replies.send_to_results(reply, &body).await;
        }
    }

    /// Sends a reply that an earlier leader owed, or that a `resume` calls for.
    pub async fn send_owed_reply(&self, reply: &Reply, mut claim: Claim) {
        self.conclude(reply, self.read_and_send(reply).await, &mut claim).await;
    }

    /// A reply that its queue refuses stays owed, and holds up no other request.
    async fn conclude(&self, reply: &Reply, sent: Sent, claim: &mut Claim) {
        if let (Sent::Refused, Some(queue)) = (sent, &reply.to) {
            tracing::warn!(run = %reply.run, queue, "a queue refuses a reply; trying again");
            claim.make_room();
            let turns = self.owed.turns_at(queue);
            let _turn = turns.lock().await;
            while self.read_and_send(reply).await == Sent::Refused {
                sleep(REFUSED_REPLY_WAIT).await;
            }
        }
        until_answered(|| self.catalog.client.remove_reply(reply)).await;
    }

    async fn read_and_send(&self, reply: &Reply) -> Sent {
        let body = match until_answered(async || retried(self.catalog.client.run(&reply.run).await)).await {
            Ok(run) => self.outcome(run).await,
            Err(failure) => encode(&Refusal::new(Some(reply.run.clone()), failure)),
        };
        self.replies.send(reply, &body).await
    }

    /// The outer error may pass, as when Redis is full. The inner one is the request's own.
    async fn submit(&self, reply: &Reply, input: &[u8]) -> Result<Result<Run, Failure>, ClientError> {
        let options = Options {
            id: Some(reply.run.clone()),
            reply: Some(reply.clone()),
            origin: Origin::Intake(self.queue.clone()),
            ..Options::default()
        };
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
