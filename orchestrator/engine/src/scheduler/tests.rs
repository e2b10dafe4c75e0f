use fanfold_common::ids::Digest;
use fanfold_common::money::{Tokens, Usage};
use fanfold_common::records::{Limits, Permit};
use fanfold_common::slot::{Attempt, Outcome, Slot};
use fanfold_common::to_json;
use proptest::prelude::*;

use super::*;
use crate::seeded;

const GATE: u32 = 2;
const SERVICE_CONCURRENCY: u32 = 3;

fn offer(queue: QueueName, slots: u32, concurrency: u32, rpm: u32) -> Offer {
    let limits = Limits { concurrency: NonZeroU32::new(concurrency), rpm: NonZeroU32::new(rpm), ..Limits::default() };
    Offer { limits, ..Offer::new(queue, slots) }
}

fn from_one_worker(offers: &[Offer]) -> impl Iterator<Item = AddressedOffer<'_>> {
    offers.iter().map(|offer| (Some(0.into()), offer))
}

fn lane(kind: usize) -> Lane {
    let queue = if kind == 1 { QueueName::Service("crm".into()) } else { QueueName::Sleep };
    Lane {
        queue,
        spares: [].into(),
        patience: Patience::SpendsAttempts,
        gates: if kind == 2 { [0].into() } else { [].into() },
        is_suspect: kind == 3,
        avoids_lines: false,
    }
}

fn open_run<Item>(scheduler: &mut Scheduler<Item>, priority: i32, jobs: u32) -> RunKey {
    let run = RunKey::random();
    scheduler.set_limits(
        run,
        RunLimits {
            priority,
            jobs: NonZeroU32::new(jobs),
            gates: [GATE.try_into().unwrap()].into(),
            group: None,
            is_batch: true,
        },
    );
    scheduler.set_open(run, true);
    run
}

fn grant(run: RunKey, kind: usize) -> Grant {
    let Lane { queue, gates, is_suspect, .. } = lane(kind);
    Grant {
        run,
        permit: Permit { queue, gates },
        worker: Some(0.into()),
        line: None,
        is_suspect,
        reserved: Usage::default(),
    }
}

fn in_plan_order(index: usize) -> Order {
    Order::new(0, [index as u32][..].into())
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Item {
    run: usize,
    index: usize,
    kind: usize,
}

proptest! {
    #![proptest_config(seeded(400))]

    /// Compares every choice with the rules, worked out afresh from what is running.
    #[test]
    fn each_slot_goes_to_the_right_item_and_no_limit_is_passed(
        cap in 1..12_usize,
        slots in 1..12_u32,
        runs in prop::collection::vec((0..2_i32, 0..4_u32, prop::collection::vec(0..4_usize, 1..25)), 1..5),
        finishes in prop::collection::vec(any::<prop::sample::Index>(), 100),
    ) {
        let mut scheduler = Scheduler::new(Cap::Set(cap));
        scheduler.set_offers(from_one_worker(&[offer(lane(0).queue, slots, 0, 0), offer(lane(1).queue, 99, SERVICE_CONCURRENCY, 0)]));
        let keys = Vec::from_iter(runs.iter().map(|(priority, jobs, _)| open_run(&mut scheduler, *priority, *jobs)));
        let mut waiting = Vec::new();
        let mut running = Vec::<Item>::new();
        let mut calls = Vec::new();
        for (run, (.., kinds)) in runs.iter().enumerate() {
            waiting.extend(kinds.iter().enumerate().map(|(index, kind)| Item { run, index, kind: *kind }));
        }
        waiting.iter().rev().for_each(|item| scheduler.add(keys[item.run], &lane(item.kind), in_plan_order(item.index), *item));

        for finish in finishes {
            loop {
                let count = |test: &dyn Fn(&Item) -> bool| running.iter().filter(|other| test(other)).count() as u32;
                let permits = |item: &Item| count(&|other| other.run == item.run);
                let fits = |item: &&Item| {
                    let jobs = runs[item.run].1;
                    running.len() < cap
                        && (jobs == 0 || permits(item) < jobs)
                        && (item.kind == 1 || count(&|other| other.kind != 1) < slots)
                        && (item.kind != 1 || count(&|other| other.kind == 1) < SERVICE_CONCURRENCY)
                        && (item.kind != 2 || count(&|other| other.kind == 2 && other.run == item.run) < GATE)
                        && (item.kind != 3 || count(&|other| other.kind == 3) == 0)
                };
                let claim = |item: &Item| (Reverse(runs[item.run].0), permits(item));
                let best = waiting.iter().filter(fits).map(claim).min();
                let chosen = scheduler.next(0).map(|choice| choice.item);
                prop_assert_eq!(chosen.as_ref().map(claim), best);
                let Some(chosen) = chosen else { break };
                prop_assert_eq!(Some(&chosen), waiting.iter().filter(fits).find(|item| item.run == chosen.run));
                calls.push(scheduler.acquire(&grant(keys[chosen.run], chosen.kind), 0, 0));
                waiting.retain(|item| *item != chosen);
                running.push(chosen);
            }
            prop_assert!(waiting.iter().all(|item| scheduler.why_waiting(keys[item.run], 0).is_some()));
            if !running.is_empty() {
                let at = finish.index(running.len());
                let finished = running.swap_remove(at);
                let grant = grant(keys[finished.run], finished.kind);
                scheduler.release(&grant, calls.swap_remove(at), None, Evidence::Ignored, 0);
            }
        }
        prop_assert!(waiting.is_empty() && scheduler.loads(0).values().all(|load| load.waiting == 0));
    }
}

/// The times at which instant items start, when the scheduler is asked only when it says that something may go.
fn start_times(scheduler: &mut Scheduler<()>, count: usize, mut now: Millis) -> Vec<Millis> {
    let run = open_run(scheduler, 0, 0);
    (0..count).for_each(|index| scheduler.add(run, &lane(1), in_plan_order(index), ()));
    let mut times = Vec::new();
    while times.len() < count {
        if scheduler.next(now).is_some() {
            let call = scheduler.acquire(&grant(run, 1), 0, now);
            scheduler.release(&grant(run, 1), call, None, Evidence::Ignored, now);
            times.push(now);
        } else {
            now = scheduler.next_opening(now).unwrap();
        }
    }
    times
}

#[test]
fn rpm_is_paced_evenly() {
    let mut scheduler = Scheduler::new(Cap::Set(9));
    scheduler.set_offers(from_one_worker(&[offer(lane(1).queue, 9, 0, 600), offer(lane(1).queue, 9, 0, 6000)]));
    assert_eq!(start_times(&mut scheduler, 4, 1000), [1000, 1095, 1195, 1295]);
}

#[test]
fn a_429_without_a_usable_wait_doubles_the_hold_once_a_round() {
    let mut scheduler = Scheduler::new(Cap::Set(9));
    scheduler.set_offers(from_one_worker(&[offer(lane(1).queue, 9, 0, 0)]));
    for (at, retry_after, opens) in
        [(0, None, 1000), (10, None, 1010), (1010, Some(u64::MAX), 3010), (3010, Some(0), 3110)]
    {
        scheduler.queue_state(&lane(1).queue).note_429(at, retry_after);
        assert_eq!(start_times(&mut scheduler, 1, at), [opens]);
    }
}

#[test]
fn tpm_is_used_in_full_and_never_passed_however_generous_the_reservations() {
    for (reserved, latency_ms) in [(100, 50), (1100, 50), (1100, 3000), (60, 500)] {
        let limits = Limits { tpm: 60_000.try_into().ok(), ..Limits::default() };
        let mut queue_state =
            QueueState::offered_by_one(&Offer { limits, ..Offer::new(QueueName::Sleep, 999) }, Cap::Set(999));
        let mut slot = Slot::by_leader(Attempt::first(Digest::of(b""), 0), 0, Outcome::Succeeded(to_json(&1)));
        slot.usage = Some(Tokens { input_tokens: 50, output_tokens: 50 });
        let mut reports = std::collections::VecDeque::new();
        let mut used = 0;
        for now in 1000..601_000 {
            while let Some((_, call)) = reports.pop_front_if(|(at, _)| *at <= now) {
                queue_state.release(call, Some(&slot), Usage::at(None, 0, reserved), Evidence::Ignored, now);
            }
            while queue_state.obstacle(Patience::SpendsAttempts, now).is_none() {
                reports.push_back((now + latency_ms, queue_state.acquire(reserved, now)));
                used += 100;
            }
        }
        assert!(
            (570_000..=601_000).contains(&used),
            "{used} tokens in ten minutes, reserving {reserved} for {latency_ms}ms"
        );
    }
}

#[test]
fn the_runs_of_one_intake_queue_count_as_one() {
    let mut scheduler = Scheduler::new(Cap::Set(6));
    scheduler.set_offers(from_one_worker(&[offer(lane(0).queue, 9, 0, 0)]));
    for (name, created_ms) in [("newer", Some(2)), ("older", Some(1)), ("newest", Some(3)), ("alone", None)] {
        let run = open_run(&mut scheduler, 0, 0);
        scheduler.set_limits(
            run,
            RunLimits { group: created_ms.map(|created_ms| ("queue".into(), created_ms)), ..RunLimits::default() },
        );
        (0..if created_ms.is_some() { 2 } else { 9 })
            .for_each(|index| scheduler.add(run, &lane(0), in_plan_order(index), name));
    }
    let mut served = Vec::new();
    while let Some(Choice { run, item: name, .. }) = scheduler.next(0) {
        scheduler.acquire(&grant(run, 0), 0, 0);
        served.push(name);
    }
    served.sort_unstable();
    assert_eq!(served, ["alone", "alone", "alone", "newer", "older", "older"]);
}

#[test]
fn slots_are_wanted_up_to_every_limit_even_with_no_workers() {
    for (cap, jobs, wanted) in [(100, 0, [GATE as usize, 3]), (100, 4, [2, 2]), (1, 1, [1, 0])] {
        let mut scheduler = Scheduler::new(Cap::Set(cap));
        scheduler.set_offers(from_one_worker(&[offer(lane(1).queue, 0, 3, 0)]));
        let run = open_run(&mut scheduler, 0, jobs);
        (0..20).for_each(|index| scheduler.add(run, &lane(2 - index % 2), in_plan_order(index), ()));
        assert_eq!(Vec::from_iter(scheduler.loads(0).values().map(|load| load.wanted)), wanted);
    }
}
