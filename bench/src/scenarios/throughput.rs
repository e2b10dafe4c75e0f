use std::process::Command;

use futures::StreamExt;
use lapin::options::{BasicConsumeOptions, QueueDeclareOptions};
use lapin::{Connection, ConnectionProperties};

use super::actions::Celery;
use crate::bull::Bull;
use crate::rig::{NO_OP, Process, Rig, median_of, medians_of, output_of, peer, report, timed};

const ITEMS: usize = 50_000;
const CAP: usize = 1024;

fn bull_rate(rig: &Rig, cap: usize, count: usize, ms: u64) -> f64 {
    count as f64 / Bull::start(rig, cap).seconds(count, ms)
}

pub fn fan_out(rig: &Rig) {
    rig.write_rows(ITEMS);
    let as_rows = |_: &_| {
        let (seconds, _) = timed(|| rig.start_rows("").finish());
        rig.check_rows(ITEMS);
        ITEMS as f64 / seconds
    };
    let [bull, ceiling, items, rows] = medians_of(
        5,
        [
            &|| bull_rate(rig, CAP, ITEMS, 0),
            &|| ITEMS as f64 / broker_alone(rig),
            &|| rig.on_fleet(CAP, 2, |_| rig.rate(1, NO_OP, ITEMS)),
            &|| rig.on_fleet(CAP, 2, as_rows),
        ],
    );
    report("BullMQ, Rust: 50,000 no-op items, merged in order", bull, "items/s");
    report("RabbitMQ alone: as many messages, as many in flight", ceiling, "messages/s");
    for (what, rate) in [("as one fan-out", items), ("as CSV rows", rows)] {
        report(
            &format!("Fanfold, {what}"),
            rate,
            &format!("items/s, {:.2} × BullMQ, {:.2} × RabbitMQ alone", rate / bull, rate / ceiling),
        );
    }
}

/// Publishes a window of messages, and one more for each that is consumed, through a queue like a worker's.
fn broker_alone(rig: &Rig) -> f64 {
    rig.runtime.block_on(async {
        let (url, body) = (rig.amqp_url(), [b'0'; 200]);
        let connect = async || Connection::connect(&url, ConnectionProperties::default()).await.unwrap();
        let (publishing, consuming) = (connect().await, connect().await);
        let (publisher, channel) =
            (publishing.create_channel().await.unwrap(), consuming.create_channel().await.unwrap());
        let queue =
            channel.queue_declare("".into(), QueueDeclareOptions::exclusive(), Default::default()).await.unwrap();
        let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
        let consumer =
            channel.basic_consume(queue.name().clone(), Default::default(), options, Default::default()).await.unwrap();
        let (mut deliveries, began) = (consumer.ready_chunks(CAP), std::time::Instant::now());
        let (mut sent, mut received) = (0, 0);
        while received < ITEMS {
            let publish = |_| {
                publisher.basic_publish(
                    Default::default(),
                    queue.name().clone(),
                    Default::default(),
                    &body,
                    Default::default(),
                )
            };
            sent += futures::future::try_join_all((sent..ITEMS.min(received + CAP)).map(publish)).await.unwrap().len();
            received += deliveries.next().await.unwrap().len();
        }
        began.elapsed().as_secs_f64()
    })
}

pub fn other_peers(rig: &Rig) {
    let node = |mode: &str| {
        let mut command = Command::new("node");
        command.arg(peer("bullmq.js")).args([mode, &rig.redis.port.to_string(), &ITEMS.to_string()]);
        command
    };
    let bull = median_of(3, || {
        rig.redis::<()>(&["FLUSHALL"]);
        let _workers = [0, 1].map(|_| Process::quiet(&mut node("work")));
        ITEMS as f64 / output_of(&mut node("run")).trim().parse::<f64>().unwrap()
    });
    let celery = Celery::start(rig).rate("no-op");
    let own = median_of(3, || rig.on_fleet(CAP, 2, |_| rig.rate(1, NO_OP, ITEMS)));
    report("BullMQ, Node: 50,000 no-op items", bull, &format!("items/s; Fanfold is {:.1} ×", own / bull));
    report("Celery: a chord of 2,000", celery, &format!("items/s; Fanfold is {:.0} ×", own / celery));
}

pub fn small_cap(rig: &Rig) {
    let [bull, own] =
        medians_of(5, [&|| bull_rate(rig, 16, 10_000, 0), &|| rig.on_fleet(16, 2, |_| rig.rate(1, NO_OP, 10_000))]);
    report("BullMQ, Rust: 10,000 no-op items under a cap of 16", bull, "items/s");
    report("Fanfold", own, &format!("items/s, {:.2} × BullMQ", own / bull));
}

/// The rate of 16 loops that only sleep, for a second. Each timer fires a little late, which counts against everyone.
fn timers_alone(rig: &Rig, ms: u64) -> f64 {
    let rounds = 1000 / ms;
    let sleeper = async |_| {
        for _ in 0..rounds {
            futures_timer::Delay::new(std::time::Duration::from_millis(ms)).await;
        }
    };
    (16 * rounds) as f64 / timed(|| rig.runtime.block_on(futures::future::join_all((0..16).map(sleeper)))).0
}

pub fn slots_in_use(rig: &Rig) {
    for (ms, count) in [(20, 3200), (200, 320)] {
        let percent = |rate: f64| rate * ms as f64 / 10.0 / 16.0;
        let action = NO_OP.replace("0s", &format!("{ms}ms"));
        let [alone, bull, own] = medians_of(
            3,
            [&|| timers_alone(rig, ms), &|| bull_rate(rig, 16, count, ms), &|| {
                rig.on_fleet(16, 2, |_| rig.rate(1, &action, count))
            }],
        );
        report(
            &format!("Slots in use under a cap of 16, items of {ms} ms"),
            percent(own),
            &format!("%; BullMQ {:.1}%; the timers alone {:.1}%", percent(bull), percent(alone)),
        );
    }
}

pub fn local(rig: &Rig) {
    let langgraph = |count: usize| {
        count as f64
            / output_of(Command::new(peer(".venv/bin/python")).arg(peer("send.py")).arg(count.to_string()))
                .trim()
                .parse::<f64>()
                .unwrap()
    };
    let best = [30, 100, 300, 1000].map(langgraph).into_iter().fold(0.0, f64::max);
    report("LangGraph with SQLite: its best of 30 to 1,000 items", best, "items/s");
    for cap in [32, CAP] {
        rig.local(cap, "");
        let own = rig.rate(5, NO_OP, 10_000);
        report(
            &format!("Fanfold, local mode: 10,000 no-op items, -j {cap}"),
            own,
            &format!("items/s, {:.1} × LangGraph", own / best),
        );
    }
}
