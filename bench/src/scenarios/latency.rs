use std::time::Duration;

use fanfold::{Client, Options, Program, to_json};

use crate::bull::Bull;
use crate::rig::{NO_OP, ROW_NO_OP, Rig, fan_out, median_of, medians_of, percentile, report, texts, timed};

pub async fn three_items(client: &Client, program: &Program) {
    let input = to_json(&texts(3));
    let (_, result) =
        client.finish(client.submit(&program.bundle, input.clone(), Options::default()).await.unwrap()).await.unwrap();
    assert_eq!(result.unwrap().value.unwrap().get(), input.get());
}

fn milliseconds(rig: &Rig, client: &Client, program: &Program) -> f64 {
    1000.0 * timed(|| rig.runtime.block_on(three_items(client, program))).0
}

pub fn small_run(rig: &Rig) {
    let program = Program::parse(&fan_out(NO_OP)).unwrap();
    let bull = || {
        let mut bull = Bull::start(rig, 32);
        median_of(300, || 1000.0 * bull.seconds(3, 0))
    };
    let own = |_: &_| {
        let client = rig.client();
        median_of(300, || milliseconds(rig, &client, &program))
    };
    let [bull, own] = medians_of(5, [&bull, &|| rig.on_fleet(32, 2, own)]);
    report("BullMQ, Rust: a three-item flow, median", bull, "ms");
    report("Fanfold, through the library's Client", own, &format!("ms, {:.2} × BullMQ's time", own / bull));
}

pub fn behind_a_batch(rig: &Rig) {
    let (_fleet, client, program) = (rig.fleet(16, 2, ""), rig.client(), Program::parse(&fan_out(NO_OP)).unwrap());
    rig.write_rows(20_000);
    rig.write("rows.yaml", ROW_NO_OP.replace("0s", "20ms"));
    let _batch = rig.start_rows("");
    crate::servers::until("the cap is full", || {
        (rig.runtime.block_on(client.snapshot()).unwrap().running().len() == 16).then_some(())
    });
    let sample = |round: u64| {
        std::thread::sleep(Duration::from_millis(round * 7 % 20));
        milliseconds(rig, &client, &program)
    };
    let worst = percentile((0..200).map(sample).collect(), 0.99);
    report("A three-item run behind a batch of 20 ms items, 99th percentile", worst / 20.0, "item times");
}
