//! Crashes, freezes, partitions and restarts of real processes and servers, judged by what the witness saw.

use std::process::Command;
use std::time::Instant;

use lapin::{Connection, ConnectionProperties};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{BROKER, CALLS, Process, Site, calls, names};
use crate::relay::Relay;
use crate::servers::{Server, until};
use crate::witness::Reply;

pub const CAP: usize = 6;
pub const COUNT: usize = 150;

fn fleet() -> Site {
    short_leased(Site::fleet())
}

pub fn short_leased(mut site: Site) -> Site {
    (site.cap, site.lease) = (CAP, "3s");
    site
}

/// A run that is under way.
pub fn busy(site: &mut Site) -> Process {
    let before = site.witness.count();
    let run = site.begin(CALLS, "", calls(COUNT, 100));
    site.witness.wait_for_calls(before + COUNT / 5);
    run
}

/// Every result in its place, the cap never passed, and no more than `repeats` calls made twice.
#[track_caller]
pub fn ends_well(site: &Site, run: Process, repeats: usize) {
    assert_eq!(run.finish().value(0), json!(names(COUNT)));
    assert!(site.witness.peak() <= CAP, "{} calls at once", site.witness.peak());
    let mut keys = Vec::from_iter(site.witness.calls().iter().map(|call| call.header("idempotency-key").to_owned()));
    keys.sort();
    keys.dedup();
    assert!(site.witness.count() - keys.len() <= repeats, "{} repeats", site.witness.count() - keys.len());
}

pub fn wait_for_all_ready(site: &mut Site, is_ready: bool) {
    site.orchestrators.iter_mut().chain(&mut site.workers).for_each(|process| process.wait_for_ready(is_ready));
}

fn set_memory_watermark(broker: &Server, share: &str) {
    broker.control(&["set_vm_memory_high_watermark", share]);
}

pub fn behind_relay(site: &mut Site, start: impl FnOnce(&mut Site)) -> Relay {
    let relay = Relay::to(site.redis.as_ref().unwrap().port);
    site.with_env("FANFOLD_REDIS_URL", format!("redis://127.0.0.1:{}", relay.port), start);
    relay
}

#[test]
fn a_killed_or_frozen_worker_costs_only_what_it_held() {
    for signal in [Signal::KILL, Signal::STOP] {
        let mut site = fleet();
        let run = busy(&mut site);
        site.workers[0].signal(signal);
        ends_well(&site, run, CAP);
    }
}

#[test]
fn a_drained_worker_repeats_nothing_and_a_second_signal_hands_back() {
    let mut site = fleet();
    site.witness.answer(|call| call.echo().held());
    site.orchestrator();
    (0..2).for_each(|_| site.worker("--slots 1"));
    let run = site.begin(CALLS, "", calls(2, 0));
    site.witness.wait_for_open(2);
    for worker in &mut site.workers {
        worker.signal(Signal::TERM);
        worker.wait_for_ready(false);
    }
    site.workers[0].signal(Signal::TERM);
    site.workers.remove(0).finish().expect(0, &[]);
    site.worker("--slots 1");
    site.witness.wait_for_calls(3);
    site.witness.release();
    site.workers.remove(0).finish().expect(0, &[]);
    assert_eq!((run.finish().value(0), site.witness.count()), (json!(names(2)), 3));
}

#[test]
fn a_standby_takes_over_from_a_stopped_killed_or_frozen_leader_and_repeats_nothing() {
    for signal in [Signal::TERM, Signal::KILL, Signal::STOP] {
        let mut site = fleet();
        let run = busy(&mut site);
        site.orchestrator();
        site.orchestrators[0].signal(signal);
        until("the standby leads", || (site.orchestrators[1].metric("leader") == 1.0).then_some(()));
        site.orchestrators[0].signal(Signal::CONT);
        ends_well(&site, run, 0);
    }
}

#[test]
fn a_restarted_redis_is_ridden_out() {
    let mut site = fleet();
    let run = busy(&mut site);
    site.redis.as_mut().unwrap().kill();
    wait_for_all_ready(&mut site, false);
    site.redis.as_mut().unwrap().start();
    wait_for_all_ready(&mut site, true);
    ends_well(&site, run, CAP);
}

#[test]
fn a_redis_that_lost_its_last_writes_repeats_only_that_work() {
    let mut site = short_leased(Site::on(Server::redis(&["--appendonly", "no"]), &BROKER));
    let run = busy(&mut site);
    let saved = site.witness.count();
    site.redis::<()>(&["SAVE"]);
    site.witness.wait_for_calls(saved + 20);
    site.redis.as_mut().unwrap().kill();
    let forgotten = site.witness.count() - saved;
    site.redis.as_mut().unwrap().start();
    ends_well(&site, run, forgotten + 3 * CAP);
}

#[test]
fn flushed_scripts_and_dropped_clients_repeat_nothing() {
    let mut site = fleet();
    let run = busy(&mut site);
    site.redis::<()>(&["SCRIPT", "FLUSH"]);
    ["normal", "pubsub"].into_iter().for_each(|kind| site.redis(&["CLIENT", "KILL", "TYPE", kind]));
    ends_well(&site, run, 0);
}

#[test]
fn a_primary_that_is_demoted_for_a_while_is_ridden_out() {
    let mut site = fleet();
    let run = busy(&mut site);
    site.redis::<()>(&["REPLICAOF", "127.0.0.1", &crate::servers::free_port().to_string()]);
    wait_for_all_ready(&mut site, false);
    site.redis::<()>(&["REPLICAOF", "NO", "ONE"]);
    ends_well(&site, run, CAP);
}

#[test]
fn a_wiped_redis_is_reported_and_the_fleet_goes_on() {
    let mut site = fleet();
    let run = busy(&mut site);
    site.redis::<()>(&["FLUSHALL"]);
    run.finish().expect(1, &["is gone"]);
    let run = busy(&mut site);
    ends_well(&site, run, 0);
}

#[test]
fn a_full_redis_refuses_new_runs_while_running_work_is_reported() {
    let mut site = fleet();
    let run = busy(&mut site);
    site.redis::<()>(&["CONFIG", "SET", "maxmemory", "1"]);
    site.run(CALLS, "--id refused", calls(1, 0)).expect(2, &["maxmemory"]);
    let id = site.cli("runs --json").value(0)[0]["id"].as_str().unwrap().to_owned();
    until("it waits with nothing running", || {
        let status = site.status(&id);
        (status["reason"].to_string().contains("maxmemory") && status["items"]["running"] == 0).then_some(())
    });
    assert_eq!(site.status(&id)["items"]["succeeded"], site.witness.count());
    site.redis::<()>(&["CONFIG", "SET", "maxmemory", "0"]);
    ends_well(&site, run, 0);
    site.redis::<()>(&["CONFIG", "SET", "maxmemory", "1"]);
    site.cli(&format!("delete {id}")).expect(0, &[]);
}

#[test]
fn sentinel_is_followed_through_a_failover() {
    let mut site = fleet();
    let primary = site.redis.as_ref().unwrap().port;
    site.redis::<()>(&["CONFIG", "SET", "repl-diskless-sync-delay", "0"]);
    let replica = Server::redis(&["--replicaof", "127.0.0.1", &primary.to_string()]);
    until("the replica has caught up", || {
        site.redis::<String>(&["INFO", "replication"]).contains("state=online").then_some(())
    });
    let port = crate::servers::free_port();
    let watched = format!("sentinel monitor main 127.0.0.1 {primary} 1\nsentinel down-after-milliseconds main 1000");
    site.write(
        "sentinel.conf",
        format!("bind 127.0.0.1\nport {port}\n{watched}\nsentinel failover-timeout main 3000\n"),
    );
    site.settings.0 = format!("redis_sentinels = ['redis://127.0.0.1:{port}']");
    site.env.push(("FANFOLD_REDIS_URL", "redis://main".into()));
    let program = std::env::var("REDIS_SERVER").unwrap_or("redis-server".into());
    let sentinel = site.spawn_with(Command::new(program).args(["sentinel.conf", "--sentinel"]));
    until("Sentinel knows the replica", || sentinel.printed().contains("+slave").then_some(()));
    let run = busy(&mut site);
    // Replication lags, most of all at its start, and what it has not carried over is repeated.
    let replicated = site.witness.count();
    site.redis::<()>(&["SET", "marker", "1"]);
    let mut copy = redis::Client::open(replica.url()).unwrap().get_connection().unwrap();
    until("the replica has the run", || redis::cmd("GET").arg("marker").query::<Option<u8>>(&mut copy).unwrap());
    site.redis.as_mut().unwrap().kill();
    ends_well(&site, run, site.witness.count() - replicated + 2 * CAP);
}

#[test]
fn a_broker_that_restarts_or_raises_an_alarm_repeats_nothing() {
    let mut broker = Server::rabbitmq("");
    let mut site = short_leased(Site::on(Server::redis(&[]), &broker));
    let run = busy(&mut site);
    broker.kill();
    wait_for_all_ready(&mut site, false);
    broker.start();
    wait_for_all_ready(&mut site, true);
    ends_well(&site, run, 0);

    set_memory_watermark(&broker, "0.0001");
    let run = site.begin(CALLS, "", calls(COUNT, 10));
    site.orchestrators[0].wait_for_ready(false);
    assert_eq!(site.orchestrators[0].request("GET /readyz/api", "").unwrap().0, 200);
    assert!(site.cli("doctor").expect(1, &[]).out.contains("alarm"));
    set_memory_watermark(&broker, "0.6");
    ends_well(&site, run, 0);
}

#[test]
fn a_foreign_message_or_a_deleted_mailbox_repeats_nothing() {
    let mut site = fleet();
    let run = busy(&mut site);
    let registrations: Vec<String> = site.redis(&["HVALS", &format!("fanfold:{{{}}}:offers", site.namespace)]);
    let mailbox = serde_json::from_str::<Value>(&registrations[0]).unwrap()["mailbox"].take();
    let queue = format!("fanfold.{}/worker.{}", site.namespace, mailbox.as_str().unwrap());
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let connection = Connection::connect(&BROKER.url(), ConnectionProperties::default()).await.unwrap();
        let channel = connection.create_channel().await.unwrap();
        channel
            .basic_publish("".into(), queue.as_str().into(), Default::default(), b"not an item", Default::default())
            .await
            .unwrap();
    });
    ends_well(&site, run, 0);
    let run = site.begin(CALLS, "", calls(COUNT, 200));
    // Only the broker itself can delete another connection's exclusive queue.
    let delete = format!(
        r#"{{ok, Q}} = rabbit_amqqueue:lookup(rabbit_misc:r(<<"/">>, queue, <<"{queue}">>)), {{ok, _}} = rabbit_amqqueue:delete(Q, false, false, <<"test">>)."#
    );
    BROKER.control(&["eval", &delete]);
    ends_well(&site, run, 0);
}

#[test]
fn a_killed_idle_worker_holds_up_no_item_and_costs_none_an_attempt() {
    let mut site = fleet();
    site.lease = "10m";
    site.staff();
    site.workers.remove(0);
    let outcome = site.run(CALLS, "", calls(COUNT, 0));
    assert_eq!((outcome.value(0), outcome.paths("retrying").len()), (json!(names(COUNT)), 0));
}

#[test]
fn processes_of_another_protocol_get_no_work_and_are_named() {
    let mut site = fleet();
    let key = |name| format!("fanfold:{{{}}}:{name}", site.namespace);
    let [leader, leases, offers] = ["leader", "leases", "offers"].map(key);
    site.orchestrator();
    site.redis::<()>(&["ZADD", &leases, "+inf", "00000000000000aa"]);
    site.redis::<()>(&["HSET", &offers, "00000000000000aa", r#"[{"queue":"sleep","slots":9,"limits":{}}]"#]);
    let run = site.begin("steps: {a: {sleep: {for: 0s, then: 1}}}", "--id r", Value::Null);
    site.wait_for_status("r", "upgrade the older");
    site.cli("doctor").expect(1, &[]);
    site.worker("");
    assert_eq!(run.finish().value(0), json!({"a": 1}));

    site.orchestrators.clear();
    site.redis::<()>(&["SET", &leader, "00000000000000bb 00000000000000cc"]);
    site.workers[0].wait_for_ready(false);
}

#[test]
fn silent_and_cut_links_to_the_broker_repeat_nothing() {
    let (mut site, relay) = (fleet(), Relay::to(BROKER.port));
    site.env.push(("FANFOLD_AMQP_URL", format!("amqp://127.0.0.1:{}", relay.port)));
    let run = busy(&mut site);
    relay.cut();
    site.witness.wait_for_calls(COUNT / 2);
    relay.set_silent(true);
    wait_for_all_ready(&mut site, false);
    relay.set_silent(false);
    ends_well(&site, run, 0);
}

#[test]
fn a_cut_off_worker_hangs_up_before_its_slot_is_reused() {
    let mut site = fleet();
    site.cap = 1;
    site.witness.answer(|call| if call.number == 0 { call.echo().held() } else { call.echo() });
    site.orchestrator();
    let relay = behind_relay(&mut site, |site| site.worker(""));
    let run = site.begin(CALLS, "", calls(3, 0));
    site.witness.wait_for_open(1);
    site.worker("");
    relay.set_silent(true);
    assert_eq!(run.finish().value(0), json!(names(3)));
    let calls = site.witness.calls();
    assert!(calls[0].hung_up && calls[0].ended.unwrap() <= calls[1].began);
}

#[test]
fn a_late_report_is_refused() {
    let mut site = fleet();
    site.orchestrator();
    let relay = behind_relay(&mut site, |site| site.worker(""));
    site.run(CALLS, "", calls(1, 0)).expect(0, &[]);
    let link = relay.clone();
    site.witness.answer(move |call| {
        link.set_silent(call.number == 1);
        if call.number == 1 { Reply::json(json!("stale")) } else { Reply::json(json!("fresh")).held() }
    });
    let run = site.begin(CALLS, "", calls(1, 0));
    site.witness.wait_for_calls(2);
    site.worker("");
    site.witness.wait_for_calls(3);
    site.workers[0].wait_for_ready(true);
    site.witness.release();
    assert_eq!(run.finish().value(0), json!(["fresh"]));
}

#[test]
fn an_item_that_kills_its_workers_fails_alone() {
    let mut site = fleet();
    site.lease = "2s";
    site.orchestrator();
    site.worker("--allow-exec");
    let script = "sleep 0.2; [ $1 = ok ] || kill -9 $PPID; sleep 0.2; echo $1";
    let step = json!({"for_each": ["ok", "poison", "ok"], "on_error": "continue", "exec": {"command": ["sh", "-c", script, "sh", "{{ item }}"]}});
    let mut run = site.begin(&json!({"steps": {"work": step}}).to_string(), "", Value::Null);
    until("the run ends", || {
        if site.workers.last_mut().unwrap().has_exited() {
            let worker = site.spawn("worker --allow-exec");
            site.workers.push(worker);
        }
        run.has_exited().then_some(())
    });
    assert_eq!(run.finish().expect(4, &["work[1]: worker_lost"]).value(4), json!({"work": ["ok", null, "ok"]}));
}

#[test]
fn grandchildren_die_with_a_timeout_and_with_a_killed_worker() {
    let mut site = fleet();
    site.orchestrator();
    site.worker("--allow-exec");
    for (timeout, file) in [("2s", "timed"), ("1h", "killed")] {
        let command = format!("[sh, -c, 'sleep 600 & echo $! > {file}; wait']");
        let _run =
            site.begin(&format!("steps: {{a: {{timeout: {timeout}, exec: {{command: {command}}}}}}}"), "", Value::Null);
        let pid: u32 =
            until("the grandchild runs", || std::fs::read_to_string(site.path(file)).ok()?.trim().parse().ok());
        if file == "killed" {
            site.workers[0].signal(Signal::KILL);
        }
        let is_alive = || std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z"));
        until("the grandchild is gone", || (!is_alive()).then_some(()));
    }
}

fn hand_over(site: &mut Site) {
    site.orchestrator();
    let leader = site.orchestrators.remove(0);
    leader.signal(Signal::TERM);
    leader.finish().expect(0, &[]);
}

#[test]
fn a_change_of_leader_loses_no_event() {
    let mut site = fleet();
    site.write("t.txt", names(1000).join("\n"));
    let workflow = "steps: {a: {http: {service: witness, query: {id: '{{ input.line }}', ms: 20}}}}";
    let run = site.begin(workflow, "--each t.txt", Value::Null);
    for calls in [200, 500] {
        site.witness.wait_for_calls(calls);
        hand_over(&mut site);
    }
    let outcome = run.finish().expect(0, &[]);
    assert_eq!((outcome.paths("started").len(), outcome.paths("succeeded").len()), (1000, 1000));
}

#[test]
fn a_new_leader_keeps_to_the_wait_that_a_429_asked_for() {
    let mut site = fleet();
    site.witness.answer(|call| call.echo().status(429).header("Retry-After", 600));
    let _refused = site.begin(CALLS, "--id first", calls(1, 0));
    site.wait_for_status("first", "429");
    site.cli("delete first").expect(0, &[]);
    hand_over(&mut site);
    site.witness.answer(|call| call.echo());
    let _held = site.begin(CALLS, "--id second", calls(1, 0));
    site.wait_for_status("second", "429");
    assert_eq!(site.witness.count(), 1);
}

#[test]
fn a_deadline_runs_on_while_there_is_no_leader() {
    let mut site = fleet();
    site.witness.answer(|call| call.echo().status(503).held());
    let run =
        site.begin("steps: {a: {deadline: 3s, retry: {backoff: 1ms}, http: {service: witness}}}", "", Value::Null);
    site.witness.wait_for_open(1);
    let called = Instant::now();
    site.orchestrators.clear();
    site.witness.release();
    until("the deadline has passed", || (called.elapsed().as_secs() >= 3).then_some(()));
    site.orchestrator();
    run.finish().expect(1, &["deadline"]);
    assert_eq!(site.witness.count(), 1);
}
