//! The queued actions. Each stops its work when its future is dropped.

mod child;
mod exec;
mod execution;
mod file_limit;
mod handler;
mod http;
mod llm;
mod pool;
mod rate_headers;
mod reply;
mod secrets;

use std::num::NonZeroU32;
use std::sync::Arc;

use async_trait::async_trait;
use fanfold_common::action::{Action, QueueName};
use fanfold_common::failure::{Code, Failure};
use fanfold_common::limits::DEFAULT_CAP;
use fanfold_common::message::Message;
use fanfold_common::records::Offer;
use fanfold_common::signals::Trouble;
use fanfold_common::slot::Outcome;
use fanfold_runtime::config::{Config, ConfigError};
use rustc_hash::FxHashMap;

use self::exec::Commands;
pub use self::execution::Execution;
use self::execution::{excerpt, result_of, succeeded, timed_out, too_large};
pub use self::handler::{Handler, HandlerError, Request};
use self::http::Service;
use self::llm::Provider;
use self::pool::Pool;
use self::secrets::Secrets;

const USUAL_SLOTS: u32 = 64;

/// Runs the actions of some queues.
#[async_trait]
pub trait Executor: Send + Sync {
    fn offers(&self) -> Vec<Offer>;
    /// Dropping the future must stop the work, because its permit is then given to another item. So must the
    /// message's timeout.
    async fn execute(&self, message: &Message) -> Execution;
}

/// The built-in actions, and those in a configuration.
pub struct Actions {
    capacity: Capacity,
    offers: Vec<Offer>,
    targets: FxHashMap<QueueName, Target>,
    /// What is configured but not offered, each with the reason.
    pub unusable: Vec<(QueueName, ConfigError)>,
    commands: Commands,
    secrets: Secrets,
}

enum Target {
    Service(Service),
    Provider(Box<Provider>),
    Processes(Pool),
    Embedded(Box<dyn Handler>),
}

#[derive(Clone, Copy, Default)]
pub struct Capacity {
    /// For each queue. The default is 1,024 for a provider, one process for each core for `exec` and for a handler,
    /// and otherwise 64.
    pub slots: Option<NonZeroU32>,
    pub allow_exec: bool,
}

impl Capacity {
    fn slots_or(self, usual: u32) -> u32 {
        self.slots.map_or(usual, NonZeroU32::get)
    }
}

impl Actions {
    pub fn new(config: &Config, capacity: Capacity) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
        let slots = capacity.slots_or(USUAL_SLOTS);
        let mut offers = vec![Offer::new(QueueName::Sleep, slots)];
        if capacity.allow_exec {
            offers.push(Offer::new(QueueName::Exec, capacity.slots_or(cores)));
        }
        let mut actions = Self {
            capacity,
            offers,
            targets: Default::default(),
            unusable: Default::default(),
            commands: Commands::new(config),
            secrets: Secrets::of(config),
        };
        for (name, service) in &config.services {
            let target =
                Service::new(name, &format!("services.{name}"), &service.base_url, &service.headers, &service.query);
            actions.add(service.offer(name, slots), target.map(Target::Service));
        }
        for (name, provider) in &config.providers {
            actions.add(
                provider.offer(name, capacity.slots_or(DEFAULT_CAP)),
                Provider::new(name, provider).map(|provider| Target::Provider(provider.into())),
            );
        }
        for (name, handler) in &config.handlers {
            let slots = capacity.slots_or(cores.saturating_mul(handler.in_flight.map_or(1, NonZeroU32::get)));
            actions.add(handler.offer(name, slots), Pool::new(name, handler).map(Target::Processes));
        }
        file_limit::fit(&mut actions.offers);
        actions
    }

    /// Serves the `call` steps that name `name`, in place of any configured command. Its configured limits still hold.
    pub fn with_handler(mut self, name: &str, handler: impl Handler + 'static) -> Self {
        let queue = QueueName::Handler(name.into());
        let limits = self
            .offers
            .extract_if(.., |offer| offer.queue == queue)
            .last()
            .map(|offer| offer.limits)
            .unwrap_or_default();
        let version = handler.version().map(Arc::from);
        let offer = Offer { limits, version, ..Offer::new(queue, self.capacity.slots_or(USUAL_SLOTS)) };
        self.add(offer, Ok(Target::Embedded(Box::new(handler))));
        self
    }

    /// Checks a provider or a handler, at no cost. Nothing else can be checked without calling it.
    pub async fn probe(&self, queue: &QueueName) -> Option<Result<String, String>> {
        match self.targets.get(queue)? {
            Target::Provider(provider) => Some(provider.probe(&self.secrets).await),
            Target::Processes(pool) => Some(pool.probe(&self.commands, &self.secrets).await),
            Target::Service(_) | Target::Embedded(_) => None,
        }
    }

    fn add(&mut self, offer: Offer, target: Result<Target, ConfigError>) {
        match target {
            Ok(target) => {
                self.targets.insert(offer.queue.clone(), target);
                self.offers.push(offer);
            }
            Err(error) => self.unusable.push((offer.queue, error)),
        }
    }

    /// A handler's process keeps the time itself, since its start-up does not count.
    async fn run_in_time(&self, action: Action, message: &Message) -> Option<Execution> {
        let target = self.targets.get(&action.queue());
        let is_remote = matches!(target, Some(Target::Service(_) | Target::Provider(_)));
        tokio::select! {
            biased;
            execution = self.run(action, target, message) => execution,
            outcome = timed_out(message), if !matches!(target, Some(Target::Processes(_))) => {
                let trouble = is_remote.then_some(Trouble::Failing { retry_after_ms: None });
                Some(Execution::from(outcome).with_trouble(trouble))
            }
        }
    }

    /// The larger futures are boxed, so that every item does not pay for their size.
    async fn run(&self, action: Action, target: Option<&Target>, message: &Message) -> Option<Execution> {
        let Self { commands, secrets, .. } = self;
        Some(match (action, target) {
            (Action::Http(call), Some(Target::Service(service))) => {
                Box::pin(service.call(call, message, secrets)).await
            }
            (Action::Llm(llm), Some(Target::Provider(provider))) => Box::pin(provider.ask(llm, message, secrets)).await,
            (Action::Call(call), Some(Target::Processes(pool))) => {
                Box::pin(pool.call(call, message, commands, secrets)).await
            }
            (Action::Call(call), Some(Target::Embedded(embedded))) => {
                Box::pin(handler::call(&**embedded, call, message, secrets)).await.into()
            }
            (Action::Exec(exec), _) if self.capacity.allow_exec => Box::pin(commands.run(exec, message, secrets)).await,
            (Action::Sleep(sleep), _) => {
                // tokio's timer overshoots by a millisecond or two.
                if sleep.micros > 0 {
                    futures_timer::Delay::new(sleep.duration()).await;
                }
                Outcome::Succeeded(sleep.then).into()
            }
            _ => return None,
        })
    }
}

#[async_trait]
impl Executor for Actions {
    fn offers(&self) -> Vec<Offer> {
        let as_it_stands = |offer: &Offer| match self.targets.get(&offer.queue) {
            Some(Target::Processes(pool)) => pool.start_up.adjust(offer.clone()),
            _ => offer.clone(),
        };
        self.offers.iter().map(as_it_stands).collect()
    }

    async fn execute(&self, message: &Message) -> Execution {
        let execution =
            match serde_json::from_str(message.action.get()).ok().filter(|_| message.format == Message::FORMAT) {
                Some(action) => self.run_in_time(action, message).await,
                None => None,
            };
        execution.unwrap_or_else(|| {
            let cause = format!("a worker cannot run this action, in format {}; upgrade the workers", message.format);
            Execution::free(Outcome::Blocked(Failure::new(Code::UnknownFormat, cause)))
        })
    }
}
