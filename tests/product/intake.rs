//! Workflows fed over AMQP.

use std::collections::BTreeMap;

use lapin::options::{BasicGetOptions, QueueDeclareOptions};
use lapin::{BasicProperties, Channel, Connection, ConnectionProperties};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::api::offering;
use crate::harness::{BROKER, Site, calls, names};
use crate::servers::until;

struct Requester {
    channel: Channel,
    queue: String,
    _connection: Connection,
    runtime: tokio::runtime::Runtime,
}

impl Requester {
    fn of(site: &Site) -> Self {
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

    fn send(&self, correlation_id: &str, properties: BasicProperties, body: impl ToString) {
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

    /// Declares the queue if need be, and counts the messages that no consumer holds.
    fn backlog(&self, queue: &str) -> u32 {
        self.runtime
            .block_on(self.channel.queue_declare(queue.into(), QueueDeclareOptions::durable(), Default::default()))
            .unwrap()
            .message_count()
    }

    fn replies(&self, queue: &str, count: usize) -> BTreeMap<String, Value> {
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

fn with_id(id: &str) -> BasicProperties {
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
    until("a reply finds no queue", || site.orchestrators[0].logged().contains("RabbitMQ").then_some(()));
    requester.backlog(&results);
    assert!(
        requester
            .replies(&results, 3)
            .values()
            .all(|reply| reply["state"] == "failed" && reply["error"]["code"] == "invalid_input")
    );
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
    until("16 are in Redis and 16 more in hand", || {
        (site.redis::<usize>(&["SCARD", &owed]) == 16 && requester.backlog(&site.namespace) == 68).then_some(())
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
