//! The commands that end in a result.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use fanfold::{Actions, local};
use fanfold_common::action::QueueName;
use fanfold_common::ids::RunId;
use fanfold_common::run::{Batch, Run, State};
use fanfold_language::Program;
use fanfold_runtime::config::Config;
use fanfold_service::client::{ClientError, Options, Resume, Submission};
use fanfold_service::history::History;

use super::args::{InputArgs, ResultArgs, ResumeArgs, RunArgs, RunningArgs};
use super::follow::{Follow, conclude};
use super::join::join;
use super::output::{Output, protect};
use super::session::Session;
use super::{Exit, daemon, note, print};

const ROWS_PER_HANDOVER: usize = 1024;

pub async fn run(
    RunArgs { workflow, input, output, running, id, reuse, dry_run }: RunArgs,
    config: Config,
) -> Result<Exit> {
    let program = Arc::new(Program::load(&workflow)?);
    let reused = match reuse {
        Some(id) => {
            let session = Session::open(&id, config.clone()).await?;
            Some((session.client.clone(), session.run().await?))
        }
        None => None,
    };
    if dry_run {
        return super::dry_run::dry_run(program, &input, &running, reused, &config).await;
    }
    check_can_run(&program, &running, &config)?;
    let given = input
        .each
        .iter()
        .chain(&input.input)
        .map(|path| if path == Path::new("-") { "/dev/stdin".into() } else { path.clone() });
    let files = given.chain(program.bundle.0.keys().map(PathBuf::from));
    let sources =
        Vec::from_iter(files.filter_map(|path| path.canonicalize().ok()).filter(|path| path.to_str().is_some()));
    let output = Output::prepare(&output, input.each.is_some(), &sources)?;
    let events = events_file(running.events.as_deref(), &sources)?;
    let whole = input.each.is_none().then(|| input.whole(&program)).transpose()?;

    let offers = if id.is_some() { config.offers().collect() } else { Vec::new() };
    let interrupted = daemon::interruption()?;
    let mut session = Session::create(&id.unwrap_or_else(RunId::random), config).await?;
    let options = Options {
        id: Some(session.id.clone()),
        name: program.name.clone(),
        sources,
        jobs: running.jobs,
        priority: running.priority.unwrap_or(0),
        events: events.is_some(),
        budget: running.budget,
        text_input: input.text_input(),
        offers,
        ..Options::default()
    };
    let mut submission = session.client.begin(&program.bundle);
    let key = submission.key();
    let prepare = async {
        if whole.is_none() || reused.is_some() {
            session.begin_upload(key, &program.name).await?;
        }
        if let Some((client, run)) = reused {
            submission.reuse(client, run);
        }
        let batch = match whole {
            Some(whole) => submission.push_input(whole).await.map(|()| None)?,
            None => Some(upload(input, program.clone(), &mut submission).await?),
        };
        output.check_size(batch.as_ref(), submission.rows())?;
        submission.stock().await?;
        anyhow::Ok(batch)
    };
    let submitted = match interrupted.run_until_cancelled(prepare).await.transpose() {
        Ok(Some(batch)) => {
            let sealed = interrupted.run_until_cancelled(submission.seal(batch, options)).await;
            let uncertain = || Err(ClientError::Uncertain(session.id.clone(), "it was interrupted".into()));
            sealed.unwrap_or_else(uncertain).map(Some).map_err(Into::into)
        }
        stopped => {
            let _else_it_expires = submission.abandon().await;
            stopped.map(|_| None)
        }
    };
    session.end_upload().await;
    let Some(run) = submitted? else {
        note("interrupted before the run was submitted; nothing ran");
        return Ok(Exit::Interrupted);
    };
    if run.spec.key != key {
        join(&session, &run, &program).await?;
    }
    if running.detach {
        return print(run.spec.id);
    }
    Follow { output: Some(output), events, attends: true }.run(&session, run).await
}

/// The table is read and checked on a thread of its own while its rows go to the store.
async fn upload(input: InputArgs, program: Arc<Program>, submission: &mut Submission) -> Result<Batch> {
    let (sender, mut chunks) = tokio::sync::mpsc::channel(2);
    let reading = tokio::task::spawn_blocking(move || {
        let (mut chunk, mut bytes) = (Vec::new(), 0);
        let batch = input.rows(input.each.as_deref().unwrap_or(Path::new("-")), &program, &mut |row, _| {
            bytes += row.1.get().len();
            chunk.push(row);
            if chunk.len() == ROWS_PER_HANDOVER || bytes > 1 << 20 {
                bytes = 0;
                sender.blocking_send(std::mem::take(&mut chunk))?;
            }
            Ok(())
        })?;
        sender.blocking_send(chunk)?;
        Ok(batch)
    });
    while let Some(chunk) = chunks.recv().await {
        for row in chunk {
            submission.push_row(&row).await?;
        }
    }
    reading.await?
}

/// In local mode no other worker will come, so what this process cannot do is refused now.
fn check_can_run(program: &Program, running: &RunningArgs, config: &Config) -> Result<()> {
    check_detach(running, config)?;
    let unusable = config.redis_url.is_none().then(|| Actions::new(config, local::capacity(config, None)).unusable);
    for queue in &program.queues {
        let (offer, section) = (config.offer(queue), queue.section().unwrap_or_default());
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
    let session = Session::open(&id, config).await?;
    let Run { spec, .. } = session.run().await?;
    let output = Output::prepare(&output, spec.batch.is_some(), &spec.sources)?;
    output.check_size(spec.batch.as_ref(), spec.rows)?;
    let events = events_file(running.events.as_deref(), &spec.sources)?;
    let resume = Resume {
        jobs: running.jobs,
        priority: running.priority,
        budget: running.budget,
        fallbacks,
        events: events.is_some(),
    };
    let run = session.client.resume(&id, &resume).await?;
    super::join::note_changed_sources(&session, &spec);
    if running.detach {
        print(id)
    } else {
        Follow { output: Some(output), events, attends: true }.run(&session, run).await
    }
}

pub async fn watch(id: &RunId, events: Option<PathBuf>, config: Config) -> Result<Exit> {
    let session = Session::open(id, config).await?;
    let run = session.run().await?;
    let events = events_file(events.as_deref(), &run.spec.sources)?;
    if events.is_some() {
        session.client.record_events(id).await?;
    }
    Follow { events, ..Follow::default() }.run(&session, run).await
}

pub async fn result(ResultArgs { id, partial, failed, fell_back, output }: ResultArgs, config: Config) -> Result<Exit> {
    let session = Session::open(&id, config).await?;
    let run = session.run().await?;
    let output = Output::prepare(&output, run.spec.batch.is_some(), &run.spec.sources)?;
    if !partial && !failed && !fell_back {
        output.check_size(run.spec.batch.as_ref(), run.spec.rows)?;
        return Follow { output: Some(output), ..Follow::default() }.run(&session, run).await;
    }
    let batch = run
        .spec
        .batch
        .as_ref()
        .context("--partial, --failed and --fell-back choose rows, and this run is not a batch")?;
    let is_choosing = failed || fell_back;
    let mut table = output.table(batch, !is_choosing)?;
    let history = if fell_back { Some(History::of(&session.client, &run.spec).await?) } else { None };
    for page in run.spec.pages() {
        let fallen = match &history {
            Some(history) => {
                history.page(page).await?.filter(|row| row.outcome.has_fallen_back).map(|row| row.row).collect()
            }
            None => Vec::new(),
        };
        for (number, row, result) in session.client.finished_rows(&run.spec, page.rows(run.spec.rows)).await? {
            if !is_choosing {
                table.write(&row.1, Some(&result))?;
            } else if failed && !result.errors.is_empty() || fallen.contains(&number) {
                table.write(&row.1, None)?;
            }
        }
    }
    let marked = table.finish()?;
    output.publish()?;
    let exit = conclude(&run, &[], marked, &session.command("resume", None));
    Ok(if run.status.state == State::Running { Exit::Succeeded } else { exit })
}
