//! A handler's processes, which speak JSON lines. They are started as they are needed, and kept.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use fanfold_common::action::{Call, Parse};
use fanfold_common::failure::{Code, Failure};
use fanfold_common::limits::ITEM_BYTES;
use fanfold_common::message::Message;
use fanfold_common::slot::Outcome;
use fanfold_common::{Json, encode};
use fanfold_runtime::config;
use fanfold_runtime::config::ConfigError;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::ChildStdout;
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;

use super::child::Group;
use super::exec::{Commands, cannot_start, read_tail};
use super::handler::HandlerError;
use super::secrets::Secrets;
use super::{Execution, excerpt, result_of, secrets};

/// How long a process that has closed its output gets to finish its last words.
const LAST_WORDS: Duration = Duration::from_millis(500);

pub struct Pool {
    name: String,
    command: Vec<String>,
    env: Vec<(String, String)>,
    in_flight: usize,
    processes: Mutex<Vec<Arc<Process>>>,
    last_id: AtomicU64,
}

struct Process {
    lines: mpsc::UnboundedSender<Vec<u8>>,
    pending: Arc<Pending>,
    /// Whether it has answered nothing since it was last told to cancel.
    is_silent: Arc<AtomicBool>,
    /// Dropping it kills the process.
    _attendant: AbortOnDropHandle<()>,
}

/// Who waits for each answer. Absent once the process has ended.
type Pending = Mutex<Option<FxHashMap<u64, oneshot::Sender<Result<Answer, Ending>>>>>;

#[derive(Serialize)]
struct Request {
    id: u64,
    input: Json,
    attempt: u32,
    key: String,
}

#[derive(Deserialize)]
struct Answer {
    id: u64,
    #[serde(default, deserialize_with = "fanfold_common::present")]
    output: Option<Json>,
    error: Option<Value>,
    #[serde(default)]
    retry: bool,
}

/// Why a process ended, and the output that shows it.
#[derive(Clone)]
struct Ending {
    code: Code,
    cause: String,
    output: String,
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
            last_id: 0.into(),
        })
    }

    pub async fn call(&self, call: Call, message: &Message, commands: &Commands, secrets: &Secrets) -> Execution {
        let id = self.last_id.fetch_add(1, Ordering::Relaxed) + 1;
        let (sender, answer) = oneshot::channel();
        let process = match self.assign(id, sender, commands) {
            Ok(process) => process,
            // No item could fare better, so the run pauses.
            Err(error) => return Outcome::Blocked(cannot_start(&self.command[0], &error).0).into(),
        };
        process.send(&Request {
            id,
            input: call.with,
            attempt: message.attempt.number,
            key: message.idempotency_key().to_string(),
        });
        let _stops_it_if_dropped =
            Asked { pool: self, was_silent: process.is_silent.load(Ordering::Relaxed), process, id };
        let ended = || Ending { code: Code::HandlerDied, cause: "was stopped".into(), output: String::new() };
        match answer.await.unwrap_or_else(|_| Err(ended())) {
            Ok(Answer { error: Some(error), retry, .. }) => {
                let message = error.as_str().map_or_else(|| error.to_string(), str::to_owned);
                Execution::from(HandlerError { message: message.clone(), retry }.outcome(&self.name, secrets))
                    .noting(&message, secrets)
            }
            Ok(Answer { output, .. }) => {
                result_of("the output", output.as_deref().map_or("null", |json| json.get()), Parse::Json, secrets)
                    .into()
            }
            Err(Ending { code, cause, output }) => {
                let failure = Failure::new(code, format!("`{}` {cause}{}", self.name, excerpt(&output, secrets)));
                Execution::from(if code == Code::TooLarge && self.in_flight == 1 {
                    Outcome::Failed(failure)
                } else {
                    Outcome::retryable(failure)
                })
                .noting(&output, secrets)
            }
        }
    }

    /// Starts a process, and ends it at once.
    pub fn probe(&self, commands: &Commands) -> Result<String, String> {
        let started = Group::spawn(&mut commands.command(&self.command));
        started.map(|_| "its command starts".into()).map_err(|error| cannot_start(&self.command[0], &error).0.message)
    }

    /// The worker's slots bound the items, and so the processes.
    fn assign(
        &self,
        id: u64,
        sender: oneshot::Sender<Result<Answer, Ending>>,
        commands: &Commands,
    ) -> std::io::Result<Arc<Process>> {
        let mut processes = self.processes.lock();
        processes.retain(|process| process.pending.lock().is_some());
        let has_room = |process: &&Arc<Process>| {
            process.pending.lock().as_ref().is_some_and(|pending| pending.len() < self.in_flight)
        };
        if let Some(process) = processes.iter().find(has_room)
            && let Some(pending) = &mut *process.pending.lock()
        {
            pending.insert(id, sender);
            return Ok(process.clone());
        }
        // Without the variable, a Python handler that forgets to flush would hang.
        let group = Group::spawn(commands.command(&self.command).env("PYTHONUNBUFFERED", "1").envs(self.env.clone()))?;
        let (lines, outbox) = mpsc::unbounded_channel();
        let pending = Arc::new(Mutex::new(Some(FxHashMap::from_iter([(id, sender)]))));
        let is_silent = Arc::<AtomicBool>::default();
        let attending = attend(group, outbox, pending.clone(), is_silent.clone(), self.in_flight == 1);
        let _attendant = AbortOnDropHandle::new(tokio::spawn(attending));
        Ok(processes.push_mut(Arc::new(Process { lines, pending, is_silent, _attendant })).clone())
    }
}

impl Process {
    fn send(&self, request: &impl Serialize) {
        let _process_lives = self.lines.send([encode(request), b"\n".into()].concat());
    }
}

struct Asked<'p> {
    pool: &'p Pool,
    process: Arc<Process>,
    id: u64,
    was_silent: bool,
}

impl Drop for Asked<'_> {
    fn drop(&mut self) {
        let mut processes = self.pool.processes.lock();
        if self.process.pending.lock().as_mut().and_then(|pending| pending.remove(&self.id)).is_none() {
            return;
        }
        if self.pool.in_flight > 1 {
            self.process.send(&serde_json::json!({ "id": self.id, "cancel": true }));
        }
        // Silence from one cancel through the whole of a later item means that it hangs. It ends with its last item.
        let hangs = self.process.is_silent.swap(true, Ordering::Relaxed) && self.was_silent;
        if hangs || self.pool.in_flight == 1 {
            processes.retain(|process| !Arc::ptr_eq(process, &self.process));
        }
    }
}

async fn attend(
    mut group: Group,
    mut outbox: mpsc::UnboundedReceiver<Vec<u8>>,
    pending: Arc<Pending>,
    is_silent: Arc<AtomicBool>,
    knows_every_id: bool,
) {
    let child = &mut group.leader;
    let (Some(mut stdin), Some(stdout)) = (child.stdin.take(), child.stdout.take()) else { return };
    let complaints = AbortOnDropHandle::new(tokio::spawn(read_tail(child.stderr.take())));
    let writing = async {
        let mut lines = Vec::new();
        while outbox.recv_many(&mut lines, usize::MAX).await > 0
            && stdin.write_all(&std::mem::take(&mut lines).concat()).await.is_ok()
        {}
        std::future::pending().await
    };
    // Its own children may hold its output open after it has died.
    let exited = async {
        let _status = child.wait().await;
        tokio::time::sleep(LAST_WORDS).await;
    };
    let broken = tokio::select! {
        broken = read_answers(stdout, &pending, &is_silent, knows_every_id) => broken,
        () = exited => None,
        () = writing => None,
    };
    let waiting = pending.lock().take();
    let ending = match broken {
        Some(ending) => ending,
        None => {
            let status = tokio::time::timeout(LAST_WORDS, child.wait()).await.ok().and_then(Result::ok);
            drop(group);
            let output = tokio::time::timeout(LAST_WORDS, complaints)
                .await
                .ok()
                .and_then(|read| read.ok()?.ok())
                .unwrap_or_default();
            let cause =
                status.map_or("closed its output".into(), |status| format!("ended with {status} before it answered"));
            Ending { code: Code::HandlerDied, cause, output: String::from_utf8_lossy(&output).into() }
        }
    };
    waiting.into_iter().flatten().for_each(|(_, sender)| drop(sender.send(Err(ending.clone()))));
}

/// Returns nothing when the output ends, or else how it broke the protocol.
async fn read_answers(
    stdout: ChildStdout,
    pending: &Pending,
    is_silent: &AtomicBool,
    knows_every_id: bool,
) -> Option<Ending> {
    const LONGEST_LINE: usize = ITEM_BYTES + 1024;
    let mut stdout = BufReader::new(stdout);
    let mut line = Vec::new();
    loop {
        line.clear();
        (&mut stdout).take(LONGEST_LINE as u64).read_until(b'\n', &mut line).await.ok().filter(|length| *length > 0)?;
        if line.len() == LONGEST_LINE {
            return Some(Ending {
                code: Code::TooLarge,
                cause: format!("wrote a line over the limit of {} MiB", ITEM_BYTES >> 20),
                output: String::new(),
            });
        }
        is_silent.store(false, Ordering::Relaxed);
        let answer = serde_json::from_slice::<Answer>(&line)
            .ok()
            .filter(|answer| answer.output.is_some() || answer.error.is_some());
        let waiter = answer.as_ref().and_then(|answer| pending.lock().as_mut()?.remove(&answer.id));
        match (answer, waiter) {
            (Some(answer), Some(waiter)) => drop(waiter.send(Ok(answer))),
            // With several in flight, it may be the answer to one that was cancelled.
            (Some(_), None) if !knows_every_id => {}
            _ if line.trim_ascii().is_empty() => {}
            _ => {
                let cause = "must print only lines of {\"id\", \"output\"} or {\"id\", \"error\"}, and logs to standard error, but it printed";
                return Some(Ending {
                    code: Code::InvalidOutput,
                    cause: cause.into(),
                    output: String::from_utf8_lossy(&line).into(),
                });
            }
        }
    }
}
