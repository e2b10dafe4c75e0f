//! How many slots each queue could use now: the figure that workers are scaled on.

use std::collections::BTreeMap;

use fanfold_common::action::QueueName;
use fanfold_common::time::Millis;

use super::Scheduler;
use crate::observation::Load;

impl<Item> Scheduler<Item> {
    pub fn loads(&self, now: Millis) -> BTreeMap<&QueueName, Load> {
        let mut startable = BTreeMap::<&QueueName, usize>::new();
        for run_queue in self.run_queues.values().filter(|run_queue| run_queue.is_open) {
            let mut jobs_left = run_queue
                .limits
                .jobs
                .map_or(usize::MAX, |jobs| (jobs.get() as usize).saturating_sub(run_queue.permits));
            let mut permits_by_gate = run_queue.permits_by_gate.clone();
            for (lane, items) in
                run_queue.lanes.iter().filter(|(lane, _)| !run_queue.over_budget.contains_key(&lane.queue))
            {
                let room = |gate: &u32| {
                    run_queue.limits.gates[*gate as usize]
                        .get()
                        .saturating_sub(permits_by_gate.get(gate).copied().unwrap_or(0))
                };
                let most = if lane.is_suspect { 1 } else { items.len() };
                let count = lane.gates.iter().map(|gate| room(gate) as usize).fold(most.min(jobs_left), usize::min);
                lane.gates.iter().for_each(|gate| *permits_by_gate.entry(*gate).or_default() += count as u32);
                jobs_left -= count;
                *startable.entry(self.route(lane, now)).or_default() += count;
            }
        }
        startable.iter_mut().for_each(|(queue, count)| *count = (*count).min(self.queue_states[*queue].startable(now)));

        // The free permits are shared out in proportion, by running totals so that rounding neither adds nor loses one.
        let total: usize = startable.values().sum();
        let free = self.cap().saturating_sub(self.permits).min(total);
        let mut so_far = 0;
        let load = |queue| {
            let queue_state = &self.queue_states[queue];
            let before = so_far * free / total.max(1);
            so_far += startable.get(queue).copied().unwrap_or(0);
            (
                queue,
                Load {
                    running: queue_state.permits,
                    waiting: queue_state.waiting,
                    slots_per_worker: queue_state.slots.per_worker(),
                    is_down: queue_state.is_down(),
                    found: queue_state.found_limit(),
                    wanted: queue_state.permits + so_far * free / total.max(1) - before,
                },
            )
        };
        self.queue_states.keys().map(load).collect()
    }
}
