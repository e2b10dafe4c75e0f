//! Submits a run whose input is in files, on the fleet or in local mode.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use fanfold_common::Json;
use fanfold_common::ids::RunId;
use fanfold_common::limits::MIB;
use fanfold_common::run::{Batch, Run};
use fanfold_language::Program;
use fanfold_runtime::config::Config;
use tokio_util::sync::CancellationToken;

use crate::client::{ClientError, Options, Submission};
use crate::input::Input;
use crate::output::Output;
use crate::{Client, RunHandle};

const ROWS_PER_CHUNK: usize = 1024;

pub struct Request<'r> {
    pub program: Arc<Program>,
    pub input: Input,
    /// The run whose results are to be reused, and a client of its store.
    pub reused: Option<(Client, Run)>,
    pub options: Options,
    /// A table that this could not hold is refused before anything runs.
    pub output: &'r Output,
}

pub enum Submitted {
    Created(Run),
    /// Its id belongs to this run, which has the same workflow and input.
    Joined(Run),
    /// Nothing was stored.
    Interrupted,
}

pub async fn submit(
    Request { program, input, reused, options, output }: Request<'_>,
    config: Config,
    watch_for_interrupt: impl FnOnce() -> Result<CancellationToken>,
) -> Result<(RunHandle, Submitted)> {
    let whole: Option<Json> = input.each.is_none().then(|| input.whole(&program)).transpose()?;
    // Until here nothing is stored, and a signal must be able to end a read from the terminal.
    let interrupted = watch_for_interrupt()?;
    // Only a run that is named can be joined, so only then are the settings kept to compare with.
    let offers = if options.id.is_some() { config.offers().collect() } else { Vec::new() };
    let joins_twin =
        options.id.is_none() && !options.is_fresh && program.features.has_cached_steps && config.redis_url.is_some();
    let is_named = options.id.is_some();
    let id = options.id.clone().unwrap_or_else(RunId::random);
    let mut options = Options { id: Some(id.clone()), text_input: input.text_input(), offers, ..options };
    let mut handle = RunHandle::create(&id, config).await?;
    let mut submission = handle.client.begin(&program.bundle);
    let key = submission.key();
    let prepare = async {
        if whole.is_none() || reused.is_some() {
            handle.begin_upload(key, &program.name).await?;
            if is_named {
                submission.expect_id(&id).await?;
            }
        }
        if let Some((client, run)) = reused {
            submission.reuse(client, run);
        }
        let batch = match whole {
            Some(whole) => submission.push_input(whole).await.map(|()| None)?,
            None => Some(upload(input, program.clone(), &mut submission).await?),
        };
        output.check_size(batch.as_ref(), submission.rows())?;
        submission.cache().await?;
        // Two such runs side by side would pay for the same answers.
        if let Some(batch) = batch.as_ref().filter(|_| joins_twin)
            && let Ok(Some(twin)) = submission.running_twin(batch).await
        {
            handle.id = twin.clone();
            options.id = Some(twin);
        }
        anyhow::Ok(batch)
    };
    let submitted = match interrupted.run_until_cancelled(prepare).await.transpose() {
        Ok(Some(batch)) => {
            let sealed = interrupted.run_until_cancelled(submission.seal(batch, options)).await;
            let uncertain = || Err(ClientError::Uncertain(handle.id.clone(), "it was interrupted".into()));
            sealed.unwrap_or_else(uncertain).map(Some).map_err(Into::into)
        }
        stopped => {
            let _else_it_expires = submission.abandon().await;
            stopped.map(|_| None)
        }
    };
    handle.end_upload().await;
    let submitted = match submitted? {
        Some(run) if run.spec.key == key => Submitted::Created(run),
        Some(run) => Submitted::Joined(run),
        None => Submitted::Interrupted,
    };
    Ok((handle, submitted))
}

/// The table is read and checked on a thread of its own while its rows go to the store.
pub(crate) async fn upload(input: Input, program: Arc<Program>, submission: &mut Submission) -> Result<Batch> {
    let (sender, mut chunks) = tokio::sync::mpsc::channel(2);
    let reading = tokio::task::spawn_blocking(move || {
        let mut chunk = Vec::new();
        let mut bytes = 0;
        let batch = input.rows(input.each.as_deref().unwrap_or(Path::new("-")), &program, &mut |row, _| {
            bytes += row.1.get().len();
            chunk.push(row);
            if chunk.len() == ROWS_PER_CHUNK || bytes > MIB {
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
