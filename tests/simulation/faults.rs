//! Several runs through random faults.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use fanfold::{Options, Resume, Run, State};
use fanfold_common::failure::{Code, Failure};
use fanfold_common::slot::Outcome;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::link::up_to;
use crate::store::Fence;
use crate::world::{LEASE, World};
use crate::{Verdict, for_seeds, simulate};

pub const WORKFLOW: &str = "
steps:
  parts: {for_each: '{{ input }}', retry: {attempts: 2, backoff: 50ms}, sleep: {for: 0s, then: '{{ item }}'}}
  merged: {sleep: {for: 0s, then: '{{ parts }}'}}
output: '{{ merged }}'
";

pub fn plan(count: usize) -> Value {
    json!(Vec::from_iter(0..count))
}

/// What a scenario has most of.
#[derive(Clone, Copy, PartialEq)]
enum Focus {
    Everything,
    /// Many quick items wait in lines, now and then behind one that is slow.
    Lines,
    Messages,
    Rollbacks,
}

/// Returns the calls that were made.
async fn scenario(focus: Focus, removed: Option<Fence>) -> Result<String, String> {
    let is_quick = focus == Focus::Lines;
    let longest = if is_quick { [2, 10][fastrand::usize(..2)] } else { [20, 300, 300, 5000][fastrand::usize(..4)] };
    let (flaky, most_items) = if is_quick { (37, 70) } else { (5, 9) };
    let mut world = World::new(
        fastrand::usize(1..6),
        removed,
        Arc::new(move |message, value| {
            let is_flaky = value.as_u64().is_some_and(|index| index % flaky == 3) && message.attempt.number == 1;
            let is_slow = is_quick && fastrand::u8(..60) == 0;
            (
                up_to(if is_slow { 400 } else { longest }),
                is_flaky.then(|| Outcome::retryable(Failure::new(Code::Connection, ""))),
            )
        }),
    );
    (0..2).for_each(|_| world.add_orchestrator());
    (0..2).for_each(|_| world.add_worker(fastrand::u32(1..5)));
    let mut runs = Vec::new();
    for _ in 0..fastrand::usize(1..4) {
        let options =
            Options { jobs: NonZeroU32::new(fastrand::u32(..3)), priority: fastrand::i32(0..2), ..Options::default() };
        let count = fastrand::usize(1..most_items);
        let gate = Some(fastrand::usize(1..9)).filter(|gate| *gate < 4);
        let limit = gate.map(|gate| format!("concurrency: {gate}, ")).unwrap_or_default();
        let run = world.submit(&WORKFLOW.replace("retry:", &(limit + "retry:")), &plan(count), options).await;
        world.observer.gates.lock().extend(gate.map(|gate| (run.spec.key, gate)));
        runs.push((run, count));
    }

    *world.broker.weather.faults.lock() = [0.0, 0.005, 0.03][fastrand::usize(..3)];
    *world.broker.weather.message_faults.lock() = match focus {
        Focus::Messages => 0.6,
        _ => [0.0, 0.03][fastrand::usize(..2)],
    };
    *world.broker.weather.delay.lock() = up_to(1);
    for _ in 0..fastrand::usize(..8) {
        sleep(up_to(longest.clamp(60, 1500))).await;
        strike(&mut world, &runs[fastrand::usize(..runs.len())].0, focus).await;
    }
    if focus == Focus::Messages {
        sleep(5 * LEASE).await;
    }
    *world.broker.weather.faults.lock() = 0.0;
    *world.broker.weather.message_faults.lock() = 0.0;

    for (run, count) in runs {
        let (mut run, mut result) = world.finish(run).await?;
        // A request that was rolled back or made late, or an item that met four lost workers, leaves it to be resumed.
        while run.status.state != State::Succeeded {
            let is_explained = run.status.state != State::Failed
                || result.is_some_and(|result| result.errors[0].code == Code::WorkerLost);
            world.observer.expect(is_explained, "a run fails for no reason", &run.status);
            (run, result) = world.finish(world.client.resume(&run.spec.id, &Resume::default()).await.unwrap()).await?;
        }
        let value = result.and_then(|result| result.value).map(|json| json.to_string());
        world.observer.expect(value == Some(plan(count).to_string()), "results are lost or out of order", value);
        let calls = world.observer.calls.lock();
        let merges = calls.iter().filter(|(key, path, _)| *key == run.spec.key && path.as_str() == "merged");
        let whole = json!({"sleep": {"micros": 0, "then": plan(count)}}).to_string();
        let is_whole = merges
            .map(|(.., action)| *action == fanfold_common::ids::Digest::of(whole.as_bytes()))
            .reduce(|a, b| a && b);
        world.observer.expect(is_whole == Some(true), "the merge is released without every part", run.spec.key);
    }
    world.observer.verdict().map(|()| format!("{:?}", world.observer.calls.lock()))
}

async fn strike(world: &mut World, run: &Run, focus: Focus) {
    match if focus == Focus::Rollbacks { fastrand::u8(7..=9) } else { fastrand::u8(..13) } {
        0..=8 => strike_a_process(world),
        9 => {
            let copy = world.server.current().copy().unwrap();
            sleep(up_to(1000)).await;
            world.server.roll_back_to(copy);
            world.observer.filled.lock().clear();
        }
        10 => drop(world.client.pause(&run.spec.id).await.unwrap()),
        11 => drop(world.client.cancel(&run.spec.id).await.unwrap()),
        _ => drop(world.client.resume(&run.spec.id, &Resume::default()).await.unwrap()),
    }
}

/// The store loses nothing by any of these.
pub fn strike_a_process(world: &mut World) {
    let one = fastrand::usize(..2);
    match fastrand::u8(..9) {
        fault @ 0..=2 => {
            let (link, shutdown) = world.workers.swap_remove(one);
            match fault {
                0 => link.crashed.cancel(),
                1 => shutdown.drain(),
                _ => shutdown.hand_back(),
            }
            world.add_worker(fastrand::u32(1..5));
        }
        fault @ 3..=4 => {
            let (link, shutdown) = world.orchestrators.swap_remove(one);
            if fault == 3 { link.crashed } else { shutdown }.cancel();
            world.add_orchestrator();
        }
        5 => world.workers[one].0.cut_for(up_to(5000)),
        6 => world.workers[one].0.cut_store_for(up_to(5000)),
        7 => world.orchestrators[one].0.cut_for(up_to(5000)),
        _ => world.broker.restart(),
    }
}

fn history(seed: u64) -> Result<String, String> {
    let focus = match seed % 10 {
        0 => Focus::Lines,
        1 => Focus::Messages,
        2 => Focus::Rollbacks,
        _ => Focus::Everything,
    };
    simulate(seed, async || scenario(focus, None).await)
}

#[test]
fn the_promises_hold_through_any_faults() {
    for_seeds(1500, |seed| history(seed).map(drop));
}

#[test]
fn a_seed_always_gives_the_same_history() {
    for seed in 0..20 {
        assert_eq!(history(seed), history(seed));
    }
}

#[test]
fn taking_out_any_fence_breaks_a_promise() {
    use fanfold_worker::fence::Fence::{GivenUp, Leader, Order, Width};
    for (fence, focus) in [
        (Fence::Epoch, Focus::Everything),
        (Fence::Report, Focus::Everything),
        (Fence::Revoke, Focus::Everything),
        (Fence::Lease, Focus::Everything),
        (Fence::Quiet, Focus::Rollbacks),
        (Fence::OfWorker(Order), Focus::Messages),
        (Fence::OfWorker(GivenUp), Focus::Messages),
        (Fence::OfWorker(Leader), Focus::Messages),
        (Fence::OfWorker(Width), Focus::Lines),
    ] {
        let broken = |seed, removed| simulate(seed, async || scenario(focus, removed).await).err();
        let caught = (0..5000).find_map(|seed| Some((seed, broken(seed, Some(fence))?)));
        let (seed, cause) = caught.unwrap_or_else(|| panic!("nothing depends on the {fence:?} fence"));
        assert_eq!(broken(seed, None), None);
        println!("without {fence:?}, seed {seed}: {}", cause.split(':').next().unwrap());
    }
}

#[test]
fn an_item_that_runs_for_hours_runs_once_and_takes_one_slot() {
    let verdict: Verdict = simulate(0, async || {
        let mut world =
            World::new(2, None, Arc::new(|_, value| (Duration::from_secs(if value == 0 { 4000 } else { 400 }), None)));
        world.add_orchestrator();
        world.add_worker(2);
        let (run, _) = world.finish(world.submit(WORKFLOW, &plan(9), Options::default()).await).await?;
        let seconds = (run.status.ended_ms.unwrap() - 1_800_000_000_000) / 1000;
        assert_eq!((run.status.state, world.observer.calls.lock().len(), seconds), (State::Succeeded, 10, 4400));
        Ok(())
    });
    verdict.unwrap();
}

#[test]
fn a_worker_that_has_not_heard_that_it_joined_is_sent_nothing() {
    let verdict: Verdict = simulate(0, async || {
        let mut world = World::new(1, None, Arc::new(|_, _| (Duration::ZERO, None)));
        world.add_orchestrator();
        world.add_worker(1);
        *world.workers[0].0.loses_renewals.lock() = true;
        let run = world.submit(WORKFLOW, &plan(1), Options::default()).await;
        sleep(5 * LEASE).await;
        assert_eq!(*world.broker.published.lock(), 0);
        *world.workers[0].0.loses_renewals.lock() = false;
        world.finish(run).await.map(|(run, _)| assert_eq!(run.status.state, State::Succeeded))
    });
    verdict.unwrap();
}

/// One of two workers is cut off before a run begins, and is sent half of its calls.
async fn pay_through_a_partition(removed: Option<Fence>) -> Verdict {
    let mut world = World::new(4, removed, Arc::new(|_, _| (Duration::from_millis(200), None)));
    world.add_orchestrator();
    (0..2).for_each(|_| world.add_worker(4));
    sleep(Duration::from_secs(1)).await;
    world.workers[0].0.cut_store_for(Duration::from_secs(60));
    let workflow = "steps: {a: {for_each: '{{ input }}', llm: {prompt: 'p{{ item }}', max_tokens: 1}}}";
    let (run, _) = world.finish(world.submit(workflow, &plan(4), Options::default()).await).await?;
    let paid = (world.observer.calls.lock().len(), run.status.spent.output_tokens);
    if paid == (4, 4) { Ok(()) } else { Err(format!("calls and tokens charged: {paid:?}")) }
}

#[test]
fn a_worker_that_is_cut_off_makes_no_call_to_a_model_and_none_is_charged() {
    simulate(0, async || pay_through_a_partition(None).await).unwrap();
    let fence = Fence::OfWorker(fanfold_worker::fence::Fence::Start);
    simulate(0, async || pay_through_a_partition(Some(fence)).await).unwrap_err();
}

#[test]
fn a_broker_that_takes_a_whole_lease_still_carries_a_run() {
    let verdict: Verdict = simulate(0, async || {
        let mut world = World::new(2, None, Arc::new(|_, _| (Duration::ZERO, None)));
        *world.broker.latency.lock() = LEASE;
        world.add_orchestrator();
        world.add_worker(2);
        let (run, _) = world.finish(world.submit(WORKFLOW, &plan(6), Options::default()).await).await?;
        assert_eq!((run.status.state, world.observer.calls.lock().len()), (State::Succeeded, 7));
        Ok(())
    });
    verdict.unwrap();
}

#[test]
fn fifteen_minutes_of_429s_pause_the_run() {
    let verdict: Verdict = simulate(0, async || {
        let throttled = Outcome::Throttled { failure: Failure::new(Code::HttpStatus, ""), retry_after_ms: None };
        let mut world = World::new(1, None, Arc::new(move |_, _| (Duration::ZERO, Some(throttled.clone()))));
        world.add_orchestrator();
        world.add_worker(1);
        let (run, _) = world.finish(world.submit(WORKFLOW, &plan(3), Options::default()).await).await?;
        assert_eq!(
            (run.status.state, run.status.tally.items_failed, world.observer.calls.lock().len()),
            (State::Paused, 0, 20)
        );
        Ok(())
    });
    verdict.unwrap();
}
