//! Times Fanfold beside its peers, on the same servers in the same run, and checks every result and its order.
//!
//! Arguments name the scenarios to run; with none, all do.

mod bull;
mod provider;
mod relay;
mod rig;
mod scenarios;
#[expect(dead_code, reason = "only the tests start clusters")]
#[path = "../../tests/support/servers.rs"]
mod servers;

use self::rig::Rig;
use self::scenarios::{actions, enrich, language, latency, operations, scale, throughput};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

type Scenario = fn(&Rig);

/// These run twice: on loopback, and with 1 ms added to each round trip to both servers, for the peers too.
const ALSO_DELAYED: [&str; 8] =
    ["fan-out", "small-cap", "slots", "latency", "million", "workers", "large", "fleet-exec"];

const SCENARIOS: [(&str, Scenario); 24] = [
    ("enrich", enrich::beside_peers),
    ("cache", enrich::cache),
    ("fan-out", throughput::fan_out),
    ("other-peers", throughput::other_peers),
    ("small-cap", throughput::small_cap),
    ("slots", throughput::slots_in_use),
    ("local", throughput::local),
    ("latency", latency::small_run),
    ("fairness", latency::behind_a_batch),
    ("exec", actions::exec),
    ("fleet-exec", actions::exec_on_a_fleet),
    ("calls", actions::calls),
    ("limits", actions::provider_limits),
    ("tables", actions::tables),
    ("language", language::growth),
    ("million", scale::million_items),
    ("workers", scale::many_workers),
    ("runs", scale::many_runs),
    ("large", scale::large_results),
    ("rows", scale::million_rows),
    ("shapes", scale::other_shapes),
    ("interfaces", operations::interfaces),
    ("recovery", operations::recovery),
    ("footprint", operations::footprint),
];

fn main() {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["bull-worker", url] => bull::work(url),
        [enrich::ISOLATED] => enrich::isolated(),
        ref wanted => {
            assert!(
                wanted.iter().all(|name| SCENARIOS.iter().any(|(known, _)| known == name)),
                "choose from {:?}",
                SCENARIOS.map(|(name, _)| name)
            );
            let rig = Rig::start();
            for (name, scenario) in SCENARIOS.iter().filter(|(name, _)| wanted.is_empty() || wanted.contains(name)) {
                println!("\n{name}");
                scenario(&rig);
                if ALSO_DELAYED.contains(name) {
                    println!("{name}, with 1 ms");
                    rig.with_delay(*scenario);
                }
            }
        }
    }
}
