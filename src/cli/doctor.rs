//! `doctor`: checks the settings, the servers, the fleet and the providers, and sends one item through a fleet. It calls
//! no model.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use anyhow::Result;
use fanfold::{Actions, Capacity, Client, Config, Executor, Options, Program, Run, State, fleet, to_json};
use fanfold_common::action::QueueName;
use fanfold_common::waiting::{Obstacle, WaitReason};
use fanfold_orchestrator::intake;
use fanfold_store::redis::RedisStore;

use super::{Exit, print};

const RUNS_LOOKED_AT: usize = 1000;
const TRIAL: &str = "steps: {trial: {sleep: {for: 0s}}}";
const TRIAL_PATIENCE: Duration = Duration::from_secs(5);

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
    let offers = actions.offers();
    let probes = futures::future::join_all(offers.iter().map(|offer| actions.probe(&offer.queue))).await;
    for (offer, finding) in offers.iter().zip(probes) {
        if let Some(finding) = finding {
            findings.add(&offer.queue, finding, Exit::Failed)?;
        }
    }
    if config.redis_url.is_some() {
        check_fleet(&config, &mut findings).await?;
    }
    Ok(findings.0)
}

async fn check_fleet(config: &Config, findings: &mut Findings) -> Result<()> {
    match fleet::queue(config).await {
        Ok(queue) => {
            findings.add("RabbitMQ", queue.try_publishing().await.map(|()| "it takes messages"), Exit::Failed)?
        }
        Err(error) => findings.add("RabbitMQ", Err::<&str, _>(error), Exit::Refused)?,
    }
    let store: std::sync::Arc<RedisStore> = match fleet::store(config).await {
        Ok(store) => store,
        Err(error) => return findings.add("Redis", Err::<&str, _>(error), Exit::Refused),
    };
    findings.add("Redis", store.condition().await?, Exit::Failed)?;
    if let Err(error) = store.check_permissions().await {
        return findings.add("Redis", Err::<&str, _>(error), Exit::Refused);
    }
    let client = Client::new(store);
    let has_leader = client.has_leader().await?;
    let leader = has_leader.then_some("one leads").ok_or("none leads; start `fanfold orchestrator`");
    findings.add("orchestrators", leader, Exit::Failed)?;

    let (runs, _) = client.runs(None, RUNS_LOOKED_AT).await?;
    let paused = Vec::from_iter(runs.iter().filter(|run| run.status.state == State::Paused));
    if let Some(Run { spec, status, .. }) = paused.first() {
        let count = paused.len();
        let reason = status.reason.as_deref().unwrap_or_default();
        print(format!("paused   runs that wait for `fanfold resume`: {count}, such as {}: {reason}", spec.id))?;
    }

    let stuck = runs
        .iter()
        .filter_map(|run| Some((run.status.waiting.as_ref().filter(|it| it.needs_attention())?.to_string(), run)));
    for (reason, run) in BTreeMap::from_iter(stuck) {
        findings.add(format!("run {}", run.spec.id), Err::<&str, _>(reason), Exit::Failed)?;
    }

    let workers = client.snapshot().await?.workers;
    let count = (!workers.live.is_empty()).then(|| format!("{} live", workers.live.len()));
    findings.add("workers", count.ok_or("none is live; start `fanfold worker`"), Exit::Failed)?;
    let incompatible = workers.live.iter().filter(|(_, registration)| !registration.is_compatible()).count();
    if incompatible > 0 {
        let problem = format!("{incompatible} are of a release that does not work with this one; upgrade the older");
        findings.add("workers", Err::<&str, _>(problem), Exit::Failed)?;
    }
    let unreachable = workers.live.iter().filter(|(_, it)| it.is_compatible() && it.mailbox.is_none()).count();
    if unreachable > 0 && unreachable == workers.live.len() {
        findings.add(
            "workers",
            Err::<&str, _>("none takes items; they are draining, or cannot use RabbitMQ"),
            Exit::Failed,
        )?;
    }
    let queues = std::collections::BTreeSet::<QueueName>::from_iter(
        workers.offers().map(|offer| offer.queue.clone()).chain(config.offers().map(|offer| offer.queue)),
    );
    for queue in queues.iter().filter(|_| !workers.live.is_empty()) {
        let own = Vec::from_iter(workers.offers().filter(|offer| offer.queue == *queue));
        let finding = match own.first() {
            None => Err("no live worker offers it; check the workers' configuration".into()),
            _ if let Some(cause) = own.iter().find_map(|offer| offer.withdrawn.as_ref()) => {
                let count = own.iter().filter(|offer| offer.withdrawn.is_some()).count();
                Err(format!("{count} of {} workers have withdrawn it, until it starts for an item: {cause}", own.len()))
            }
            Some(first)
                if own.iter().any(|offer| (&offer.limits, &offer.version) != (&first.limits, &first.version)) =>
            {
                Err("workers disagree on its model, version or limits; give them one configuration".into())
            }
            Some(_) => {
                Ok(format!("{} slots on {} workers", own.iter().map(|offer| offer.slots).sum::<u32>(), own.len()))
            }
        };
        findings.add(format!("queue {queue}"), finding, Exit::Failed)?;
    }
    if has_leader && !workers.live.is_empty() {
        findings.add("a trial item", send_an_item(&client).await, Exit::Failed)?;
    }
    for queue in config.workflows.values().filter_map(|workflow| workflow.queue.as_ref()).filter(|_| has_leader) {
        let finding = async { anyhow::Ok(intake::condition(&fleet::broker(config)?, &client, queue).await?) };
        findings.add(format!("intake {queue}"), finding.await, Exit::Failed)?;
    }
    Ok(())
}

/// Its run is deleted afterwards.
async fn send_an_item(client: &Client) -> Result<&'static str> {
    let options = Options { name: "doctor".into(), priority: i32::MAX, ..Options::default() };
    let run = client.submit(&Program::parse(TRIAL)?.bundle, to_json(&()), options).await?;
    let id = run.spec.id.clone();
    let waited = client.wait_up_to(run, TRIAL_PATIENCE, Run::is_inactive).await;
    client.delete(&id).await?;
    let status = waited?.status;
    match status.waiting {
        _ if status.state == State::Succeeded => Ok("it went through the fleet"),
        Some(WaitReason::Obstacle(Obstacle::Cap(_) | Obstacle::DefaultConcurrency | Obstacle::WorkersFull, _)) => {
            Ok("it waits its turn, as the fleet is busy")
        }
        Some(reason) => anyhow::bail!("it waits: {reason}"),
        None => anyhow::bail!("it did not come back; check the logs of the orchestrators and the workers"),
    }
}
