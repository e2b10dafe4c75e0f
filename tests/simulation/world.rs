//! A simulated fleet, and the things that can be done to it.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use fanfold::{Client, Config, Options, Orchestrator, Program, RowResult, Run, Shutdown, Worker, to_json};
use fanfold_common::action::{Action, QueueName};
use fanfold_common::failure::Code;
use fanfold_common::message::Message;
use fanfold_common::money::{Price, Tokens};
use fanfold_common::records::{Limits, Offer};
use fanfold_common::signals::Trouble;
use fanfold_common::slot::{Outcome, SlotAddress};
use fanfold_runtime::clock::Clock;
use fanfold_worker::{Execution, Executor};
use serde_json::Value;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::broker::{Broker, SimulatedQueue};
use crate::link::{Link, Weather};
use crate::observer::Observer;
use crate::store::{Fence, Server, SimulatedStore};

pub const LEASE: Duration = Duration::from_secs(2);
/// The model repeats its prompt, and uses all of `max_tokens` at a dollar each.
const PRICE: Price = Price { input: 0.0, output: 1e6 };

/// How long a call whose result is this value takes, and whether it fails instead.
pub type Behaviour = Arc<dyn Fn(&Message, &Value) -> (Duration, Option<Outcome>) + Send + Sync>;

pub struct World {
    pub server: Arc<Server>,
    pub broker: Broker,
    pub observer: Arc<Observer>,
    pub client: Client,
    pub orchestrators: Vec<(Link, CancellationToken)>,
    pub workers: Vec<(Link, Shutdown)>,
    behaviour: Behaviour,
    config: Config,
    clock: Clock,
}

impl World {
    pub fn new(cap: usize, removed: Option<Fence>, behaviour: Behaviour) -> Self {
        let observer = Arc::new(Observer::with_cap(cap));
        let server = Arc::new(Server::new(removed, observer.clone()));
        let store = SimulatedStore {
            server: server.clone(),
            link: Link::new(&Weather::default()),
            last_renewal: Default::default(),
        };
        let config = Config { concurrency: (cap as u32).try_into().ok(), lease: LEASE, ..Config::default() };
        let (broker, orchestrators, workers) = Default::default();
        let clock = Clock::starting_at(Duration::from_secs(1_800_000_000));
        Self {
            server,
            broker,
            observer,
            client: Client::new(Arc::new(store)),
            orchestrators,
            workers,
            behaviour,
            config,
            clock,
        }
    }

    fn connect(&self) -> (Link, Arc<SimulatedStore>, Arc<SimulatedQueue>) {
        let link = Link::new(&self.broker.weather);
        let store =
            SimulatedStore { server: self.server.clone(), link: link.clone(), last_renewal: Default::default() };
        (
            link.clone(),
            Arc::new(store),
            Arc::new(SimulatedQueue { broker: self.broker.clone(), link, returned: Default::default() }),
        )
    }

    pub fn add_orchestrator(&mut self) {
        let ((link, store, queue), shutdown) = (self.connect(), CancellationToken::new());
        let orchestrator = Orchestrator { clock: self.clock, ..Orchestrator::new(store, queue, &self.config) };
        tokio::spawn(link.crashed.clone().run_until_cancelled_owned(orchestrator.run(shutdown.clone())));
        self.orchestrators.push((link, shutdown));
    }

    pub fn add_worker(&mut self, slots: u32) {
        let ((link, store, queue), shutdown) = (self.connect(), Shutdown::default());
        let executor = Arc::new(Calls {
            slots,
            in_use: Default::default(),
            link: link.clone(),
            observer: self.observer.clone(),
            behaviour: self.behaviour.clone(),
        });
        let worker = Worker { clock: self.clock, ..Worker::new(store, queue, executor, &self.config) };
        tokio::spawn(link.crashed.clone().run_until_cancelled_owned(worker.run(shutdown.clone())));
        self.workers.push((link, shutdown));
    }

    pub async fn submit(&self, workflow: &str, input: &Value, options: Options) -> Run {
        let program = Program::parse(workflow).unwrap_or_else(|problems| panic!("{problems}"));
        let run = self.client.submit(&program.bundle, to_json(input), options).await.unwrap();
        self.observer.controls.lock().insert(run.spec.key, run.controls.clone());
        run
    }

    pub async fn finish(&self, run: Run) -> Result<(Run, Option<RowResult>), String> {
        let (id, finished) = (run.spec.id.clone(), timeout(Duration::from_secs(7200), self.client.finish(run)).await);
        self.observer.verdict()?;
        match finished {
            Ok(finished) => finished.map_err(|error| error.to_string()),
            Err(_) => Err(format!("a run never ends: {:?}", self.client.run(&id).await.map(|run| run.status))),
        }
    }
}

struct Calls {
    slots: u32,
    /// Each running call of `sleep` holds a clone.
    in_use: Arc<()>,
    link: Link,
    observer: Arc<Observer>,
    behaviour: Behaviour,
}

struct OpenCall<'c>(&'c Observer, &'c SlotAddress);

impl Drop for OpenCall<'_> {
    fn drop(&mut self) {
        self.0.call_ends(self.1);
    }
}

#[async_trait]
impl Executor for Calls {
    fn offers(&self) -> Vec<Offer> {
        let limits = Limits { price: Some(PRICE), ..Limits::default() };
        let model = Offer { limits, ..Offer::new(QueueName::Provider("default".into()), self.slots) };
        vec![Offer::new(QueueName::Sleep, self.slots), model]
    }

    async fn execute(&self, message: &Message) -> Execution {
        let (result, usage) = match serde_json::from_str(message.action.get()) {
            Ok(Action::Sleep(sleep)) => (sleep.then, None),
            Ok(Action::Llm(llm)) => {
                (to_json(&llm.prompt), Some(Tokens { input_tokens: 1, output_tokens: llm.max_tokens.into() }))
            }
            _ => panic!("only `sleep` and `llm` are simulated"),
        };
        let call = async {
            self.observer.call_starts(message);
            let _open = OpenCall(&self.observer, &message.slot);
            let _slot = (message.queue == QueueName::Sleep).then(|| self.in_use.clone());
            let in_use = Arc::strong_count(&self.in_use) - 1;
            self.observer.expect(in_use <= self.slots as usize, "a worker's slots are passed", in_use);
            let (duration, failure) = (self.behaviour)(message, &serde_json::from_str(result.get()).unwrap());
            sleep(duration).await;
            failure.unwrap_or(Outcome::Succeeded(result))
        };
        match self.link.crashed.run_until_cancelled(call).await {
            Some(outcome) => {
                let is_server_error = outcome.failure().is_some_and(|failure| failure.code == Code::Connection);
                let trouble = is_server_error.then_some(Trouble::Failing { retry_after_ms: None });
                Execution { usage, ..outcome.into() }.with_trouble(trouble)
            }
            None => std::future::pending().await,
        }
    }
}
