use std::ffi::OsString;
use std::io;
use std::process::Stdio;

use fanfold_common::action::Exec;
use fanfold_common::failure::{Code, Failure};
use fanfold_common::limits::ITEM_BYTES;
use fanfold_common::message::Message;
use fanfold_common::slot::Outcome;
use fanfold_runtime::config::Config;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;

use super::child::Group;
use super::execution::OUTPUT_KEPT;
use super::secrets::Secrets;
use super::{Execution, excerpt, result_of, too_large};

const LINGER: std::time::Duration = std::time::Duration::from_secs(2);
/// More than is kept, so that a secret which straddles the cut is still recognised.
pub const STDERR_READ: usize = 2 * OUTPUT_KEPT;

pub struct Commands {
    /// Variables that hold this worker's secrets, or may: its own settings include the servers' passwords.
    withheld: Vec<OsString>,
}

impl Commands {
    pub fn new(config: &Config) -> Self {
        let own =
            std::env::vars_os().map(|(name, _)| name).filter(|name| name.as_encoded_bytes().starts_with(b"FANFOLD_"));
        Self { withheld: own.chain(config.secret_variables().map(OsString::from)).collect() }
    }

    /// A command whose three streams are pipes, and whose environment has no secrets.
    pub fn command(&self, words: &[String]) -> Command {
        let mut command = Command::new(words.first().map_or("", String::as_str));
        command.args(words.iter().skip(1)).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        self.withheld.iter().for_each(|name| _ = command.env_remove(name));
        command
    }

    pub async fn run(&self, exec: Exec, message: &Message, secrets: &Secrets) -> Execution {
        let program = exec.command.first().map_or("", String::as_str);
        let mut command = self.command(&exec.command);
        command.env("FANFOLD_ITEM_KEY", message.idempotency_key().to_string());
        if exec.stdin.is_none() {
            command.stdin(Stdio::null());
        }
        let mut group = match Group::spawn(&mut command) {
            Ok(group) => group,
            Err(error) => {
                let (failure, is_the_items_fault) = cannot_start(program, &error);
                return if is_the_items_fault { Outcome::Failed(failure) } else { Outcome::Blocked(failure) }.into();
            }
        };
        let child = &mut group.leader;
        let stdin = child.stdin.take();
        let stdout = child.stdout.take();
        let stderr = child.stderr.take();
        let feed = async {
            if let Some((mut stdin, text)) = stdin.zip(exec.stdin) {
                let _need_not_read_it_all = stdin.write_all(text.as_bytes()).await;
            }
            Ok(())
        };
        // What it left in the background would hold its pipes open, so that is ended soon after it has exited.
        let lingering = async {
            let _is_asked_for_again = group.leader.wait().await;
            tokio::time::sleep(LINGER).await;
            group.kill();
            std::future::pending().await
        };
        let read = tokio::select! {
            biased;
            read = async { tokio::try_join!(read_all(stdout), read_tail(stderr), feed) } => read,
            never = lingering => never,
        };
        let (output, complaints, status) = match async { io::Result::Ok((read?, group.leader.wait().await?)) }.await {
            Ok(((output, complaints, ()), status)) => (output, complaints, status),
            Err(error) if error.kind() == io::ErrorKind::FileTooLarge => {
                return too_large("standard output").into();
            }
            Err(error) => {
                return Outcome::retryable(Failure::new(
                    Code::ExitStatus,
                    format!("cannot read from `{program}`: {error}"),
                ))
                .into();
            }
        };
        let complaints = String::from_utf8_lossy(&complaints);
        let outcome = match String::from_utf8(output) {
            _ if !status.success() => Outcome::retryable(Failure::new(
                Code::ExitStatus,
                format!("`{program}` ended with {status}{}", excerpt(&complaints, secrets)),
            )),
            Ok(text) => result_of("standard output", text.strip_suffix('\n').unwrap_or(&text), exec.parse, secrets),
            Err(_) => {
                let message =
                    format!("the output of `{program}` is not UTF-8 text; convert it, or encode it as base64");
                Outcome::Failed(Failure::new(Code::InvalidOutput, message))
            }
        };
        Execution::from(outcome).noting(&complaints, secrets)
    }
}

/// Also says whether the command is at fault, rather than the machine.
pub fn cannot_start(program: &str, error: &io::Error) -> (Failure, bool) {
    let (remedy, is_the_commands_fault) = match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied => {
            ("`command` is a list that starts with a program on the worker, never a shell line", true)
        }
        io::ErrorKind::InvalidInput | io::ErrorKind::ArgumentListTooLong => ("pass such data as `stdin`", true),
        _ => ("check the worker's limits on processes, open files and memory, or run fewer at once", false),
    };
    (Failure::new(Code::CannotStart, format!("cannot start `{program}`: {error}; {remedy}")), is_the_commands_fault)
}

async fn read_all(pipe: Option<impl AsyncRead + Unpin>) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    pipe.ok_or(io::ErrorKind::BrokenPipe)?.take(ITEM_BYTES as u64 + 1).read_to_end(&mut bytes).await?;
    if bytes.len() > ITEM_BYTES { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(bytes) }
}

async fn read_tail(pipe: Option<impl AsyncRead + Unpin>) -> io::Result<Vec<u8>> {
    let mut pipe = pipe.ok_or(io::ErrorKind::BrokenPipe)?;
    let mut tail = Vec::new();
    while pipe.read_buf(&mut tail).await? > 0 {
        tail.drain(..tail.len().saturating_sub(STDERR_READ));
    }
    Ok(tail)
}
