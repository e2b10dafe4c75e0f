//! Random kills of everything, under load. `make chaos` raises the numbers.

use std::collections::HashSet;

use crate::harness::{Site, names};
use crate::servers::{Server, until};

const CAP: usize = 32;

fn setting(name: &str, usual: usize) -> usize {
    std::env::var(name).map_or(usual, |value| value.parse().unwrap())
}

#[test]
fn random_kills_lose_nothing_and_repeat_only_what_was_in_flight() {
    let (items, kills, seed) = (setting("CHAOS_ITEMS", 4000), setting("CHAOS_KILLS", 8), setting("CHAOS_SEED", 1));
    let mut broker = Server::rabbitmq("");
    let mut site = Site::on(Server::redis(&["--appendfsync", "no"]), &broker);
    (site.cap, site.lease) = (CAP, "2s");
    site.staff();
    site.orchestrator();
    site.write("rows.txt", names(items).join("\n"));
    let workflow = "steps: {echo: {http: {service: witness, query: {id: '{{ input.line }}', ms: 20}}}}";
    site.write("w.yaml", workflow);
    let run = site.spawn("run w.yaml --each rows.txt");

    let mut random = fastrand::Rng::with_seed(seed as u64);
    let mut victims =
        Vec::from_iter(["worker", "orchestrator", "redis", "worker", "rabbitmq"].into_iter().cycle().take(kills));
    random.shuffle(&mut victims);
    let mut allowed = 0;
    for (round, victim) in victims.into_iter().enumerate() {
        let due = (round + 1) * items / (kills + 2);
        until("work goes on", || (site.witness.count() >= due).then_some(()));
        match victim {
            "worker" => {
                site.workers.swap_remove(random.usize(..2));
                site.worker("");
            }
            "orchestrator" => {
                let leader = site.orchestrators.iter().position(|process| process.metric("leader") == 1.0);
                site.orchestrators.swap_remove(leader.unwrap_or(0));
                site.orchestrator();
            }
            name => {
                let server = if name == "redis" { site.redis.as_mut().unwrap() } else { &mut broker };
                server.kill();
                server.start();
                site.orchestrators.iter_mut().chain(&mut site.workers).for_each(|process| process.wait_for_ready(true));
            }
        }
        allowed += if matches!(victim, "worker" | "redis") { CAP } else { 0 };
    }

    let rows = run.finish().rows(0);
    assert!(
        rows.len() == items
            && rows.iter().zip(names(items)).all(|(row, name)| row["line"] == name && row["echo"] == name)
    );
    let (calls, peak) = (site.witness.count(), site.witness.peak());
    println!(
        "{items} items, {kills} kills, seed {seed}: {} repeats of {allowed} allowed, at most {peak} of {CAP} at once",
        calls - items
    );
    assert_eq!(HashSet::<String>::from_iter(site.witness.ids()).len(), items);
    assert!(peak <= CAP && calls <= items + allowed);
}
