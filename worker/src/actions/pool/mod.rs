//! A handler's processes, which speak JSON lines. They are started as they are needed, and kept.

mod line;
mod process;
mod start_up;

use std::ops::Range;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use fanfold_common::action::{Call, Parse};
use fanfold_common::failure::{Code, Failure};
use fanfold_common::message::Message;
use fanfold_common::slot::Outcome;
use fanfold_common::{Json, encode};
use fanfold_runtime::config;
use fanfold_runtime::config::ConfigError;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::oneshot;

use self::line::Answer;
use self::process::{Ending, Process, Reply};
use self::start_up::StartUp;
use super::child::Group;
use super::exec::{Commands, cannot_start};
use super::handler::HandlerError;
use super::secrets::Secrets;
use super::{Execution, excerpt, result_of, secrets, timed_out};

/// An item's `timeout` begins when its process first reads its input, or else after this long.
const LONGEST_START_UP: Duration = Duration::from_secs(300);

/// A probe takes a process that has lived this long to have started.
const PROBE_TIME: Duration = Duration::from_secs(3);

/// A handler may print a row that has an `id` of its own, which must not pass for an answer. These fit in 32 bits.
const FIRST_IDS: Range<u64> = 1_000_000_000..1_100_000_000;

pub struct Pool {
    name: String,
    command: Vec<String>,
    env: Vec<(String, String)>,
    in_flight: usize,
    processes: Mutex<Vec<Arc<Process>>>,
    last_id: AtomicU64,
    pub start_up: StartUp,
}

#[derive(Serialize)]
struct Request {
    id: u64,
    input: Json,
    attempt: u32,
    key: String,
}

impl Pool {
    pub fn new(name: &str, settings: &config::Handler) -> Result<Self, ConfigError> {
        let env = secrets::resolve_all(&settings.env, &format!("handlers.{name}"))?;
        let in_flight = settings.in_flight.map_or(1, |most| most.get() as usize);
        Ok(Self {
            name: name.into(),
            command: settings.command.clone(),
            env,
            in_flight,
            processes: Mutex::default(),
            last_id: fastrand::u64(FIRST_IDS).into(),
            start_up: StartUp::default(),
        })
    }

    pub async fn call(&self, call: Call, message: &Message, commands: &Commands, secrets: &Secrets) -> Execution {
        if self.start_up.is_withdrawn() {
            return Outcome::Stopped.into();
        }
        let id = self.last_id.fetch_add(1, Ordering::Relaxed) + 1;
        let key = message.idempotency_key().to_string();
        let mut line = encode(&Request { id, input: call.with, attempt: message.attempt.number, key });
        line.push(b'\n');
        let mut is_resent = false;
        loop {
            // As the first request of a new process, it cannot be sent back a second time.
            let running = if is_resent { None } else { self.ask_running(id, &line) };
            let (process, reply) = match running.map_or_else(|| self.ask_new(id, &line, commands), Ok) {
                Ok(assigned) => assigned,
                Err(error) => return self.withdraw(cannot_start(&self.command[0], &error).0.message),
            };
            let asked = Asked { pool: self, was_silent: process.is_silent(), process, id };
            let late = async {
                let _else_the_time_runs_anyway = tokio::time::timeout(LONGEST_START_UP, asked.process.started()).await;
                timed_out(message).await
            };
            let stopped = || Reply::Ended(Ending { code: Code::HandlerDied, cause: "was stopped".into() });
            let (reply, log) = tokio::select! {
                biased;
                reply = reply => reply.unwrap_or_else(|_| (stopped(), String::new())),
                outcome = late => return Execution::from(outcome).noting(&asked.process.take_log(), secrets),
            };
            match reply {
                Reply::Answer(answer) => {
                    self.start_up.succeeded();
                    return self.read(answer, log, secrets);
                }
                Reply::NeverRead(status) => return self.withdraw(self.died_at_start(&status, &log, secrets)),
                Reply::Ended(ending) => return self.explain(ending, &log, secrets),
                Reply::Unstarted => is_resent = true,
            }
        }
    }

    /// The item has not run, so it goes to another worker at no attempt.
    fn withdraw(&self, cause: String) -> Execution {
        self.start_up.failed(cause);
        Outcome::Stopped.into()
    }

    fn died_at_start(&self, status: &ExitStatus, log: &str, secrets: &Secrets) -> String {
        format!("`{}` ended with {status} before it read any item{}", self.name, excerpt(log, secrets))
    }

    fn read(&self, Answer { output, error, retry, .. }: Answer, log: String, secrets: &Secrets) -> Execution {
        let Some(error) = error else {
            let output = output.as_deref().map_or("null", |json| json.get());
            return Execution::from(result_of("the output", output, Parse::Json, secrets)).noting(&log, secrets);
        };
        let message = error.as_str().map_or_else(|| error.to_string(), str::to_owned);
        let log = log + &message;
        Execution::from(HandlerError { message, retry }.outcome(&self.name, secrets)).noting(&log, secrets)
    }

    fn explain(&self, Ending { code, cause }: Ending, log: &str, secrets: &Secrets) -> Execution {
        let failure = Failure::new(code, format!("`{}` {cause}{}", self.name, excerpt(log, secrets)));
        let is_final = code == Code::TooLarge && self.in_flight == 1;
        Execution::from(if is_final { Outcome::Failed(failure) } else { Outcome::retryable(failure) })
            .noting(log, secrets)
    }

    /// Starts a process, gives it no item, and sees whether it lives.
    pub async fn probe(&self, commands: &Commands, secrets: &Secrets) -> Result<String, String> {
        let group = self.spawn(commands).map_err(|error| cannot_start(&self.command[0], &error).0.message)?;
        let (_process, ending) = Process::start(group, self.in_flight, 0, &[]);
        match tokio::time::timeout(PROBE_TIME, ending).await {
            Ok(Ok((Reply::NeverRead(status), log))) => Err(self.died_at_start(&status, &log, secrets)),
            _ => Ok("it starts".into()),
        }
    }

    fn spawn(&self, commands: &Commands) -> std::io::Result<Group> {
        // Without the variable, a Python handler that forgets to flush would hang.
        Group::spawn(commands.command(&self.command).env("PYTHONUNBUFFERED", "1").envs(self.env.clone()))
    }

    fn ask_running(&self, id: u64, line: &[u8]) -> Option<Assigned> {
        let mut processes = self.processes.lock();
        processes.retain(|process| !process.has_ended());
        processes.iter().find_map(|process| process.ask(id, line, self.in_flight).map(|reply| (process.clone(), reply)))
    }

    /// The worker's slots bound the items, and so the processes.
    fn ask_new(&self, id: u64, line: &[u8], commands: &Commands) -> std::io::Result<Assigned> {
        let (process, reply) = Process::start(self.spawn(commands)?, self.in_flight, id, line);
        Ok((self.processes.lock().push_mut(Arc::new(process)).clone(), reply))
    }
}

type Assigned = (Arc<Process>, oneshot::Receiver<(Reply, String)>);

/// Dropping it stops the item, if that has not been answered.
struct Asked<'p> {
    pool: &'p Pool,
    process: Arc<Process>,
    id: u64,
    was_silent: bool,
}

impl Drop for Asked<'_> {
    fn drop(&mut self) {
        let mut processes = self.pool.processes.lock();
        if !self.process.forget(self.id) {
            return;
        }
        // Silence from one cancel through the whole of a later item means that it hangs. It ends with its last item.
        let hangs = self.process.is_silent() && self.was_silent;
        if self.pool.in_flight > 1 {
            self.process.cancel(self.id);
        }
        if hangs || self.pool.in_flight == 1 {
            processes.retain(|process| !Arc::ptr_eq(process, &self.process));
        }
    }
}
