use std::time::Duration;

use futures::StreamExt;
use lapin::options::{BasicConsumeOptions, QueueDeclareOptions};
use lapin::{BasicProperties, Connection, ConnectionProperties};
use serde_json::{Value, json};

use crate::rig::{NO_OP, Process, ROW_NO_OP, Rig, fan_out, median_of, report, texts, timed};
use crate::servers::until;

pub fn interfaces(rig: &Rig) {
    rig.write("three.yaml", fan_out(NO_OP));
    let fleet = rig.fleet(1024, 2, "[workflows.three]\nfile = 'three.yaml'\nqueue = 'requests'");
    let _client_installs_tls = rig.client();
    for (in_flight, runs) in [(1, 1000), (256, 10_000)] {
        let over_http = timed(|| rig.runtime.block_on(over_http(fleet.orchestrator.1, in_flight, runs))).0;
        let over_amqp = timed(|| rig.runtime.block_on(over_amqp(&rig.broker.url(), in_flight, runs))).0;
        for (interface, seconds) in [("the HTTP API", over_http), ("the intake", over_amqp)] {
            report(
                &format!("Three-item runs through {interface}, {in_flight} in flight"),
                runs as f64 / seconds,
                "runs/s",
            );
        }
    }
}

fn check(reply: &[u8]) {
    assert_eq!(serde_json::from_slice::<Value>(reply).unwrap()["result"], json!(texts(3)));
}

async fn over_http(port: u16, in_flight: usize, runs: usize) {
    let (client, body) = (
        reqwest::Client::builder().no_proxy().build().unwrap(),
        json!({"workflow": "three", "input": texts(3)}).to_string(),
    );
    let one = async |_| {
        let response =
            client.post(format!("http://127.0.0.1:{port}/v1/runs?wait=60s")).body(body.clone()).send().await.unwrap();
        check(&response.bytes().await.unwrap());
    };
    futures::stream::iter(0..runs).for_each_concurrent(in_flight, one).await;
}

async fn over_amqp(url: &str, in_flight: usize, runs: usize) {
    let connection = Connection::connect(url, ConnectionProperties::default()).await.unwrap();
    let (channel, body) = (connection.create_channel().await.unwrap(), json!(texts(3)).to_string());
    let queue =
        channel.queue_declare(Default::default(), QueueDeclareOptions::exclusive(), Default::default()).await.unwrap();
    let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
    let mut replies =
        channel.basic_consume(queue.name().clone(), Default::default(), options, Default::default()).await.unwrap();
    for sent in 0..runs + in_flight {
        if sent >= in_flight {
            check(&replies.next().await.unwrap().unwrap().data);
        }
        if sent < runs {
            let properties = BasicProperties::default()
                .with_reply_to(queue.name().clone())
                .with_message_id(format!("{in_flight}-{sent}").into());
            channel
                .basic_publish(Default::default(), "requests".into(), Default::default(), body.as_bytes(), properties)
                .await
                .unwrap();
        }
    }
}

/// With the default lease of 15 seconds.
pub fn recovery(rig: &Rig) {
    let (mut fleet, client) = (rig.fleet(1024, 2, ""), rig.client());
    let done =
        |id: &str| rig.runtime.block_on(client.run(&id.parse().unwrap())).map_or(0, |run| run.status.rows_in_order);
    let until_further = |id: &str, signalled: &Process, signal| {
        let stalled = || {
            signalled.signal(signal);
            let at = done(id);
            // Work that was in flight may still be counted, so only rows well beyond it show that work has resumed.
            until("work resumes", || (done(id) > at + 4096).then_some(()));
        };
        timed(stalled).0
    };
    rig.write_rows(1_000_000);
    let batch = rig.start_rows("--id half");
    until("half is done", || (done("half") >= 500_000).then_some(()));
    let standby = rig.daemon("orchestrator");
    report(
        "A leader's clean shutdown, a million rows half done: work resumes in",
        until_further("half", &fleet.orchestrator, "TERM"),
        "s",
    );
    fleet.orchestrator = rig.daemon("orchestrator");
    report("A leader is killed: work resumes in", until_further("half", &standby, "KILL"), "s");
    batch.finish();
    rig.check_rows(1_000_000);

    // Each worker holds some of these when one is killed.
    rig.write("w.yaml", fan_out(&NO_OP.replace("0s", "1s")));
    rig.write("input.json", json!(texts(64)).to_string());
    let run = Process::quiet(&mut rig.fanfold("run w.yaml --input input.json"));
    until("all are admitted", || {
        (rig.runtime.block_on(client.snapshot()).unwrap().running().len() == 64).then_some(())
    });
    fleet.workers[0].signal("KILL");
    report("A worker is killed: its items start again in", timed(|| run.finish()).0 - 1.0, "s");
}

pub fn footprint(rig: &Rig) {
    let fleet = rig.fleet(32, 2, "");
    let nanoseconds = |process: &Process| -> f64 {
        let threads = std::fs::read_dir(format!("/proc/{}/task", process.0.id())).unwrap().flatten();
        threads
            .filter_map(|thread| {
                std::fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse::<f64>().ok()
            })
            .sum()
    };
    let busy = || fleet.workers.iter().chain([&fleet.orchestrator]).map(nanoseconds).sum::<f64>();
    let before = busy();
    std::thread::sleep(Duration::from_secs(5));
    report("An idle orchestrator and two workers", (busy() - before) / 5e7, "% of a core");
    report("Resident memory of an idle worker", fleet.workers[0].megabytes("VmRSS").unwrap(), "MB");
    drop(fleet);
    rig.local(32, "");
    let once = || rig.time_run(1, ROW_NO_OP, &json!({"text": "a"}), &json!({"same": "a"}));
    report("A one-item local run, from start to exit", 1000.0 * median_of(30, once), "ms");
}
