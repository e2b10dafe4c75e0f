//! Values that a template or a vote could quietly take for something else.

use serde_json::{Value, json};

use crate::harness::Site;
use crate::in_both_modes;
use crate::models::{says, with_model};

fn rendering(template: &str) -> String {
    json!({"steps": {"a": {"value": template}}}).to_string()
}

#[test]
fn a_cell_that_spells_a_boolean_is_refused_until_it_is_declared() {
    let mut site = Site::local();
    let sending = "steps: {a: {when: '{{ input.send }}', http: {service: witness, json: 1}}}";
    let table = "id,send\na,later\nb,FALSE\nc,0\nd,no\ne,Yes\n";
    site.each(sending, "t.csv --bad-rows fail", table)
        .expect(2, &["line 3", "`send`", "type: boolean", "type: string"]);
    site.run(sending, "--set send=false", Value::Null).expect(2, &["type: boolean"]);
    site.each(&format!("input: {{send: {{default: false}}}}\n{sending}"), "t.csv", table).expect(2, &["line 3"]);
    assert_eq!(site.witness.count(), 0);
    site.each(&format!("input: {{send: {{type: boolean}}}}\n{sending}"), "t.csv --bad-rows fail", table).expect(4, &[]);
    assert_eq!(site.witness.count(), 1);
    site.each(&format!("input: {{send: {{type: string}}}}\n{sending}"), "t.csv", table).expect(0, &[]);
    let saved_as_json = r#"{"send": "False"}"#;
    site.each(sending, "t.jsonl", saved_as_json).expect(2, &["type: boolean"]);
    site.each(&format!("input: {{send: {{type: boolean}}}}\n{sending}"), "t.jsonl", saved_as_json).expect(0, &[]);
    site.each(sending, "t.jsonl", r#"{"send": "no"}"#).expect(0, &[]);
    assert_eq!(site.witness.count(), 7);
}

#[test]
fn no_template_takes_a_cell_for_a_boolean_or_a_number() {
    let mut site = Site::local();
    site.write("t.csv", "send,n,m\nno,9,10\n");
    let mut render = |template: &str| {
        let template = format!("{{% set row = input[0] %}}{template}");
        site.run(&rendering(&template), "--input t.csv", Value::Null)
    };
    for template in [
        "{{ input | selectattr('send') | list }}",
        "{{ input | map(attribute='send') | reject | list }}",
        "{{ input | selectattr('send', 'eq', false) | list }}",
        "{% if row.send | upper %}x{% endif %}",
        "{% for one in input if one.send %}x{% endfor %}",
        "{{ not row.send }}",
        "{{ row.send and 1 }}",
        "{{ 1 if row.n and row.send }}",
        "{{ row.send | bool }}",
        "{{ row.send | default(1, true) }}",
        "{{ row.send != false }}",
        "{{ row.send is false }}",
        "{{ false in input | map(attribute='send') | list }}",
    ] {
        render(template).expect(1, &["template", "all text counts as true"]);
    }
    for template in [
        "{{ 5 < row.n }}",
        "{{ 1 < 5 <= row.n }}",
        "{{ row.n > input | length }}",
        "{{ row.n < row.m }}",
        "{{ row.n == 9 }}",
        "{{ row.n in [8, 9] }}",
        "{{ 9 in input | map(attribute='n') | list }}",
        "{{ input | selectattr('n', 'gt', 5) | list }}",
    ] {
        render(template).expect(1, &["template", "text is compared with a number"]);
    }
    for template in ["{{ row.n * 2 }}", "{{ row.n + row['m'] }}", "{{ row.m is even }}"] {
        render(template).expect(1, &["template", "is used as a number"]);
    }
    let ordered = "{{ [row.n, 50] | max }} {{ [row.m, row.n] | min }} {{ row.send + row.n }} \
                   {{ [{'k': row.n}, {'k': row.m}] | sort(attribute='k', reverse=true) | join(',', 'k') }}";
    assert_eq!(render(ordered).value(0)["a"], "50 9 no9 10,9");
    let sound = "{{ row.send == 'no' }} {{ 5 < row.n | int }} {{ row.n in ['9'] }} {{ 1 if row.n }} {{ row.send | e }}";
    assert_eq!(render(sound).value(0)["a"], "true true true 1 no");
}

#[test]
fn a_tested_cell_is_caught_behind_other_steps_and_files() {
    let mut site = Site::local();
    site.write("inner.yaml", "steps: {post: {when: '{{ input.go }}', http: {service: witness, json: 1}}}");
    let workflow = "steps: {v: {value: '{{ input.send }}'}, a: {workflow: {file: inner.yaml, with: {go: '{{ v }}'}}}}";
    site.each(workflow, "t.csv", "send\nfalse\n").expect(1, &["all text counts as true"]);
    assert_eq!(site.witness.count(), 0);
    site.write("inner.yaml", format!("input: {{go: {{type: string}}}}\n{}", site.read("inner.yaml")));
    site.each(workflow, "t.csv", "send\nfalse\n").expect(0, &[]);
}

in_both_modes! {
    fn a_long_integer_keeps_its_digits_from_every_source(site) {
        const ID: &str = "89441000300000000017";
        with_model(site, "");
        site.witness.answer(|_| says(format!("{{\"value\": {ID}}}")));
        let workflow = format!(r#"
            input: {{id: {{type: integer, minimum: 0}}, set: {{type: integer}}}}
            steps:
              model: {{llm: {{prompt: "{{{{ input.id }}}}", schema: {{type: integer}}, params: {{seed: {ID}}}}}}}
              command: {{exec: {{command: [echo, "[-{{{{ input.id }}}}]"], parse: json}}}}
            output: {{a: ["{{{{ input.set }}}}", "SIM {{{{ model }}}}", "{{{{ command }}}}", "{{{{ [model + 1, model, model] | most_common }}}}"]}}
        "#);
        for (file, content) in [("t.jsonl", format!("{{\"id\": {ID}}}")), ("t.csv", format!("id\n{ID}"))] {
            let printed = site.each(&workflow, &format!("{file} --set set={ID}"), content).expect(0, &[]).out;
            assert!(printed.contains(&format!(r#""a":[{ID},"SIM {ID}",[-{ID}],{ID}]"#)), "{printed}");
        }
        let request = String::from_utf8(site.witness.calls()[0].bytes.to_vec()).unwrap();
        assert_eq!(request.matches(ID).count(), 2, "{request}");
        site.each(&workflow, "t.csv --set set=1", "id\n8.94E+19").expect(2, &["lost digits"]);
        let longer = ID.repeat(3);
        assert_eq!(site.each(&rendering("#{{ input }}"), "t.jsonl", &longer).column(0), [format!("#{longer}")]);
    }
}

#[test]
fn an_action_is_refused_as_a_fallback_and_data_that_looks_a_little_like_one_is_not() {
    let mut site = Site::local();
    for (fallback, exit) in [
        ("{llm: {prompt: again}}", 2),
        ("{retry: 2, http: {service: spare}}", 2),
        ("{steps: {b: {exec: {command: [date]}}}}", 2),
        ("{plan: free}", 0),
        ("{plan: {tier: free}}", 0),
        ("{value: 0}", 0),
    ] {
        site.write("w.yaml", format!("steps: {{a: {{fallback: {fallback}, value: 1}}}}"));
        site.cli("check w.yaml").expect(exit, if exit == 2 { &["`fallback` is a value"] } else { &[] });
    }
}

#[test]
fn reviewers_that_failed_are_missing_ballots_however_the_ballots_travel() {
    let mut site = Site::local();
    let mut vote = |reviewers: &str, ballots: &str, threshold: &str| {
        let workflow = format!(
            "on_error: continue\nreducers: {{all: append}}\nsteps:\n  {reviewers}\n  passed: {{value: '{{{{ all }}}}'}}\n  \
             each: {{for_each: '{{{{ all }}}}', value: '{{{{ item }}}}'}}\n  \
             v: {{vote: {{ballots: '{{{{ {ballots} }}}}', threshold: {threshold}}}}}"
        );
        site.run(&workflow.replace("CRASH", "exec: {command: ['false']}"), "", Value::Null)
    };
    let flag = "one: {into: all, value: true}\n  ";
    let two_crashes = format!("{flag}two: {{into: all, CRASH}}\n  three: {{into: all, CRASH}}");
    for ballots in ["all", "passed", "each", "all | map(\"bool\") | list", "all + [false]"] {
        vote(&two_crashes, ballots, "2").expect(4, &["vote_undecided"]);
    }
    let decided = vote(&two_crashes, "all", "any").value(4);
    assert_eq!(
        (&decided["all"], &decided["v"]["missing"], &decided["v"]["total"]),
        (&json!([true]), &json!(2), &json!(3))
    );
    for others in [
        "many: {into: all, repeat: 3, CRASH}",
        "many: {into: all, repeat: '{{ 1 + 2 }}', CRASH}",
        "many: {into: all, for_each: [1, 0, 0], on_error: continue, value: '{{ 1 // item > 0 }}'}",
    ] {
        vote(&format!("{flag}{others}"), "all", "3").expect(4, &["vote_undecided"]);
    }
    let skipped = format!("{flag}two: {{into: all, when: false, value: true}}");
    assert_eq!(vote(&skipped, "all", "all").value(0)["v"]["flagged"], true);
    vote(&skipped, "all", "2").expect(4, &["`threshold` is 2, which 1 ballots can never reach"]);
}

#[test]
fn a_reviewer_that_failed_is_missing_from_a_merged_object_too() {
    let workflow = "on_error: continue\nreducers: {all: merge}\nsteps:
      a: {into: all, value: {a: true}}
      b: {into: all, value: {b: false}}
      c: {into: all, exec: {command: ['false']}}
      v: {vote: {ballots: \"{{ all | items | map('last') | list }}\", threshold: 2}}";
    Site::local().run(workflow, "", Value::Null).expect(4, &["vote_undecided"]);
}
