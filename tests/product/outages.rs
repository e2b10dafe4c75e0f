//! A provider or a service that is down, and items that only seem to show one.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::harness::{Site, names};
use crate::in_both_modes;
use crate::models::{prompt, refuses, says, with_model};
use crate::servers::free_port;
use crate::witness::{Call, Reply, Witness};

pub const ASK: &str = "steps: {a: {retry: {attempts: 2, backoff: 1ms}, llm: {prompt: '{{ input.line }}'}}}";
const POST: &str = "steps: {a: {http: {service: witness, query: {id: '{{ input.line }}'}, json: 1}}}";

fn answers(call: &Call) -> Reply {
    says(prompt(call))
}

fn with_spare(site: &mut Site) {
    let spare = format!("[providers.spare]\nbase_url = '{}/v1'\nmodel = 'spare'", site.witness.url);
    with_model(site, &spare);
}

in_both_modes! {
    fn a_batch_waits_out_an_outage_at_no_attempt_and_says_so(site) {
        with_model(site, "");
        site.witness.answer(|call| if call.number < 40 { answers(call) } else { refuses(529, "overloaded", "") });
        site.write("rows.txt", names(300).join("\n"));
        let run = site.begin(&ASK.replace("retry", "fallback: unknown, retry"), "--each rows.txt --id r", Value::Null);
        site.wait_for_status("r", "provider.default is down");
        for orchestrator in &site.orchestrators {
            crate::servers::until("the metric says so", || (orchestrator.metric("queue_down") == 1.0).then_some(()));
        }
        site.witness.wait_for_calls(site.witness.count() + 2);
        assert!(site.witness.count() < 150);
        site.witness.answer(answers);
        assert_eq!(run.finish().column(0), names(300));
    }

    fn rows_that_always_fail_are_no_outage_even_when_only_they_are_left(site) {
        with_model(site, "");
        site.witness.answer(|call| if prompt(call).ends_with('3') { refuses(500, "oops", "") } else { answers(call) });
        site.batch(ASK, &names(200), "--id r").expect(4, &["20 failed"]);
        site.cli("resume r").expect(4, &["20 failed"]);
        site.batch(ASK, &names(200), "").expect(4, &["20 failed", "180 reused"]);
    }

    fn a_spare_takes_over_only_while_the_first_is_out(site) {
        with_spare(site);
        let workflow = ASK.replace("prompt", "provider: [default, spare], prompt");
        site.witness.answer(|call| match call.body["model"].as_str() {
            Some("spare") => says("spare"),
            _ => refuses(503, "down", ""),
        });
        assert_eq!(site.batch(&workflow, &names(100), "--id r").column(0), vec!["spare"; 100]);
        assert!(site.cli("show r 0").out.contains("provider.spare"));
        site.batch(&workflow, &names(100), "").expect(0, &["100 reused"]);
        assert_eq!(site.run(&workflow, "", json!({"line": "x"})).value(0)["a"], "spare");

        site.witness.answer(|call| says(call.body["model"].as_str().unwrap()));
        assert_eq!(site.batch(&workflow, &["new"], "").column(0), ["m"]);
        site.witness.answer(|_| refuses(429, "insufficient_quota", ""));
        site.batch(&workflow, &["last"], "").expect(3, &["insufficient_quota"]);
    }
}

#[test]
fn an_outage_on_the_last_few_rows_or_at_a_slow_pace_fails_none() {
    for (settings, first_refused) in [("", 27), ("rpm = 300", 3)] {
        let mut site = Site::local();
        with_model(&mut site, settings);
        site.witness.answer(move |call| match prompt(call)[1..].parse::<usize>().unwrap() < first_refused {
            true => answers(call).after(300),
            false => refuses(503, "down", ""),
        });
        site.write("rows.txt", names(first_refused + 3).join("\n"));
        let run = site.begin(ASK, "--each rows.txt --id r", Value::Null);
        site.wait_for_status("r", "is down");
        site.witness.answer(answers);
        assert_eq!(run.finish().column(0), names(first_refused + 3));
    }
}

#[test]
fn a_stretch_of_bad_rows_fails_alone() {
    let mut site = Site::local();
    with_model(&mut site, "");
    let is_bad = |call: &Call| (100..130).contains(&prompt(call)[1..].parse::<usize>().unwrap());
    site.witness.answer(move |call| if is_bad(call) { refuses(500, "oops", "") } else { answers(call) });
    site.batch(ASK, &names(300), "-j 4").expect(4, &["30 failed"]);
}

#[test]
fn slow_bad_rows_are_no_outage_when_later_rows_have_succeeded() {
    for (bad, refusal) in [(5..17, refuses(500, "oops", "")), (5..6, refuses(503, "oops", "").header("retry-after", 0))]
    {
        let mut site = Site::local();
        with_model(&mut site, "");
        let failures = bad.len();
        let is_bad = move |call: &Call| bad.contains(&prompt(call)[1..].parse::<usize>().unwrap());
        site.witness.answer(move |call| if is_bad(call) { refusal.clone().held() } else { answers(call) });
        site.write("rows.txt", names(30).join("\n"));
        let run = site.begin(ASK, "--each rows.txt --id r", Value::Null);
        site.witness.wait_for_calls(30);
        site.wait_for_status("r", &format!("{} succeeded", 30 - failures));
        site.witness.release();
        run.finish().expect(4, &[&format!("{failures} failed")]);
    }
}

#[test]
fn a_rate_limit_under_403_fails_no_row_among_successes() {
    let mut site = Site::local();
    let refusal = Reply::json(json!("secondary rate limit")).status(403).header("retry-after", 0);
    site.witness.answer(move |call| if call.number % 50 == 7 { refusal.clone() } else { call.echo() });
    assert_eq!(site.batch(POST, &names(300), "").column(0), names(300));
}

#[test]
fn a_spares_answers_are_reused_when_it_serves_the_same_model() {
    let mut site = Site::local();
    let spare = format!("[providers.spare]\nbase_url = '{}/spare'\nmodel = 'm'", site.witness.url);
    with_model(&mut site, &spare);
    site.witness
        .answer(|call| if call.path.starts_with("/spare") { says(call.number) } else { refuses(401, "key", "") });
    let workflow = "steps: {a: {llm: {provider: [default, spare], prompt: Tell a joke.}}}";
    let first = site.batch(workflow, &names(40), "--id r").column(0);
    for options in ["", "--fresh --reuse r"] {
        assert_eq!(site.batch(workflow, &names(40), options).expect(0, &["40 reused"]).column(0), first);
    }
}

#[test]
fn a_wait_that_is_asked_for_in_any_form_costs_nothing() {
    let workflow = "steps: {a: {retry: 2, http: {service: witness, query: {id: '{{ input.line }}'}}}}";
    for refusal in [
        Reply::json(json!("busy")).status(503).header("retry-after", 0),
        Reply::json(json!("API rate limit exceeded")).status(403).header("x-ratelimit-remaining", 0),
    ] {
        let mut site = Site::local();
        site.witness.answer(move |call| if call.number < 3 { refusal.clone() } else { call.echo() });
        assert_eq!(site.batch(workflow, &["x"], "").column(0), ["x"]);
    }
}

#[test]
fn a_run_that_a_caller_waits_for_spends_its_attempts() {
    let mut site = Site::local();
    with_model(&mut site, "");
    site.witness.answer(|_| refuses(503, "down", ""));
    let workflow = "steps: {a: {repeat: 20, fallback: none, retry: {attempts: 2, backoff: 1ms}, llm: {prompt: x}}}";
    assert_eq!(site.eval(workflow)["a"], json!(vec!["none"; 20]));
    assert_eq!(site.witness.count(), 40);
}

#[test]
fn a_deadline_holds_through_an_outage() {
    let mut site = Site::local();
    with_model(&mut site, "");
    site.witness.answer(|_| refuses(503, "down", ""));
    let workflow = ASK.replace("retry", "deadline: 1s, fallback: late, retry");
    assert_eq!(site.batch(&workflow, &names(20), "").column(0), vec!["late"; 20]);
}

#[test]
fn a_post_that_arrived_is_not_sent_again_and_the_others_wait() {
    let mut site = Site::local();
    site.witness.answer(|call| if (20..31).contains(&call.number) { call.echo().status(504) } else { call.echo() });
    site.batch(POST, &names(100), "-j 8").expect(4, &["11 failed"]);
    assert_eq!((site.witness.count(), HashSet::<String>::from_iter(site.witness.ids()).len()), (100, 100));
}

#[test]
fn an_address_that_never_answered_pauses_and_one_that_did_is_waited_for() {
    let mut site = Site::local();
    let port = free_port();
    site.env.push(("FANFOLD_SERVICES__WITNESS__BASE_URL", format!("http://127.0.0.1:{port}")));
    site.batch(POST, &names(9), "--id r -j 1").expect(3, &["never answered", "base_url", "[services.witness]"]);
    assert_eq!(site.status("r")["rows"]["failed"], 0);

    let first = Witness::on(port);
    first.answer(|call| if call.number < 2 { call.echo() } else { call.echo().status(401) });
    site.cli("resume r").expect(3, &["401"]);
    drop(first);
    let run = site.spawn("resume r");
    site.wait_for_status("r", "it cannot be reached");
    let second = Witness::on(port);
    assert_eq!(run.finish().column(0), names(9));
    assert_eq!(second.count(), 7);
}
