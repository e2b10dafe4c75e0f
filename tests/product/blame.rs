//! Whether a failure is its row's, or the account's or the workflow's.

use serde_json::{Value, json};

use crate::harness::{Site, names};
use crate::in_both_modes;
use crate::models::{ASK_ROW, prompt, refuses, says, with_model};
use crate::witness::{Call, Reply};

const FALLS_BACK: &str = "steps: {a: {fallback: unknown, llm: {prompt: '{{ input.line }}'}}}";

fn row_of(call: &Call) -> usize {
    prompt(call)[1..].parse().unwrap()
}

fn firewall() -> Reply {
    Reply::bytes("text/html", "<h1>Blocked</h1>").status(403)
}

fn failed_rows(rows: &[Value]) -> Vec<usize> {
    (0..rows.len()).filter(|at| !rows[*at]["_error"].is_null()).collect()
}

in_both_modes! {
    fn a_step_that_never_succeeds_pauses_despite_its_fallback_and_is_run_again(site) {
        with_model(site, "");
        site.witness.answer(|_| refuses(400, "new_wording", ""));
        let outcome = site.batch(FALLS_BACK, &names(300), "--id r").expect(3, &["none has succeeded", "new_wording"]);
        assert!(outcome.out.is_empty() && site.witness.count() < 50 + site.cap);
        assert!(site.cli("resume r").expect(3, &["none has succeeded"]).out.is_empty());
        site.witness.answer(|call| says(prompt(call)));
        assert_eq!(site.cli("resume r").column(0), names(300));
    }

    fn a_403_for_some_rows_fails_only_those(site) {
        with_model(site, "");
        let forbidden = [0, 70, 71, 72, 190, 199];
        site.witness.answer(move |call| if forbidden.contains(&row_of(call)) { firewall() } else { says("ok").after(5) });
        assert_eq!(failed_rows(&site.batch(ASK_ROW, &names(200), "--id r").rows(4)), forbidden);
        assert_eq!(site.witness.count(), 200);
        assert!(site.cli("show r 70").out.contains("error: [70].a: http_status"));
        assert_eq!(failed_rows(&site.cli("resume r").rows(4)), forbidden);
    }

    fn a_403_for_every_row_from_some_time_on_pauses_and_fails_none(site) {
        with_model(site, "");
        site.witness.answer(|call| if call.number < 100 { says(prompt(call)).after(20) } else { firewall() });
        site.batch(FALLS_BACK, &names(400), "--id r").expect(3, &["403", "key and account"]);
        site.cli("resume r").expect(3, &["403"]);
        assert_eq!(site.status("r")["fell_back"], 0);
        site.witness.answer(|call| says(prompt(call)));
        assert_eq!(site.cli("resume r").column(0), names(400));
    }

    fn fallbacks_are_counted_and_listed(site) {
        with_model(site, "");
        site.witness.answer(|call| if row_of(call) % 10 == 3 { refuses(422, "", "") } else { says("ok") });
        let workflow = "steps: {a: {fallback: x, steps: {b: {llm: {prompt: '{{ input.line }}'}}}}, c: {fallback: 0, value: '{{ 1 // (input.line != \"i0\") | int }}'}}";
        site.batch(workflow, &names(30), "--id r").expect(0, &["4 fell back"]);
        assert!(site.cli("status r").out.contains("30/30 rows, 4 fell back"));
        assert_eq!(site.cli("result r --fell-back").rows(0), ["i0", "i3", "i13", "i23"].map(|line| json!({"line": line})));
    }
}

#[test]
fn the_account_problems_that_come_as_400_pause_at_once() {
    let mut site = Site::local();
    with_model(&mut site, "");
    for body in [
        json!([{"error": {"code": 400, "message": "No.", "details": [{"reason": "API_KEY_INVALID"}]}}]),
        json!({"code": "Client specified an invalid argument", "error": "Incorrect API key provided: x"}),
        json!({"error": {"code": 400, "message": "m is not a valid model ID"}}),
        json!({"object": "error", "type": "invalid_model", "message": "No."}),
        json!({"error": {"type": "invalid_request_error", "message": "You have reached your specified API usage limits."}}),
    ] {
        site.witness.answer(move |_| Reply::json(body.clone()).status(400));
        assert!(site.batch(FALLS_BACK, &names(3), "").expect(3, &["key, account and `model`"]).out.is_empty());
    }
    site.witness.answer(|_| refuses(400, "bad", "Cannot read 'invalid api key'"));
    site.batch(FALLS_BACK, &names(3), "").expect(0, &["3 fell back"]);
}

#[test]
fn tolerated_failures_pause_too_even_when_no_row_is_left() {
    let mut site = Site::local();
    site.witness.answer(|call| call.echo().status(400));
    let workflow = "on_error: continue\nsteps: {a: {http: {service: witness}}, b: {sleep: {for: 0s}}}";
    site.batch(workflow, &names(49), "").expect(4, &[]);
    site.batch(workflow, &names(50), "--id r -o out.csv").expect(3, &["50 items of `a`", "--partial"]);
    assert!(!site.path("out.csv").exists() && site.cli("result r --partial").rows(3).len() == 50);
}

#[test]
fn quick_failures_do_not_pause_a_step_whose_slower_calls_succeed() {
    let mut site = Site::local();
    with_model(&mut site, "");
    site.witness.answer(|call| if row_of(call) == 0 { says("ok").held() } else { refuses(400, "", "") });
    site.write("t.txt", names(100).join("\n"));
    let run = site.begin(FALLS_BACK, "--each t.txt --id r -j 2", Value::Null);
    site.wait_for_status("r", "waits to see if one succeeds");
    assert_eq!(site.witness.count(), 51);
    site.witness.release();
    run.finish().expect(0, &["99 fell back"]);
}

#[test]
fn each_resume_gets_past_more_of_a_long_stretch_of_403s() {
    let mut site = Site::local();
    with_model(&mut site, "");
    site.witness.answer(|call| if (5..35).contains(&row_of(call)) { firewall() } else { says("ok") });
    site.batch(ASK_ROW, &names(45), "--id r -j 1").expect(3, &["403"]);
    assert_eq!(failed_rows(&site.cli("resume r").rows(4)), Vec::from_iter(5..35));
}

#[test]
fn show_keeps_the_error_of_a_deadline_that_stops_an_attempt_and_what_follows_it() {
    let mut site = Site::local();
    site.witness.answer(|call| call.echo().held());
    let workflow = "steps: {a: {deadline: 200ms, fallback: late, http: {service: witness}}, b: {sleep: {for: 0s, then: '{{ a }}'}}}";
    site.batch(workflow, &names(30), "--id r").expect(0, &[]);
    let shown = site.cli("show r").out;
    assert_eq!((shown.matches("error: deadline").count(), shown.matches("sleep.then: late").count()), (30, 30));
}

#[test]
fn results_from_before_do_not_show_that_the_account_still_works() {
    let mut site = Site::local();
    with_model(&mut site, "");
    site.witness.answer(|call| says(prompt(call)));
    let earlier = Vec::from_iter(names(300).into_iter().enumerate().filter(|(at, _)| at % 3 != 0).map(|(_, row)| row));
    site.batch(FALLS_BACK, &earlier, "--id old").expect(0, &[]);
    for (reply, reason) in [(firewall(), "403"), (refuses(400, "new_wording", ""), "none has succeeded")] {
        site.witness.answer(move |_| reply.clone());
        site.batch(FALLS_BACK, &names(300), "--reuse old").expect(3, &[reason]);
    }
    site.witness.answer(|call| if row_of(call) < 25 { says("ok") } else { firewall() });
    site.batch(FALLS_BACK, &names(40), "--id r").expect(3, &["403"]);
    site.cli("resume r").expect(3, &["403", "--partial"]);
    assert_eq!(site.status("r")["fell_back"], 0);
}

#[test]
fn a_success_in_one_case_of_a_route_does_not_clear_another() {
    let mut site = Site::local();
    with_model(&mut site, "");
    site.witness.answer(|call| if row_of(call) == 0 { says("ok") } else { refuses(400, "", "") });
    let case = "{fallback: unknown, llm: {prompt: '{{ input.line }}'}}";
    let by = "{{ input.line }}";
    let workflow = format!("steps: {{a: {{route: {{by: '{by}', cases: {{i0: {case}}}, default: {case}}}}}}}");
    site.batch(&workflow, &names(200), "").expect(3, &["none has succeeded"]);
}
