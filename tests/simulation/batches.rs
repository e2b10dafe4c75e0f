//! A budget, and a batch of several pages, while processes fail.

use std::sync::Arc;

use fanfold::{Money, Options, Program, Resume, Run, State, to_json};
use fanfold_common::run::{Batch, Row};
use serde_json::json;
use tokio::time::sleep;

use crate::faults::strike_a_process;
use crate::link::up_to;
use crate::world::World;
use crate::{for_seeds, simulate};

fn fleet(cap: usize, longest_call_ms: u64) -> World {
    let mut world = World::new(cap, None, Arc::new(move |_, _| (up_to(longest_call_ms), None)));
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

#[test]
fn a_batch_of_several_pages_keeps_each_result_with_its_row() {
    const ROWS: usize = 600;
    let program = Program::parse("steps: {a: {sleep: {for: 0s, then: '{{ input }}'}}}\noutput: '{{ a }}'").unwrap();
    let bundle = program.bundle;
    for_seeds(6, |seed| {
        simulate(seed, async || {
            let mut world = fleet(32, 300);
            let mut submission = world.client.begin(&bundle);
            for row in 0..ROWS {
                submission.push_row(&Row(row as u64, to_json(&row), None)).await.unwrap();
            }
            let batch = json!({"columns": [], "numeric_columns": [], "cells": false, "shared": {}});
            let batch: Batch = serde_json::from_str(&batch.to_string()).unwrap();
            let run = submission.seal(Some(batch), Options::default()).await.unwrap();
            let mut run = finish_through_faults(&mut world, run).await?;
            if run.status.state != State::Succeeded {
                run = world.finish(world.client.resume(&run.spec.id, &Resume::default()).await.unwrap()).await?.0;
            }
            let rows = world.client.finished_rows(&run.spec, 0..ROWS).await.unwrap();
            let results = Vec::from_iter(rows.into_iter().map(|(.., result)| result.value.unwrap().to_string()));
            assert_eq!(results, Vec::from_iter((0..ROWS).map(|row| row.to_string())));
            assert_eq!(run.status.tally.rows_succeeded, ROWS);
            Ok(())
        })
    });
}
