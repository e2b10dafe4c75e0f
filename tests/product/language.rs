//! What each construct of a workflow does at run time.

use serde_json::{Value, json};

use crate::harness::Site;
use crate::in_both_modes;
use crate::witness::{Call, Reply};

in_both_modes! {
    fn json_passes_through_unharmed(site) {
        let values = json!([[], {}, null, "", false, i64::MIN, u64::MAX, 0.9259338926496359, 1e-320, 1.0, {"z": 1, "a": [[], {}]}, "é😀\0\n", "{{ 7*7 }}", "007"]);
        let outcome = site.run("steps: {a: {for_each: '{{ input }}', sleep: {for: 0s, then: '{{ item }}'}}}\noutput: '{{ a }}'", "", values.clone());
        assert_eq!(outcome.out.trim(), values.to_string());
    }

    fn a_failure_stops_running_siblings(site) {
        site.witness.answer(|call| if call.id() == "bad" { call.echo().status(400).held() } else { call.echo().after(600_000) });
        let run = site.begin("steps: {a: {for_each: [slow, bad], http: {service: witness, query: {id: '{{ item }}'}}}}", "", Value::Null);
        site.witness.wait_for_open(2);
        site.witness.release();
        let outcome = run.finish().expect(1, &["a[1]", "http_status", "400"]);
        assert_eq!((outcome.paths("failed"), outcome.paths("cancelled")), (vec!["a[1]"], vec!["a[0]"]));
        site.witness.wait_for_open(0);
    }

    fn a_retry_keeps_its_key_and_has_no_permit(site) {
        site.witness.answer(|call| if call.number == 0 { call.echo().status(503).header("retry-after", 2) } else { call.echo() });
        let outcome = site.run("steps: {a: {for_each: [x, y], http: {service: witness, query: {id: '{{ item }}'}}}}", "-j 1", Value::Null);
        assert_eq!(outcome.value(0), json!({"a": ["x", "y"]}));
        assert_eq!(site.witness.ids(), ["x", "y", "x"]);
        let keys = Vec::from_iter(site.witness.calls().iter().map(|call| call.header("idempotency-key").to_owned()));
        assert!(keys[0] == keys[2] && keys[0] != keys[1]);
        assert_eq!(outcome.paths("retrying"), ["a[0]"]);
        assert_eq!(outcome.events.last().unwrap()["attempt"], 2);
    }

    fn timeouts_and_deadlines_fall_back_until_resume_is_told_otherwise(site) {
        site.witness.answer(|call| call.echo().after(600_000));
        let outcome = site.run(r#"
            steps:
              group:
                timeout: 300ms
                retry: 1
                steps:
                  hangs: {fallback: null, http: {service: witness, query: {id: a}}}
              late: {deadline: 1s, fallback: "no {{ 1 + 1 }}", http: {service: witness, query: {id: b}}}
        "#, "--id r", Value::Null);
        let fallen = json!({"group": {"hangs": null}, "late": "no 2"});
        assert_eq!((outcome.value(0), outcome.paths("fell_back").len()), (fallen.clone(), 2));
        site.witness.answer(Call::echo);
        assert_eq!(site.cli("resume r").value(0), fallen);
        assert_eq!(site.cli("resume r --fallbacks").value(0), json!({"group": {"hangs": "a"}, "late": "b"}));
    }

    fn resume_reruns_what_a_repair_has_changed_and_nothing_else(site) {
        site.witness.refuse(&["b"]);
        let outcome = site.run(r#"
            steps:
              first: {for_each: [a, b, c], on_error: continue, http: {service: witness, query: {id: "{{ item }}"}}}
              second: {for_each: "{{ first | select | list }}", http: {service: witness, query: {id: "{{ item }}2"}}}
            output: ["{{ second }}", "{{ errors.first | map(attribute='path') | list }}"]
        "#, "--id r -j 1", Value::Null);
        assert_eq!(outcome.value(4), json!([["a2", "c2"], ["first[1]"]]));
        site.witness.refuse(&[]);
        assert_eq!(site.cli("resume r").value(0), json!([["a2", "b2", "c2"], []]));
        assert_eq!(site.witness.ids()[5..], ["b", "b2", "c2"]);
    }

    fn a_refused_key_pauses_the_run_and_fails_nothing(site) {
        site.witness.answer(|call| call.echo().status(if call.number < 2 { 200 } else { 401 }));
        site.run("steps: {a: {repeat: 5, http: {service: witness}}}", "--id r -j 1", Value::Null).expect(3, &["401", "fanfold resume r"]);
        assert_eq!(site.status("r")["items"], json!({"waiting": 3, "running": 0, "succeeded": 2, "failed": 0}));
        site.witness.answer(Call::echo);
        site.cli("resume r").expect(0, &[]);
        assert_eq!(site.witness.count(), 6);
    }

    fn runaway_plans_templates_and_outputs_get_a_named_error(site) {
        for step in [
            "{repeat: 2000, steps: {b: {repeat: 2000, sleep: {for: 1h}}}}",
            "{value: '{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}'}",
            "{value: '{{ \"x\" * 100000000 }}'}",
            "{value: '{% set s = namespace(v=\"xx\") %}{% for i in range(64) %}{% set s.v = s.v ~ s.v %}{% endfor %}{{ s.v }}'}",
            "{value: '{{ [1] | tojson(indent=4000000000) }}'}",
            "{value: '{{ ([\"x\" * 1000000] * 90000) | tojson }}'}",
            "{exec: {command: [yes]}}",
        ] {
            site.run(&format!("steps: {{a: {step}}}"), "", Value::Null).expect(1, &["too_large"]);
        }
        assert_eq!(site.eval("steps: {a: {value: 1}}"), json!({"a": 1}));
    }
}

#[test]
fn going_through_a_value_is_paid_for_and_looking_at_its_surface_is_not() {
    let mut site = Site::local();
    let mut render =
        |template: String, input| site.run(&json!({"steps": {"a": {"value": template}}}).to_string(), "", input);
    for doubling in ["[a, a]", "a + a", "{'x': a, 'y': a}", "dict(x=a, y=a)", "[1] | batch(3, a) | first", "[a] * 2"] {
        let doublings = format!("{{% set a = {doubling} %}}").repeat(60);
        render(format!("{{% set a = ['x' * 1000] %}}{doublings}{{{{ a == [] }}}}"), Value::Null)
            .expect(1, &["too_large"]);
    }
    let in_a_loop = |work| format!("{{% for i in range(5000) %}}{{% set x = {work} %}}{{% endfor %}}");
    let keys = Value::from_iter((0..20_000).map(|key| (format!("key {key}"), key)));
    let texts = vec!["x".repeat(1000); 500];
    let input = json!({"a": [texts], "b": [texts], "keys": keys});
    for work in [
        "input.a == input.b",
        "input.a[0] in input.b",
        "input.a is eq(input.b)",
        "(input.a or 1) < input.b",
        "[input.a, input.b] | max",
    ] {
        render(in_a_loop(work), input.clone()).expect(1, &["too_large"]);
    }
    for work in [
        "input.a[0] | length + input.a[0][i % 500] | length",
        "'key 7' in input.keys",
        "input.a | default([]) is none",
        "input.a and i",
    ] {
        render(in_a_loop(work), input.clone()).expect(0, &[]);
    }
}

#[test]
fn a_filter_that_names_a_missing_field_fails() {
    let mut site = Site::local();
    for filter in [
        "selectattr('b')",
        "rejectattr('a.b', 'eq', 1)",
        "unique(attribute='b')",
        "sort(attribute='a,b')",
        "groupby('b')",
    ] {
        let workflow = json!({"steps": {"x": {"value": format!("{{{{ input | {filter} | list }}}}")}}});
        site.run(&workflow.to_string(), "", json!([{"a": {}}])).expect(1, &["template", "element 0 has no field"]);
    }
}

#[test]
fn templates_print_values_as_the_manual_says() {
    let mut site = Site::local();
    let input = json!({"n": null, "t": true, "o": {"a": [1, "x"]}, "s": "{{ 1 }}"});
    for (template, expected) in [
        ("{{ input.o }}", json!({"a": [1, "x"]})),
        ("<{{ input.n }}|{{ input.t }}|{{ input.o }}|{{ input.s }}>", json!(r#"<|true|{"a":[1,"x"]}|{{ 1 }}>"#)),
        ("{{ '%s|%s|%s|%.1f' | format(input.n, input.t, input.o, 2) }}", json!(r#"|true|{"a":[1,"x"]}|2.0"#)),
        ("{{ [input.o, {}] | selectattr('a', 'defined') | selectattr('a.0') | list | length }}", json!(1)),
        ("{{ input.n ~ input.t ~ 1.5 }}", json!("true1.5")),
        ("{{ [input.t, input.n, [1]] | join('-') }}", json!("true--[1]")),
        ("{{ input.absent | default(7) }}", json!(7)),
        (
            "{{ [input.a['b'].c | default(7), input.a.b is not defined, (input.o).a | default(0)] }}",
            json!([7, true, [1, "x"]]),
        ),
        ("{% set s = namespace(x='a') %}{% set s.x=s.x~'b' %}{{ s.x }}", json!("ab")),
        ("{{ ['<p>one two three</p>' | striptags | truncate(8, leeway=0), 'a b' | wordcount] }}", json!(["one...", 2])),
        (
            "{{ [input.o.a | tojson(indent=1), '%02d' | format(3), [1, 2] | sum, 'a b' | urlencode, '<' | e] }}",
            json!(["[\n 1,\n \"x\"\n]", "03", 3, "a%20b", "&lt;"]),
        ),
        ("{{ 0 < input.o.a | length <= 2 and input.s > 'a' }}", json!(true)),
        ("{{ [none, 2, 1, none, 1, 2, none] | most_common }}", json!(2)),
        ("{{ ['a 12 b 3' | regex_search('[0-9]+'), 'a' | regex_search('b')] }}", json!(["12", null])),
        ("{{ ('{\"k\": [1]}' | from_json).k }}", json!([1])),
        ("{{ ' a  b ' | split }}", json!(["a", "b"])),
    ] {
        let workflow = json!({"steps": {"a": {"value": template}}}).to_string();
        assert_eq!(site.run(&workflow, "", input.clone()).value(0)["a"], expected, "{template}");
    }
    site.run("steps: {a: {value: '{{ input.s>-1 }}'}}", "", input.clone())
        .expect(1, &["text is compared with a number"]);
    for template in ["{{ input.o.b }}", "x{{ input.o.b | length }}", "{{ [input.o.b] }}", "{{ input.o.b ~ 'x' }}"] {
        let workflow = json!({"steps": {"a": {"value": template}}}).to_string();
        site.run(&workflow, "", input.clone()).expect(1, &["a: template", "input.o.b"]);
    }
}

#[test]
fn reducers_take_contributions_in_declared_and_plan_order() {
    let mut site = Site::local();
    for (reducer, list, last, expected) in [
        ("append", "[[1], null]", "b", json!([[1], null, "b"])),
        ("concat", "[[1, 2], []]", "[3]", json!([1, 2, 3])),
        ("merge", "[{a: 1, k: 1}, {k: 2}]", "{b: 3}", json!({"a": 1, "k": 2, "b": 3})),
        ("sum", "[9007199254740993, 1]", "1", json!(9007199254740995_u64)),
        ("last", "[a, b]", "c", json!("c")),
    ] {
        let workflow = format!(
            "reducers: {{key: {reducer}}}
steps:
  each: {{into: key, for_each: {list}, sleep: {{for: '{{{{ 30 - index * 20 }}}}ms', then: '{{{{ item }}}}'}}}}
  inline: {{into: key, value: {last}}}
  skipped: {{into: key, when: false, value: 0}}"
        );
        assert_eq!(site.eval(&workflow), json!({"key": expected}), "{reducer}");
    }
    let wrong = "reducers: {key: sum}\nsteps: {a: {into: key, for_each: [1, x], value: '{{ item }}'}}";
    site.run(wrong, "", Value::Null).expect(1, &["a[1]: invalid_contribution"]);
}

#[test]
fn a_vote_never_takes_a_missing_ballot_for_an_approval() {
    let mut site = Site::local();
    let vote = |settings: &str| {
        format!("steps: {{v: {{vote: {{ballots: '{{{{ input }}}}', {settings}}}}}}}\noutput: '{{{{ v }}}}'")
    };
    let sql = json!({"flagged": true, "reason": "sql", "finding": 1});
    assert_eq!(
        site.run(&vote("threshold: majority"), "", json!([sql, null, true])).value(0),
        json!({"flagged": true, "flags": 2, "clear": 0, "missing": 1, "total": 3, "reasons": ["sql"]})
    );
    assert_eq!(
        site.run(&vote("threshold: 2, distinct: finding"), "", json!([sql, sql, false])).value(0)["flagged"],
        false
    );
    assert_eq!(site.run(&vote("threshold: all"), "", json!([true, false, null])).value(0)["flagged"], false);
    site.run(&vote("threshold: any"), "", json!([false, null])).expect(1, &["vote_undecided"]);
    site.run(&vote("threshold: any"), "", json!(["yes"])).expect(1, &["invalid_ballot"]);
}

#[test]
fn a_tolerant_group_fails_only_what_waits_for_the_failure() {
    let mut site = Site::local();
    site.witness.refuse(&["bad"]);
    let workflow = r#"
        on_error: continue
        steps:
          bad: {http: {service: witness, query: {id: bad}}}
          after: {http: {service: witness, query: {id: "{{ bad }}!"}}}
          report: {value: "{{ errors.after[0].code }}"}
        output: {field: "{{ bad.name }}", report: "{{ report }}"}
    "#;
    assert_eq!(site.run(workflow, "", Value::Null).value(4), json!({"field": null, "report": "upstream_failed"}));
    assert_eq!(site.witness.ids(), ["bad"]);

    let fan_out = "steps: {a: {for_each: '{{ input }}', on_error: continue, max_failures: 50%, http: {service: witness, query: {id: '{{ item }}'}}}}";
    assert_eq!(site.run(fan_out, "", json!(["bad", "ok"])).value(4), json!({"a": [null, "ok"]}));
    site.run(fan_out, "", json!(["bad", "ok", "bad"])).expect(1, &["too_many_failures"]);
}

#[test]
fn plans_and_routes_that_cannot_run_say_why() {
    let mut site = Site::local();
    let each = "steps: {a: {for_each: '{{ input }}', sleep: {for: 0s, then: '{{ item }}'}}}";
    site.run(each, "", json!([])).expect(1, &["a: empty_plan", "on_empty"]);
    assert!(site.run(each, "", json!(vec![0; 101])).expect(1, &["a: plan_too_large", "max_items"]).events.is_empty());
    site.run(each, "", json!("text")).expect(1, &["`for_each` must be a list"]);
    site.run("steps: {a: {route: {by: '{{ input }}', cases: {refund: {value: 1}}}}}", "", json!("refnud"))
        .expect(1, &["no_route", "refund"]);
}

#[test]
fn http_reads_bodies_by_their_type_and_sorts_failures() {
    let mut site = Site::local();
    site.witness.answer(|call| match call.id() {
        "latin" => Reply::bytes("text/plain; charset=iso-8859-1", b"caf\xe9"),
        "problem" => Reply::bytes("application/problem+json", "{\"a\": 1}"),
        "broken" => Reply::bytes("application/json", "<html>"),
        status => Reply::json(call.body.clone()).status(status.parse().unwrap()),
    });
    let workflow = "steps: {a: {retry: {attempts: 2, backoff: 1ms}, http: {service: witness, query: {id: '{{ input }}'}, json: [1], accept: [404]}}}";
    for (id, expected) in
        [("latin", json!("café")), ("problem", json!({"a": 1})), ("201", json!([1])), ("404", json!(null))]
    {
        assert_eq!(site.run(workflow, "", json!(id)).value(0)["a"], expected);
    }
    for (id, code, attempts) in [
        ("broken", "invalid_output", 1),
        ("400", "http_status", 1),
        ("501", "501", 1),
        ("409", "409", 2),
        ("503", "503", 2),
    ] {
        assert_eq!(site.run(workflow, "", json!(id)).expect(1, &[code]).paths("started").len(), attempts, "{id}");
    }
}

#[test]
fn commands_get_their_input_and_report_their_failures() {
    let mut site = Site::local();
    let result = site.eval(
        r#"
        steps:
          json: {exec: {command: [cat], stdin: {a: [1]}, parse: json}}
          text: {exec: {command: [cat], stdin: "two\n\n"}}
          leaves: {exec: {command: [sh, -c, 'sleep 600 & echo left']}}
          unread: {exec: {command: ["true"], stdin: "{{ 'x' * 1000000 }}"}}
          key: {exec: {command: [sh, -c, 'printf %s $FANFOLD_ITEM_KEY | wc -c'], parse: json}}
    "#,
    );
    assert_eq!(result, json!({"json": {"a": [1]}, "text": "two\n", "leaves": "left", "unread": "", "key": 32}));
    site.run("steps: {a: {exec: {command: [sh, -c, 'echo why >&2; exit 3']}}}", "", Value::Null)
        .expect(1, &["exit_status", "3", "why"]);
    site.run("steps: {a: {exec: {command: [echo hello]}}}", "", Value::Null)
        .expect(1, &["cannot_start", "never a shell line"]);
}

#[test]
fn a_body_that_templates_cannot_read_fails_and_resume_calls_again() {
    let mut site = Site::local();
    site.witness.answer(|call| if call.number == 0 { Reply::bytes("application/json", "1e999") } else { call.echo() });
    site.run("steps: {a: {http: {service: witness}}}", "--id r", Value::Null).expect(1, &["a: invalid_output"]);
    assert_eq!(site.cli("resume r").value(0), json!({"a": ""}));
}
