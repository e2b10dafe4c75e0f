//! More runs than the fleet can finish.

use std::sync::Arc;
use std::time::Duration;

use fanfold::{Options, State};
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::simulate;
use crate::world::World;

const CAP: usize = 3;
const SECONDS: u32 = 12;
const ITEM: Duration = Duration::from_millis(200);
const CHAIN: &str =
    "steps: {a: {sleep: {for: 0s}}, b: {needs: [a], sleep: {for: 0s}}, c: {needs: [b], sleep: {for: 0s}}}";

fn fleet() -> World {
    let mut world = World::new(CAP, None, Arc::new(|_, _| (ITEM, None)));
    world.add_orchestrator();
    world.add_worker(CAP as u32);
    world
}

fn fan_out(width: usize) -> String {
    format!("steps: {{a: {{repeat: {width}, max_items: {width}, sleep: {{for: 0s}}}}}}")
}

#[test]
fn finished_runs_keep_to_nine_tenths_of_capacity_at_any_load() {
    for (workflow, items, per_second) in [(CHAIN.into(), 3, 6), (CHAIN.into(), 3, 15), (fan_out(5), 5, 9)] {
        simulate(1, async || {
            let world = fleet();
            for _ in 0..SECONDS * per_second {
                world.submit(&workflow, &json!({}), Options::default()).await;
                sleep(Duration::from_secs(1) / per_second).await;
            }
            let (runs, _) = world.client.runs(None, 10_000).await.unwrap();
            let finished = runs.iter().filter(|run| run.status.state == State::Succeeded).count();
            let capacity = f64::from(SECONDS) / ITEM.as_secs_f64() * CAP as f64 / f64::from(items);
            assert!(finished as f64 >= 0.9 * capacity, "{finished} of {capacity} at {per_second} a second");
        });
    }
}

#[test]
fn a_small_run_passes_large_ones_that_outnumber_the_cap() {
    simulate(1, async || {
        let world = fleet();
        for _ in 0..2 * CAP {
            world.submit(&fan_out(1000), &json!({}), Options::default()).await;
        }
        sleep(Duration::from_secs(60)).await;
        let began = Instant::now();
        world.finish(world.submit(CHAIN, &json!({}), Options::default()).await).await.unwrap();
        assert!(began.elapsed() < 7 * ITEM, "{:?}", began.elapsed());
    });
}
