//! `call`: handlers as programs, and as Rust types in an embedded worker.

use std::sync::Arc;

use fanfold::{Actions, Capacity, Config, Handler, HandlerError, Request, Shutdown, Worker, async_trait, fleet};
use serde_json::{Value, json};

use crate::harness::{BROKER, Site};
use crate::in_both_modes;
use crate::servers::until;

const SCRIPT: &str = r#"
while read -r line; do
  id=${line#*:}; id=${id%%,*}
  case $line in
    *'"cancel":true'*) echo "$id" > cancelled ;;
    *'"hang"'*) ;;
    *'"freeze"'*) sleep 600 ;;
    *'"die"'*'"attempt":1'*) echo 'out of luck' >&2; exit 7 ;;
    *'"chatter"'*) echo 'a stray print {"id": 1, "output": "of a row"}'; echo 'a log line' >&2; echo "{\"id\": $id, \"output\": 1}" ;;
    *'"faulty"'*) echo "{'id': $id, 'output': 1}" ;;
    *'"quit"'*) echo ran >> quits; exit 0 ;;
    *'"refuse"'*) echo "{\"id\": $id, \"error\": \"no such user\", \"retry\": false}" ;;
    *'"env"'*) echo "{\"id\": $id, \"output\": [${#GIVEN}, ${#TEST_SECRET}]}" ;;
    *) echo "{\"id\": $id, \"output\": $$}" ;;
  esac
done
"#;
const CALL: &str = "steps: {a: {for_each: '{{ input }}', timeout: 2s, retry: {attempts: 2, backoff: 1ms}, call: {handler: h, with: '{{ item }}'}}}\noutput: '{{ a }}'";

fn with_handler(site: &mut Site, settings: &str) {
    site.write("handler.sh", SCRIPT);
    site.settings.1 = format!(
        "[handlers.h]\ncommand = ['sh', 'handler.sh']\nenv = {{ GIVEN = {{ env = 'TEST_SECRET' }} }}\n{settings}"
    );
}

in_both_modes! {
    fn a_handler_stays_up_and_its_failures_are_clear(site) {
        with_handler(site, "");
        let pids = site.run(CALL, "-j 1", json!(vec!["pid"; 20])).value(0);
        assert!(std::collections::HashSet::<&Value>::from_iter(pids.as_array().unwrap()).len() <= 2);
        assert_eq!(site.run(CALL, "", json!(["env"])).value(0), json!([[crate::harness::SECRET.len(), 0]]));
        let revived = site.run(CALL, "", json!(["die"])).expect(0, &[]);
        assert!(revived.events[1]["error"]["message"].as_str().unwrap().ends_with("7 before it answered: out of luck"));
        assert_eq!(site.run(CALL, "--id chatty", json!(["chatter"])).value(0), json!([1]));
        let shown = site.cli("show chatty").out;
        assert!(shown.contains("a stray print") && shown.contains("a log line"), "{shown}");
        assert!(site.run(CALL, "", json!(["refuse"])).expect(1, &["no such user"]).paths("retrying").is_empty());
    }
}

#[test]
fn one_process_takes_several_items_and_is_told_to_cancel_one() {
    let mut site = Site::fleet();
    with_handler(&mut site, "in_flight = 8");
    site.orchestrator();
    site.worker("");
    let before = site.run(CALL, "", json!(vec!["pid"; 8])).value(0);
    site.run(&CALL.replace("2s", "200ms").replace("attempts: 2", "attempts: 1"), "", json!(["hang"]))
        .expect(1, &["timeout"]);
    until("the handler hears of it", || site.path("cancelled").exists().then_some(()));
    assert_eq!(json!(vec![&site.run(CALL, "", json!(["pid"])).value(0)[0]; 8]), before);

    site.run(&CALL.replace("2s", "200ms"), "", json!(["freeze"])).expect(1, &["timeout"]);
    assert_ne!(site.run(CALL, "", json!(["pid"])).value(0)[0], before[0]);
}

const CALL_ONCE: &str =
    "steps: {a: {for_each: '{{ input }}', call: {handler: h, with: '{{ item }}'}}}\noutput: '{{ a }}'";

#[test]
fn a_faulty_answer_and_an_exit_in_the_middle_of_an_item_fail_it_once() {
    let mut site = Site::local();
    with_handler(&mut site, "");
    site.run(CALL_ONCE, "", json!(["faulty"])).expect(1, &["invalid_output", "'output': 1"]);
    site.run(CALL_ONCE, "-j 1", json!(["pid", "quit"])).expect(1, &["handler_died"]);
    assert_eq!(site.read("quits"), "ran\n");
}

#[test]
fn a_handler_that_retires_between_items_loses_none_and_repeats_none() {
    for settings in ["", "in_flight = 4"] {
        let mut site = Site::local();
        with_handler(&mut site, settings);
        site.write("handler.sh", SCRIPT.replace("done", "echo \"$id\" >> served; sleep 0.01; exit 0\ndone"));
        assert_eq!(site.run(CALL_ONCE, "-j 4", json!(vec!["pid"; 60])).value(0).as_array().unwrap().len(), 60);
        let served = site.read("served");
        assert_eq!(std::collections::HashSet::<&str>::from_iter(served.lines()).len(), served.lines().count());
    }
}

#[test]
fn an_item_that_exits_a_shared_process_is_not_passed_from_one_to_the_next() {
    let mut site = Site::local();
    with_handler(&mut site, "in_flight = 4");
    let items = [vec!["pid"; 40], vec!["quit"]].concat();
    site.run(CALL_ONCE, "", json!(items)).expect(1, &["handler_died"]);
    assert!(site.read("quits").lines().count() <= 2);
}

#[test]
fn a_slow_start_does_not_count_against_the_timeout() {
    let mut site = Site::local();
    with_handler(&mut site, "");
    site.write("handler.sh", format!("sleep 3\n{SCRIPT}"));
    assert!(site.run(CALL, "", json!(["pid"])).expect(0, &[]).paths("retrying").is_empty());
}

struct Doubler;

#[async_trait]
impl Handler for Doubler {
    async fn handle(&self, Request { input, attempt, .. }: Request) -> Result<Value, HandlerError> {
        assert!(input != 2 || attempt > 1, "a panic is retried like a death");
        input
            .as_u64()
            .map(|number| json!(number * 2))
            .ok_or(HandlerError { message: "not a number".into(), retry: false })
    }
}

#[test]
fn a_rust_program_embeds_a_worker() {
    let (mut site, runtime) = (Site::fleet(), tokio::runtime::Runtime::new().unwrap());
    site.orchestrator();
    let (redis_url, amqp_url) = (site.redis.as_ref().unwrap().url().parse().ok(), BROKER.url().parse().ok());
    let config = Config { redis_url, amqp_url, namespace: site.namespace.clone(), ..Config::default() };
    runtime.spawn(async move {
        let actions = Actions::new(&config, Capacity::default()).with_handler("h", Doubler);
        Worker::new(
            fleet::store(&config).await.unwrap(),
            fleet::queue(&config).await.unwrap(),
            Arc::new(actions),
            &config,
        )
        .run(Shutdown::default())
        .await;
    });
    assert_eq!(site.run(CALL, "", json!([1, 2, 3])).value(0), json!([2, 4, 6]));
    site.run(CALL, "", json!(["x"])).expect(1, &["handler", "not a number"]);
}
