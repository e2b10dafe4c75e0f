//! No run takes more than its share of the leader's memory, or of Redis's.

use std::io::{Read, Write};
use std::process::Command;

use serde_json::{Value, json};

use crate::faults::behind_relay;
use crate::harness::{CALLS, Site, calls, names};
use crate::in_both_modes;
use crate::servers::until;
use crate::witness::Reply;

const PAGES: &str = "steps: {a: {http: {service: witness, query: {id: '{{ input.line }}'}}}}";

fn answer_with_pages(site: &Site, bytes: usize) {
    site.witness.answer(move |call| Reply::bytes("text/plain", format!("{} {}", call.id(), "x".repeat(bytes))));
}

in_both_modes! {
    fn a_single_run_that_cannot_fit_pauses_early_and_alone(site) {
        site.settings.0 = "memory_limit = '128MB'".into();
        site.cap = 4;
        answer_with_pages(site, 1_000_000);
        site.run(CALLS, "--id large", calls(500, 0)).expect(3, &["memory_limit", "--each"]);
        assert!(site.witness.count() < 60, "{} calls", site.witness.count());
        assert_eq!(site.run(CALLS, "", calls(5, 0)).value(0).as_array().unwrap().len(), 5);
        site.cli("resume large").expect(3, &["memory_limit"]);
        assert!(site.witness.count() < 150, "{} calls", site.witness.count());
    }

    fn values_that_a_run_makes_or_is_given_count_too(site) {
        site.settings.0 = "memory_limit = '64MB'".into();
        site.run("steps: {a: {repeat: 900, value: \"{{ 'x' * 1000000 }}\"}}", "", Value::Null).expect(3, &["memory_limit"]);
        let table = json!(vec![json!({"a": 1, "b": 2}); 100_000]);
        site.run("steps: {a: {value: '{{ input | length }}'}}", "", table).expect(3, &["memory_limit"]);
        // A value that is only passed on is in memory once.
        let passing = "steps: {a: {repeat: 500, value: '{{ input }}'}}\noutput: '{{ a | length }}'";
        site.write("passing.yaml", passing);
        site.write("text.json", json!("x".repeat(1_000_000)).to_string());
        assert_eq!(site.cli("run passing.yaml --input text.json --json").value(0), 500);
    }
}

#[test]
fn a_fan_out_that_will_pass_the_limit_for_a_value_pauses_early() {
    let mut site = Site::local();
    let passing = "steps: {a: {repeat: 1600, value: '{{ input }}'}, b: {needs: [a], http: {service: witness}}}";
    site.write("passing.yaml", passing);
    site.write("text.json", json!("x".repeat(1_000_000)).to_string());
    site.cli("run passing.yaml --input text.json --id r").expect(3, &["1024 MiB"]);
    site.cli("resume r").expect(1, &["too_large"]);
}

#[test]
fn a_batch_finishes_its_open_rows_before_it_fetches_more_and_so_does_a_new_leader() {
    let mut site = Site::fleet();
    (site.lease, site.settings.0) = ("3s", "memory_limit = '64MB'".into());
    site.settings.1 = format!("[services.slow]\nbase_url = '{}/slow'\nconcurrency = 2", site.witness.url);
    site.witness.answer(|call| match call.path.contains("slow") {
        true => call.echo().after(10),
        false => Reply::bytes("text/plain", "x".repeat(200_000)),
    });
    let workflow = "
steps:
  first: {sleep: {for: 0s}}
  page: {needs: [first], http: {service: witness, query: {id: '{{ input.line }}'}}}
  gist: {http: {service: slow, query: {id: '{{ input.line }}{{ page[:0] }}'}}}
output: {a: '{{ gist }}'}";
    site.write("w.yaml", workflow);
    site.write("rows.txt", names(600).join("\n"));
    site.staff();
    let run = site.spawn("run w.yaml --each rows.txt");
    site.witness.wait_for_calls(500);
    site.orchestrator();
    site.orchestrators.remove(0);
    assert_eq!(
        (run.finish().column(0), site.witness.count()),
        (Vec::from_iter(names(600).into_iter().map(Value::from)), 1200)
    );
    let ahead = site.witness.calls().into_iter().scan(0, |ahead, call| {
        *ahead += if call.path.contains("slow") { -1 } else { 1 };
        Some(*ahead)
    });
    // A batch may have a quarter of the limit.
    let most = ahead.max().unwrap();
    assert!((20..=80).contains(&most), "{most} pages were held");
}

#[test]
fn a_run_that_keeps_killing_leaders_is_paused_and_the_others_go_on() {
    let mut site = Site::fleet();
    (site.lease, site.settings.0) = ("2s", "memory_limit = '100GB'".into());
    site.worker("");
    site.witness.answer(|call| call.echo().held());
    site.write("calls.yaml", CALLS);
    site.write("calls.json", calls(3, 0).to_string());
    site.write("killer.yaml", "steps: {a: {repeat: 100, steps: {b: {repeat: 9, value: \"{{ 'x' * 1000000 }}\"}}}}");
    let innocent = site.spawn("run calls.yaml --input calls.json --json --id innocent");
    site.wait_for_status("innocent", "running");
    let mut killer = site.spawn("run killer.yaml --id killer");
    let line = format!("ulimit -c 0 -d 400000; exec {} orchestrator", env!("CARGO_BIN_EXE_fanfold"));
    until("the run has stopped", || {
        if site.orchestrators.last_mut().is_none_or(|leader| leader.has_exited()) {
            let leader = site.spawn_with(Command::new("bash").args(["-c", &line]));
            site.orchestrators.push(leader);
        }
        killer.has_exited().then_some(())
    });
    killer.finish().expect(3, &["orchestrators have died"]);
    site.witness.release();
    assert_eq!((innocent.finish().value(0), site.witness.count()), (json!(names(3)), 3));
    assert!((4..=5).contains(&site.orchestrators.len()));
    assert_eq!(site.redis::<usize>(&["HLEN", &site.key("deaths")]), 0);

    // With no leader to list it, a resumed run would be counted against no successor.
    site.orchestrators.clear();
    site.cli("resume killer --detach").expect(0, &[]);
    assert_eq!(site.redis::<Vec<String>>(&["SMEMBERS", &site.key("active")]), ["killer"]);
}

#[test]
fn a_batch_waits_for_room_in_redis_without_shutting_out_small_runs_and_can_be_joined() {
    let mut site = Site::fleet();
    answer_with_pages(&site, 50_000);
    site.redis::<()>(&["CONFIG", "SET", "maxmemory", "30mb"]);
    site.write("w.yaml", PAGES);
    site.write("rows.txt", Vec::from_iter(names(500).iter().map(|name| format!("{name:>3000}"))).join("\n"));
    site.staff();
    let line = "run w.yaml --each rows.txt --id r";
    let run = site.spawn(line);
    site.wait_for_status("r", "maxmemory");
    until("`doctor` says so too", || site.cli("doctor").out.contains("PROBLEM  run r: Redis is near").then_some(()));
    assert_eq!(site.eval("steps: {a: {sleep: {for: 0s, then: 1}}}"), json!({"a": 1}));
    assert!(site.redis::<redis::InfoDict>(&["INFO"]).get::<usize>("used_memory").unwrap() < 30 << 20);
    site.redis::<()>(&["CONFIG", "SET", "maxmemory", "0"]);
    let rows = run.finish().rows(0);
    site.redis::<()>(&["CONFIG", "SET", "maxmemory", "30mb"]);
    assert!(site.cli(line).rows(0) == rows && site.witness.count() == 500);
}

#[test]
fn rows_that_take_longer_than_a_timeout_to_cross_a_slow_link_arrive() {
    let mut site = Site::fleet();
    site.lease = "3s";
    answer_with_pages(&site, 50_000);
    let rows = site.batch(PAGES, &names(600), "--id r").rows(0);
    let mut reading = None;
    behind_relay(&mut site, |site| reading = Some(site.spawn("result r"))).set_megabits(20);
    assert!(reading.unwrap().finish().rows(0) == rows);
}

#[test]
fn stalled_readers_of_events_hold_little() {
    let mut site = Site::fleet();
    answer_with_pages(&site, 200_000);
    site.batch(&format!("{PAGES}\noutput: {{}}"), &names(400), "--id r").expect(0, &[]);
    site.orchestrator();
    let stalled = [(); 10].map(|()| {
        let mut socket = std::net::TcpStream::connect(("127.0.0.1", site.orchestrators[1].port)).unwrap();
        socket.write_all(b"GET /v1/runs/r/events HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n").unwrap();
        socket.read_exact(&mut [0; 100_000]).unwrap();
        socket
    });
    let peak = site.orchestrators[1].peak_megabytes();
    assert!(peak < 150, "{peak} MB for {} readers of 80 MB", stalled.len());
}

#[test]
fn large_rows_wait_out_an_outage_and_a_stretch_of_bad_ones_holds_up_no_others() {
    let mut site = Site::local();
    (site.cap, site.settings.0) = (4, "memory_limit = '64MB'".into());
    site.witness.answer(|call| match call.id()[1..].parse().unwrap() {
        10..18 => call.echo().status(500),
        _ if (20..26).contains(&call.number) => call.echo().status(503),
        _ => Reply::bytes("text/plain", "x".repeat(4_000_000)),
    });
    let workflow = "
steps: {page: {retry: {backoff: 1ms}, http: {service: witness, query: {id: '{{ input.line }}'}}}}
output: {a: '{{ page | length }}'}";
    site.write("w.yaml", workflow);
    site.write("rows.txt", names(30).join("\n"));
    let lengths = site.cli("run w.yaml --each rows.txt").column(4);
    assert_eq!(lengths, Vec::from_iter((0..30).map(|row| json!((!(10..18).contains(&row)).then_some(4_000_000)))));
}

#[test]
fn an_input_that_the_command_has_no_memory_for_is_refused() {
    let mut site = Site::local();
    site.write("w.yaml", "steps: {a: {value: '{{ input | length }}'}}");
    site.write("table.json", format!("[{}{{}}]", r#"{"a":1,"b":2},"#.repeat(1_000_000)));
    let line = format!("ulimit -d 400000; exec {} run w.yaml --input table.json", env!("CARGO_BIN_EXE_fanfold"));
    site.spawn_with(Command::new("bash").args(["-c", &line])).finish().expect(2, &["too_large", "--each"]);
}
