//! The command line. Results go to standard output, and everything else to standard error.

mod args;
mod daemon;
mod doctor;
mod follow;
mod hint;
mod inspect;
mod logging;
mod progress;
mod run;
mod show;

use std::io::{IsTerminal, Write};
use std::process::ExitCode;
use std::sync::LazyLock;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use fanfold_common::run::State;
use fanfold_language::{Problems, Program, json_schema};
use fanfold_runtime::config::Config;
use fanfold_service::client::ClientError;
use fanfold_telemetry::traces;
use tokio::runtime::{Handle, Runtime};

use self::args::{Cli, Command};

#[derive(Clone, Copy, PartialEq)]
enum Exit {
    Succeeded = 0,
    Failed = 1,
    /// Nothing was run.
    Refused = 2,
    Paused = 3,
    Partial = 4,
    Interrupted = 130,
}

impl From<State> for Exit {
    fn from(state: State) -> Self {
        match state {
            State::Succeeded => Self::Succeeded,
            State::Failed | State::Cancelled => Self::Failed,
            State::Paused => Self::Paused,
            State::Partial => Self::Partial,
            State::Running | State::Interrupted | State::Uploading => Self::Interrupted,
        }
    }
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let is_daemon = matches!(cli.command, Command::Orchestrator(_) | Command::Worker(_));
    logging::start(is_daemon);
    let outcome = execute(cli);
    let exit = outcome.unwrap_or_else(|error| {
        match error.downcast_ref::<Problems>() {
            Some(problems) => note(problems.render(uses_colour())),
            None => note(format!("error: {error:#}")),
        }
        // The run may exist, so it cannot be said that nothing was run.
        if let Some(ClientError::Uncertain(..)) = error.downcast_ref() { Exit::Failed } else { Exit::Refused }
    });
    ExitCode::from(exit as u8)
}

fn execute(cli: Cli) -> Result<Exit> {
    traces::start(if matches!(cli.command, Command::Worker(_)) { "fanfold-worker" } else { "fanfold" })?;
    // Each part is a chain of short waits, and handing those between threads costs more than the work does.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(dispatch(cli));
    runtime.shutdown_background();
    traces::flush();
    outcome
}

async fn dispatch(Cli { config, command }: Cli) -> Result<Exit> {
    let config = || Config::load(config.as_deref());
    match command {
        Command::Run(args) => run::run(*args, config()?).await,
        Command::Resume(args) => run::resume(args, config()?).await,
        Command::Result(args) => run::result(args, config()?).await,
        Command::Watch { id, events } => run::watch(&id, events, config()?).await,
        Command::Status { id, json } => inspect::status(&id, json, config()?).await,
        Command::Show { id, path } => show::show(&id, &path.unwrap_or_default(), config()?).await,
        Command::Runs { json } => inspect::runs(json, config()?).await,
        Command::Pause { id } => inspect::pause(&id, config()?).await,
        Command::Cancel { id } => inspect::cancel(&id, config()?).await,
        Command::Delete { id } => inspect::delete(&id, config()?).await,
        Command::Orchestrator(args) => daemon::orchestrator(args, config()?).await,
        Command::Worker(args) => background().spawn(daemon::worker(args, config()?)).await?,
        Command::Check { workflow } => Program::load(&workflow)
            .map_err(Into::into)
            .and_then(|_| print(format!("{}: no mistakes found", workflow.display()))),
        Command::Graph { workflow } => print(Program::load(&workflow)?.mermaid()),
        Command::Limit { cap, reset } => inspect::limit(cap, reset, config()?).await,
        Command::Doctor => doctor::doctor(config()?).await,
        Command::Schema => print(format!("{:#}", json_schema())),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "fanfold", &mut script);
            print(String::from_utf8(script)?)
        }
    }
}

/// Threads for what must go on while the main one is busy or blocked. They start when first needed.
fn background() -> &'static Handle {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
        let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2));
        tokio::runtime::Builder::new_multi_thread()
            .worker_threads(threads)
            .enable_all()
            .build()
            .expect("a thread can be started")
    });
    RUNTIME.handle()
}

fn uses_colour() -> bool {
    std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none()
}

/// Prints a command's whole answer. A reader that has seen enough, such as `head`, is no error.
fn print(text: impl std::fmt::Display) -> Result<Exit> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(Exit::Succeeded),
    }
}

/// Unlike `eprintln!`, it does not panic when the terminal has gone.
fn note(text: impl std::fmt::Display) {
    let _nobody_listens = writeln!(std::io::stderr(), "{text}");
}
