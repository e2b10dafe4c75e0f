//! What a run says that it has spent, or will.

use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Site, names};
use crate::in_both_modes;
use crate::models::{ASK, ASK_ROW, prompt, refuses, says, with_model};
use crate::servers::until;
use crate::witness::Reply;

in_both_modes! {
    fn thinking_beyond_max_tokens_is_charged_and_kept_within_the_budget(site) {
        with_model(site, "");
        let usage = json!({"prompt_tokens": 5, "completion_tokens": 10, "total_tokens": 505});
        let reply = Reply::json(json!({"choices": [{"finish_reason": "stop", "message": {"content": "ok"}}], "usage": usage}));
        site.witness.answer(move |_| reply.clone());
        site.batch(ASK_ROW, &names(60), "--id r --budget 35").expect(3, &["$30.00 of its budget"]);
        site.cli("resume r").expect(3, &["$30.00 of its budget"]);
        assert_eq!(site.witness.count(), 3);
    }

    fn a_cheap_first_answer_does_not_let_a_wave_of_dear_ones_past_the_budget(site) {
        with_model(site, "");
        site.witness.answer(|call| {
            let usage = json!({"prompt_tokens": 5, "total_tokens": if call.number == 0 { 55 } else { 1005 }});
            Reply::json(json!({"choices": [{"finish_reason": "stop", "message": {"content": "ok"}}], "usage": usage}))
        });
        site.batch(ASK_ROW, &names(60), "--budget 50").expect(3, &["$41.00 of its budget"]);
    }
}

#[test]
fn a_worker_without_a_price_is_priced_by_the_leader() {
    let mut site = Site::fleet();
    with_model(&mut site, "");
    site.orchestrator();
    site.write("bare.toml", site.read("fanfold.toml").replace("price =", "# price ="));
    site.worker("--config bare.toml");
    site.run(ASK, "--id r --budget 3", json!(names(9))).expect(3, &["$3.00 of its budget"]);
    assert!(site.witness.count() == 3 && site.cli("show r a[0]").out.contains("50 out, $1.00"));
}

#[test]
fn an_error_is_charged_only_if_the_model_may_have_answered() {
    let mut site = Site::local();
    with_model(&mut site, "");
    let in_a_200 = |code: Value| Reply::json(json!({"error": {"code": code, "message": "Trouble"}}));
    for (at, (first, dollars)) in [
        (refuses(504, "", ""), 2.0),
        (Reply::bytes("text/html", "<html>").status(502), 2.0),
        (in_a_200(json!(502)), 2.0),
        (refuses(503, "", ""), 1.0),
        (in_a_200(json!(429)).header("retry-after-ms", 1), 1.0),
        (in_a_200(json!("rate_limit_exceeded")).header("retry-after-ms", 1), 1.0),
    ]
    .into_iter()
    .enumerate()
    {
        site.witness.answer(move |call| if call.number % 2 == 0 { first.clone() } else { says("ok") });
        site.run(ASK, &format!("--id r{at}"), json!(["x"])).expect(0, &[]);
        assert_eq!(site.status(&format!("r{at}"))["spent"]["dollars"], dollars, "case {at}");
    }
}

#[test]
fn a_graceful_stop_charges_only_the_calls_that_were_made() {
    let mut site = Site::local();
    with_model(&mut site, "");
    site.write("t.txt", names(1500).join("\n"));
    site.witness.answer(|call| says(prompt(call)).after(5));
    let mut run = site.begin(ASK_ROW, "--each t.txt --id r", Value::Null);
    for calls in [100, 400, 700] {
        site.witness.wait_for_calls(calls);
        run.signal(Signal::TERM);
        run.finish().expect(130, &[]);
        run = site.spawn("resume r");
    }
    run.finish().expect(0, &[]);
    assert_eq!((site.witness.count(), &site.status("r")["spent"]["dollars"]), (1500, &json!(1500.0)));
}

#[test]
fn a_run_whose_output_nobody_reads_stops_at_a_signal() {
    let mut site = Site::local();
    with_model(&mut site, "");
    site.witness.answer(|call| if call.number < 100 { says("x".repeat(20_000)) } else { says("").held() });
    site.write("w.yaml", ASK_ROW);
    site.write("t.txt", names(200).join("\n"));
    let stalled = "mkfifo out; exec \"$0\" run w.yaml --each t.txt --id r -j 1 1<>out";
    let mut run = site.spawn_with(Command::new("sh").args(["-c", stalled, env!("CARGO_BIN_EXE_fanfold")]));
    site.witness.wait_for_calls(101);
    run.signal(Signal::TERM);
    until("it has exited", || run.has_exited().then_some(()));
    run.finish().expect(130, &["fanfold resume r"]);
    assert_eq!((site.witness.count(), &site.status("r")["rows"]["succeeded"]), (101, &json!(100)));
}

#[test]
fn a_dry_run_gives_a_bound_only_if_it_is_one() {
    let mut site = Site::local();
    with_model(&mut site, "");
    let ask = |more: &str, prompt: &str| format!("b: {{{more} llm: {{prompt: '{prompt}', max_tokens: 50}}}}");
    for (steps, is_bound) in [
        (
            format!(
                "v: {{value: '{{{{ input.line }}}}'}}, {}, c: {{exec: {{command: ['{{{{ b }}}}']}}}}",
                ask("", "{{ v }}")
            ),
            true,
        ),
        (format!("a: {{exec: {{command: [date]}}}}, v: {{value: '{{{{ a }}}}'}}, {}", ask("", "{{ v }}")), false),
        (format!("a: {{exec: {{command: [date]}}}}, {}", ask("when: '{{ a == 1 }}',", "x")), false),
        (
            format!(
                "a: {{exec: {{command: [date]}}}}, g: {{repeat: '{{{{ a | length }}}}', steps: {{{}}}}}",
                ask("", "x")
            ),
            false,
        ),
    ] {
        let printed = site.batch(&format!("steps: {{{steps}}}"), &["x", "y"], "--dry-run").expect(0, &[]).out;
        assert_eq!(printed.contains("up to $2.00 if no call is retried, and up to $6.00"), is_bound, "{printed}");
        assert_eq!(printed.contains("up to"), is_bound, "{printed}");
        assert_eq!(printed.contains("b` depend on results"), !is_bound, "{printed}");
        assert!(printed.contains("neither this nor --budget counts the cost of calls to exec"), "{printed}");
    }
}
