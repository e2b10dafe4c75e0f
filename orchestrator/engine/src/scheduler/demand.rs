//! How many slots each queue could use now: the figure that workers are scaled on.

use std::collections::BTreeMap;

use fanfold_common::action::QueueName;
use fanfold_common::time::Millis;

use super::Scheduler;
use crate::observation::Load;

impl<Item> Scheduler<Item> {
    pub fn loads(&self, now: Millis) -> BTreeMap<&QueueName, Load> {
        let mut startable = BTreeMap::<&QueueName, usize>::new();
        for share in self.shares.values().filter(|share| share.is_open) {
            let mut jobs_left =
                share.terms.jobs.map_or(usize::MAX, |jobs| (jobs.get() as usize).saturating_sub(share.held));
            let mut held_by_gate = share.held_by_gate.clone();
            for (lane, items) in share.lanes.iter().filter(|(lane, _)| !share.barred.contains_key(&lane.queue)) {
                let room = |gate: &u32| {
                    share.terms.gates[*gate as usize].get().saturating_sub(held_by_gate.get(gate).copied().unwrap_or(0))
                };
                let most = if lane.is_suspect { 1 } else { items.len() };
                let count = lane.gates.iter().map(|gate| room(gate) as usize).fold(most.min(jobs_left), usize::min);
                lane.gates.iter().for_each(|gate| *held_by_gate.entry(*gate).or_default() += count as u32);
                jobs_left -= count;
                *startable.entry(&lane.queue).or_default() += count;
            }
        }
        startable.iter_mut().for_each(|(queue, count)| *count = (*count).min(self.supplies[*queue].startable(now)));

        // The free slots are shared out in proportion, by running totals so that rounding neither adds nor loses one.
        let total: usize = startable.values().sum();
        let (free, mut so_far) = (self.cap.saturating_sub(self.held).min(total), 0);
        let load = |queue| {
            let (supply, before) = (&self.supplies[queue], so_far * free / total.max(1));
            so_far += startable.get(queue).copied().unwrap_or(0);
            (
                queue,
                Load {
                    running: supply.held,
                    waiting: supply.waiting,
                    wanted: supply.held + so_far * free / total.max(1) - before,
                },
            )
        };
        self.supplies.keys().map(load).collect()
    }
}
