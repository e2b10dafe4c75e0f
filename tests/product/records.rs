//! Records that a later version wrote, or that something else has damaged.

use serde_json::{Value, json};

use crate::harness::{CALLS, Process, Site, calls, names};

fn key(site: &Site, name: &str) -> String {
    format!("fanfold:{{{}}}:{name}", site.namespace)
}

/// The run `r`, with one of its two items running until the witness releases it.
fn half_done(site: &mut Site) -> Process {
    site.witness.answer(|call| if call.number == 0 { call.echo().held() } else { call.echo() });
    let run = site.begin(CALLS, "--id r -j 1", calls(2, 0));
    site.witness.wait_for_open(1);
    run
}

fn assert_other_runs_go_on(site: &mut Site) {
    assert_eq!(site.run(CALLS, "", calls(3, 0)).value(0), json!(names(3)));
}

#[test]
fn a_report_that_cannot_be_read_pauses_only_its_run() {
    let mut site = Site::fleet();
    let run = half_done(&mut site);
    let token = site.redis::<Vec<String>>(&["HKEYS", &key(&site, "holders")]).remove(0);
    let report = format!("{token}\0{}", json!({"outcome": "of a later version"}));
    site.redis::<String>(&["XADD", &key(&site, "inbox"), "*", "landed", &report]);
    run.finish().expect(3, &["cannot be read", "upgrade"]);
    assert_other_runs_go_on(&mut site);
}

#[test]
fn a_notice_or_an_offer_that_cannot_be_read_is_passed_over() {
    let mut site = Site::fleet();
    site.staff();
    let worker = "0123456789abcdef";
    site.redis::<()>(&["ZADD", &key(&site, "leases"), "99999999999999", worker]);
    site.redis::<()>(&["HSET", &key(&site, "offers"), worker, r#"[{"queue": "of a later version"}]"#]);
    site.redis::<String>(&["XADD", &key(&site, "inbox"), "*", "later", ""]);
    site.redis::<String>(&["XADD", &key(&site, "inbox"), "*", "workers", ""]);
    assert_other_runs_go_on(&mut site);
}

#[test]
fn an_admission_that_the_next_leader_cannot_read_pauses_only_its_run() {
    let mut site = crate::faults::short_leased(Site::fleet());
    let run = half_done(&mut site);
    let admissions = key(&site, "admissions");
    let (cohort, stored) = site.redis::<Vec<(String, String)>>(&["HGETALL", &admissions]).remove(0);
    site.redis::<()>(&["HSET", &admissions, &cohort, &stored.replace("service", "later")]);
    site.orchestrators.clear();
    site.orchestrator();
    run.finish().expect(3, &["cannot be read"]);
    assert_other_runs_go_on(&mut site);
}

#[test]
fn a_run_that_cannot_be_read_is_not_taken_for_deleted() {
    let mut site = Site::fleet();
    drop(half_done(&mut site));
    let run = key(&site, "run:r");
    let controls = site.redis::<String>(&["HGET", &run, "controls"]);
    site.redis::<()>(&["HSET", &run, "controls", &controls.replace("\"run\"", "\"later\"")]);
    site.redis::<String>(&["XADD", &key(&site, "inbox"), "*", "run", "r"]);
    assert_other_runs_go_on(&mut site);
    site.witness.release();
    site.redis::<()>(&["HSET", &run, "controls", &controls]);
    site.cli("result r").expect(3, &["cannot be read"]);
    assert_eq!(site.cli("resume r").out.split_whitespace().collect::<String>(), json!(names(2)).to_string());
    assert_eq!(site.witness.count(), 5);
}

#[test]
fn a_scripts_own_error_is_not_taken_for_an_outage() {
    let mut site = Site::fleet();
    site.redis::<()>(&["SET", &key(&site, "run:r"), "not a hash"]);
    site.write("w.yaml", "steps: {a: {value: 1}}");
    site.cli("run w.yaml --id r --detach").expect(2, &["scripts", "WRONGTYPE"]);
}

/// A stored result is found by the hash of its action, so a change in any of these would repeat paid work.
#[test]
fn each_action_keeps_its_hash() {
    let program = fanfold::Program::parse(include_str!("../fixtures/actions.yaml")).unwrap();
    let mut hashes = serde_json::Map::new();
    let input = Ok(fanfold_language::data::record([]));
    fanfold_engine::Replay::new(program.into()).row(0, Default::default(), input, |item| {
        hashes.insert(item.path.to_string(), item.rendered.digest().to_string().into());
        None
    });
    let recorded: Value = serde_json::from_str(include_str!("../fixtures/format-1/action-hashes.json")).unwrap();
    assert_eq!(Value::Object(hashes), recorded);
}
