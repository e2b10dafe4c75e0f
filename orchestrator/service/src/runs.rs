//! Lists and deletes runs, on the fleet or in local mode.

use anyhow::Result;
use fanfold_common::ids::RunId;
use fanfold_common::report::Report;
use fanfold_common::run::{Run, Upload};
use fanfold_runtime::config::Config;
use fanfold_store::RunWriter;

use crate::client::ClientError;
use crate::local::LocalRuns;
use crate::{Client, fleet};

/// Every run and unfinished upload, oldest first.
pub async fn list(config: &Config) -> Result<Vec<Report>> {
    let (runs, uploads) = match local_runs(config).await {
        Some(runs) => runs.list().await?,
        None => fleet_runs(config).await?,
    };
    let of_runs = runs.into_iter().map(|run| crate::report(&dated(run, config)));
    let mut reports = Vec::from_iter(of_runs.chain(uploads.into_iter().map(Report::of_upload)));
    reports.sort_by_key(|report| report.created_ms);
    Ok(reports)
}

async fn fleet_runs(config: &Config) -> Result<(Vec<Run>, Vec<Upload>)> {
    let store = fleet::store(config).await?;
    let client = Client::new(store.clone());
    let mut runs = Vec::new();
    let mut before = None;
    loop {
        let (page, next) = client.runs(before.as_deref(), 1000).await?;
        runs.extend(page);
        before = next;
        if before.is_none() {
            return Ok((runs, store.uploads().await?.into_iter().map(|(_, upload)| upload).collect()));
        }
    }
}

pub async fn delete(id: &RunId, config: &Config) -> Result<()> {
    match config.redis_url {
        Some(_) => delete_on_fleet(id, config).await,
        None => LocalRuns::new(config).delete(id).await,
    }
}

async fn delete_on_fleet(id: &RunId, config: &Config) -> Result<()> {
    let store = fleet::store(config).await?;
    let uploads = Vec::from_iter(store.uploads().await?.into_iter().filter(|(_, upload)| upload.id == *id));
    for (key, _) in &uploads {
        store.discard(*key).await?;
    }
    match Client::new(store).delete(id).await {
        Err(ClientError::Unknown(_)) if !uploads.is_empty() => Ok(()),
        deleted => Ok(deleted?),
    }
}

/// A fleet's leader says when a run expires. A local run expires by the settings of whichever command looks.
pub fn dated(run: Run, config: &Config) -> Run {
    if config.redis_url.is_some() { run } else { Run { status: run.status.kept_for(config.retention()), ..run } }
}

/// Absent on the fleet. Local runs have no leader to sweep them, so each command does.
pub(crate) async fn local_runs(config: &Config) -> Option<LocalRuns> {
    let runs = config.redis_url.is_none().then(|| LocalRuns::new(config))?;
    if let Err(error) = runs.sweep().await {
        tracing::warn!("cannot remove expired runs: {error:#}");
    }
    Some(runs)
}
