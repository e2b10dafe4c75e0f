//! Which earlier answer goes to which row, and which runs a command may join.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::harness::{Site, names};
use crate::in_both_modes;
use crate::models::{ASK_ROW, prompt, refuses, says, with_model};

const SAME_PROMPT: &str = "steps: {a: {llm: {prompt: Tell a joke., max_tokens: 50}}}";

fn distinct(answers: &[Value]) -> usize {
    HashSet::<&Value>::from_iter(answers).len()
}

in_both_modes! {
    fn each_row_keeps_its_own_answer_wherever_it_moves(site) {
        with_model(site, "");
        site.witness.answer(|call| if call.number == 2 { refuses(400, "", "") } else { says(call.number) });
        let (mut lines, mut first) = (names(600), site.batch(SAME_PROMPT, &names(600), "--id old -j 1").column(4));
        lines.reverse();
        first.reverse();
        first[597] = json!("600");
        let dry = site.batch(SAME_PROMPT, &lines, "--reuse old --dry-run").out;
        assert!(dry.contains("1 calls") && dry.contains("599 reused"), "{dry}");
        assert_eq!(site.batch(SAME_PROMPT, &lines, "--reuse old").column(0), first);
        assert_eq!(site.witness.count(), 601);
    }

    fn an_answer_goes_to_no_more_rows_than_had_it_even_through_a_resume(site) {
        with_model(site, "");
        site.witness.answer(|call| says(call.number));
        site.batch(SAME_PROMPT, &names(600), "--id old").expect(0, &[]);
        let others = Vec::from_iter((0..700).map(|row| format!("other {row}")));
        site.batch(SAME_PROMPT, &others, "--id stuck --reuse old --budget 0").expect(3, &["600 reused"]);
        assert_eq!(distinct(&site.batch(SAME_PROMPT, &others, "--reuse stuck").column(0)), 700);
        assert_eq!(distinct(&site.cli("resume stuck --budget 100").column(0)), 700);
        assert_eq!(site.witness.count(), 700);
    }

    fn an_id_is_joined_aloud_and_refused_for_another_model(site) {
        with_model(site, "");
        assert!(!site.batch(ASK_ROW, &["x"], "--id r").expect(0, &[]).err.contains("joining"));
        site.batch(ASK_ROW, &["x"], "--id r").expect(0, &["joining run r"]);
        site.env.push(("FANFOLD_PROVIDERS__DEFAULT__MODEL", "newer".into()));
        assert!(site.batch(ASK_ROW, &["x"], "--id r").expect(2, &["another model", "`m`"]).out.is_empty());
        assert_eq!(site.witness.count(), 1);
    }
}

#[test]
fn an_id_is_refused_once_the_workers_have_another_model() {
    let mut site = Site::fleet();
    with_model(&mut site, "");
    site.batch(ASK_ROW, &["x"], "--id r").expect(0, &[]);
    for worker in std::mem::take(&mut site.workers) {
        worker.signal(rustix::process::Signal::TERM);
        worker.finish();
    }
    site.with_env("FANFOLD_PROVIDERS__DEFAULT__MODEL", "newer".into(), |site| site.worker(""));
    site.batch(ASK_ROW, &["x"], "--id r").expect(2, &["another model"]);
}

#[test]
fn equal_items_of_one_row_keep_their_own_answers_under_other_names() {
    let mut site = Site::local();
    with_model(&mut site, "");
    site.witness.answer(|call| says(format!("{} {}", prompt(call), call.number)));
    let workflow = |name| {
        format!(
            "steps: {{{name}: {{for_each: '{{{{ input }}}}', llm: {{prompt: '{{{{ item }}}}'}}}}}}\noutput: '{{{{ {name} }}}}'"
        )
    };
    let first = site.run(&workflow("a"), "--id old", json!(vec!["x"; 12])).value(0);
    assert_eq!(site.run(&workflow("a"), "--reuse old", json!(vec!["x"; 12])).value(0), first);
    assert_eq!(site.run(&workflow("b"), "--reuse old", json!(vec!["x"; 12])).value(0), first);
}

#[test]
fn nothing_is_reused_from_another_address_but_a_new_key_changes_nothing() {
    let mut site = Site::local();
    with_model(&mut site, "");
    site.witness.answer(|_| says("ok"));
    let workflow = "steps: {a: {llm: {prompt: x}}, b: {http: {service: witness}}}";
    site.run(workflow, "--id old", Value::Null).expect(0, &[]);
    let url = site.witness.url.clone();
    for (name, value, reused) in [
        ("TEST_SECRET", "another-key".into(), 2),
        ("FANFOLD_PROVIDERS__DEFAULT__BASE_URL", format!("{url}/v1/"), 2),
        ("FANFOLD_PROVIDERS__DEFAULT__BASE_URL", format!("{url}/v2"), 1),
        ("FANFOLD_SERVICES__WITNESS__BASE_URL", format!("{url}/staging"), 1),
        ("FANFOLD_SERVICES__WITNESS__QUERY__REGION", "us".into(), 1),
    ] {
        let outcome = site.with_env(name, value, |site| site.run(workflow, "--reuse old", Value::Null));
        outcome.expect(0, &[&format!("{reused} reused")]);
    }
}

#[test]
fn an_edited_handler_reuses_nothing_unless_its_version_says_that_it_may() {
    for (version, expected) in [("", 2), ("version = '1'", 1)] {
        let mut site = Site::local();
        site.settings.1 = format!("[handlers.h]\ncommand = ['sh', 'h.sh']\n{version}");
        let workflow = "steps: {a: {call: {handler: h}}}";
        site.write("h.sh", answering("1"));
        site.run(workflow, "--id old", Value::Null).expect(0, &[]);
        site.run(workflow, "--reuse old", Value::Null).expect(0, &["1 reused"]);
        site.write("h.sh", answering("2"));
        assert_eq!(site.run(workflow, "--reuse old", Value::Null).value(0)["a"], expected);
    }
}

#[test]
fn a_handlers_setting_is_matched_even_if_its_name_is_like_a_credentials() {
    let mut site = Site::local();
    site.write("h.sh", answering("$MAX_TOKENS$SORT_KEY"));
    site.settings.1 = "[handlers.h]\ncommand = ['sh', 'h.sh']\nenv = {MAX_TOKENS = '1', SORT_KEY = '1'}".into();
    site.cli("runs").expect(0, &[]);
    let first = site.read("fanfold.toml");
    let mut call = |tokens: u8, key: u8, options: &str| {
        site.write("fanfold.toml", first.replace("'1', SORT_KEY = '1'", &format!("'{tokens}', SORT_KEY = '{key}'")));
        site.run("steps: {a: {call: {handler: h}}}", options, Value::Null).value(0)["a"].clone()
    };
    assert_eq!([call(1, 1, "--id old"), call(2, 1, "--reuse old"), call(1, 2, "--reuse old")], [11, 21, 12]);
}

#[test]
fn a_resume_under_another_model_says_so() {
    let mut site = Site::local();
    with_model(&mut site, "");
    site.witness.answer(|_| says("ok"));
    site.batch(ASK_ROW, &["x", "y"], "--id r --budget 1").expect(3, &[]);
    let resumed =
        site.with_env("FANFOLD_PROVIDERS__DEFAULT__MODEL", "newer".into(), |site| site.cli("resume r --budget 2"));
    resumed.expect(0, &["another model", "are kept"]);
}

/// A handler in the shell.
fn answering(output: &str) -> String {
    format!(r#"while read -r line; do echo "${{line%%,*}}, \"output\": {output}}}"; done"#)
}
