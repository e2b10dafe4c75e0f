//! What is never paid for twice: the answers of kept runs, equal actions, and whole answers when `max_tokens` rises.

use serde_json::{Value, json};

use crate::harness::{Site, names};
use crate::in_both_modes;
use crate::models::{completion, prompt, refuses, says, with_model};
use crate::outages::ASK;

/// No two calls get the same answer.
fn with_sampling_model(site: &mut Site) {
    with_model(site, "");
    site.witness.answer(|call| says(call.number));
}

in_both_modes! {
    fn kept_runs_answer_until_the_last_that_holds_an_answer_is_deleted(site) {
        with_sampling_model(site);
        let first = site.batch(ASK, &names(300), "--id one").column(0);
        assert!(site.batch(ASK, &names(310), "--dry-run").out.contains("300 reused"));
        assert_eq!(site.batch(ASK, &names(310), "--id two").expect(0, &["300 reused"]).column(0)[..300], first);
        assert_eq!((site.witness.count(), &site.status("two")["reused"]), (310, &json!(300)));

        site.cli("delete one").expect(0, &[]);
        assert_eq!(site.batch(ASK, &names(5), "--id three").column(0), first[..5]);
        let fresh = site.batch(ASK, &names(5), "--id four --fresh").column(0);
        assert_ne!(fresh, first[..5]);
        assert_eq!(site.batch(ASK, &names(5), "--id five").column(0), fresh);

        ["two", "three", "four", "five"].iter().for_each(|id| drop(site.cli(&format!("delete {id}")).expect(0, &[])));
        site.batch(ASK, &names(5), "").expect(0, &[]);
        assert_eq!(site.witness.count(), 320);
    }

    fn each_row_keeps_its_own_answer_and_no_answer_goes_to_two_rows(site) {
        with_sampling_model(site);
        let joke = "steps: {a: {llm: {prompt: 'Tell a joke.'}}}";
        let first = site.batch(joke, &["a", "b", "b", "c", "d"], "").column(0);
        site.batch(joke, &["a", "b"], "").expect(0, &["2 reused"]);
        let second = site.batch(joke, &["new", "newer", "d", "b", "a", "b"], "").column(0);
        assert_eq!(second, [&first[3], &json!("5"), &first[4], &first[1], &first[0], &first[2]].map(Value::clone));
    }

    fn only_a_batchs_model_calls_are_reused_unless_a_step_says_otherwise(site) {
        with_model(site, "");
        site.witness.answer(|call| if call.id().is_empty() { says(call.number) } else { call.echo() });
        let get = "steps: {a: {http: {service: witness, query: {id: '{{ input.line }}'}}}}";
        let with = |workflow: &str, setting: &str| workflow.replace("{a: {", &format!("{{a: {{cache: {setting}, "));
        for (workflow, is_batch, calls) in [
            (ASK.into(), false, 2),
            (with(ASK, "true"), false, 1),
            (with(ASK, "false"), true, 2),
            (get.into(), true, 2),
            (with(get, "true"), true, 1),
        ] {
            let before = site.witness.count();
            let line = format!("row{before}");
            for _ in 0..2 {
                let run = if is_batch { site.batch(&workflow, &[&line], "") } else { site.run(&workflow, "", json!({"line": line})) };
                run.expect(0, &[]);
            }
            assert_eq!(site.witness.count() - before, calls, "{workflow}");
        }
    }

    fn equal_actions_share_one_call_and_its_failure_until_a_resume(site) {
        with_model(site, "");
        site.witness.answer(|call| if prompt(call) == "i3" { refuses(400, "bad", "") } else { says(prompt(call)).after(20) });
        let rows = Vec::from_iter(names(10).into_iter().cycle().take(6000));
        assert!(site.batch(ASK, &rows, "--dry-run").out.contains("`dedupe: true` would save 5990 calls"));
        let workflow = ASK.replace("retry", "dedupe: true, retry");
        assert!(site.batch(&workflow, &rows, "--dry-run").out.contains("saves 5990 calls"));
        site.batch(&workflow, &rows, "--id r").expect(4, &["600 failed"]);
        assert_eq!(site.witness.count(), 10);
        site.witness.answer(|call| says(prompt(call)));
        assert_eq!(site.cli("resume r").column(0), rows);
        assert_eq!(site.witness.count(), 11);
    }
}

#[test]
fn a_killed_run_answers_the_same_command_and_an_edited_step_pays_alone() {
    let mut site = Site::local();
    with_model(&mut site, "");
    site.witness.answer(|call| if call.number < 10 { says(prompt(call)) } else { says("late").held() });
    let workflow = "steps: {a: {llm: {prompt: '{{ input.line }}'}}, b: {llm: {prompt: 'Again: {{ a }}'}}}";
    site.write("rows.txt", names(20).join("\n"));
    let run = site.begin(workflow, "--each rows.txt -j 1", Value::Null);
    site.witness.wait_for_calls(11);
    drop(run);
    site.witness.answer(|call| says(prompt(call)));
    site.batch(workflow, &names(20), "").expect(0, &["10 reused"]);
    site.batch(&workflow.replace("Again", "Once more"), &names(20), "").expect(0, &["20 reused"]);
    assert_eq!(site.witness.count(), 11 + 30 + 20);
}

#[test]
fn the_same_batch_typed_again_joins_the_one_that_a_fleet_is_still_running() {
    let mut site = Site::fleet();
    with_model(&mut site, "");
    site.witness.answer(|call| says(prompt(call)).held());
    site.write("rows.txt", names(50).join("\n"));
    let first = site.begin(ASK, "--each rows.txt", Value::Null);
    site.witness.wait_for_calls(32);
    drop(first);
    let second = site.begin(ASK, "--each rows.txt", Value::Null);
    crate::servers::until("it joins", || second.logged().contains("joining run").then_some(()));
    site.witness.release();
    assert_eq!(
        (second.finish().column(0), site.witness.count()),
        (names(50).into_iter().map(Value::from).collect(), 50)
    );
}

#[test]
fn another_model_or_address_reuses_nothing() {
    let mut site = Site::local();
    with_sampling_model(&mut site);
    site.batch(ASK, &["x"], "").expect(0, &[]);
    let address = format!("{}/v2", site.witness.url);
    for (name, value) in
        [("FANFOLD_PROVIDERS__DEFAULT__MODEL", "other".into()), ("FANFOLD_PROVIDERS__DEFAULT__BASE_URL", address)]
    {
        site.with_env(name, value, |site| site.batch(ASK, &["x"], "")).expect(0, &[]);
    }
    assert_eq!((site.batch(ASK, &["x"], "").column(0), site.witness.count()), (vec![json!("0")], 3));
}

#[test]
fn only_cut_off_answers_are_bought_again_and_with_more_room() {
    let mut site = Site::local();
    with_model(&mut site, "");
    site.witness.answer(|call| {
        let needed: u64 = prompt(call).parse().unwrap();
        let fits = call.body["max_tokens"].as_u64() >= Some(needed);
        completion(json!({"content": prompt(call)}), if fits { "stop" } else { "length" })
    });
    let unset = "steps: {a: {llm: {prompt: '{{ input.line }}'}}}";
    let rooms =
        |site: &Site, from| Vec::from_iter(site.witness.calls()[from..].iter().map(|it| it.body["max_tokens"].clone()));
    assert!(site.batch(unset, &["10"], "--dry-run").out.contains("up to $184.32 if every attempt"));
    site.batch(unset, &["10", "2000", "9000"], "-j 1").expect(4, &["1 failed", "cut_off"]);
    assert_eq!(rooms(&site, 0), [1024, 1024, 4096, 1024, 4096]);
    site.batch(&unset.replace("prompt", "max_tokens: 9000, prompt"), &["10", "2000", "9000"], "")
        .expect(0, &["2 reused"]);
    site.batch(&unset.replace("prompt", "max_tokens: 20, prompt"), &["10"], "").expect(0, &[]);
    assert_eq!(rooms(&site, 5), [9000, 20]);
    site.batch(unset, &["3000"], "--budget 30").expect(3, &["budget"]);
    assert_eq!(rooms(&site, 7), [1024]);
}
