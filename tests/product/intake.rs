//! Workflows fed over AMQP.

use std::collections::BTreeMap;

use futures::{FutureExt, StreamExt};
use lapin::options::{BasicConsumeOptions, BasicGetOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Connection, ConnectionProperties};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::api::offering;
use crate::harness::{BROKER, Site, calls, names};
use crate::servers::until;

pub struct Requester {
    channel: Channel,
    queue: String,
    _connection: Connection,
    runtime: tokio::runtime::Runtime,
}

impl Requester {
    pub fn of(site: &Site) -> Self {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let connection = runtime
            .block_on(async { Connection::connect(&BROKER.url(), ConnectionProperties::default()).await })
            .unwrap();
        Self {
            channel: runtime.block_on(connection.create_channel()).unwrap(),
            queue: site.namespace.clone(),
            _connection: connection,
            runtime,
        }
    }

    pub fn send(&self, correlation_id: &str, properties: BasicProperties, body: impl ToString) {
        let (properties, body) = (properties.with_correlation_id(correlation_id.into()), body.to_string());
        self.runtime
            .block_on(self.channel.basic_publish(
                "".into(),
                self.queue.as_str().into(),
                Default::default(),
                body.as_bytes(),
                properties,
            ))
            .unwrap();
    }

    fn declare<const N: usize>(&self, queue: &str, arguments: [(&str, AMQPValue); N]) {
        let mut table = FieldTable::default();
        arguments.into_iter().for_each(|(name, value)| _ = table.insert(name.into(), value));
        self.runtime.block_on(self.channel.queue_declare(queue.into(), QueueDeclareOptions::durable(), table)).unwrap();
    }

    /// Declares the queue if need be, and counts the messages that no consumer holds.
    fn backlog(&self, queue: &str) -> u32 {
        self.runtime
            .block_on(self.channel.queue_declare(queue.into(), QueueDeclareOptions::durable(), Default::default()))
            .unwrap()
            .message_count()
    }

    pub fn replies(&self, queue: &str, count: usize) -> BTreeMap<String, Value> {
        let mut replies = BTreeMap::new();
        until(&format!("{count} replies have come"), || {
            while let Some(reply) =
                self.runtime.block_on(self.channel.basic_get(queue.into(), BasicGetOptions { no_ack: true })).unwrap()
            {
                replies.insert(
                    reply.properties.correlation_id().as_ref().unwrap().to_string(),
                    serde_json::from_slice(&reply.data).unwrap(),
                );
            }
            (replies.len() == count).then_some(())
        });
        replies
    }
}

pub fn with_id(id: &str) -> BasicProperties {
    BasicProperties::default().with_message_id(id.into())
}

#[test]
fn every_request_is_answered_and_a_repeated_id_is_one_run() {
    let mut site = offering(Site::fleet());
    site.staff();
    let (requester, results, own) =
        (Requester::of(&site), format!("{}.results", site.namespace), format!("{}.own", site.namespace));
    requester.backlog(&own);
    requester.send("", with_id("m"), calls(2, 0));
    assert_eq!(requester.replies(&results, 1)["m"]["result"], json!(names(2)));
    requester.send("again", with_id("m").with_reply_to(own.as_str().into()), format!("{:#}", calls(2, 0)));
    assert_eq!((&requester.replies(&own, 1)["again"]["result"], site.witness.count()), (&json!(names(2)), 2));

    requester.runtime.block_on(requester.channel.queue_delete(results.as_str().into(), Default::default())).unwrap();
    requester.send("changed", with_id("m"), calls(3, 0));
    requester.send("garbled", BasicProperties::default(), "{");
    requester.send("unfit", BasicProperties::default(), json!({"ids": 1}));
    until("a reply finds no queue", || {
        site.orchestrators[0].logged().contains("results queue was missing").then_some(())
    });
    requester.backlog(&results);
    assert!(
        requester
            .replies(&results, 3)
            .values()
            .all(|reply| reply["state"] == "failed" && reply["error"]["code"] == "invalid_input")
    );
    assert_eq!(site.orchestrators[0].metric("requests_refused_total"), 3.0);
    assert!(site.orchestrators[0].logged().contains("garbled"));
}

#[test]
fn a_backlog_stays_in_the_broker_and_long_runs_are_answered_after_a_crash() {
    let mut site = offering(Site::fleet());
    (site.cap, site.lease) = (4, "3s");
    site.witness.answer(|call| call.echo().held());
    site.staff();
    let requester = Requester::of(&site);
    for name in names(100) {
        requester.send(&name, BasicProperties::default(), json!({"ids": [name], "ms": 0}));
    }
    let owed = format!("fanfold:{{{}}}:replies", site.namespace);
    until("from 16 to 32 are in Redis", || {
        let open: u32 = site.redis(&["SCARD", &owed]);
        ((16..=32).contains(&open) && open + requester.backlog(&site.namespace) == 100).then_some(())
    });
    let none_in_hand = format!("{}\t0\n", site.namespace);
    until("all are acknowledged", || {
        BROKER.control(&["list_queues", "name", "messages_unacknowledged"]).contains(&none_in_hand).then_some(())
    });
    site.orchestrators[0].signal(Signal::KILL);
    site.witness.release();
    site.orchestrator();
    let replies = requester.replies(&format!("{}.results", site.namespace), 100);
    assert!(replies.iter().all(|(name, reply)| reply["result"] == json!([name])));
    assert_eq!(site.witness.count(), 100);
    until("nothing is owed", || (site.redis::<usize>(&["SCARD", &owed]) == 0).then_some(()));
}

#[test]
fn an_intake_goes_on_by_itself_after_an_outage_or_a_refused_key() {
    for (status, words) in [(503, "overloaded or out of service"), (401, "check its key")] {
        let mut site = offering(Site::fleet());
        let requester = Requester::of(&site);
        let results = format!("{}.results", site.namespace);
        site.witness.answer(move |call| call.echo().status(status));
        site.staff();
        for name in names(40) {
            requester.send(&name, BasicProperties::default(), json!({"ids": [name], "ms": 0}));
        }
        until("the runs say why they wait", || site.cli("runs --json").out.contains(words).then_some(()));
        site.witness.answer(crate::witness::Call::echo);
        let replies = requester.replies(&results, 40);
        assert!(replies.iter().all(|(name, reply)| reply["result"] == json!([name])), "{replies:?}");
    }
}

#[test]
fn a_full_reply_queue_holds_up_no_other_caller_and_loses_no_reply() {
    let mut site = offering(Site::fleet());
    site.cap = 4;
    site.staff();
    let requester = Requester::of(&site);
    let [full, mine, gone, results] =
        ["full", "mine", "gone", "results"].map(|name| format!("{}.{name}", site.namespace));
    requester
        .declare(&full, [("x-max-length", 20.into()), ("x-overflow", AMQPValue::LongString("reject-publish".into()))]);
    requester.backlog(&mine);
    let to = |queue: &str| BasicProperties::default().with_reply_to(queue.into());
    names(70).iter().for_each(|name| requester.send(name, to(&full), calls(1, 0)));
    requester.send("mine", to(&mine), calls(1, 0));
    requester.send("orphan", to(&gone), calls(1, 0));
    assert_eq!(requester.replies(&mine, 1)["mine"]["state"], "succeeded");
    assert_eq!(requester.replies(&results, 1)["orphan"]["state"], "succeeded");
    assert!(site.orchestrators[0].metric("replies_refused_total") > 0.0);
    assert!(requester.replies(&full, 70).values().all(|reply| reply["state"] == "succeeded"));
}

#[test]
fn restarts_during_a_stall_return_no_request_to_a_quorum_queue() {
    let mut site = offering(Site::fleet());
    site.cap = 4;
    site.witness.answer(|call| call.echo().held());
    let requester = Requester::of(&site);
    let quorum = ("x-queue-type", AMQPValue::LongString("quorum".into()));
    requester.declare(&site.namespace, [quorum, ("x-delivery-limit", 2.into())]);
    site.staff();
    names(60).iter().for_each(|name| requester.send(name, with_id(name), calls(1, 0)));
    until("the intake is full", || (site.redis::<usize>(&["SCARD", &site.key("replies")]) >= 16).then_some(()));
    for _ in 0..5 {
        let leader = site.orchestrators.remove(0);
        leader.signal(Signal::TERM);
        leader.finish().expect(0, &[]);
        site.orchestrator();
        site.cli("doctor");
    }
    site.witness.release();
    assert_eq!(requester.replies(&format!("{}.results", site.namespace), 60).len(), site.witness.count());
}

#[test]
fn the_first_of_two_bodies_under_one_id_runs() {
    let mut site = offering(Site::fleet());
    site.staff();
    let requester = Requester::of(&site);
    for name in names(150) {
        // The first takes longer to check and to store.
        let first = json!({"ids": ["first"], "ms": 0, "padding": vec![1; 2000]});
        requester.send(&format!("{name} first"), with_id(&name), first);
        requester.send(&format!("{name} second"), with_id(&name), json!({"ids": ["second"], "ms": 0}));
    }
    let replies = requester.replies(&format!("{}.results", site.namespace), 300);
    assert!(replies.iter().all(|(id, reply)| id.ends_with("first") == (reply["state"] == "succeeded")), "{replies:?}");
}

#[test]
fn a_failed_run_that_is_resumed_is_answered_again() {
    let mut site = offering(Site::fleet());
    site.witness.answer(|call| call.echo().status(404));
    site.staff();
    let (requester, own) = (Requester::of(&site), format!("{}.own", site.namespace));
    requester.backlog(&own);
    requester.send("c", with_id("m").with_reply_to(own.as_str().into()), calls(1, 0));
    let failed = requester.replies(&own, 1).remove("c").unwrap();
    assert_eq!(failed["state"], "failed");
    site.witness.answer(crate::witness::Call::echo);
    site.cli(&format!("resume {}", failed["id"].as_str().unwrap())).expect(0, &[]);
    assert_eq!(requester.replies(&own, 1)["c"]["result"], json!(names(1)));
}

#[test]
fn a_direct_reply_goes_to_its_requester_or_else_to_results() {
    let mut site = offering(Site::fleet());
    site.witness.answer(|call| call.echo().held());
    site.staff();
    let [mut staying, leaving] = ["staying", "leaving"].map(|name| {
        let requester = Requester::of(&site);
        let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
        let address = "amq.rabbitmq.reply-to";
        let consuming =
            requester.channel.basic_consume(address.into(), Default::default(), options, Default::default());
        let consumer = requester.runtime.block_on(consuming).unwrap();
        requester.send(name, with_id(name).with_reply_to(address.into()), calls(1, 0));
        (consumer, requester)
    });
    site.witness.wait_for_calls(2);
    leaving.1.runtime.block_on(leaving.1.channel.close(200, "".into())).unwrap();
    site.witness.release();
    let reply = until("the reply has come", || staying.0.next().now_or_never()).unwrap().unwrap();
    assert_eq!(serde_json::from_slice::<Value>(&reply.data).unwrap()["result"], json!(names(1)));
    assert!(staying.1.replies(&format!("{}.results", site.namespace), 1).contains_key("leaving"));
}
