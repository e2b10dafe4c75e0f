//! What lines gain over a network, and what they must not cost.

use std::sync::Arc;
use std::time::Duration;

use fanfold::{Options, State};
use fanfold_common::failure::{Code, Failure};
use fanfold_common::slot::Outcome;
use fanfold_worker::fence::Fence::{Failure as OnFailure, Wait};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::faults::{WORKFLOW, plan};
use crate::store::Fence;
use crate::world::World;
use crate::{Verdict, for_seeds, simulate};

/// A call that has started.
#[derive(Clone, Copy)]
struct Start {
    index: u64,
    at: Instant,
    is_in_line: bool,
    losses: u32,
}

type Starts = Arc<Mutex<Vec<Start>>>;

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// A fleet with two workers and a round trip of 2 ms. `call` gives each index its milliseconds and its failure.
fn fleet(
    cap: usize,
    slots: u32,
    removed: Option<Fence>,
    call: impl Fn(u64) -> (u64, Option<Outcome>) + Send + Sync + 'static,
) -> (World, Starts) {
    let starts = Starts::default();
    let noted = starts.clone();
    let mut world = World::new(
        cap,
        removed,
        Arc::new(move |message, value| {
            let Some(index) = value.as_u64() else { return (Duration::ZERO, None) };
            let (is_in_line, losses) = (message.line.is_some(), message.attempt.losses);
            noted.lock().push(Start { index, at: Instant::now(), is_in_line, losses });
            let (took, failure) = call(index);
            (ms(took), failure)
        }),
    );
    *world.broker.weather.delay.lock() = ms(1);
    world.add_orchestrator();
    (0..2).for_each(|_| world.add_worker(slots));
    (world, starts)
}

async fn until_started(starts: &Starts, count: usize) {
    while starts.lock().len() < count {
        sleep(ms(1)).await;
    }
}

fn workflow() -> String {
    WORKFLOW.replace("retry:", "max_items: 9999, retry:")
}

fn require(holds: bool, broken: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err(broken()) }
}

#[test]
fn quick_items_keep_a_small_cap_full_with_one_message_each() {
    for_seeds(3, |seed| {
        simulate(seed, async || {
            let (world, starts) = fleet(16, 16, None, |_| (fastrand::u64(15..=25), None));
            world.finish(world.submit(&workflow(), &plan(1000), Options::default()).await).await?;
            let starts = starts.lock();
            let used = 800.0 * 20.0 / 16.0 / (starts[900].at - starts[100].at).as_millis() as f64;
            require(used > 0.97, || format!("{used} of the cap is in use"))?;
            let messages = *world.broker.published.lock();
            require(messages == 1001, || format!("{messages} messages"))
        })
    });
}

#[test]
fn slow_items_have_no_line() {
    let verdict: Verdict = simulate(0, async || {
        let (world, starts) = fleet(16, 16, None, |_| (200, None));
        world.finish(world.submit(&workflow(), &plan(100), Options::default()).await).await?;
        require(starts.lock().iter().all(|start| !start.is_in_line), || "one is in a line".into())
    });
    verdict.unwrap();
}

async fn fail_in_line(removed: Option<Fence>) -> Verdict {
    let bad = fastrand::u64(100..200);
    let failure = Outcome::Failed(Failure::new(Code::HttpStatus, ""));
    let (world, starts) = fleet(1, 1, removed, move |index| (1, (index == bad).then(|| failure.clone())));
    let (run, _) = world.finish(world.submit(&workflow(), &plan(300), Options::default()).await).await?;
    let starts = starts.lock();
    assert!(run.status.state == State::Failed && starts[bad as usize].is_in_line);
    require(starts.iter().map(|start| start.index).eq(0..=bad), || format!("{} calls, not {}", starts.len(), bad + 1))
}

#[test]
fn one_at_a_time_nothing_starts_after_a_failure() {
    for_seeds(6, |seed| simulate(seed, async || fail_in_line(None).await));
    assert!(simulate(0, async || fail_in_line(Some(Fence::OfWorker(OnFailure))).await).is_err());
}

#[test]
fn a_429_stops_the_lines_of_other_runs_and_an_ordinary_failure_does_not() {
    let failure = || Failure::new(Code::HttpStatus, "");
    let refusal = Outcome::Throttled { failure: failure(), retry_after_ms: Some(60_000) };
    for (outcome, stops) in [(refusal, true), (Outcome::Failed(failure()), false)] {
        let verdict: Verdict = simulate(0, async || {
            let call = move |index| (if index == 9999 { 50 } else { 1 }, (index == 9999).then(|| outcome.clone()));
            let (mut world, starts) = fleet(4, 4, None, call);
            world.workers.pop().unwrap().1.drain();
            let _large = world.submit(&workflow(), &plan(900), Options::default()).await;
            until_started(&starts, 200).await;
            let before = *world.broker.published.lock() - starts.lock().len();
            let _other = world.submit(&workflow(), &serde_json::json!([9999]), Options::default()).await;
            sleep(ms(10_000)).await;
            let starts = starts.lock();
            let ended = starts.iter().find(|start| start.index == 9999).unwrap().at + ms(50);
            let later = starts.iter().filter(|start| start.at > ended).count();
            let messages = *world.broker.published.lock();
            let is_right = before > 4 && if stops { later <= 4 } else { messages == 902 };
            require(is_right, || format!("{later} start later, of {messages} messages"))
        });
        verdict.unwrap();
    }
}

async fn wait_behind_a_slow_item(removed: Option<Fence>) -> Verdict {
    let (world, starts) = fleet(2, 1, removed, |index| (if index == 100 { 60_000 } else { 1 }, None));
    world.finish(world.submit(&workflow(), &plan(200), Options::default()).await).await?;
    let starts = starts.lock();
    let took = starts[starts.len() - 1].at - starts[0].at;
    require(starts.len() == 200 && took < ms(1000), || format!("{} calls start in {took:?}", starts.len()))
}

#[test]
fn items_behind_a_slow_one_go_to_a_free_worker() {
    for_seeds(6, |seed| simulate(seed, async || wait_behind_a_slow_item(None).await));
    assert!(simulate(0, async || wait_behind_a_slow_item(Some(Fence::OfWorker(Wait))).await).is_err());
}

#[test]
fn a_small_run_a_pause_and_a_cancel_wait_only_a_few_round_trips() {
    for_seeds(6, |seed| {
        simulate(seed, async || {
            let (world, starts) = fleet(fastrand::usize(1..9), 8, None, |_| (fastrand::u64(..4), None));
            let large = world.submit(&workflow(), &plan(2000), Options::default()).await;
            until_started(&starts, 200).await;
            let began = Instant::now();
            world.finish(world.submit("steps: {a: {sleep: {for: 0s}}}", &plan(0), Options::default()).await).await?;
            require(began.elapsed() < ms(80), || format!("a small run takes {:?}", began.elapsed()))?;

            let count = starts.lock().len();
            until_started(&starts, count + 100).await;
            let asked = Instant::now();
            let id = &large.spec.id;
            if fastrand::bool() { world.client.pause(id).await } else { world.client.cancel(id).await }.unwrap();
            sleep(ms(5000)).await;
            let last = *starts.lock().last().unwrap();
            require(last.is_in_line && last.at - asked < ms(60), || {
                format!("an item starts {:?} later", last.at - asked)
            })
        })
    });
}

#[test]
fn a_lost_workers_line_runs_again_with_no_line_and_no_loss() {
    for_seeds(6, |seed| {
        simulate(seed, async || {
            let (world, starts) = fleet(4, 4, None, |_| (2, None));
            let run = world.submit(&workflow(), &plan(300), Options::default()).await;
            until_started(&starts, 150).await;
            world.workers[0].0.crashed.cancel();
            let crashed = Instant::now();
            let (run, _) = world.finish(run).await?;
            let starts = starts.lock();
            let again = Vec::from_iter(starts.iter().filter(|start| start.at - crashed > ms(1400)));
            let is_blameless = again.iter().all(|start| !start.is_in_line && start.losses == 0);
            let is_right = run.status.state == State::Succeeded && again.len() > 2 && is_blameless;
            require(is_right, || format!("{} run again, {}", again.len(), run.status.state))
        })
    });
}

#[test]
fn a_killed_worker_holds_up_no_item_that_is_sent_after_its_mailbox_has_gone() {
    let verdict: Verdict = simulate(0, async || {
        let (world, starts) = fleet(4, 4, None, |_| (200, None));
        sleep(ms(600)).await;
        world.workers[0].0.crashed.cancel();
        let began = Instant::now();
        world.finish(world.submit(&workflow(), &plan(4), Options::default()).await).await?;
        let is_right = began.elapsed() < ms(800) && starts.lock().iter().all(|start| start.losses == 0);
        require(is_right, || format!("it takes {:?}", began.elapsed()))
    });
    verdict.unwrap();
}
