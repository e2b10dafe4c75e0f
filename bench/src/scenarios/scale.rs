use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use fanfold::{Options, Program, to_json};
use serde_json::json;

use crate::rig::{NO_OP, Rig, fan_out, medians_of, report, texts, timed};

fn compare(what: &str, [small, large]: [f64; 2]) {
    report(what, large, &format!("items/s, {:.2} × the rate at a tenth the size", large / small));
}

pub fn tenfold(rig: &Rig) {
    let items = |workers, count| move || rig.on_fleet(1024, workers, |_| rig.rate(1, NO_OP, count));
    compare("1,000,000 items", medians_of(3, [&items(2, 100_000), &items(2, 1_000_000)]));
    compare("50 workers", medians_of(3, [&items(5, 50_000), &items(50, 50_000)]));
    let concurrent = |runs: usize| {
        let (client, program, input) = (rig.client(), Program::parse(&fan_out(NO_OP)).unwrap(), to_json(&texts(100)));
        let one = async |_| {
            client
                .finish(client.submit(&program.bundle, input.clone(), Options::default()).await.unwrap())
                .await
                .unwrap()
        };
        let (seconds, finished) = timed(|| rig.runtime.block_on(futures::future::join_all((0..runs).map(one))));
        assert!(finished.into_iter().all(|(_, result)| result.unwrap().value.unwrap().get() == input.get()));
        (runs * 100) as f64 / seconds
    };
    let runs = |count| move || rig.on_fleet(1024, 2, |_| concurrent(count));
    compare("1,000 concurrent runs of 100 items", medians_of(3, [&runs(100), &runs(1000)]));
}

pub fn million_rows(rig: &Rig) {
    let used = || rig.redis::<redis::InfoDict>(&["INFO", "memory"]).get::<f64>("used_memory").unwrap();
    for is_fleet in [true, false] {
        let mode = if is_fleet { "fleet" } else { "local mode" };
        let [(small, ..), (large, command, orchestrator, bytes)] = [100_000, 1_000_000].map(|count| {
            rig.local(1024, "");
            let (fleet, before) = (is_fleet.then(|| rig.fleet(1024, 2, "")), used());
            rig.write_rows(count);
            let (seconds, peak) = timed(|| rig.start_rows("").finish());
            rig.check_rows(count);
            (
                count as f64 / seconds,
                peak,
                fleet.and_then(|fleet| fleet.orchestrator.megabytes("VmHWM")),
                (used() - before) / count as f64,
            )
        });
        compare(&format!("1,000,000 rows, {mode}"), [small, large]);
        report("  most memory of the command", command, "MB");
        if let Some(orchestrator) = orchestrator {
            report("  most memory of the orchestrator", orchestrator, "MB");
            report("  Redis, for a row of 200 bytes with an item's and a row's result of 200", bytes, "bytes");
        }
    }
}

pub fn other_shapes(rig: &Rig) {
    let providers = String::from_iter(
        (0..50).map(|at| format!("[providers.p{at}]\nbase_url = 'http://{}/v1'\nmodel = 'm'\n", rig.provider.address)),
    );
    let mut fleet = rig.fleet(256, 2, &providers);
    let large = json!(vec!["x".repeat(100_000); 500]);
    report("Inputs and results of 100 KB", 50.0 / rig.time_run(3, &fan_out(NO_OP), &large, &large), "MB/s");
    let inner = (0..13).fold(NO_OP.to_owned(), |inner, _| format!("steps: {{a: {{{inner}}}}}, output: '{{{{ a }}}}'"));
    let deep = format!("steps: {{a: {{{inner}}}}}\n    output: '{{{{ a }}}}'");
    report("Each item 15 groups deep", rig.rate(3, &deep, 10_000), "items/s");
    let [one, many] = ["p0", "'p{{ index % 50 }}'"]
        .map(|provider| rig.rate(3, &format!("llm: {{prompt: '{{{{ item }}}}', provider: {provider}}}"), 10_000));
    report("`llm` over 50 providers", many, &format!("calls/s, {:.2} × the rate with one", many / one));

    drop(fleet);
    fleet = rig.fleet(1024, 2, "");
    let near = rig.rate(3, NO_OP, 50_000);
    drop(fleet);
    let settings = std::fs::read_to_string(rig.path("fanfold.toml")).unwrap();
    let delayed = [rig.redis.port, rig.broker.port]
        .iter()
        .fold(settings, |text, port| text.replace(&format!(":{port}'"), &format!(":{}'", delay(*port))));
    rig.redis::<()>(&["FLUSHALL"]);
    rig.write("fanfold.toml", delayed);
    let _processes = ["worker --slots 1024", "worker --slots 1024", "orchestrator"].map(|line| rig.daemon(line));
    let far = rig.rate(3, NO_OP, 50_000);
    report(
        "1 ms added to each round trip to both servers",
        far,
        &format!("items/s, {:.2} × the rate without", far / near),
    );
}

/// Starts a relay to a loopback port that holds everything for half a millisecond each way. Returns its own port.
fn delay(port: u16) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let own = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let server = TcpStream::connect(("127.0.0.1", port)).unwrap();
            for (mut from, mut to) in [(client.try_clone().unwrap(), server.try_clone().unwrap()), (server, client)] {
                let (sender, chunks) = std::sync::mpsc::channel();
                std::thread::spawn(move || {
                    let mut buffer = vec![0; 1 << 18];
                    while let Ok(length @ 1..) = from.read(&mut buffer) {
                        let _still_open =
                            sender.send((Instant::now() + Duration::from_micros(500), buffer[..length].to_vec()));
                    }
                });
                std::thread::spawn(move || {
                    to.set_nodelay(true)?;
                    for (due, chunk) in chunks {
                        std::thread::sleep(due - Instant::now());
                        to.write_all(&chunk)?;
                    }
                    to.shutdown(std::net::Shutdown::Both)
                });
            }
        }
    });
    own
}
