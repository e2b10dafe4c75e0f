//! Follows a run to its end, writing its events and its result as they come.

use std::fs::File;
use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result};
use fanfold::local::Runner;
use fanfold_common::run::{Run, State};
use fanfold_service::RunHandle;
use fanfold_service::client::Watch;
use fanfold_service::output::Output;
use fanfold_service::runs::dated;
use fanfold_service::table::write::{Content, Writer};
use tokio_util::sync::CancellationToken;

use super::hint::command;
use super::inspect::time;
use super::progress::{Progress, summary};
use super::{Exit, background, daemon, note};

const MOST_ERRORS_SHOWN: usize = 10;
const BLOCKED_AFTER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Follow {
    /// Without one, only progress is shown.
    pub output: Option<Output>,
    pub events: Option<File>,
    /// Whether a local run is run here, rather than only watched.
    pub attends: bool,
}

impl Follow {
    /// Once a run exists, an error here is no longer one of usage.
    pub async fn run(self, handle: &RunHandle, run: Run) -> Result<Exit> {
        let interrupted = daemon::interruption()?;
        let id = &handle.id;
        let path = self.output.as_ref().and_then(Output::name);
        let resume = command(handle, "resume", path);
        let result = command(handle, "result", path);
        let farewell = match handle.file().is_some() && self.attends {
            true => format!("run {id} interrupted; finished work is kept, so continue with {resume}"),
            false => {
                let cancel = command(handle, "cancel", None);
                format!("run {id} goes on; get its result with {result} or {resume}, or stop it with {cancel}")
            }
        };
        let runner = self.attends.then(|| run_here(handle, &run)).flatten();
        background().spawn(exit_if_blocked(interrupted.clone(), runner.clone(), farewell.clone()));
        let broken = async {
            match handle.file() {
                Some(file) => file.store.broken().await,
                None => std::future::pending().await,
            }
        };
        let outcome = tokio::select! {
            biased;
            cause = broken => Err(anyhow::anyhow!("{cause}\nfinished work is kept; make room, then continue with {resume}")),
            outcome = self.until_inactive(handle, run, &resume) => outcome,
            () = interrupted.cancelled() => {
                note(farewell);
                Ok(Exit::Interrupted)
            }
        };
        if let Some(runner) = runner {
            runner.stop().await;
        }
        Ok(outcome.unwrap_or_else(|error| {
            note(format!("error: {error:#}"));
            Exit::Failed
        }))
    }

    async fn until_inactive(mut self, handle: &RunHandle, run: Run, resume: &str) -> Result<Exit> {
        let unwritten = || format!("cannot write the result; {} gives it again", command(handle, "result", None));
        let mut table = self.new_table(&run).with_context(unwritten)?;
        let prints_rows = table.is_some() && self.output.as_ref().is_some_and(Output::is_standard_output);
        let mut progress = Progress::new(prints_rows);
        let mut generation = run.controls.generation;
        let mut watch = handle.client.watch(run).await?;
        let mut errors = Vec::new();
        loop {
            let controls = &watch.run().controls;
            if controls.generation != generation && prints_rows {
                anyhow::ensure!(
                    errors.is_empty() && controls.redo_fallbacks_before <= generation,
                    "the run was resumed, so rows that are printed above may change; {} gives them all",
                    command(handle, "result", None)
                );
            } else if controls.generation != generation {
                drop(table);
                table = self.new_table(watch.run()).with_context(unwritten)?;
                errors = Vec::new();
                watch.rewind();
            }
            generation = watch.run().controls.generation;
            self.write_events(&mut watch).await?;
            if let Some(table) = &mut table {
                write_rows(&mut watch, &mut **table, &mut errors).await.with_context(unwritten)?;
            }
            if watch.run().is_inactive() && watch.run().controls.generation == generation {
                break;
            }
            if progress.is_due()
                && let Ok(run) = handle.run().await
            {
                if run.status.state == State::Interrupted && !self.attends {
                    return Ok(conclude(&run, &[], 0, resume));
                }
                progress.show(&fanfold_service::report(&run));
            }
            watch.changed().await?;
        }
        drop(progress);
        let marked = self.finish_output(&mut watch, table, &mut errors).await.with_context(unwritten)?;
        Ok(conclude(&dated(watch.run().clone(), &handle.config), &errors, marked, resume))
    }

    /// Gives the output its name if it is whole. Returns how many of a table's cells were marked as text.
    async fn finish_output(
        self,
        watch: &mut Watch,
        table: Option<Box<dyn Writer>>,
        errors: &mut Vec<String>,
    ) -> Result<u64> {
        let Run { spec, status, .. } = watch.run();
        let mut is_whole = status.state.has_ended() && status.rows_in_order == spec.rows;
        if watch.run().spec.batch.is_none() {
            let result = watch.results().await?.pop();
            errors.extend(result.iter().flat_map(|result| &result.errors).map(ToString::to_string));
            let value = result.and_then(|result| result.value);
            is_whole = value.is_some();
            if let (Some(output), Some(value)) = (&self.output, value) {
                output.write_value(&value)?;
            }
        }
        if !is_whole {
            return Ok(0);
        }
        let marked = table.map_or(Ok(0), Writer::finish)?;
        self.output.map_or(Ok(()), Output::publish)?;
        Ok(marked)
    }

    fn new_table(&self, run: &Run) -> Result<Option<Box<dyn Writer>>> {
        self.output
            .as_ref()
            .zip(run.spec.batch.as_ref())
            .map(|(output, batch)| output.table(batch, Content::WithResults))
            .transpose()
    }

    async fn write_events(&mut self, watch: &mut Watch) -> Result<()> {
        while let Some(file) = &mut self.events
            && let lines = watch.events().await?
            && !lines.is_empty()
        {
            file.write_all(&lines).context("cannot write the events")?;
        }
        Ok(())
    }
}

/// In local mode, runs the run in this process whenever no other does.
pub fn run_here(handle: &RunHandle, run: &Run) -> Option<Runner> {
    let _in_the_background = background().enter();
    let file = handle.file().filter(|_| !run.is_inactive())?;
    Some(Runner::start(file.clone(), &handle.config, run.controls.jobs))
}

/// The main thread cannot see a signal while it writes to a pipe that nobody reads, and the run would go on spending.
async fn exit_if_blocked(interrupted: CancellationToken, runner: Option<Runner>, farewell: String) {
    interrupted.cancelled().await;
    if let Some(runner) = runner {
        runner.stop().await;
    }
    tokio::time::sleep(BLOCKED_AFTER).await;
    // Standard error may be the same pipe.
    let _may_block_too = tokio::time::timeout(BLOCKED_AFTER / 4, tokio::task::spawn_blocking(|| note(farewell))).await;
    std::process::exit(Exit::Interrupted as i32)
}

async fn write_rows(watch: &mut Watch, table: &mut dyn Writer, errors: &mut Vec<String>) -> Result<()> {
    while let rows = watch.rows().await?
        && !rows.is_empty()
    {
        for (row, result) in &rows {
            table.write(&row.1, Some(result))?;
            errors.extend(
                result
                    .errors
                    .iter()
                    .take((MOST_ERRORS_SHOWN + 1).saturating_sub(errors.len()))
                    .map(ToString::to_string),
            );
        }
    }
    table.flush()
}

/// Says how the run stands, and what can be done about it. `marked_cells` were kept from being formulas.
pub fn conclude(run: &Run, errors: &[String], marked_cells: u64, resume: &str) -> Exit {
    let report = fanfold_service::report(run);
    let id = &run.spec.id;
    errors.iter().take(MOST_ERRORS_SHOWN).for_each(|error| note(format!("error: {error}")));
    if errors.len() > MOST_ERRORS_SHOWN {
        note("and more errors");
    }
    let reason = report.reason.as_ref().filter(|reason| !errors.contains(reason)).map(|reason| format!(": {reason}"));
    let mut counts = summary(&report);
    let file = run.spec.batch.as_ref().map(|batch| batch.file.clone()).unwrap_or_default();
    for (count, one, several) in [
        (file.blank_rows, "blank row skipped", "blank rows skipped"),
        (file.short_rows, "short row", "short rows"),
        (marked_cells, "cell marked with '", "cells marked with '"),
    ] {
        if count > 0 {
            counts += &format!(", {count} {}", if count == 1 { one } else { several });
        }
    }
    note(format!("run {id} {} ({counts}){}", report.state, reason.unwrap_or_default()));
    let until = report.expires_ms.map(|at| format!(" until {}", time(at))).unwrap_or_default();
    match report.state {
        State::Succeeded | State::Running | State::Uploading => {}
        State::Failed | State::Partial => {
            note(format!("finished work is kept{until}; to run again only what has not succeeded: {resume}"))
        }
        State::Paused | State::Cancelled | State::Interrupted => {
            note(format!("finished work is kept{until}; continue with {resume}"))
        }
    }
    report.state.into()
}
