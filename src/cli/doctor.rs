//! `doctor`: checks the settings, the servers, the fleet and the providers, and calls no model.

use std::fmt::Display;

use anyhow::Result;
use fanfold::{Actions, Capacity, Client, Config, Executor, Program, Run, State, fleet};
use fanfold_common::action::QueueName;
use fanfold_store::redis::RedisStore;

use super::{Exit, print};

const RUNS_LOOKED_AT: usize = 1000;

/// Prints each finding, and keeps the exit status of the worst.
struct Findings(Exit);

impl Findings {
    fn add(&mut self, what: impl Display, finding: Result<impl Display, impl Display>, exit: Exit) -> Result<()> {
        if finding.is_err() && self.0 != Exit::Refused {
            self.0 = exit;
        }
        match finding {
            Ok(state) => print(format!("ok       {what}: {state}")),
            Err(problem) => print(format!("PROBLEM  {what}: {problem:#}")),
        }
        .map(drop)
    }
}

pub async fn doctor(config: Config) -> Result<Exit> {
    let mut findings = Findings(Exit::Succeeded);
    let mode = if config.redis_url.is_some() {
        format!("the fleet `{}`", config.namespace)
    } else {
        format!("local mode, in {}", config.state_dir.display())
    };
    print(format!("ok       settings: {mode}"))?;
    for (name, workflow) in &config.workflows {
        findings.add(
            format!("workflow {name}"),
            Program::load(&workflow.file).map(|_| "no mistakes found"),
            Exit::Refused,
        )?;
    }
    let actions = Actions::new(&config, Capacity::default());
    for (queue, error) in &actions.unusable {
        match config.redis_url {
            // Only workers need keys, and whether one offers the queue is checked below.
            Some(_) => print(format!("skipped  {queue}: to use it from here, {error}")).map(drop)?,
            None => findings.add(queue, Err::<&str, _>(error), Exit::Refused)?,
        }
    }
    for offer in actions.offers() {
        if let Some(finding) = actions.probe(&offer.queue).await {
            findings.add(&offer.queue, finding, Exit::Failed)?;
        }
    }
    if config.redis_url.is_some() {
        check_fleet(&config, &mut findings).await?;
    }
    Ok(findings.0)
}

async fn check_fleet(config: &Config, findings: &mut Findings) -> Result<()> {
    findings.add("RabbitMQ", fleet::queue(config).await.map(|_| "connected"), Exit::Refused)?;
    let store: std::sync::Arc<RedisStore> = match fleet::store(config).await {
        Ok(store) => store,
        Err(error) => return findings.add("Redis", Err::<&str, _>(error), Exit::Refused),
    };
    findings.add("Redis", store.condition().await?, Exit::Failed)?;
    let client = Client::new(store);
    let leader = client.has_leader().await?.then_some("one leads").ok_or("none leads; start `fanfold orchestrator`");
    findings.add("orchestrators", leader, Exit::Failed)?;

    let (runs, _) = client.runs(None, RUNS_LOOKED_AT).await?;
    let paused = Vec::from_iter(runs.iter().filter(|run| run.status.state == State::Paused));
    if let Some(Run { spec, status, .. }) = paused.first() {
        let count = paused.len();
        let reason = status.reason.as_deref().unwrap_or_default();
        print(format!("paused   runs that wait for `fanfold resume`: {count}, such as {}: {reason}", spec.id))?;
    }

    let workers = client.snapshot().await?.workers;
    let count = (!workers.live.is_empty()).then(|| format!("{} live", workers.live.len()));
    findings.add("workers", count.ok_or("none is live; start `fanfold worker`"), Exit::Failed)?;
    let incompatible = workers.live.iter().filter(|(_, registration)| !registration.is_compatible()).count();
    if incompatible > 0 {
        let problem = format!("{incompatible} are of a release that does not work with this one; upgrade the older");
        findings.add("workers", Err::<&str, _>(problem), Exit::Failed)?;
    }
    let queues = std::collections::BTreeSet::<QueueName>::from_iter(
        workers.offers().map(|offer| offer.queue.clone()).chain(config.offers().map(|offer| offer.queue)),
    );
    for queue in queues.iter().filter(|_| !workers.live.is_empty()) {
        let own = Vec::from_iter(workers.offers().filter(|offer| offer.queue == *queue));
        let finding = match own.first() {
            None => Err("no live worker offers it; check the workers' configuration"),
            Some(first)
                if own.iter().any(|offer| (&offer.limits, &offer.version) != (&first.limits, &first.version)) =>
            {
                Err("workers disagree on its model, version or limits; give them one configuration")
            }
            Some(_) => {
                Ok(format!("{} slots on {} workers", own.iter().map(|offer| offer.slots).sum::<u32>(), own.len()))
            }
        };
        findings.add(format!("queue {queue}"), finding, Exit::Failed)?;
    }
    Ok(())
}
