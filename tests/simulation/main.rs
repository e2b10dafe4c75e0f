//! The real orchestrator and worker on simulated time, over a store and a broker that fail as a seed decides.
//!
//! `SEEDS=N` sets how many seeds each test tries, and `SEED=N` runs one.

mod batches;
mod broker;
mod faults;
mod lines;
mod link;
mod observer;
mod overload;
mod store;
mod workflows;
mod world;

use std::panic::catch_unwind;
use std::sync::atomic::{AtomicU64, Ordering};

/// A broken promise.
type Verdict = Result<(), String>;

/// One seed always gives the same history: there is one thread, time is virtual, and all randomness is `fastrand`'s.
/// That rules out `select!` without `biased`, and several waiters on one `watch` channel.
fn simulate<T>(seed: u64, scenario: impl AsyncFnOnce() -> T) -> T {
    fastrand::seed(seed);
    tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap().block_on(scenario())
}

fn for_seeds(usual: u64, scenario: impl Fn(u64) -> Verdict + Sync + std::panic::RefUnwindSafe) {
    let setting = |name| std::env::var(name).ok().map(|value| value.parse::<u64>().unwrap());
    let seeds = setting("SEED").map_or(0..setting("SEEDS").unwrap_or(usual), |seed| seed..seed + 1);
    let next = AtomicU64::new(seeds.start);
    std::thread::scope(|threads| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            threads.spawn(|| {
                while let Some(seed) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|seed| seeds.contains(seed)) {
                    if let Err(broken) = catch_unwind(|| scenario(seed)).unwrap_or(Err("it panicked".into())) {
                        next.store(seeds.end, Ordering::Relaxed);
                        panic!("SEED={seed}: {broken}");
                    }
                }
            });
        }
    });
}
