//! Which item goes next: to a free permit if there is one, or else into a line whose permits it would get anyway.

use fanfold_common::ids::{RunKey, Token, WorkerId};
use fanfold_common::message::Line;
use fanfold_common::records::Permit;
use fanfold_common::time::Millis;

use super::{Lane, Patience, QueueState, Scheduler};

/// An item that should go now, and where to.
pub struct Choice<Item> {
    pub run: RunKey,
    pub item: Item,
    pub permit: Permit,
    pub worker: WorkerId,
    way: Way,
}

enum Way {
    Alone,
    /// It brings a permit, which later items may share.
    MayWidenALine,
    WaitsIn(Line),
}

impl<Item> Scheduler<Item> {
    /// Removes and returns the item that should go now, if any may. It has no permit until
    /// [`acquire`](Self::acquire).
    pub fn next(&mut self, now: Millis) -> Option<Choice<Item>> {
        self.next_with_permit(now).or_else(|| self.next_in_line(now))
    }

    /// The line that a chosen item joins, if any. Its token would begin a new one.
    pub fn line_for(&mut self, Choice { run, permit, worker, way, .. }: &Choice<Item>, token: Token) -> Option<Line> {
        match way {
            Way::Alone => None,
            Way::MayWidenALine => self.lines.join(*run, permit, *worker, token),
            Way::WaitsIn(line) => Some(*line),
        }
    }

    fn next_with_permit(&mut self, now: Millis) -> Option<Choice<Item>> {
        let (run, at) = self.best_lane(now)?;
        let lane = self.run_queues[&run].lanes[at].0.clone();
        let queue = self.route(&lane, now).clone();
        let way = if self.may_wait_in_line(&lane, now) { Way::MayWidenALine } else { Way::Alone };
        let queue_state = self.queue_state(&queue);
        let worker = queue_state.slots.choose()?;
        // Every other probe is the last item, in case it is a stretch of bad rows that fails and not the server.
        let outage = queue_state.health.outage().filter(|_| lane.patience != Patience::SpendsAttempts);
        let takes_last = outage.is_some_and(|outage| outage.failed_probes % 2 == 1);
        let item = self.take(run, at, takes_last)?;
        Some(Choice { run, item, permit: Permit { queue, gates: lane.gates }, worker, way })
    }

    /// A line is extended only by the item that one of its permits would go to, if that were given up now. So lines
    /// change nothing in who gets permits, but for the time that they take to run out.
    fn next_in_line(&mut self, now: Millis) -> Option<Choice<Item>> {
        loop {
            let (line, state) = self.lines.with_room()?;
            let (run, permit, worker) = (state.run, state.permit.clone(), state.worker);
            self.count_permit(run, &permit, Some(worker), -1);
            let best = self.best_lane(now);
            self.count_permit(run, &permit, Some(worker), 1);
            let fits = |&(best_run, at): &(RunKey, usize)| {
                let (lane, _) = &self.run_queues[&best_run].lanes[at];
                (best_run, &lane.queue, &lane.gates) == (run, &permit.queue, &permit.gates)
                    && self.may_wait_in_line(lane, now)
            };
            if let Some((_, at)) = best.filter(fits) {
                let item = self.take(run, at, false)?;
                return Some(Choice { run, item, permit, worker, way: Way::WaitsIn(line) });
            }
            self.lines.skip();
        }
    }

    fn may_wait_in_line(&self, lane: &Lane, now: Millis) -> bool {
        !lane.avoids_lines && self.queue_states[&lane.queue].allows_lines(now)
    }

    /// The run that a free permit would go to, and the position of the lane whose first item would take it.
    fn best_lane(&self, now: Millis) -> Option<(RunKey, usize)> {
        let has_room =
            |state: &QueueState| state.is_wanted() && state.obstacle(Patience::SpendsAttempts, now).is_none();
        if self.permits >= self.cap() || !self.queue_states.values().any(has_room) {
            return None;
        }
        self.fair_order.find(|run| {
            let run_queue = &self.run_queues[&run];
            let lanes = run_queue.lanes.iter().enumerate();
            let clear = lanes.filter(|(_, (lane, _))| self.obstacle(run_queue, lane, now).is_none());
            clear.min_by_key(|(_, (_, items))| items.keys().next()).map(|(at, _)| at)
        })
    }

    fn take(&mut self, run: RunKey, at: usize, takes_last: bool) -> Option<Item> {
        self.served += 1;
        let served = self.served;
        let (lane, taken) = self.change(run, |run_queue| {
            run_queue.seniority.last_served = served;
            let (lane, items) = &mut run_queue.lanes[at];
            let taken = if takes_last { items.pop_last() } else { items.pop_first() };
            (if items.is_empty() { run_queue.lanes.swap_remove(at).0 } else { lane.clone() }, taken)
        });
        self.count_waiting(&lane, -1);
        taken.map(|(_, item)| item)
    }
}
