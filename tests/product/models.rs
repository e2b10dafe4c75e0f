//! `llm` and `plan`, against a scripted provider.

use serde_json::{Value, json};

use crate::harness::{SECRET, Site, names};
use crate::in_both_modes;
use crate::witness::{Call, Reply};

pub const ASK_ROW: &str = "steps: {a: {retry: {backoff: 1ms}, llm: {prompt: '{{ input.line }}', max_tokens: 50}}}";
pub const ASK: &str = "steps: {a: {for_each: '{{ input }}', retry: {backoff: 1ms}, llm: {prompt: '{{ item }}', max_tokens: 50}}}\noutput: '{{ a }}'";
pub const LABEL: &str = "steps: {a: {retry: {attempts: 2, backoff: 1ms}, llm: {prompt: Label it., schema: {enum: [good, bad]}}}}\noutput: '{{ a }}'";

/// Makes the witness the default provider. A full answer of 50 tokens costs a dollar.
pub fn with_model(site: &mut Site, settings: &str) {
    let base = format!("base_url = '{}/v1'\nmodel = 'm'\napi_key_env = 'TEST_SECRET'", site.witness.url);
    site.settings.1 = format!("[providers.default]\n{base}\nprice = {{ input = 0, output = 20000 }}\n{settings}");
    site.witness.answer(|call| says(prompt(call)));
}

pub fn prompt(call: &Call) -> &str {
    call.body["messages"].as_array().unwrap().last().unwrap()["content"].as_str().unwrap()
}

pub fn completion(message: Value, finish_reason: &str) -> Reply {
    Reply::json(
        json!({"choices": [{"finish_reason": finish_reason, "message": message}], "usage": {"prompt_tokens": 5, "completion_tokens": 50}}),
    )
}

pub fn says(content: impl ToString) -> Reply {
    completion(json!({"content": content.to_string()}), "stop")
}

pub fn refuses(status: u16, code: &str, message: &str) -> Reply {
    Reply::json(json!({"error": {"code": code, "message": message}})).status(status)
}

in_both_modes! {
    fn a_plan_loses_its_padding_and_its_repeats(site) {
        with_model(site, "");
        let sections = ["Introduction", "export", "Export ", "retention"].map(|name| json!({"name": name, "description": "d"}));
        site.witness.answer(move |call| if call.number == 0 { says(json!({"sections": sections})) } else { says(prompt(call)) });
        let workflow = "steps: {p: {plan: {goal: Why?}}, a: {for_each: '{{ p }}', llm: {prompt: '{{ item.name }}', params: {seed: 1}}}}\noutput: '{{ a }}'";
        assert_eq!(site.run(workflow, "-j 1", Value::Null).value(0), json!(["export", "retention"]));
        let calls = site.witness.calls();
        assert_eq!(calls[0].body["response_format"]["json_schema"]["strict"], true);
        assert_eq!((calls[1].path.as_str(), calls[1].header("authorization")), ("/v1/chat/completions", &*format!("Bearer {SECRET}")));
        assert_eq!(calls[1].body, json!({"seed": 1, "model": "m", "messages": [{"role": "user", "content": "export"}], "max_tokens": 1024}));
    }

    fn the_budget_counts_running_calls_failed_attempts_and_resumes(site) {
        with_model(site, "");
        site.witness.answer(|call| if call.number == 0 { says("") } else { says(prompt(call)).after(50) });
        site.run(ASK, "--id r --budget 6.5", json!(names(12))).expect(3, &["$6.00 of its budget of $6.50", "--budget"]);
        assert_eq!((site.witness.count(), &site.status("r")["spent"]["dollars"]), (6, &json!(6.0)));
        site.cli("resume r").expect(3, &["budget"]);
        site.cli("resume r --budget 9").expect(3, &["budget"]);
        assert_eq!(site.witness.count(), 9);
        assert_eq!(site.cli("resume r --budget 13").value(0), json!(names(12)));
    }

    fn a_call_that_is_cut_short_is_charged_its_worst_case(site) {
        with_model(site, "");
        site.witness.answer(|_| says("").held());
        let run = site.begin(ASK, "--id r", json!(names(2)));
        site.witness.wait_for_open(2);
        site.cli("cancel r").expect(0, &[]);
        run.finish().expect(1, &["$2.00 spent"]);
    }

    fn reuse_pays_only_for_what_is_new_and_outlasts_its_source(site) {
        with_model(site, "");
        site.witness.answer(|call| says(call.number));
        let workflow = |verb: &str| format!("steps: {{votes: {{repeat: 2, llm: {{prompt: '{{{{ input.line }}}}?'}}}}, note: {{llm: {{prompt: '{verb} {{{{ input.line }}}}'}}}}}}");
        site.write("old.txt", "a\nb");
        site.write("new.txt", "c\nb\na");
        let old = site.run(&workflow("Describe"), "--each old.txt --id old", Value::Null).rows(0);
        let new = site.run(&workflow("Explain"), "--each new.txt --id new --reuse old", Value::Null).rows(0);
        assert_eq!((&new[1]["votes"], &new[2]["votes"], site.witness.count()), (&old[1]["votes"], &old[0]["votes"], 6 + 2 + 3));
        site.cli("delete old").expect(0, &[]);
        assert_eq!(site.run(&workflow("Explain"), "--each new.txt --reuse new", Value::Null).rows(0), new);
        assert_eq!(site.witness.count(), 11);
    }

    fn show_gives_the_line_the_action_and_every_attempt_but_never_the_key(site) {
        with_model(site, "");
        site.witness.answer(|call| match (prompt(call), call.number) {
            (_, 0) => refuses(503, "busy", "first trouble"),
            ("b", _) => refuses(400, "bad", call.header("authorization")),
            (text, _) => says(text),
        });
        site.write("t.csv", "text\n\nb\na\n");
        site.run("steps: {s: {retry: {backoff: 1ms}, llm: {prompt: '{{ input.text }}'}}}", "--each t.csv --id r -j 1", Value::Null).expect(4, &[]);
        let shown = site.cli("show r [0]").expect(0, &[]).out;
        for words in ["line 3", "llm.prompt: b", "attempt 1, worker", "first trouble", "attempt 2", "version m", "Bearer [secret]"] {
            assert!(shown.contains(words) && !shown.contains("[1]"), "`{words}` in {shown}");
        }
        let status = site.status("r");
        assert_eq!((&status["steps"]["s"]["failed"], &status["errors"][0]["step"]), (&json!(1), &json!("s")));
        assert!(!crate::security::has_leaked(site));
    }
}

#[test]
fn a_bad_answer_is_asked_again_and_never_becomes_a_result() {
    let mut site = Site::local();
    with_model(&mut site, "");
    for (bad, code) in [
        (says(json!({"value": "great"})), "invalid_output"),
        (says("Sure! It is good."), "invalid_output"),
        (completion(json!({"content": "\"good\""}), "length"), "cut_off"),
        (completion(json!({"content": "\"good\""}), "abort"), "cut_off"),
        (completion(json!({"content": null}), "stop"), "empty_answer"),
        (Reply::json(json!({"choices": []})), "empty_answer"),
        (Reply::bytes("text/html", "<html>").status(502), "http_status"),
    ] {
        let (first, script) = (site.witness.count(), bad.clone());
        site.witness
            .answer(move |call| if call.number == first { script.clone() } else { says(json!({"value": "good"})) });
        assert_eq!(site.eval(LABEL), json!("good"));
        assert_eq!(prompt(&site.witness.calls()[first + 1]).contains("rejected"), code == "invalid_output");
        site.witness.answer(move |_| bad.clone());
        site.run(LABEL, "", Value::Null).expect(1, &[code]);
    }
}

#[test]
fn account_problems_pause_and_hopeless_requests_fail_at_once() {
    let mut site = Site::local();
    with_model(&mut site, "tpm = 2000");
    for (reply, exit) in [
        (refuses(429, "insufficient_quota", ""), 3),
        (refuses(401, "", ""), 3),
        (refuses(403, "", ""), 3),
        (refuses(404, "model_not_found", ""), 3),
        (refuses(400, "", "Your credit balance is too low"), 3),
        (refuses(429, "rate_limit_exceeded", "Request too large for m"), 1),
        (refuses(400, "context_length_exceeded", ""), 1),
        (completion(json!({"refusal": "No."}), "stop"), 1),
        (completion(json!({"content": "part"}), "content_filter"), 1),
    ] {
        let before = site.witness.count();
        site.witness.answer(move |_| reply.clone());
        site.run(ASK, "", json!(["x"])).expect(exit, &["a[0]"]);
        assert_eq!(site.witness.count(), before + 1);
    }
    site.run(ASK, "", json!(["x".repeat(9000)])).expect(1, &["too_large", "`tpm` of 2000"]);
    assert_eq!(site.witness.count(), 9);
}

#[test]
fn reuse_reaches_through_a_run_that_did_not_finish_and_a_dry_run_counts_it() {
    for mut site in [Site::local(), Site::fleet()] {
        with_model(&mut site, "");
        let workflow =
            "steps: {a: {llm: {prompt: '{{ input[0] }}'}}, b: {needs: [a], llm: {prompt: '{{ input[1] }}'}}}";
        site.run(workflow, "--id trial", json!(["x", "kept"])).expect(0, &[]);
        site.run(workflow, "--id stuck --reuse trial --budget 0", json!(["y", "kept"])).expect(3, &[]);
        assert!(site.run(workflow, "--reuse stuck --dry-run", json!(["y", "kept"])).out.contains("1 reused"));
        site.run(workflow, "--reuse stuck", json!(["y", "kept"])).expect(0, &["1 reused"]);
        assert_eq!(site.witness.count(), 3);
    }
}

#[test]
fn calls_in_flight_when_a_local_run_is_killed_count_against_its_budget() {
    let mut site = Site::local();
    with_model(&mut site, "");
    site.witness.answer(|call| says(prompt(call)).held());
    let run = site.begin(ASK, "--id r --budget 4 -j 3", json!(names(9)));
    site.witness.wait_for_open(3);
    drop(run);
    site.witness.release();
    site.cli("resume r").expect(3, &["$4.00 of its budget"]);
    assert_eq!(site.witness.count(), 4);
}

#[test]
fn another_model_reuses_nothing() {
    let mut site = Site::local();
    with_model(&mut site, "");
    site.run(ASK, "--id old", json!(["x"])).expect(0, &[]);
    site.env.push(("FANFOLD_PROVIDERS__DEFAULT__MODEL", "newer".into()));
    site.run(ASK, "--reuse old", json!(["x"])).expect(0, &[]);
    assert_eq!(site.witness.calls()[1].body["model"], "newer");
}

#[test]
fn a_throttled_provider_has_no_permit_and_delays_no_other_work() {
    let mut site = Site::fleet();
    site.cap = 1;
    with_model(&mut site, "");
    site.witness.answer(|call| {
        if call.path == "/" { call.echo() } else { refuses(429, "", "").header("retry-after-ms", 3_000_000) }
    });
    let _throttled = site.begin(ASK, "--id r", json!(names(5)));
    site.wait_for_status("r", "answered 429");
    assert_eq!(site.eval("steps: {a: {http: {service: witness, query: {id: x}}}}"), json!({"a": "x"}));
    assert_eq!((site.witness.count(), &site.status("r")["spent"]["dollars"]), (2, &json!(0.0)));
}

#[test]
fn a_dry_run_calls_nothing_and_names_the_limit_that_binds() {
    let mut site = Site::local();
    with_model(&mut site, "rpm = 6");
    site.write("t.txt", "first\nsecond");
    let workflow = "steps: {p: {plan: {goal: '{{ input.line }}', max_tokens: 50}}, a: {for_each: '{{ p }}', llm: {prompt: 'On {{ item.name }}', max_tokens: 50}}}";
    let printed = site.run(workflow, "--each t.txt --dry-run", Value::Null).expect(0, &[]).out;
    for words in ["llm.prompt: first", "[0].a[2]", "8 calls", "about $8.00", "1m 20s", "`rpm` of 6"] {
        assert!(printed.contains(words), "`{words}` in {printed}");
    }
    let look_up_first =
        "steps: {crm: {http: {service: witness}}, a: {llm: {prompt: '{{ crm.plan.tier }}', max_tokens: 50}}}";
    let printed = site.run(look_up_first, "--each t.txt --dry-run", Value::Null).expect(0, &[]).out;
    assert!(printed.contains("llm.prompt: <crm.plan.tier>") && printed.contains("about $2.00"), "{printed}");
    assert!(site.witness.count() == 0 && !site.path(".fanfold").exists());
}

#[test]
fn what_a_model_step_lacks_is_said_before_anything_runs() {
    let mut site = Site::local();
    site.run(ASK, "", json!(["x"])).expect(2, &["[providers.default]", "OPENAI_API_KEY"]);
    site.env.extend([("OPENAI_BASE_URL", site.witness.url.clone()), ("OPENAI_MODEL", "m".into())]);
    site.run(ASK, "--budget 1", json!(["x"])).expect(2, &["`price`"]);
    site.run("steps: {p: {plan: {goal: x}}, a: {value: 1}}", "", Value::Null).expect(2, &["decorative_plan"]);
    site.run("steps: {a: {llm: {prompt: x, schema: {type: strng}}}}", "", Value::Null).expect(2, &["JSON Schema"]);
    site.run("steps: {a: {llm: {prompt: x, params: {stream: true}}}}", "", Value::Null).expect(2, &["`params`"]);
}
