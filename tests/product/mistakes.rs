//! What is refused before anything runs.

use serde_json::{Value, json};

use crate::harness::Site;
use crate::servers::free_port;

#[test]
fn each_mistake_in_a_workflow_has_a_code_a_place_and_a_remedy() {
    let mut site = Site::local();
    site.write("inner.yaml", "input: {text: {type: string}}\nsteps: {a: {value: '{{ input.text }}'}}");
    site.write("back.yaml", "steps: {a: {workflow: {file: ./bad.yaml}}}");
    let deep = (0..17).fold("{value: 1}".to_owned(), |inner, _| format!("{{steps: {{a: {inner}}}}}"));
    let huge = format!("steps: {{a: {{value: {}}}}}", "x".repeat(1 << 20));
    for (workflow, words) in [
        (
            "steps: {a: {into: k, value: 1}, b: {into: k, value: 2}}",
            &["colliding_writes", "`a` and `b`", "reducers"][..],
        ),
        ("steps: {a: {into: k, repeat: 2, value: 1}}", &["colliding_writes"]),
        (
            "steps: {sections: {value: 1}, b: {value: '{{ sectoins[:1] }}'}}",
            &["unknown_name", "did you mean `sections`"],
        ),
        ("input: {text: {}}\nsteps: {a: {value: '{{ input.txet }}'}}", &["unknown_name", "bad.yaml:2:", "`text`"]),
        ("steps: {my-step: {value: 1}, b: {value: '{{ my-step }}'}}", &["unknown_name", "minus sign"]),
        ("steps: {a: {needs: [z], value: 1}}", &["unknown_name", "`z`"]),
        ("steps: {a: {workflow: {file: inner.yaml, with: {txt: 1}}}}", &["unknown_name", "`text`"]),
        ("steps: {a: {value: '{{ b }}'}, b: {steps: {c: {value: '{{ a }}'}}}}", &["cycle", "`a`, `b`"]),
        ("steps: {a: {workflow: {file: back.yaml}}}", &["cycle", "back.yaml"]),
        ("steps: {a: {for_each: [1], sleep: {for: 1ms}}}", &["decorative_plan", "`repeat`"]),
        ("steps: {a: {when: input.x, value: 1}}", &["invalid_workflow", "{{ input.x }}"]),
        ("steps: {a: {retyr: 3, value: 1}}", &["invalid_workflow", "did you mean `retry`"]),
        ("steps: {a: {sleep: {for: 1s, timeout: 2s}}}", &["beside the step's action"]),
        ("steps: {a: {sleep: {for: 5}}}", &["a duration with a unit"]),
        ("steps: {a: {exec: {command: wc -w}}}", &["a list of a program"]),
        ("steps:\n  a:\n    value: {{ x }}", &["invalid_workflow", "quotes"]),
        ("steps: {a: {value: '{{ 1 | lenght }}'}}", &["no filter `lenght`"]),
        (&deep, &["16 levels"]),
        (&huge, &["1 MiB"]),
    ] {
        site.write("bad.yaml", workflow);
        for command in ["check", "run"] {
            site.cli(&format!("{command} bad.yaml")).expect(2, words).expect(2, &["help:"]);
        }
    }
    assert!(!site.path(".fanfold").exists());
}

#[test]
fn all_of_a_files_mistakes_are_reported_at_once() {
    let mut site = Site::local();
    site.write("bad.yaml", "steps:\n  a: {value: '{{ nope }}'}\n  b: {slep: 1}\n  c: {value: '{{ c }}'}\n");
    site.cli("check bad.yaml").expect(2, &["bad.yaml:2:", "bad.yaml:3:", "bad.yaml:4:", "^^^^"]);
}

#[test]
fn input_is_typed_by_its_schema_and_checked() {
    let mut site = Site::local();
    let workflow = "input: {n: {type: integer, minimum: 1}, code: {type: string}, on: {type: boolean, default: false}}\nsteps: {a: {value: '{{ input }}'}}";
    assert_eq!(
        site.run(workflow, "--set n=007 --set code=007", Value::Null).value(0)["a"],
        json!({"n": 7, "code": "007", "on": false})
    );
    site.run(workflow, "--set n=1", Value::Null).expect(2, &["`code`", "--set"]);
    site.run(workflow, "--set n=0 --set code=x", Value::Null).expect(2, &["`n`", "minimum"]);
    site.run(workflow, "--set cdoe=x", Value::Null).expect(2, &["did you mean `code`"]);
}

#[test]
fn missing_servers_settings_and_runs_are_named_without_a_password() {
    let mut site = Site::local();
    site.run("steps: {a: {http: {service: crm}}}", "", Value::Null).expect(2, &["[services.crm]"]);
    site.run("steps: {a: {http: {service: '{{ input }}'}}}", "", json!("crm")).expect(3, &["crm", "configuration"]);
    site.run("steps: {a: {value: 1}}", "--detach", Value::Null).expect(2, &["--detach"]);
    site.cli("status nope").expect(2, &["no run `nope`"]);
    site.cli("worker").expect(2, &["redis_url"]);

    let mut site = Site::fleet();
    let closed = format!("127.0.0.1:{}", free_port());
    for (variable, scheme) in [("FANFOLD_REDIS_URL", "redis"), ("FANFOLD_AMQP_URL", "amqp")] {
        let outcome = site.with_env(variable, format!("{scheme}://user:hunter2@{closed}"), |site| site.cli("worker"));
        assert!(!outcome.expect(2, &[&closed, "check that it is running"]).err.contains("hunter2"));
    }
    site.redis::<()>(&["CONFIG", "SET", "maxmemory-policy", "allkeys-lru"]);
    site.cli("orchestrator").expect(2, &["noeviction"]);
}
