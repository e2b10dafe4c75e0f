use fanfold::{Options, Program, to_json};
use serde_json::json;

use crate::rig::{NO_OP, Rig, fan_out, median_of, medians_of, report, texts, timed};

fn compare(what: &str, [small, large]: [f64; 2]) {
    report(what, large, &format!("items/s, {:.2} × the rate at a tenth the size", large / small));
}

fn items(rig: &Rig, workers: usize, count: usize) -> impl Fn() -> f64 {
    move || rig.on_fleet(1024, workers, |_| rig.rate(1, NO_OP, count))
}

pub fn million_items(rig: &Rig) {
    compare("1,000,000 items", medians_of(3, [&items(rig, 2, 100_000), &items(rig, 2, 1_000_000)]));
}

pub fn many_workers(rig: &Rig) {
    compare("50 workers", medians_of(3, [&items(rig, 5, 50_000), &items(rig, 50, 50_000)]));
}

pub fn large_results(rig: &Rig) {
    let large = json!(vec!["x".repeat(100_000); 500]);
    let rate = || rig.on_fleet(256, 2, |_| 50.0 / rig.time_run(1, &fan_out(NO_OP), &large, &large));
    report("Inputs and results of 100 KB", median_of(3, rate), "MB/s");
}

pub fn many_runs(rig: &Rig) {
    let concurrent = |runs: usize| {
        let (client, program, input) = (rig.client(), Program::parse(&fan_out(NO_OP)).unwrap(), to_json(&texts(100)));
        let one = async |_| {
            client
                .finish(client.submit(&program.bundle, input.clone(), Options::default()).await.unwrap())
                .await
                .unwrap()
        };
        let (seconds, finished) = timed(|| rig.runtime.block_on(futures::future::join_all((0..runs).map(one))));
        assert!(finished.into_iter().all(|(_, result)| result.unwrap().value.unwrap().get() == input.get()));
        (runs * 100) as f64 / seconds
    };
    let runs = |count| move || rig.on_fleet(1024, 2, |_| concurrent(count));
    compare("1,000 concurrent runs of 100 items", medians_of(3, [&runs(100), &runs(1000)]));
}

pub fn million_rows(rig: &Rig) {
    let used = || rig.redis::<redis::InfoDict>(&["INFO", "memory"]).get::<f64>("used_memory").unwrap();
    for is_fleet in [true, false] {
        let mode = if is_fleet { "fleet" } else { "local mode" };
        let [(small, ..), (large, command, orchestrator, bytes)] = [100_000, 1_000_000].map(|count| {
            rig.local(1024, "");
            let (fleet, before) = (is_fleet.then(|| rig.fleet(1024, 2, "")), used());
            rig.write_rows(count);
            let (seconds, peak) = timed(|| rig.start_rows("").finish());
            rig.check_rows(count);
            (
                count as f64 / seconds,
                peak,
                fleet.and_then(|fleet| fleet.orchestrator.megabytes("VmHWM")),
                (used() - before) / count as f64,
            )
        });
        compare(&format!("1,000,000 rows, {mode}"), [small, large]);
        report("  most memory of the command", command, "MB");
        if let Some(orchestrator) = orchestrator {
            report("  most memory of the orchestrator", orchestrator, "MB");
            report("  Redis, for a row of 200 bytes with an item's and a row's result of 200", bytes, "bytes");
        }
    }
}

pub fn other_shapes(rig: &Rig) {
    let providers = String::from_iter(
        (0..50).map(|at| format!("[providers.p{at}]\nbase_url = 'http://{}/v1'\nmodel = 'm'\n", rig.provider.address)),
    );
    let _fleet = rig.fleet(256, 2, &providers);
    let inner = (0..13).fold(NO_OP.to_owned(), |inner, _| format!("steps: {{a: {{{inner}}}}}, output: '{{{{ a }}}}'"));
    let deep = format!("steps: {{a: {{{inner}}}}}\n    output: '{{{{ a }}}}'");
    report("Each item 15 groups deep", rig.rate(3, &deep, 10_000), "items/s");
    let [one, many] = ["p0", "'p{{ index % 50 }}'"]
        .map(|provider| rig.rate(3, &format!("llm: {{prompt: '{{{{ item }}}}', provider: {provider}}}"), 10_000));
    report("`llm` over 50 providers", many, &format!("calls/s, {:.2} × the rate with one", many / one));
}
