//! The actions that run on a worker, and how each is rendered into a message.

use std::sync::Arc;
use std::time::Duration;

use fanfold_common::action::{Action, Call, Demand, Exec, Http, Llm, MORE_ROOM, Method, Parse, QueueName, Sleep};
use fanfold_common::failure::{Code, Failure};
use fanfold_common::ids::Digest;
use fanfold_common::limits::ITEM_BYTES;
use fanfold_common::reuse::Request;
use fanfold_common::run::Spec;
use fanfold_common::slot::Attempt;
use fanfold_common::{Json, encode, to_json};

use super::data;
use super::field::{Command, Field, Pairs};
use super::model::{ModelCall, Providers};
use super::policy::{Policy, Retry};
use super::template::{Expr, Names};

const CALL_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Debug)]
pub enum Queued {
    Model(Box<ModelCall>),
    Http(Box<HttpCall>),
    Call { handler: Field<Arc<str>>, with: Expr },
    Exec { command: Field<Command>, stdin: Option<Expr>, parse: Field<Parse> },
    Sleep { duration: Field<Duration>, then: Expr },
}

#[derive(Debug)]
pub struct HttpCall {
    pub service: Field<Arc<str>>,
    pub method: Field<Method>,
    pub path: Field<String>,
    pub query: Field<Pairs>,
    pub headers: Field<Pairs>,
    pub json: Option<Expr>,
    pub accept: Field<Vec<u16>>,
}

#[derive(Clone, Copy)]
pub enum Caching {
    Never,
    InBatches,
    Always,
}

impl Caching {
    pub fn applies_to(self, spec: &Spec) -> bool {
        !spec.is_fresh && (matches!(self, Self::Always) || matches!(self, Self::InBatches) && spec.batch.is_some())
    }
}

pub struct Rendered {
    pub action: Json,
    pub timeout: Option<Duration>,
    pub retry: Retry,
    /// Only of a call to a model.
    pub demand: Option<Demand>,
    typed: Action,
}

impl Rendered {
    pub fn digest(&self) -> Digest {
        Digest::of(self.action.get().as_bytes())
    }

    /// The action as an attempt sends it: perhaps to a spare provider, or with more room for the answer.
    pub fn as_sent(mut self, queue: &QueueName, attempt: &Attempt) -> Self {
        if attempt.choice == 0 && !attempt.has_more_room {
            return self;
        }
        if let (Action::Llm(llm), QueueName::Provider(provider)) = (&mut self.typed, queue) {
            llm.provider = provider.clone();
            llm.max_tokens *= if attempt.has_more_room { MORE_ROOM } else { 1 };
            self.demand = Some(llm.demand());
            self.action = to_json(&self.typed);
        }
        self
    }

    pub fn request(&self) -> Request {
        match &self.typed {
            Action::Llm(Llm { provider: _, system, prompt, schema, max_tokens, params }) => {
                let digest = Digest::of(&encode(&(system, prompt, schema, params)));
                let most_tokens = max_tokens * if self.retry.may_add_room { MORE_ROOM } else { 1 };
                Request { digest, max_tokens: *max_tokens, most_tokens }
            }
            _ => Request { digest: self.digest(), max_tokens: 0, most_tokens: 0 },
        }
    }
}

impl Queued {
    /// Whether later runs can find its answers.
    pub fn is_findable(&self, policy: &Policy) -> bool {
        matches!(self, Self::Model(_)) || policy.cache == Some(true)
    }

    /// When it takes an answer from a kept run.
    pub fn caching(&self, policy: &Policy) -> Caching {
        match policy.cache {
            Some(true) => Caching::Always,
            None if matches!(self, Self::Model(_)) => Caching::InBatches,
            _ => Caching::Never,
        }
    }

    /// The action's queue, and those that may stand in for it.
    pub fn queues(&self, scope: &dyn Names) -> Result<(QueueName, Arc<[QueueName]>), Failure> {
        let queue = match self {
            Self::Model(call) => {
                let Providers { first, spares } = call.providers.get(scope)?;
                return Ok((QueueName::Provider(first), spares));
            }
            Self::Call { handler, .. } => QueueName::Handler(handler.get(scope)?),
            Self::Http(call) => QueueName::Service(call.service.get(scope)?),
            Self::Exec { .. } => QueueName::Exec,
            Self::Sleep { .. } => QueueName::Sleep,
        };
        Ok((queue, Arc::default()))
    }

    pub fn render(&self, scope: &dyn Names, policy: &Policy) -> Result<Rendered, Failure> {
        // Sizes are estimates until a value is written out, so this only spares writing one that is far too large.
        let payload = |expr: &Expr| data::within(expr.render(scope)?, 2 * ITEM_BYTES).map_err(|_| oversized());
        let action = match self {
            Self::Model(call) => Action::Llm(call.render(scope)?),
            Self::Call { handler, with } => {
                Action::Call(Call { handler: handler.get(scope)?, with: to_json(&payload(with)?) })
            }
            Self::Http(call) => Action::Http(Http {
                service: call.service.get(scope)?,
                method: call.method.get(scope)?,
                path: within_base_url(call.path.get(scope)?)?,
                query: call.query.get(scope)?.0,
                headers: call.headers.get(scope)?.0,
                json: call.json.as_ref().map(payload).transpose()?.as_ref().map(to_json),
                accept: call.accept.get(scope)?,
            }),
            Self::Exec { command, stdin, parse } => Action::Exec(Exec {
                command: command.get(scope)?.0,
                stdin: stdin.as_ref().map(payload).transpose()?.map(|value| data::text(&value).into()),
                parse: parse.get(scope)?,
            }),
            Self::Sleep { duration, then } => Action::Sleep(Sleep {
                micros: duration.get(scope)?.as_micros().try_into().unwrap_or(u64::MAX),
                then: to_json(&payload(then)?),
            }),
        };
        let (timeout, attempts) = match &action {
            Action::Http(http) => (Some(CALL_TIMEOUT), if http.method == Method::Get { 3 } else { 1 }),
            Action::Llm(_) => (Some(CALL_TIMEOUT), 3),
            Action::Call(_) | Action::Exec(_) | Action::Sleep(_) => (None, 1),
        };
        let may_add_room = matches!(self, Self::Model(call) if call.max_tokens.is_none());
        let demand = if let Action::Llm(llm) = &action { Some(llm.demand()) } else { None };
        let typed = action;
        let action = Some(to_json(&typed)).filter(|json| json.get().len() <= ITEM_BYTES).ok_or_else(oversized)?;
        Ok(Rendered {
            demand,
            typed,
            action,
            timeout: policy.timeout.or(timeout),
            retry: Retry { may_add_room, ..policy.retry.unwrap_or(Retry::times(attempts)) },
        })
    }
}

fn oversized() -> Failure {
    data::too_large("the rendered action", ITEM_BYTES)
}

/// Percent-encoding keeps data inside its segment, but a segment of dots alone would still move up the tree.
fn within_base_url(path: String) -> Result<String, Failure> {
    let mut segments = path.split(['?', '#']).next().unwrap_or_default().split(['/', '\\']);
    if segments.any(|segment| matches!(&*segment.to_ascii_lowercase().replace("%2e", "."), "." | "..")) {
        return Err(Failure::new(
            Code::InvalidAction,
            "`path` has a `.` or `..` segment, which could leave the service's base URL",
        ));
    }
    Ok(path)
}
