//! The cap, fairness and order.

use serde_json::{Value, json};

use crate::harness::{CALLS, Site, calls, names};
use crate::in_both_modes;
use crate::witness::Reply;

fn reaches_and_keeps_to(site: &mut Site, modifier: &str, cap: usize, reason: &str) {
    site.witness.answer(|call| call.echo().held().after(10));
    let workflow = format!("steps: {{a: {{repeat: 12, {modifier} http: {{service: witness}}}}}}");
    let run = site.begin(&workflow, "--id r", Value::Null);
    site.witness.wait_for_open(cap);
    site.wait_for_status("r", reason);
    site.witness.release();
    run.finish().expect(0, &[]);
    assert_eq!((site.witness.peak(), site.witness.count()), (cap, 12));
}

in_both_modes! {
    fn results_are_in_plan_order_whichever_finishes_first(site) {
        site.witness.answer(|call| if call.id() == "i0" { call.echo().held() } else { call.echo() });
        let run = site.begin(CALLS, "--id r", calls(3, 0));
        site.wait_for_status("r", "2 succeeded");
        site.witness.release();
        let outcome = run.finish();
        assert_eq!(outcome.value(0), json!(names(3)));
        assert_eq!(outcome.paths("succeeded").last(), Some(&"calls[0]"));
    }

    fn the_cap_is_reached_and_never_passed(site) {
        site.cap = 5;
        site.witness.answer(|call| call.echo().held());
        let run = site.begin(CALLS, "--id r", calls(60, 10));
        site.witness.wait_for_open(5);
        site.wait_for_status("r", "5 slots of the cap");
        site.witness.release();
        assert_eq!(run.finish().value(0), json!(names(60)));
        assert_eq!((site.witness.peak(), site.witness.count()), (5, 60));
    }

    fn a_step_has_a_cap_of_its_own(site) {
        reaches_and_keeps_to(site, "concurrency: 2,", 2, "a step is at its `concurrency` of 2");
    }

    fn a_service_has_a_cap_of_its_own(site) {
        site.settings.1 = "concurrency = 3".into();
        reaches_and_keeps_to(site, "", 3, "is at its `concurrency` of 3");
    }

    fn the_longest_remaining_path_goes_first(site) {
        site.run(r#"
            steps:
              short: {estimate: 2s, http: {service: witness, query: {id: short}}}
              group:
                estimate: 1s
                steps:
                  head: {http: {service: witness, query: {id: head}}}
              tail: {needs: [group], estimate: 5s, http: {service: witness, query: {id: tail}}}
              each: {for_each: [1, 9], estimate: "{{ item }}s", http: {service: witness, query: {id: "{{ item }}"}}}
        "#, "-j 1", Value::Null).expect(0, &[]);
        assert_eq!(site.witness.ids(), ["9", "head", "tail", "short", "1"]);
    }

    fn no_step_waits_for_one_that_it_does_not_name(site) {
        site.witness.answer(|call| if call.id() == "slow" { call.echo().held() } else { call.echo() });
        let run = site.begin(r#"
            steps:
              slow: {http: {service: witness, query: {id: slow}}}
              group:
                steps:
                  first: {http: {service: witness, query: {id: first}}}
                  second: {http: {service: witness, query: {id: "{{ first }}!"}}}
                  last: {value: "{{ slow }}"}
        "#, "", Value::Null);
        site.witness.wait_for_calls(3);
        site.witness.release();
        assert_eq!(run.finish().value(0)["group"], json!({"first": "first", "second": "first!", "last": "slow"}));
    }

    fn a_429_holds_the_service_back_and_costs_no_attempt(site) {
        site.witness.answer(|call| if call.number == 0 { Reply::json(json!(0)).status(429).header("retry-after", 0.3) } else { call.echo() });
        site.run("steps: {a: {repeat: 2, retry: 1, http: {service: witness}}}", "-j 1", Value::Null).expect(0, &[]);
        let calls = site.witness.calls();
        assert_eq!(calls.len(), 3);
        assert!((calls[1].began - calls[0].began).as_millis() >= 295);
    }

    fn a_slow_row_holds_back_neither_later_rows_nor_earlier_output(site) {
        site.witness.answer(|call| if call.id() == "i3" { call.echo().held() } else { call.echo() });
        site.write("rows.txt", names(1500).join("\n"));
        let run = site.begin("steps: {a: {http: {service: witness, query: {id: '{{ input.line }}'}}}}", "--each rows.txt -j 4", Value::Null);
        site.witness.wait_for_calls(1500);
        crate::servers::until("three rows are written", || (run.printed().lines().count() == 3).then_some(()));
        site.witness.release();
        assert_eq!(Vec::from_iter(run.finish().rows(0).iter().map(|row| row["a"].as_str().unwrap())), names(1500));
    }
}

#[test]
fn a_freed_slot_goes_to_the_highest_priority_and_then_to_the_run_that_holds_fewest() {
    let mut site = Site::fleet();
    site.cap = 2;
    site.witness.answer(|call| call.echo().held());
    let mut runs = Vec::new();
    for (id, count, priority) in [("large", 40, 0), ("small", 2, 0), ("urgent", 3, 1)] {
        runs.push(site.begin(
            CALLS,
            &format!("--id {id} --priority {priority}"),
            json!({"ids": vec![id; count], "ms": 20}),
        ));
        site.wait_for_status(id, "slots of the cap");
    }
    site.witness.release();
    runs.into_iter().for_each(|run| drop(run.finish().expect(0, &[])));
    let ids = site.witness.ids();
    let last = |run: &str| ids.iter().rposition(|id| id == run).unwrap();
    assert!(last("urgent") <= 5 && last("small") <= 20, "{ids:?}");
    assert_eq!(site.witness.peak(), 2);
}

#[test]
fn an_item_waits_outside_a_busy_worker_and_says_what_it_lacks() {
    let mut site = Site::fleet();
    site.witness.answer(|call| call.echo().held());
    site.orchestrator();
    let run = site.begin(CALLS, "--id r", calls(3, 0));
    site.wait_for_status("r", "[services.witness]");
    site.worker("--slots 1");
    site.wait_for_status("r", "raise --slots");
    site.worker("--slots 2");
    site.witness.wait_for_open(3);
    site.witness.release();
    assert_eq!(run.finish().value(0), json!(names(3)));

    let command = site.begin("steps: {a: {exec: {command: [touch, ran]}}}", "--id command", Value::Null);
    site.wait_for_status("command", "--allow-exec");
    assert!(!site.path("ran").exists());
    site.worker("--allow-exec");
    command.finish().expect(0, &[]);
    assert!(site.path("ran").exists());
}

#[test]
fn a_large_fan_out_is_counted_whole_and_resumed_in_order_while_only_its_start_is_planned() {
    let mut site = Site::fleet();
    site.cap = 4;
    site.witness.answer(|call| call.echo().held());
    let step = json!({"for_each": "{{ input }}", "max_items": 9000, "http": {"service": "witness", "query": {"id": "{{ item }}"}}});
    let run = site.begin(&json!({"steps": {"a": step}}).to_string(), "--id r", json!(names(9000)));
    site.witness.wait_for_open(4);
    site.wait_for_status("r", "slots of the cap");
    let items = site.cli("status r --json").value(0)["items"].take();
    assert_eq!((&items["running"], &items["waiting"]), (&json!(4), &json!(8996)));
    site.cli("cancel r").expect(0, &[]);
    run.finish().expect(1, &[]);
    site.witness.answer(|call| call.echo());
    assert_eq!(site.cli("resume r --json").value(0), json!({"a": names(9000)}));
    assert_eq!(site.witness.count(), 9004);
}
