//! A run stays until its time is up or someone deletes it, and nothing else takes up room unseen.

use std::io::Write;
use std::process::Command;

use fanfold::{Client, Config, fleet};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Process, Site};
use crate::in_both_modes;
use crate::relay::Relay;
use crate::servers::until;

const COPY: &str = "steps: {a: {value: '{{ input.line | length }}'}}";
const DAY_MS: u64 = 24 * 3600 * 1000;

/// Starts a batch whose input is still open after some megabytes have been stored.
fn begin_upload(site: &mut Site, id: &str) -> Process {
    let mut run = site.begin(COPY, &format!("--each - --format lines --id {id}"), Value::Null);
    let line = "x".repeat(9999) + "\n";
    run.child.stdin.as_mut().unwrap().write_all(line.repeat(800).as_bytes()).unwrap();
    until("some rows are stored", || holds_input(site).then_some(()));
    run
}

fn holds_input(site: &Site) -> bool {
    if site.redis.is_some() {
        return !site.redis::<Vec<String>>(&["KEYS", "*:inputs:*"]).is_empty();
    }
    let files = site.path(".fanfold").join(&site.namespace).read_dir().into_iter().flatten().flatten();
    files.filter_map(|file| Some(file.metadata().ok()?.len())).sum::<u64>() > 1 << 20
}

in_both_modes! {
    fn an_upload_that_is_killed_can_be_seen_and_deleted_and_one_that_is_stopped_leaves_nothing(site) {
        drop(begin_upload(site, "killed"));
        let listed = site.cli("runs --json").value(0);
        assert_eq!((&listed[0]["id"], &listed[0]["state"]), (&json!("killed"), &json!("uploading")));
        site.cli("delete killed").expect(0, &[]);
        assert!(!holds_input(site));

        let mut run = begin_upload(site, "stopped");
        run.signal(Signal::INT);
        until("it has exited", || run.has_exited().then_some(()));
        run.finish().expect(130, &["nothing ran"]);
        assert!(!holds_input(site) && site.cli("runs --json").value(0) == json!([]));
    }

    fn a_command_that_fails_under_the_same_id_leaves_the_first_one_alone(site) {
        let first = begin_upload(site, "r");
        site.each(COPY, "bad.csv --id r", "other\n1\n").expect(2, &["no column"]);
        assert_eq!(first.finish().rows(0).len(), 800);
        assert_eq!(site.cli("result r").rows(0).len(), 800);
    }
}

#[test]
fn a_run_says_when_it_expires_and_by_default_only_a_fleet_s_does() {
    let kept_ms = |mut site: Site, setting: &str| {
        site.settings.0 = setting.into();
        let closing = site.run("steps: {a: {exec: {command: ['false']}}}", "--id r", Value::Null).expect(1, &[]).err;
        let status = site.status("r");
        let kept = status["expires_ms"].as_u64().map(|at| at - status["ended_ms"].as_u64().unwrap());
        assert_eq!(closing.contains("finished work is kept until 2"), kept.is_some(), "{closing}");
        assert_eq!(site.cli("status r").out.contains("until 2"), kept.is_some());
        kept
    };
    assert_eq!(kept_ms(Site::local(), ""), None);
    assert_eq!(kept_ms(Site::local(), "retention = '2d'"), Some(2 * DAY_MS));
    assert_eq!(kept_ms(Site::fleet(), ""), Some(7 * DAY_MS));
    assert_eq!(kept_ms(Site::fleet(), "retention = 'never'"), None);
}

#[test]
fn a_local_run_can_be_deleted_when_nothing_can_be_written() {
    let mut site = Site::local();
    site.batch(COPY, &["x"], "--id r").expect(0, &[]);
    let limited = ["-c", "trap '' XFSZ; ulimit -f 0; exec \"$0\" delete r", env!("CARGO_BIN_EXE_fanfold")];
    site.spawn_with(Command::new("sh").args(limited)).finish().expect(0, &[]);
    assert_eq!(site.cli("runs --json").value(0), json!([]));
}

#[test]
fn a_submission_whose_outcome_is_unknown_gives_its_id() {
    let mut site = Site::fleet();
    let relay = Relay::to(site.redis.as_ref().unwrap().port);
    site.env.push(("FANFOLD_REDIS_URL", format!("redis://127.0.0.1:{}", relay.port)));
    site.write("w.yaml", COPY);
    let mut run = site.spawn("run w.yaml --each - --format lines");
    let listed = until("the upload has begun", || site.cli("runs --json").value(0)[0]["id"].as_str().map(String::from));
    relay.set_silent(true);
    run.child.stdin.take().unwrap().write_all(b"x\n").unwrap();
    until("it has tried to submit", || run.logged().contains("trying again").then_some(()));
    run.signal(Signal::INT);
    run.finish().expect(1, &[&format!("run `{listed}` may or may not have been submitted")]);
}

#[tokio::test]
async fn no_runs_can_be_asked_for() {
    let redis = crate::servers::Server::redis(&[]);
    let config = Config { redis_url: Some(redis.url().parse().unwrap()), ..Config::default() };
    let client: Client = fleet::client(&config).await.unwrap();
    client.submit(&Default::default(), fanfold::to_json(&1), Default::default()).await.unwrap();
    assert!(client.runs(None, 0).await.unwrap().0.is_empty());
    assert_eq!(client.runs(None, usize::MAX).await.unwrap().0.len(), 1);
}
