//! The commands that end in a result.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use fanfold::{Actions, local};
use fanfold_common::action::QueueName;
use fanfold_common::ids::RunId;
use fanfold_common::run::{Run, State};
use fanfold_language::Program;
use fanfold_runtime::config::Config;
use fanfold_service::RunHandle;
use fanfold_service::client::{Options, Resume};
use fanfold_service::dry_run::{self, DryRun};
use fanfold_service::export::{Selection, export};
use fanfold_service::input::Input;
use fanfold_service::output::{Output, protect};
use fanfold_service::sources::{self, ChangedSource};
use fanfold_service::submit::{Request, Submitted, submit};

use super::args::{ResultArgs, ResumeArgs, RunArgs, RunningArgs};
use super::follow::{Follow, conclude};
use super::hint::command;
use super::inspect::{columns, time};
use super::show::describe;
use super::{Exit, daemon, note, print};

pub async fn run(
    RunArgs { workflow, input, output, running, id, reuse, fresh, dry_run }: RunArgs,
    config: Config,
) -> Result<Exit> {
    let program = Arc::new(Program::load(&workflow)?);
    let input = Input::from(input);
    let reused = match reuse {
        Some(id) => {
            let earlier = RunHandle::open(&id, config.clone()).await?;
            Some((earlier.client.clone(), earlier.run().await?))
        }
        None => None,
    };
    let options = Options {
        id,
        name: program.name.clone(),
        sources: input.files(&program),
        jobs: running.jobs,
        priority: running.priority.unwrap_or(0),
        events: running.events.is_some(),
        budget: running.budget,
        is_fresh: fresh,
        ..Options::default()
    };
    if dry_run {
        return print_dry_run(dry_run::dry_run(program, input, options, reused, config).await?);
    }
    check_can_run(&program, &running, &config)?;
    let output = Output::prepare(output.into(), input.each.is_some(), &options.sources)?;
    let events = events_file(running.events.as_deref(), &options.sources)?;
    let request = Request { program: program.clone(), input, reused, options, output: &output };
    let (handle, submitted) = submit(request, config, daemon::interruption).await?;
    let run = match submitted {
        Submitted::Created(run) => run,
        Submitted::Joined(run) => announce_join(&handle, &run, &program).await.map(|()| run)?,
        Submitted::Interrupted => {
            note("interrupted before the run was submitted; nothing ran");
            return Ok(Exit::Interrupted);
        }
    };
    if running.detach {
        return print(run.spec.id);
    }
    Follow { output: Some(output), events, attends: true }.run(&handle, run).await
}

fn print_dry_run(DryRun { requests, findings }: DryRun) -> Result<Exit> {
    let requests = Vec::from_iter(requests.iter().map(|(path, action)| format!("{path}\n{}", describe(action))));
    let findings = columns(findings.into_iter().map(Into::into));
    print(format!("A dry run: nothing was called. The first requests:\n\n{}\n\n{findings}", requests.join("\n\n")))
}

/// Refuses a run whose results come from something other than what would be called now.
async fn announce_join(handle: &RunHandle, run: &Run, program: &Program) -> Result<()> {
    let id = &run.spec.id;
    if let Some(ChangedSource { queue, earlier_version }) = sources::first_changed(handle, run, program).await? {
        let was = earlier_version.map(|version| format!(" (it was `{version}`)")).unwrap_or_default();
        bail!(
            "the id `{id}` belongs to a run with another model, version or address for {queue}{was}; choose another \
             id, or read that run's results with {}",
            command(handle, "result", None)
        );
    }
    note(format!(
        "joining run {id}, which was submitted at {} with the same workflow and input; it keeps its own options",
        time(run.spec.created_ms)
    ));
    Ok(())
}

/// In local mode no other worker will come, so what this process cannot do is refused now.
fn check_can_run(program: &Program, running: &RunningArgs, config: &Config) -> Result<()> {
    check_detach(running, config)?;
    let unusable = config.redis_url.is_none().then(|| Actions::new(config, local::capacity(config, None)).unusable);
    for queue in &program.queues {
        let offer = config.offer(queue);
        let section = queue.section().unwrap_or_default();
        let is_model = matches!(queue, QueueName::Provider(_));
        if is_model && running.budget.is_some() && offer.as_ref().is_some_and(|offer| offer.limits.price.is_none()) {
            bail!(
                "--budget needs a `price`; add `price = {{ input = 0.15, output = 0.60 }}`, in USD for a million tokens, under {section}"
            );
        }
        let Some(unusable) = &unusable else { continue };
        if let Some((_, error)) = unusable.iter().find(|(known, _)| known == queue) {
            bail!("{error}");
        }
        let or_variables = if section == "[providers.default]" {
            ", or set OPENAI_API_KEY, or OPENAI_BASE_URL and OPENAI_MODEL"
        } else {
            ""
        };
        anyhow::ensure!(
            offer.is_some(),
            "the workflow calls {queue}; add {section} to the configuration, or name one that it has{or_variables}"
        );
    }
    Ok(())
}

fn check_detach(running: &RunningArgs, config: &Config) -> Result<()> {
    anyhow::ensure!(
        !running.detach || config.redis_url.is_some(),
        "--detach leaves the run to a fleet; set `redis_url`, or leave it out"
    );
    Ok(())
}

fn events_file(path: Option<&Path>, inputs: &[PathBuf]) -> Result<Option<File>> {
    let create = |path: &Path| {
        protect(path, inputs)?;
        File::create(path).with_context(|| format!("cannot write {}", path.display()))
    };
    path.map(create).transpose()
}

pub async fn resume(ResumeArgs { id, fallbacks, output, running }: ResumeArgs, config: Config) -> Result<Exit> {
    check_detach(&running, &config)?;
    let handle = RunHandle::open(&id, config).await?;
    let Run { spec, .. } = handle.run().await?;
    let output = Output::prepare(output.into(), spec.batch.is_some(), &spec.sources)?;
    output.check_size(spec.batch.as_ref(), spec.rows)?;
    let events = events_file(running.events.as_deref(), &spec.sources)?;
    let resume = Resume {
        jobs: running.jobs,
        priority: running.priority,
        budget: running.budget,
        fallbacks,
        events: events.is_some(),
    };
    let run = handle.client.resume(&id, &resume).await?;
    // A new model may be the very repair that the run was paused for, so it is not refused.
    for queue in sources::changed_settings(&spec, &handle.config) {
        note(format!(
            "the run was submitted with another model, version or address for {queue}; its results so far are kept, so \
             run it under a new id if all must come from the same"
        ));
    }
    if running.detach {
        print(id)
    } else {
        Follow { output: Some(output), events, attends: true }.run(&handle, run).await
    }
}

pub async fn watch(id: &RunId, events: Option<PathBuf>, config: Config) -> Result<Exit> {
    let handle = RunHandle::open(id, config).await?;
    let run = handle.run().await?;
    let events = events_file(events.as_deref(), &run.spec.sources)?;
    if events.is_some() {
        handle.client.record_events(id).await?;
    }
    Follow { events, ..Follow::default() }.run(&handle, run).await
}

pub async fn result(ResultArgs { id, partial, failed, fell_back, output }: ResultArgs, config: Config) -> Result<Exit> {
    let handle = RunHandle::open(&id, config).await?;
    let run = handle.run().await?;
    let output = Output::prepare(output.into(), run.spec.batch.is_some(), &run.spec.sources)?;
    if !partial && !failed && !fell_back {
        output.check_size(run.spec.batch.as_ref(), run.spec.rows)?;
        return Follow { output: Some(output), ..Follow::default() }.run(&handle, run).await;
    }
    let selection = if failed || fell_back { Selection::Troubled { failed, fell_back } } else { Selection::Finished };
    let marked = export(&handle.client, &run.spec, selection, output).await?;
    let exit = conclude(&run, &[], marked, &command(&handle, "resume", None));
    Ok(if run.status.state == State::Running { Exit::Succeeded } else { exit })
}
