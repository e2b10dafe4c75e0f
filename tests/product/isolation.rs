//! One slow template, stuck leader, broken worker or eager caller does not hurt the others.

use std::sync::{Arc, mpsc};

use fanfold::{Config, Orchestrator, async_trait, fleet};
use fanfold_broker::{Envelope, Queue, Subscription};
use fanfold_common::ids::MailboxId;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use crate::api::offering;
use crate::harness::{CALLS, Site, calls, names};
use crate::in_both_modes;
use crate::servers::until;

/// It would take many minutes on [`long_text`].
pub const SLICING: &str =
    "steps: {a: {value: '{% for i in range(0, input | length, 50) %}{{ input[i:i+50] }}|{% endfor %}'}}";

pub fn long_text() -> Value {
    json!("café au lait, please ".repeat(190_000))
}

#[test]
fn a_slow_template_holds_up_no_other_run_and_stops_when_its_run_is_deleted() {
    let mut site = Site::fleet();
    let slow = site.begin(SLICING, "--id slow", long_text());
    site.wait_for_status("slow", "templates is taking long");
    assert_eq!(site.run(CALLS, "", calls(50, 0)).value(0), json!(names(50)));
    assert_eq!(site.status("slow")["state"], "running");
    site.cli("delete slow").expect(0, &[]);
    slow.finish().expect(1, &["is gone"]);
    let threads = format!("/proc/{}/task", site.orchestrators[0].child.id());
    until("no thread is busy, twenty times in a row", || {
        let is_busy = |thread: std::fs::DirEntry| {
            std::fs::read_to_string(thread.path().join("stat")).is_ok_and(|stat| stat.contains(") R "))
        };
        (0..20).all(|_| !std::fs::read_dir(&threads).unwrap().flatten().any(is_busy)).then_some(())
    });
}

in_both_modes! {
    fn a_slow_template_gives_its_result_wherever_it_stands(site) {
        let slow = |value: &str| format!("\"{{% for i in range(60000) %}}{{% endfor %}}{value}\"");
        let slow_list = "\"{{ (range(90000) | map('string') | list)[:2] }}\"";
        let (yes, one, witness, word) = (slow("x"), slow("1s"), slow("witness"), slow("{{ input.line }}"));
        site.witness.refuse(&["refused"]);
        let workflow = format!("
steps:
  inline: {{when: {slow_list}, value: [{word}, {word}]}}
  calls: {{for_each: {slow_list}, estimate: {one}, deadline: 1h, http: {{service: {witness}, query: {{id: {word}, n: '{{{{ item }}}}'}}}}}}
  cached: {{cache: true, http: {{service: witness, query: {{id: {word}}}}}}}
  failing: {{retry: {{attempts: 2, backoff: 1ms}}, fallback: {word}, http: {{service: witness, query: {{id: {}}}}}}}
  routed: {{route: {{by: {yes}, cases: {{x: {{value: {word}}}}}}}}}
output: {{a: ['{{{{ inline + calls + [cached, failing, routed] }}}}', {word}]}}", slow("refused"));
        let outcome = site.batch(&workflow, &["p", "q"], "");
        assert_eq!(outcome.column(0), ["p", "q"].map(|word| json!([vec![word; 7], word])));
        assert_eq!((site.witness.count(), outcome.paths("started").len()), (8, 12));
    }
}

/// Blocks the leader's thread until its sender is dropped.
struct Blocking(Mutex<mpsc::Receiver<()>>);

#[async_trait]
impl Queue for Blocking {
    async fn check(&self) -> fanfold_broker::Result<()> {
        Ok(())
    }

    async fn publish(&self, _: Vec<Envelope>) -> fanfold_broker::Result<()> {
        Ok(())
    }

    fn take_returned(&self) -> Vec<Envelope> {
        let _released = self.0.lock().recv();
        Vec::new()
    }

    async fn subscribe(&self, _: MailboxId) -> fanfold_broker::Result<Box<dyn Subscription>> {
        unreachable!("a leader does not subscribe")
    }
}

#[test]
fn a_leader_that_makes_no_progress_gives_up_its_lease() {
    let (mut site, background) = (Site::fleet(), tokio::runtime::Runtime::new().unwrap());
    let redis_url = site.redis.as_ref().unwrap().url().parse().ok();
    site.lease = "2s";
    let lease = humantime::parse_duration(site.lease).unwrap();
    let config = Config { redis_url, lease, namespace: site.namespace.clone(), ..Config::default() };
    let (_release, released) = mpsc::channel();
    let stuck = background.block_on(async {
        Orchestrator::new(fleet::store(&config).await.unwrap(), Arc::new(Blocking(released.into())), &config)
    });
    let (health, leading, shutdown) = (stuck.health.clone(), stuck.leading.subscribe(), CancellationToken::new());
    let _ends_it = shutdown.clone().drop_guard();
    std::thread::spawn(|| {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(stuck.run(shutdown))
    });
    until("it leads", || leading.borrow().then_some(()));
    assert_eq!(site.run(CALLS, "", calls(3, 0)).value(0), json!(names(3)));
    assert_eq!(health.check(), Err("not using its main thread".into()));
}

const HANDLER: &str = r#"
[ -e "broken$WHICH" ] && { echo 'no module named torch' >&2; exit 1; }
while read -r line; do id=${line#*:}; sleep 0.02; echo "{\"id\": ${id%%,*}, \"output\": \"$WHICH\"}"; done
"#;
const CALL: &str = "steps: {a: {repeat: 40, call: {handler: h, with: 1}}}\noutput: '{{ a | unique | list }}'";

fn with_broken_handler(mut site: Site) -> Site {
    site.write("handler.sh", HANDLER);
    site.write("broken", "");
    (site.lease, site.settings.1) = ("2s", "[handlers.h]\ncommand = ['sh', 'handler.sh']".into());
    site
}

#[test]
fn a_worker_withdraws_a_handler_that_cannot_start_and_tries_it_again() {
    let mut site = with_broken_handler(Site::fleet());
    site.orchestrator();
    site.worker("");
    site.with_env("WHICH", "sound".into(), |site| site.worker(""));
    let outcome = site.run(CALL, "", Value::Null);
    assert_eq!((outcome.value(0), outcome.paths("retrying").len()), (json!(["sound"]), 0));
    assert!(site.workers[0].logged().contains("no module named torch"));

    site.workers.pop();
    let run = site.begin(CALL, "--id r", Value::Null);
    site.wait_for_status("r", "no module named torch");
    until("it counts as down", || (site.orchestrators[0].metric("queue_down") == 1.0).then_some(()));
    let findings = site.cli("doctor").expect(1, &[]).out;
    assert!(findings.contains("handler.h: `h` ended") && findings.contains("have withdrawn it"), "{findings}");
    std::fs::remove_file(site.path("broken")).unwrap();
    assert_eq!(run.finish().value(0), json!([""]));
}

#[test]
fn a_local_run_pauses_on_a_handler_that_cannot_start() {
    let mut site = with_broken_handler(Site::local());
    site.run(CALL, "--id r", Value::Null).expect(3, &["no module named torch"]);
    std::fs::remove_file(site.path("broken")).unwrap();
    assert_eq!(site.cli("resume r --json").value(0), json!([""]));
}

#[test]
fn past_the_backlog_new_runs_get_429_and_known_ones_are_still_joined() {
    let mut site = offering(Site::fleet());
    site.settings.0 = "backlog = 3".into();
    site.witness.answer(|call| call.echo().held());
    site.staff();
    let post = |site: &Site, id: &str| {
        let body = json!({"workflow": "calls", "id": id, "input": calls(1, 0)});
        site.orchestrators[0].request("POST /v1/runs", &body.to_string()).unwrap().0
    };
    assert_eq!(["a", "b", "c", "d", "a"].map(|id| post(&site, id)), [202, 202, 202, 429, 202]);
    let url = format!("127.0.0.1:{}/v1/runs", site.orchestrators[0].port);
    let body = json!({"workflow": "calls", "input": calls(1, 0)}).to_string();
    let answer = site.spawn_with(std::process::Command::new("curl").args(["-si", &url, "-d", &body])).finish().out;
    assert!(answer.contains("retry-after: 5") && answer.contains("\"busy\""), "{answer}");
    site.witness.release();
    until("there is room again", || (post(&site, "d") == 202).then_some(()));
}
