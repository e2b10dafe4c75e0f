//! Clocks that step, or that disagree.

use std::path::Path;
use std::time::SystemTime;

use serde_json::{Value, json};

use crate::faults::{CAP, busy, ends_well, short_leased};
use crate::harness::{BROKER, CALLS, Site, calls, names};
use crate::servers::{Server, until};

/// A fleet whose Redis takes its time from a link in the folder.
fn with_shifted_clock() -> (Site, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let library = Path::new(env!("CARGO_BIN_EXE_fanfold")).with_file_name("examples/libshifted_clock.so");
    assert!(library.exists(), "build it with `cargo build --examples`");
    let env = vec![("LD_PRELOAD", library), ("CLOCK_SHIFT", folder.path().join("shift"))];
    (short_leased(Site::on(Server::redis_with(&[], env), &BROKER)), folder)
}

fn step(site: &Site, folder: &tempfile::TempDir, seconds: i64) {
    std::os::unix::fs::symlink(seconds.to_string(), folder.path().join("shift")).unwrap();
    let (shown, _): (i64, i64) = site.redis(&["TIME"]);
    assert!((shown - SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64 - seconds).abs() < 5);
}

#[test]
fn a_step_forward_repeats_nothing_and_keeps_the_cap() {
    let (mut site, folder) = with_shifted_clock();
    site.witness.answer(|call| call.echo().held());
    let run = site.begin(CALLS, "", calls(2 * CAP, 0));
    site.witness.wait_for_open(CAP);
    let leader = || site.redis::<Option<String>>(&["GET", &site.key("leader")]);
    let before = leader();
    step(&site, &folder, 20);
    until("a new session has begun", || leader().filter(|now| Some(now) != before.as_ref()));
    let clock = || site.redis::<u64>(&["HGET", &site.key("clock"), "now"]);
    let stepped = clock();
    until("a lease has passed", || (clock() > stepped + 3000).then_some(()));
    site.witness.release();
    assert_eq!((run.finish().value(0), site.witness.count()), (json!(names(2 * CAP)), 2 * CAP));
    assert_eq!(site.witness.peak(), CAP);
}

#[test]
fn a_step_back_holds_up_neither_a_takeover_nor_a_lost_workers_items() {
    let (mut site, folder) = with_shifted_clock();
    let run = busy(&mut site);
    site.orchestrator();
    site.orchestrators.remove(0);
    site.workers.remove(0);
    step(&site, &folder, -600);
    ends_well(&site, run, CAP);
}

#[test]
fn a_leader_whose_clock_was_ahead_does_not_stall_its_successor() {
    let mut site = short_leased(Site::fleet());
    site.witness
        .answer(|call| if call.number == 0 { call.echo().status(429).header("Retry-After", 3) } else { call.echo() });
    let run = site.begin(CALLS, "", calls(1, 0));
    let holds = site.key("holds");
    let stored: String = until("the hold is stored", || site.redis(&["GET", &holds]));
    site.orchestrators.clear();
    let mut records: Value = serde_json::from_str(&stored).unwrap();
    for time in ["throttled_until", "written_ms"] {
        records[0][time] = json!(records[0][time].as_u64().unwrap() + 600_000);
    }
    site.redis::<()>(&["SET", &holds, &records.to_string()]);
    site.orchestrator();
    assert_eq!(run.finish().value(0), json!(names(1)));
}
