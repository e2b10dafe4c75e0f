//! Random kills of everything, and outages of the service, under load and beside hostile runs. `make chaos` raises the numbers.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::harness::{Site, names};
use crate::isolation::{SLICING, long_text};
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
    site.settings.0 = "memory_limit = '256MB'".into();
    site.staff();
    site.orchestrator();
    site.write("rows.txt", names(items).join("\n"));
    let workflow = "steps: {echo: {cache: true, http: {service: witness, query: {id: '{{ input.line }}', ms: 20}}}}";
    site.write("w.yaml", workflow);
    site.write("earlier.txt", Vec::from_iter(names(items).into_iter().step_by(10)).join("\n"));
    site.cli("run w.yaml --each earlier.txt").expect(0, &[]);
    let refused = Arc::new(AtomicUsize::new(0));
    let is_down = Arc::new(AtomicBool::new(false));
    site.witness.answer({
        let refused = refused.clone();
        let is_down = is_down.clone();
        move |call| {
            let is_refused = is_down.load(Relaxed);
            refused.fetch_add(is_refused.into(), Relaxed);
            if is_refused { call.echo().status(503) } else { call.echo() }
        }
    });
    let answered = |site: &Site| site.witness.count() - refused.load(Relaxed);
    let run = site.spawn("run w.yaml --each rows.txt");
    let _slow = site.begin(SLICING, "--id slow", long_text());
    site.write("large.yaml", "steps: {a: {repeat: 900, sleep: {for: 0s, then: \"{{ 'x' * 1000000 }}\"}}}");
    let large = site.spawn("run large.yaml");

    let mut random = fastrand::Rng::with_seed(seed as u64);
    let mut victims =
        Vec::from_iter(["worker", "orchestrator", "redis", "worker", "rabbitmq"].into_iter().cycle().take(kills));
    random.shuffle(&mut victims);
    let mut allowed = 0;
    for (round, victim) in victims.into_iter().enumerate() {
        let due = (round + 1) * items / (kills + 2);
        until("work goes on", || (answered(&site) >= due).then_some(()));
        // Every third kill comes in the middle of an outage.
        if round % 3 == 1 {
            let before = refused.load(Relaxed);
            is_down.store(true, Relaxed);
            until("calls are refused", || (refused.load(Relaxed) >= before + CAP / 2).then_some(()));
        }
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
        is_down.store(false, Relaxed);
        allowed += if matches!(victim, "worker" | "redis") { CAP } else { 0 };
    }

    let rows = run.finish().expect(0, &[&format!("{} reused", items / 10)]).rows(0);
    assert!(
        rows.len() == items
            && rows.iter().zip(names(items)).all(|(row, name)| row["line"] == name && row["echo"] == name)
    );
    large.finish().expect(3, &["memory_limit"]);
    let calls = answered(&site);
    let peak = site.witness.peak();
    println!(
        "{items} items, {kills} kills, seed {seed}: {} repeats of {allowed} allowed, at most {peak} of {CAP} at once",
        calls - items
    );
    assert_eq!(HashSet::<String>::from_iter(site.witness.ids()).len(), items);
    assert!(peak <= CAP && calls <= items + allowed);
}
