//! One process of a handler: the requests that it has been sent, its answers and its log.

use std::process::ExitStatus;
use std::sync::{Arc, Once};
use std::time::Duration;

use fanfold_common::failure::Code;
use fanfold_common::limits::ITEM_BYTES;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;
use tokio::process::{ChildStdin, ChildStdout};
use tokio::sync::{SetOnce, mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::line::{Answer, Line};
use crate::actions::child::Group;
use crate::actions::exec::STDERR_READ;

/// How long a process that has closed its output gets to exit, and to finish its log.
const EXIT_TIMEOUT: Duration = Duration::from_millis(500);
const START_UP_POLL: Duration = Duration::from_millis(10);
/// A line that looks like a faulty answer may be a stray print, so a true answer gets this long to follow it.
const CORRECTION_TIMEOUT: Duration = Duration::from_secs(5);
const LONGEST_LINE: usize = ITEM_BYTES + 1024;

type Lines = mpsc::UnboundedSender<Vec<u8>>;

pub struct Process {
    lines: Lines,
    shared: Arc<Shared>,
    /// Dropping it kills the process.
    _task: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    /// Set once it has read from its input.
    started: SetOnce<()>,
}

#[derive(Default)]
struct State {
    has_ended: bool,
    pending: FxHashMap<u64, Pending>,
    /// The bytes that have been queued for its input, and those that have gone into the pipe.
    queued: u64,
    written: u64,
    /// Where the latest request that it has answered starts. It has begun on every one before that.
    latest_answered: Option<u64>,
    /// Whether it has answered nothing since it was last told to cancel.
    is_silent: bool,
    /// The end of what it has printed since its last answer, other than answers.
    log: Vec<u8>,
}

struct Pending {
    /// Where its request starts in the process's input.
    offset: u64,
    reply: oneshot::Sender<(Reply, String)>,
}

pub enum Reply {
    Answer(Answer),
    /// The process retired before it began on this item.
    Unstarted,
    /// The process exited before it had read anything.
    NeverRead(ExitStatus),
    Ended(Ending),
}

#[derive(Clone)]
pub struct Ending {
    pub code: Code,
    pub cause: String,
}

impl State {
    fn add_request(&mut self, id: u64, line: &[u8], lines: &Lines) -> oneshot::Receiver<(Reply, String)> {
        let (reply, receiver) = oneshot::channel();
        self.pending.insert(id, Pending { offset: self.queued, reply });
        self.send(line.into(), lines);
        receiver
    }

    fn send(&mut self, line: Vec<u8>, lines: &Lines) {
        self.queued += line.len() as u64;
        let _process_lives = lines.send(line);
    }

    fn add_to_log(&mut self, bytes: &[u8]) {
        self.log.extend_from_slice(bytes);
        self.log.drain(..self.log.len().saturating_sub(STDERR_READ));
    }

    /// Logs a line that may be a faulty answer, and returns by when a true one must follow.
    fn doubt(&mut self, line: &[u8], due: Option<Instant>) -> Option<Instant> {
        self.add_to_log(line);
        due.or(Some(Instant::now() + CORRECTION_TIMEOUT))
    }

    /// Reads what is in the pipe now, without waiting.
    fn read_log(&mut self, stderr: &pipe::Receiver) -> std::io::Result<usize> {
        let mut buffer = [0; STDERR_READ];
        let length = rustix::io::read(stderr, &mut buffer)?;
        self.add_to_log(&buffer[..length]);
        Ok(length)
    }

    fn take_log(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.log)).into()
    }
}

impl Process {
    /// It is given its first request at once, so that a process which cannot start has an item to fail.
    pub fn start(group: Group, in_flight: usize, id: u64, line: &[u8]) -> (Self, oneshot::Receiver<(Reply, String)>) {
        let (lines, outbox) = mpsc::unbounded_channel();
        let shared = Arc::<Shared>::default();
        let reply = shared.state.lock().add_request(id, line, &lines);
        let serving = serve(group, outbox, shared.clone(), in_flight);
        (Self { lines, shared, _task: AbortOnDropHandle::new(tokio::spawn(serving)) }, reply)
    }

    pub fn has_ended(&self) -> bool {
        self.shared.state.lock().has_ended
    }

    pub fn is_silent(&self) -> bool {
        self.shared.state.lock().is_silent
    }

    pub async fn started(&self) {
        self.shared.started.wait().await;
    }

    pub fn take_log(&self) -> String {
        self.shared.state.lock().take_log()
    }

    /// Sends a request, unless the process has ended or has `most` in hand. The reply comes with the log.
    pub fn ask(&self, id: u64, line: &[u8], most: usize) -> Option<oneshot::Receiver<(Reply, String)>> {
        let mut state = self.shared.state.lock();
        (!state.has_ended && state.pending.len() < most).then(|| state.add_request(id, line, &self.lines))
    }

    /// Forgets a request. Returns whether it was still unanswered.
    pub fn forget(&self, id: u64) -> bool {
        self.shared.state.lock().pending.remove(&id).is_some()
    }

    pub fn cancel(&self, id: u64) {
        let mut state = self.shared.state.lock();
        state.is_silent = true;
        state.send(format!("{{\"id\":{id},\"cancel\":true}}\n").into(), &self.lines);
    }
}

async fn serve(mut group: Group, outbox: mpsc::UnboundedReceiver<Vec<u8>>, shared: Arc<Shared>, in_flight: usize) {
    let child = &mut group.leader;
    let (Some(mut stdin), Some(stdout), Some(stderr)) = (child.stdin.take(), child.stdout.take(), child.stderr.take())
    else {
        return;
    };
    let Ok(stderr) = stderr.into_owned_fd().and_then(pipe::Receiver::from_owned_fd) else { return };
    let mut logging = std::pin::pin!(futures::future::maybe_done(read_log(&stderr, &shared)));
    // Its own children may hold its output open after it has died.
    let exited = async {
        let _status = child.wait().await;
        sleep(EXIT_TIMEOUT).await;
    };
    let broken = tokio::select! {
        biased;
        never = async { logging.as_mut().await; std::future::pending().await } => never,
        broken = read_answers(stdout, &stderr, &shared) => broken,
        () = exited => None,
        never = write_requests(&mut stdin, outbox, &shared) => never,
    };
    shared.state.lock().has_ended = true;
    let read = bytes_read(&stdin, &shared);
    drop(stdin);
    let status = match broken {
        Some(_) => None,
        None => timeout(EXIT_TIMEOUT, child.wait()).await.ok().and_then(Result::ok),
    };
    drop(group);
    let _else_it_is_cut_short = timeout(EXIT_TIMEOUT, logging).await;

    let cause = status.map_or("closed its output".into(), |status| format!("ended with {status} before it answered"));
    let ending = broken.unwrap_or(Ending { code: Code::HandlerDied, cause });
    // A process that takes several items may read ahead, so only its clean exit shows that it had begun no more.
    let has_retired = in_flight > 1 && status.is_some_and(|status| status.success());
    let mut state = shared.state.lock();
    let log = state.take_log();
    for Pending { offset, reply } in std::mem::take(&mut state.pending).into_values() {
        let is_unstarted =
            state.latest_answered.is_some_and(|answered| offset > answered) && (has_retired || offset >= read);
        let how = match status {
            Some(status) if read == 0 => Reply::NeverRead(status),
            _ if is_unstarted => Reply::Unstarted,
            _ => Reply::Ended(ending.clone()),
        };
        let _else_it_was_stopped = reply.send((how, log.clone()));
    }
}

/// How much of its input the process has taken out of the pipe.
fn bytes_read(stdin: &ChildStdin, shared: &Shared) -> u64 {
    shared.state.lock().written.saturating_sub(rustix::io::ioctl_fionread(stdin).unwrap_or(0))
}

async fn write_requests<T>(stdin: &mut ChildStdin, mut outbox: mpsc::UnboundedReceiver<Vec<u8>>, shared: &Shared) -> T {
    let mut unwritten = Vec::new();
    loop {
        tokio::select! {
            biased;
            written = stdin.write(&unwritten), if !unwritten.is_empty() => {
                let Ok(written) = written else { break };
                unwritten.drain(..written);
                shared.state.lock().written += written as u64;
            }
            Some(line) = outbox.recv() => unwritten.extend(line),
            () = sleep(START_UP_POLL), if !shared.started.initialized() => {
                if bytes_read(stdin, shared) > 0 {
                    let _first_time = shared.started.set(());
                }
            }
            else => break,
        }
    }
    std::future::pending().await
}

async fn read_log(stderr: &pipe::Receiver, shared: &Shared) {
    while stderr.readable().await.is_ok() {
        match stderr.try_io(|| shared.state.lock().read_log(stderr)) {
            Ok(1..) => tokio::task::coop::consume_budget().await,
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {}
            Ok(0) | Err(_) => return,
        }
    }
}

/// Returns nothing when the output ends, or else how it broke the protocol.
async fn read_answers(stdout: ChildStdout, stderr: &pipe::Receiver, shared: &Shared) -> Option<Ending> {
    let faulty = || {
        let cause =
            "must answer with a JSON line of the request's \"id\" and an \"output\" or an \"error\", but it printed";
        Some(Ending { code: Code::InvalidOutput, cause: cause.into() })
    };
    let mut stdout = BufReader::new(stdout);
    let mut line = Vec::new();
    let mut correction_due = None;
    loop {
        line.clear();
        let mut bounded = (&mut stdout).take(LONGEST_LINE as u64);
        let reading = bounded.read_until(b'\n', &mut line);
        let length = match correction_due {
            Some(due) => match timeout_at(due, reading).await {
                Ok(length) => length,
                Err(_) if shared.state.lock().pending.is_empty() => {
                    correction_due = None;
                    continue;
                }
                Err(_) => return faulty(),
            },
            None => reading.await,
        };
        if length.ok().filter(|length| *length > 0)? == LONGEST_LINE {
            let cause = format!("wrote a line over the limit of {} MiB", ITEM_BYTES >> 20);
            return Some(Ending { code: Code::TooLarge, cause });
        }
        let mut state = shared.state.lock();
        match Line::read(&line, |id| state.pending.contains_key(&id)) {
            Line::Answer(answer, before) if let Some(Pending { offset, reply }) = state.pending.remove(&answer.id) => {
                // What was logged before the answer goes with it, even if the runtime has yet to notice.
                let _may_be_empty = state.read_log(stderr);
                state.add_to_log(before);
                state.is_silent = false;
                state.latest_answered = state.latest_answered.max(Some(offset));
                correction_due = None;
                let _else_it_was_stopped = reply.send((Reply::Answer(answer), state.take_log()));
            }
            // It may be the answer to an item that was cancelled, which shows that the process is alive.
            Line::Answer(..) if state.is_silent => state.is_silent = false,
            Line::FaultyAnswer => correction_due = state.doubt(&line, correction_due),
            // A handler that has never given back an id that it was sent may be making up its own.
            Line::Answer(_, []) if state.latest_answered.is_none() => {
                correction_due = state.doubt(&line, correction_due)
            }
            Line::Answer(..) | Line::Log => {
                // A handler that prints its results bare would otherwise just seem to hang.
                static NOTED: Once = Once::new();
                if !line.trim_ascii().is_empty() {
                    NOTED.call_once(|| tracing::warn!("a handler printed a line that is not an answer; `show` has it"));
                }
                state.add_to_log(&line);
            }
        }
    }
}
