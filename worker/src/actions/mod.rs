//! The queued actions. Each stops its work when its future is dropped.

mod child;
mod exec;
mod http;
mod secrets;

use std::num::NonZeroU32;
use std::sync::Arc;

use async_trait::async_trait;
use fanfold_common::action::{Action, QueueName};
use fanfold_common::config::{Config, ConfigError};
use fanfold_common::failure::{Code, Failure};
use fanfold_common::limits::{ITEM_BYTES, MIB};
use fanfold_common::message::Message;
use fanfold_common::slot::Outcome;
use fanfold_common::store::Offer;
use fanfold_common::{FORMAT, Json, to_json};
use rustc_hash::FxHashMap;

use self::exec::Commands;
use self::http::Service;
use self::secrets::Secrets;

const USUAL_SLOTS: u32 = 64;
/// How much of a response or of standard error goes into a failure's message.
const EXCERPT_BYTES: usize = 500;

/// Runs the actions of some queues.
#[async_trait]
pub trait Performer: Send + Sync {
    fn offers(&self) -> Vec<Offer>;
    /// Dropping the future must stop the work, because its slot is then given to another item.
    async fn perform(&self, message: &Message) -> Outcome;
}

/// The built-in actions, and those in a configuration.
pub struct Actions {
    offers: Vec<Offer>,
    commands: Option<Commands>,
    services: FxHashMap<Arc<str>, Service>,
    secrets: Secrets,
}

#[derive(Clone, Copy, Default)]
pub struct Capacity {
    /// For each queue. The default is 64, or for `exec` the number of cores.
    pub slots: Option<NonZeroU32>,
    pub allow_exec: bool,
}

impl Actions {
    /// Also returns the services that are left out because they cannot be used, each with the reason.
    pub fn new(config: &Config, Capacity { slots, allow_exec }: Capacity) -> (Self, Vec<(QueueName, ConfigError)>) {
        let offer = |queue, usual: u32| Offer::new(queue, slots.map_or(usual, NonZeroU32::get));
        let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
        let mut offers = vec![offer(QueueName::Sleep, USUAL_SLOTS)];
        offers.extend(allow_exec.then(|| offer(QueueName::Exec, cores)));
        let (mut services, mut unusable) = (FxHashMap::default(), Vec::new());
        for (name, settings) in &config.services {
            let queue = QueueName::Service(name.as_str().into());
            match Service::new(name, settings) {
                Ok(service) => {
                    services.insert(name.as_str().into(), service);
                    offers.push(Offer {
                        concurrency: settings.concurrency,
                        rpm: settings.rpm,
                        ..offer(queue, USUAL_SLOTS)
                    });
                }
                Err(error) => unusable.push((queue, error)),
            }
        }
        let commands = allow_exec.then(|| Commands::new(config));
        (Self { offers, commands, services, secrets: Secrets::of(config) }, unusable)
    }

    async fn run(&self, action: Action, message: &Message) -> Option<Outcome> {
        Some(match action {
            // The larger futures are boxed, so that every item does not pay for their size.
            Action::Http(call) => Box::pin(self.services.get(&call.service)?.call(call, message, &self.secrets)).await,
            Action::Exec(exec) => Box::pin(self.commands.as_ref()?.run(exec, message, &self.secrets)).await,
            Action::Sleep(sleep) => {
                // Even a timer of no length waits for the next millisecond.
                if sleep.micros > 0 {
                    tokio::time::sleep(sleep.duration()).await;
                }
                Outcome::Succeeded(sleep.then)
            }
        })
    }
}

#[async_trait]
impl Performer for Actions {
    fn offers(&self) -> Vec<Offer> {
        self.offers.clone()
    }

    async fn perform(&self, message: &Message) -> Outcome {
        let action = serde_json::from_str(message.action.get()).ok().filter(|_| message.format == FORMAT);
        let outcome = match action {
            Some(action) => self.run(action, message).await,
            None => None,
        };
        outcome.unwrap_or_else(|| {
            let cause = format!("a worker cannot run this action, in format {}; upgrade the workers", message.format);
            Outcome::Blocked(Failure::new(Code::UnknownFormat, cause))
        })
    }
}

fn too_large(what: &str) -> Outcome {
    Outcome::Failed(Failure::new(
        Code::TooLarge,
        format!("{what} is over the limit of {} MiB for a result", ITEM_BYTES / MIB),
    ))
}

fn succeeded(json: Json) -> Outcome {
    if json.get().len() > ITEM_BYTES { too_large("the result, as JSON,") } else { Outcome::Succeeded(json) }
}

/// The result that some output makes, as text or as JSON. `what` names the output.
fn result_of(what: &str, output: &str, is_json: bool, secrets: &Secrets) -> Outcome {
    let output = secrets.redact(output);
    if !is_json {
        return succeeded(to_json(&output));
    }
    match serde_json::from_str(&output) {
        Ok(json) => succeeded(json),
        Err(error) => Outcome::Failed(Failure::new(
            Code::InvalidOutput,
            format!("{what} is not JSON ({error}){}", excerpt(&output, secrets)),
        )),
    }
}

/// The end of some output, on one line, to follow a failure's cause.
fn excerpt(output: &str, secrets: &Secrets) -> String {
    let output = secrets.redact(output.trim());
    let start = output.ceil_char_boundary(output.len().saturating_sub(EXCERPT_BYTES));
    let words = output[start..].split(|c: char| c.is_whitespace() || c.is_control()).filter(|word| !word.is_empty());
    match Vec::from_iter(words).join(" ") {
        text if text.is_empty() => text,
        text => format!(": {}{text}", if start > 0 { "…" } else { "" }),
    }
}
