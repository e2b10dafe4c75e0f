//! A provider's 403 may be about the account, which must pause the run, or about one request, as from moderation or a
//! firewall. Its item waits, holding nothing, until other items show which.

use fanfold_common::action::QueueName;
use fanfold_common::failure::Failure;
use fanfold_common::time::Millis;
use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::LiveRun;
use crate::Desk;
use crate::node::NodeId;
use crate::scheduler::Order;

/// So many, with no success after them in plan order, are put down to the account.
const MOST_UNEXPLAINED: usize = 20;

#[derive(Default)]
pub struct Forbidden {
    waiting: IndexMap<NodeId, Waiting, FxBuildHasher>,
    successes: FxHashMap<QueueName, Successes>,
}

pub struct Waiting {
    pub queue: QueueName,
    pub order: Order,
    pub since: Millis,
    pub failure: Failure,
    pub has_failed_before: bool,
}

/// Of one provider, in this run.
struct Successes {
    last_admitted: Millis,
    last_in_plan: Order,
}

enum Finding {
    Undecided,
    ItemsAtFault(Vec<NodeId>),
    AccountAtFault(NodeId),
}

impl Forbidden {
    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    pub fn add(&mut self, id: NodeId, waiting: Waiting) {
        self.waiting.insert(id, waiting);
    }

    pub fn remove(&mut self, id: NodeId) {
        self.waiting.swap_remove(&id);
    }

    /// A success that was read from the store has no time of admission.
    pub fn note_success(&mut self, queue: &QueueName, order: Order, admitted: Option<Millis>) {
        let first = || Successes { last_admitted: 0, last_in_plan: order.clone() };
        let successes = self.successes.entry(queue.clone()).or_insert_with(first);
        successes.last_admitted = successes.last_admitted.max(admitted.unwrap_or(0));
        if order > successes.last_in_plan {
            successes.last_in_plan = order;
        }
    }

    /// Those that no success follows in plan order, as is so of all once an account is shut.
    fn not_overtaken(&self) -> impl Iterator<Item = &Waiting> {
        let is_last = |item: &&Waiting| self.successes.get(&item.queue).is_none_or(|it| it.last_in_plan < item.order);
        self.waiting.values().filter(is_last)
    }

    /// Those that had a 403 before a `resume` are left out, so that each `resume` gets further.
    fn unexplained(&self) -> usize {
        self.not_overtaken().filter(|item| !item.has_failed_before).count()
    }

    /// Whether nothing more should start, unless an item that is running succeeds.
    pub fn forbid_more(&self) -> bool {
        self.unexplained() >= MOST_UNEXPLAINED
    }

    fn finding(&self, is_any_running: bool, is_all_that_is_left: bool) -> Finding {
        let Some((first, _)) = self.waiting.first() else { return Finding::Undecided };
        // A call that began before the 403 proves nothing, since the key may have been revoked in between.
        let is_outlived =
            |item: &Waiting| self.successes.get(&item.queue).is_some_and(|it| it.last_admitted > item.since);
        let outlived = Vec::from_iter(self.waiting.iter().filter(|(_, item)| is_outlived(item)).map(|(id, _)| *id));
        if !outlived.is_empty() {
            return Finding::ItemsAtFault(outlived);
        }
        if !is_all_that_is_left && (is_any_running || !self.forbid_more()) {
            return Finding::Undecided;
        }
        // No call is left to prove it. An account is seldom shut just before a run's last call.
        let are_few = self.unexplained() <= 1 && self.not_overtaken().count() < MOST_UNEXPLAINED;
        match are_few && self.waiting.values().all(|item| self.successes.contains_key(&item.queue)) {
            true => Finding::ItemsAtFault(self.waiting.keys().copied().collect()),
            false => Finding::AccountAtFault(*first),
        }
    }
}

impl LiveRun {
    /// Returns whether any item has failed, which leaves more to plan.
    pub(super) fn judge_forbidden(&mut self, desk: &mut Desk) -> bool {
        if !self.is_running() {
            return false;
        }
        match self.forbidden.finding(self.admitted > 0, self.items.len() == self.forbidden.len()) {
            Finding::Undecided => false,
            Finding::AccountAtFault(id) => {
                let failure = self.forbidden.waiting[&id].failure.clone().at(&self.node(id).place.path);
                self.pause(format!("{failure}; check the provider's key and account"));
                false
            }
            Finding::ItemsAtFault(ids) => {
                for id in ids {
                    // An earlier failure here may have stopped the step around this item.
                    let Some(Waiting { failure, .. }) = self.forbidden.waiting.get(&id) else { continue };
                    let message = format!("{}; other items succeed, so it is this one's fault", failure.message);
                    self.fail_in_slot(id, Failure::new(failure.code, message), desk);
                    self.act_on_effects(desk);
                }
                true
            }
        }
    }
}
