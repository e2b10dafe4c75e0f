//! Budgets, batches, outages and reuse, while processes fail.

use std::sync::Arc;
use std::time::Duration;

use fanfold::{Money, Options, Program, Resume, Run, State, to_json};
use fanfold_common::failure::{Code, Failure};
use fanfold_common::run::{Batch, Row};
use fanfold_common::slot::Outcome;
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::faults::strike_a_process;
use crate::link::up_to;
use crate::world::World;
use crate::{for_seeds, simulate};

fn fleet(cap: usize, longest_call_ms: u64) -> World {
    staffed(World::new(cap, None, Arc::new(move |_, _| (up_to(longest_call_ms), None))), cap)
}

fn staffed(mut world: World, cap: usize) -> World {
    for _ in 0..2 {
        world.add_orchestrator();
        world.add_worker(cap as u32);
    }
    world
}

async fn finish_through_faults(world: &mut World, run: Run) -> Result<Run, String> {
    for _ in 0..3 {
        sleep(up_to(1500)).await;
        strike_a_process(world);
    }
    Ok(world.finish(run).await?.0)
}

#[test]
fn no_fault_takes_the_calls_past_the_budget_or_hides_one_from_the_bill() {
    let workflow = "steps: {a: {for_each: '{{ input }}', llm: {prompt: 'x{{ item }}', max_tokens: 10000}}}";
    let dollars_a_call = 10_000.0;
    for_seeds(100, |seed| {
        simulate(seed, async || {
            let mut world = fleet(4, 500);
            let options = Options { budget: Some(Money::from_dollars(30.5 * dollars_a_call)), ..Options::default() };
            let run = world.submit(workflow, &json!(Vec::from_iter(0..50)), options).await;
            let status = finish_through_faults(&mut world, run).await?.status;
            let calls = world.observer.calls.lock().len();
            assert_eq!((status.state, status.spent.cost.dollars()), (State::Paused, 30.0 * dollars_a_call));
            assert!(calls <= 30 && calls >= status.tally.items_succeeded, "{calls} calls");
            Ok(())
        })
    });
}

async fn submit_batch(world: &World, workflow: &str, rows: impl Iterator<Item = usize>) -> Run {
    let mut submission = world.client.begin(&Program::parse(workflow).unwrap().bundle);
    for row in rows {
        submission.push_row(&Row(0, to_json(&row), None)).await.unwrap();
    }
    let batch = json!({"columns": [], "numeric_columns": [], "cells": false, "shared": {}});
    let batch: Batch = serde_json::from_str(&batch.to_string()).unwrap();
    submission.seal(Some(batch), Options::default()).await.unwrap()
}

/// The result of each row, without quotes.
async fn results(world: &World, run: &Run) -> Vec<usize> {
    let rows = world.client.finished_rows(&run.spec, 0..run.spec.rows).await.unwrap();
    rows.into_iter().map(|(.., result)| result.value.unwrap().get().trim_matches('"').parse().unwrap()).collect()
}

#[test]
fn a_batch_of_several_pages_keeps_each_result_with_its_row() {
    const ROWS: usize = 600;
    let workflow = "steps: {a: {sleep: {for: 0s, then: '{{ input }}'}}}\noutput: '{{ a }}'";
    for_seeds(6, |seed| {
        simulate(seed, async || {
            let mut world = fleet(32, 300);
            let run = submit_batch(&world, workflow, 0..ROWS).await;
            let mut run = finish_through_faults(&mut world, run).await?;
            if run.status.state != State::Succeeded {
                run = world.finish(world.client.resume(&run.spec.id, &Resume::default()).await.unwrap()).await?.0;
            }
            assert_eq!(results(&world, &run).await, Vec::from_iter(0..ROWS));
            assert_eq!(run.status.tally.rows_succeeded, ROWS);
            Ok(())
        })
    });
}

const ASK: &str = "steps: {a: {llm: {prompt: '{{ input }}'}}}\noutput: '{{ a }}'";

#[test]
fn an_hour_long_outage_fails_no_row_and_is_probed_about_once_a_minute() {
    const ROWS: usize = 300;
    for_seeds(2, |seed| {
        simulate(seed, async || {
            let down = Instant::now() + up_to(1000);
            let up = down + Duration::from_secs(3600);
            let behaviour = move |_: &_, _: &_| {
                let failure = Outcome::retryable(Failure::new(Code::Connection, "down"));
                (up_to(300), (down..up).contains(&Instant::now()).then_some(failure))
            };
            let mut world = staffed(World::new(16, None, Arc::new(behaviour)), 16);
            let run = submit_batch(&world, ASK, 0..ROWS).await;
            let run = finish_through_faults(&mut world, run).await?;
            assert_eq!(results(&world, &run).await, Vec::from_iter(0..ROWS));
            let extra = world.observer.calls.lock().len() - ROWS;
            assert!((55..200).contains(&extra) && up.elapsed() < Duration::from_secs(90), "{extra} calls");
            Ok(())
        })
    });
}

#[test]
fn bad_rows_with_none_left_to_compare_them_with_fail_within_a_minute() {
    let verdict = simulate(0, async || {
        let behaviour = |_: &_, row: &serde_json::Value| {
            let failure = Outcome::retryable(Failure::new(Code::Connection, "bad row"));
            (Duration::from_millis(50), (row.as_str().unwrap().len() > 1).then_some(failure))
        };
        let world = staffed(World::new(4, None, Arc::new(behaviour)), 4);
        world.finish(submit_batch(&world, ASK, 0..10).await).await?;
        let began = Instant::now();
        let (run, _) = world.finish(submit_batch(&world, ASK, 0..13).await).await?;
        assert_eq!((run.status.state, run.status.tally.rows_failed), (State::Partial, 3));
        assert!(began.elapsed() < Duration::from_secs(60));
        crate::Verdict::Ok(())
    });
    verdict.unwrap();
}

#[test]
fn a_long_outage_on_the_last_rows_fills_in_no_fallback_and_no_null() {
    for workflow in [
        "steps: {a: {fallback: 0, llm: {prompt: '{{ input }}'}}}\noutput: '{{ a }}'",
        "steps: {a: {fallback: 0, steps: {b: {llm: {prompt: '{{ input }}'}}}, output: '{{ b }}'}}\noutput: '{{ a }}'",
        "steps: {a: {repeat: 1, on_error: continue, llm: {prompt: '{{ input }}'}}}\noutput: '{{ a[0] or 0 }}'",
        "on_error: continue\nsteps: {a: {llm: {prompt: '{{ input }}'}}}\noutput: '{{ 0 if errors.a else input }}'",
    ] {
        let verdict = simulate(0, async || {
            let up = Instant::now() + Duration::from_secs(600);
            let behaviour = move |_: &_, row: &serde_json::Value| {
                let is_down = row.as_str().unwrap().len() > 1 && Instant::now() < up;
                (Duration::from_millis(50), is_down.then(|| Outcome::retryable(Failure::new(Code::Connection, "down"))))
            };
            let world = staffed(World::new(1, None, Arc::new(behaviour)), 1);
            let (run, _) = world.finish(submit_batch(&world, workflow, 1..13).await).await?;
            assert_eq!(results(&world, &run).await, Vec::from_iter(1..13), "{workflow}");
            crate::Verdict::Ok(())
        });
        verdict.unwrap();
    }
}

#[test]
fn no_takeover_buys_again_what_a_kept_run_or_an_equal_item_has() {
    for_seeds(10, |seed| {
        simulate(seed, async || {
            let mut world = fleet(8, 1000);
            world.finish(submit_batch(&world, ASK, 0..20).await).await?;
            let rows = || (0..600).map(|row| row % 60);
            let run = submit_batch(&world, &ASK.replace("llm", "dedupe: true, llm"), rows()).await;
            for _ in 0..3 {
                sleep(up_to(1500)).await;
                world.orchestrators.remove(0).0.crashed.cancel();
                world.add_orchestrator();
            }
            let (run, _) = world.finish(run).await?;
            assert_eq!(results(&world, &run).await, Vec::from_iter(rows()));
            assert_eq!(world.observer.calls.lock().len(), 60);
            Ok(())
        })
    });
}
