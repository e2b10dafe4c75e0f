//! The commands that look at runs, or stop them.

use std::num::NonZeroU32;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use fanfold_common::ids::RunId;
use fanfold_common::money::Money;
use fanfold_common::report::{Report, Spent};
use fanfold_common::run::{Run, State};
use fanfold_common::tally::StepTally;
use fanfold_runtime::config::Config;
use fanfold_service::{RunHandle, fleet, runs};

use super::follow::run_here;
use super::progress::summary;
use super::{Exit, note, print};

/// How long `pause` and `cancel` wait to see their request carried out. It is stored, so it holds either way.
const LEADER_PATIENCE: Duration = Duration::from_secs(3);
const TOP_ERRORS: usize = 5;

pub async fn status(id: &RunId, json: bool, config: Config) -> Result<Exit> {
    let report = fanfold_service::report(&RunHandle::open(id, config).await?.run().await?);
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
    lines.extend(report.limits.iter().map(|(queue, found)| ("limit", format!("{queue}: {found}"))));
    let Spent { dollars, input_tokens, output_tokens } = report.spent;
    let budget = report.budget_dollars.map(|budget| format!(" of {}", Money::from_dollars(budget))).unwrap_or_default();
    let spent = format!("{}{budget}, {input_tokens} tokens in and {output_tokens} out", Money::from_dollars(dollars));
    if input_tokens > 0 || !budget.is_empty() {
        lines.push(("spent", spent));
    }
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
    let reports = runs::list(&config).await?;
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

pub async fn limit(cap: Option<NonZeroU32>, resets: bool, config: Config) -> Result<Exit> {
    let changes = cap.is_some() || resets;
    if config.redis_url.is_none() {
        anyhow::ensure!(!changes, "only a fleet has a live cap; in local mode, give -j to `run` or `resume`");
        return print(config.cap());
    }
    let client = fleet::client(&config).await?;
    if changes {
        client.set_cap(cap).await?;
    }
    let live = client.snapshot().await?.workers.cap;
    note(if live.is_some() {
        "this overrides `concurrency` until `fanfold limit --reset`"
    } else if config.concurrency.is_none() {
        "this is the default, under which each provider's limit is found and every other queue runs 32 at once"
    } else {
        "this is `concurrency`, from the configuration"
    });
    print(live.unwrap_or(config.cap()))
}

pub async fn pause(id: &RunId, config: Config) -> Result<Exit> {
    let handle = RunHandle::open(id, config).await?;
    wait_until_stopped(&handle, handle.client.pause(id).await?).await
}

pub async fn cancel(id: &RunId, config: Config) -> Result<Exit> {
    let handle = RunHandle::open(id, config).await?;
    wait_until_stopped(&handle, handle.client.cancel(id).await?).await
}

async fn wait_until_stopped(handle: &RunHandle, run: Run) -> Result<Exit> {
    let id = &handle.id;
    let runner = run_here(handle, &run);
    let run = handle.client.wait_up_to(run, LEADER_PATIENCE, Run::has_stopped_as_asked).await?;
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
    runs::delete(id, &config).await?;
    note(format!("run {id} is deleted"));
    Ok(Exit::Succeeded)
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
