//! Naming, stopping, resuming and erasing runs.

use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{CALLS, Site, calls, names};
use crate::in_both_modes;
use crate::servers::until;
use crate::witness::Call;

in_both_modes! {
    fn an_id_names_one_run(site) {
        site.witness.answer(|call| call.echo().held());
        let first = site.begin(CALLS, "--id r", calls(5, 0));
        site.witness.wait_for_open(5);
        let second = site.begin(CALLS, "--id r", calls(5, 0));
        site.witness.release();
        for outcome in [first.finish(), second.finish(), site.run(CALLS, "--id r", calls(5, 0)), site.cli("result r")] {
            assert_eq!(outcome.value(0), json!(names(5)));
        }
        assert_eq!(site.witness.count(), 5);
        site.run(CALLS, "--id r", calls(6, 0)).expect(2, &["another workflow or input"]);
        assert_eq!(site.cli("runs --json").value(0)[0]["id"], "r");
        site.cli("watch r").expect(0, &["succeeded"]);
    }

    fn pause_lets_running_items_finish_and_resume_goes_on(site) {
        site.witness.answer(|call| call.echo().held());
        let run = site.begin(CALLS, "--id r -j 2", calls(6, 0));
        site.witness.wait_for_open(2);
        site.cli("pause r").expect(0, &[]);
        site.wait_for_status("r", "paused");
        site.witness.release();
        run.finish().expect(3, &["fanfold resume r"]);
        assert_eq!(site.witness.count(), 2);
        site.cli("result r").expect(3, &[]);
        assert_eq!(site.cli("resume r").value(0), json!(names(6)));
        assert_eq!((site.witness.count(), site.witness.peak()), (6, 2));
    }

    fn cancel_and_delete_hang_up_on_running_calls(site) {
        site.witness.answer(|call| call.echo().held());
        for (command, words) in [("cancel", "cancelled"), ("delete", "is gone")] {
            let run = site.begin(CALLS, &format!("--id {command} -j 3"), calls(50, 0));
            site.witness.wait_for_open(3);
            site.cli(&format!("{command} {command}")).expect(0, &[]);
            site.witness.wait_for_open(0);
            run.finish().expect(1, &[words]);
        }
        assert_eq!(site.witness.count(), 6);
        site.cli("status delete").expect(2, &[]);
        assert_eq!(site.status("cancel")["state"], "cancelled");
        site.witness.release();
        assert_eq!(site.cli("resume cancel").value(0), json!(names(50)));
    }

    fn ended_runs_expire_whole_and_unfinished_ones_never_do(site) {
        site.settings.0 = "retention = '2s'".into();
        site.witness.answer(|call| call.echo().status(401));
        site.run(CALLS, "--id paused", calls(1, 0)).expect(3, &[]);
        let traces = |site: &Site| match site.redis {
            Some(_) => site.redis::<Vec<String>>(&["KEYS", "*"]).len(),
            None => site.path(".fanfold").join(&site.namespace).read_dir().unwrap().filter(|entry| entry.as_ref().unwrap().file_name().to_string_lossy().starts_with("ended")).count(),
        };
        let before = traces(site);
        site.witness.answer(Call::echo);
        site.run(CALLS, "--id ended", calls(3, 0)).expect(0, &[]);
        until("the run has expired", || (site.cli("status ended").code == Some(2)).then_some(()));
        assert_eq!((traces(site), site.status("paused")["state"].as_str()), (before, Some("paused")));
    }

    fn fifty_new_failures_in_a_row_pause_a_batch_once(site) {
        site.witness.answer(|call| call.echo().status(if call.id()[1..].parse::<u32>().unwrap() < 60 { 400 } else { 200 }));
        site.write("rows.txt", names(80).join("\n"));
        let workflow = "steps: {a: {http: {service: witness, query: {id: '{{ input.line }}'}}}}";
        site.run(workflow, "--each rows.txt --id r -j 1 -o out.csv", Value::Null).expect(3, &["50 rows in a row", "400"]);
        assert!(site.witness.count() == 50 && !site.path("out.csv").exists());
        assert_eq!(site.cli("result r --partial").rows(3).len(), 50);
        assert_eq!(site.cli("resume r").rows(4).len(), 80);
        assert_eq!(site.cli("result r --failed").rows(4), Vec::from_iter(names(60).iter().map(|line| json!({"line": line}))));
    }
}

#[test]
fn a_stopped_or_killed_local_run_resumes_without_repeating_what_finished() {
    for signal in [Signal::INT, Signal::KILL] {
        let mut site = Site::local();
        site.witness.answer(|call| if call.number < 20 { call.echo() } else { call.echo().held() });
        let run = site.begin(CALLS, "--id r -j 4", calls(40, 0));
        site.witness.wait_for_calls(24);
        assert_eq!(site.status("r")["state"], "running");
        run.signal(signal);
        let outcome = run.finish();
        assert!(signal == Signal::KILL || outcome.expect(130, &["fanfold resume r"]).out.is_empty());
        assert_eq!(site.status("r")["state"], "interrupted");
        site.cli("result r").expect(130, &["fanfold resume r"]);
        site.witness.release();
        assert_eq!(site.cli("resume r").value(0), json!(names(40)));
        assert_eq!(site.witness.count(), 44);
    }
}

#[test]
fn a_full_disk_stops_a_local_run_resumably() {
    let mut site = Site::local();
    site.write(
        "big.yaml",
        "steps: {a: {repeat: 60, sleep: {for: 0s, then: \"{{ 'x' * 100000 }}\"}}}\noutput: '{{ a | length }}'",
    );
    // A limit on file size fails writes as a full disk does, and needs no privileges.
    let limited =
        ["-c", "trap '' XFSZ; ulimit -f 4000; exec \"$0\" run big.yaml --id r -j 2", env!("CARGO_BIN_EXE_fanfold")];
    site.spawn_with(Command::new("sh").args(limited)).finish().expect(1, &["state_dir", "fanfold resume r"]);
    assert_eq!(site.cli("resume r").value(0), json!(60));
}

#[test]
fn a_fleet_run_goes_on_without_its_command() {
    let mut site = Site::fleet();
    site.witness.answer(|call| call.echo().held());
    site.write("calls.yaml", CALLS);
    site.write("input.json", calls(2, 0).to_string());
    assert_eq!(site.cli("run calls.yaml --input input.json --detach --id r").expect(0, &[]).out, "r\n");
    site.wait_for_status("r", "fanfold orchestrator");
    let joined = site.begin(CALLS, "--id other", calls(1, 0));
    site.witness.wait_for_open(3);
    until("it is being followed", || joined.logged().contains("running").then_some(()));
    joined.signal(Signal::INT);
    joined.finish().expect(130, &["goes on"]);
    site.witness.release();
    assert_eq!((site.cli("result r").value(0), site.cli("result other").value(0)), (json!(names(2)), json!(names(1))));
}

#[test]
fn text_is_printed_plain_unless_json_is_asked_for() {
    let mut site = Site::local();
    site.write("w.yaml", "steps: {a: {value: hi}}\noutput: '{{ a }}'");
    assert_eq!((site.cli("run w.yaml").out, site.cli("run w.yaml --json").out), ("hi\n".into(), "\"hi\"\n".into()));
    site.cli("run w.yaml -o w.yaml").expect(2, &["would be replaced"]);
}

#[test]
fn rows_that_a_resume_repairs_are_not_left_stale_by_a_command_that_follows_the_run() {
    let mut site = Site::fleet();
    site.write("t.txt", "bad\nslow");
    site.witness.answer(|call| if call.id() == "bad" { call.echo().status(400) } else { call.echo().held() });
    let workflow = "steps: {a: {http: {service: witness, query: {id: '{{ input.line }}'}}}}";
    let to_file = site.begin(workflow, "--each t.txt --id r -o out.csv", Value::Null);
    site.witness.wait_for_calls(2);
    let printing = site.spawn("result r");
    until("the failed row is out", || printing.printed().contains("400").then_some(()));
    site.witness.answer(|call| call.echo().held());
    site.cli("resume r --detach").expect(0, &[]);
    site.witness.release();
    to_file.finish().expect(0, &[]);
    assert_eq!(site.read("out.csv"), "line,a,_error\nbad,bad,\nslow,slow,\n");
    printing.finish().expect(1, &["was resumed", "fanfold result r"]);
}
