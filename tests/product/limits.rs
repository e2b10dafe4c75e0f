//! Limits that nobody has set. How closely they are met is simulated in the engine, and measured by the benchmark.

use std::process::Command;

use serde_json::json;

use crate::harness::{CALLS, Site, calls, names};
use crate::in_both_modes;
use crate::models::{prompt, says, with_model};
use crate::outages::ASK;

in_both_modes! {
    fn a_providers_calls_grow_past_32_and_the_limit_is_shown(site) {
        site.cap = 0;
        with_model(site, "");
        site.witness.answer(|call| says(prompt(call)).after(500).header("x-ratelimit-limit-requests", 30_000));
        assert_eq!(site.batch(ASK, &names(400), "--id r").column(0), names(400));
        assert!(site.witness.peak() > 32);
        assert_eq!(site.status("r")["limits"]["provider.default"]["rpm"], 30_000);
        assert!(site.cli("status r").out.contains("30000 requests a minute"));
        assert!(site.batch(ASK, &["new"], "--dry-run").out.contains("30000 requests a minute, as run r found"));
        for orchestrator in &site.orchestrators {
            assert_eq!(orchestrator.metric(r#"found_limit{queue="provider.default",unit="rpm"}"#), 30_000.0);
        }
    }

    fn a_hung_service_keeps_to_32_and_blocks_no_other_queue(site) {
        site.cap = 0;
        site.witness.answer(|call| call.echo().held());
        let workflow = CALLS.replace("steps:", "steps:\n  other: {for_each: [1, 2], sleep: {for: 0s, then: '{{ item }}'}}");
        let run = site.begin(&workflow, "--id r", calls(100, 0));
        site.witness.wait_for_open(32);
        site.wait_for_status("r", "32 running, 2 succeeded");
        site.wait_for_status("r", "at the default of 32");
        site.witness.release();
        assert_eq!(run.finish().value(0), json!(names(100)));
        assert_eq!(site.witness.peak(), 32);
    }
}

#[test]
fn a_providers_own_concurrency_replaces_the_search() {
    let mut site = Site::local();
    site.cap = 0;
    with_model(&mut site, "concurrency = 50");
    site.witness.answer(|call| says(prompt(call)).held());
    site.write("rows.txt", names(200).join("\n"));
    let run = site.begin(ASK, "--each rows.txt", json!(null));
    site.witness.wait_for_open(50);
    site.witness.release();
    assert_eq!(run.finish().column(0), names(200));
    assert_eq!(site.witness.peak(), 50);
}

#[test]
fn a_low_limit_on_open_files_fails_no_item() {
    for (limit, fewest_at_once) in [("-Sn 100", 150), ("-n 100", 1)] {
        let mut site = Site::local();
        site.witness.answer(|call| call.echo().held());
        site.write("w.yaml", CALLS.replace("max_items", "retry: 1\n    max_items"));
        site.write("input.json", calls(150, 0).to_string());
        let line =
            format!("ulimit {limit}; exec {} run w.yaml --input input.json -j 150", env!("CARGO_BIN_EXE_fanfold"));
        let run = site.spawn_with(Command::new("sh").args(["-c", &line]));
        site.witness.wait_for_calls(fewest_at_once);
        site.witness.release();
        assert_eq!(run.finish().value(0), json!(names(150)));
    }
}
