//! The commands that look at runs, or stop them.

use std::num::NonZeroU32;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use fanfold::local::Shelf;
use fanfold::{Client, ClientError, fleet};
use fanfold_common::ids::RunId;
use fanfold_common::money::Money;
use fanfold_common::report::{Report, Spent};
use fanfold_common::run::{Run, State, Upload};
use fanfold_common::tally::StepTally;
use fanfold_runtime::config::Config;
use fanfold_store::Store;

use super::progress::summary;
use super::session::{Session, dated, local_shelf};
use super::{Exit, note, print};

/// How long `pause` and `cancel` wait to see their wish carried out. It is stored, so it holds either way.
const LEADER_PATIENCE: Duration = Duration::from_secs(3);
const TOP_ERRORS: usize = 5;

pub async fn status(id: &RunId, json: bool, config: Config) -> Result<Exit> {
    let report = fanfold_service::report(&Session::open(id, config).await?.run().await?);
    if json {
        return print(serde_json::to_string(&report)?);
    }
    let items = &report.items;
    let mut lines = vec![
        ("run", format!("{id} ({})", report.workflow)),
        ("state", report.state.to_string()),
        ("started", time(report.created_ms)),
        ("progress", summary(&report)),
        (
            "items",
            format!(
                "{} waiting, {} running, {} succeeded, {} failed",
                items.waiting, items.running, items.succeeded, items.failed
            ),
        ),
    ];
    lines.extend(
        report.reason.clone().map(|reason| (if report.state == State::Running { "waiting" } else { "reason" }, reason)),
    );
    lines.extend(report.expires_ms.map(|at| ("kept", format!("until {}", time(at)))));
    let Spent { dollars, input_tokens, output_tokens } = report.spent;
    let budget = report.budget_dollars.map(|budget| format!(" of {}", Money::from_dollars(budget))).unwrap_or_default();
    let spent = format!("{}{budget}, {input_tokens} tokens in and {output_tokens} out", Money::from_dollars(dollars));
    lines.extend((input_tokens > 0 || !budget.is_empty()).then_some(("spent", spent)));
    for (step, &StepTally { succeeded, reused, fell_back, failed, total_ms, longest_ms }) in &report.steps {
        let mean_ms = total_ms / (succeeded - reused + fell_back + failed).max(1) as u64;
        lines.push(("step", format!("{step}: {succeeded} succeeded, {fell_back} fell back, {failed} failed; mean {mean_ms}ms, longest {longest_ms}ms")));
    }
    lines.extend(
        report
            .errors
            .iter()
            .take(TOP_ERRORS)
            .map(|errors| ("error", format!("{} like {}", errors.count, errors.example))),
    );
    print(columns(lines.into_iter().map(|(label, text)| [label.to_owned(), text])))
}

pub async fn runs(json: bool, config: Config) -> Result<Exit> {
    let (runs, uploads) = match local_shelf(&config).await {
        Some(shelf) => shelf.list().await?,
        None => fleet_runs(&config).await?,
    };
    let of_runs = runs.into_iter().map(|run| fanfold_service::report(&dated(run, &config)));
    let mut reports = Vec::from_iter(of_runs.chain(uploads.into_iter().map(Report::of_upload)));
    reports.sort_by_key(|report| report.created_ms);
    if json {
        return print(serde_json::to_string(&reports)?);
    }
    let row = |report: &Report| {
        [
            report.id.to_string(),
            report.state.to_string(),
            time(report.created_ms),
            report.workflow.clone(),
            report.reason.clone().filter(|_| report.state == State::Uploading).unwrap_or_else(|| summary(report)),
        ]
    };
    print(columns(
        [["ID", "STATE", "STARTED", "WORKFLOW", "PROGRESS"].map(String::from)]
            .into_iter()
            .chain(reports.iter().map(row)),
    ))
}

async fn fleet_runs(config: &Config) -> Result<(Vec<Run>, Vec<Upload>)> {
    let store = fleet::store(config).await?;
    let (client, mut runs, mut before) = (Client::new(store.clone()), Vec::new(), None);
    loop {
        let (page, next) = client.runs(before.as_deref(), 1000).await?;
        runs.extend(page);
        before = next;
        if before.is_none() {
            return Ok((runs, store.uploads().await?.into_iter().map(|(_, upload)| upload).collect()));
        }
    }
}

pub async fn limit(cap: Option<NonZeroU32>, resets: bool, config: Config) -> Result<Exit> {
    let changes = cap.is_some() || resets;
    if config.redis_url.is_none() {
        anyhow::ensure!(!changes, "only a fleet has a live cap; in local mode, give -j to `run` or `resume`");
        return print(config.concurrency);
    }
    let client = fleet::client(&config).await?;
    if changes {
        client.set_cap(cap).await?;
    }
    let live = client.survey().await?.roster.cap;
    note(if live.is_some() {
        "this overrides `concurrency` until `fanfold limit --reset`"
    } else {
        "this is `concurrency`, from the configuration"
    });
    print(live.unwrap_or(config.concurrency))
}

pub async fn halt(id: &RunId, cancels: bool, config: Config) -> Result<Exit> {
    let session = Session::open(id, config).await?;
    let run = if cancels { session.client.cancel(id).await? } else { session.client.pause(id).await? };
    let runner = session.attend(&run);
    let run = session.client.wait_up_to(run, LEADER_PATIENCE, Run::has_obeyed).await?;
    if let Some(runner) = runner {
        runner.stop().await;
    }
    match run.status.state {
        State::Running => note(format!("run {id} will stop as soon as an orchestrator sees this")),
        state => note(format!("run {id} is {state}")),
    }
    Ok(Exit::Succeeded)
}

pub async fn delete(id: &RunId, config: Config) -> Result<Exit> {
    match config.redis_url {
        Some(_) => delete_on_fleet(id, &config).await?,
        None => Shelf::new(&config).delete(id).await?,
    }
    note(format!("run {id} is deleted"));
    Ok(Exit::Succeeded)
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

pub fn time(unix_ms: u64) -> String {
    humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_millis(unix_ms)).to_string()
}

/// Lines whose cells are aligned.
pub fn columns<const N: usize>(rows: impl Iterator<Item = [String; N]>) -> String {
    let rows = Vec::from_iter(rows);
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0).min(40));
    let line = |row: &[String; N]| {
        String::from_iter(row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "))).trim_end().to_owned()
    };
    Vec::from_iter(rows.iter().map(line)).join("\n")
}
