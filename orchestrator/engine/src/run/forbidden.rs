//! A provider's 403 may be about the account, which must pause the run, or about one request, as from moderation or a
//! firewall. Its item is parked until other items show which.

use fanfold_common::action::QueueName;
use fanfold_common::failure::Failure;
use fanfold_common::time::Millis;
use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::LiveRun;
use super::lifecycle::Counts;
use crate::Context;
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
    pub falls_back: bool,
}

impl Waiting {
    /// Whether less proof will do to fail it: the user has resumed once, and no fallback would hide the failure.
    fn is_plain_repeat(&self) -> bool {
        self.has_failed_before && !self.falls_back
    }
}

/// Of one provider, in this run.
#[derive(Default)]
struct Successes {
    last_admitted: Millis,
    last_in_plan: Option<Order>,
    /// Leaves out stored and reused results, which say nothing of the account as it is now.
    last_called_in_plan: Option<Order>,
}

enum Finding {
    Undecided,
    ItemsAtFault(Vec<NodeId>),
    AccountAtFault(NodeId),
}

impl Forbidden {
    pub fn add(&mut self, id: NodeId, waiting: Waiting) {
        self.waiting.insert(id, waiting);
    }

    pub fn remove(&mut self, id: NodeId) {
        self.waiting.swap_remove(&id);
    }

    /// A success that was read from the store has no time of admission.
    pub fn note_success(&mut self, queue: &QueueName, order: Order, admitted: Option<Millis>) {
        let successes = self.successes.entry(queue.clone()).or_default();
        if let Some(admitted) = admitted {
            successes.last_admitted = successes.last_admitted.max(admitted);
            successes.last_called_in_plan = successes.last_called_in_plan.take().max(Some(order.clone()));
        }
        successes.last_in_plan = successes.last_in_plan.take().max(Some(order));
    }

    /// Those that no success follows in plan order, as is so of all once an account is shut.
    fn unexplained(&self) -> impl Iterator<Item = &Waiting> {
        self.waiting.values().filter(|item| {
            let Some(successes) = self.successes.get(&item.queue) else { return true };
            let last = if item.is_plain_repeat() { &successes.last_in_plan } else { &successes.last_called_in_plan };
            last.as_ref() < Some(&item.order)
        })
    }

    /// Whether nothing more should start, unless an item that is running succeeds. Items that had a 403 before a
    /// `resume` are left out, so that each `resume` gets further.
    pub fn forbid_more(&self) -> bool {
        self.unexplained().filter(|item| !item.has_failed_before).count() >= MOST_UNEXPLAINED
    }

    fn finding(&self, counts: Counts) -> Finding {
        let Some((first, _)) = self.waiting.first() else { return Finding::Undecided };
        // A call that began before the 403 proves nothing, since the key may have been revoked in between.
        let is_outlived =
            |item: &Waiting| self.successes.get(&item.queue).is_some_and(|it| it.last_admitted > item.since);
        let outlived = Vec::from_iter(self.waiting.iter().filter(|(_, item)| is_outlived(item)).map(|(id, _)| *id));
        if !outlived.is_empty() {
            return Finding::ItemsAtFault(outlived);
        }
        if counts.parked < counts.all && (counts.admitted > 0 || !self.forbid_more()) {
            return Finding::Undecided;
        }
        // No call is left to prove it. An account is seldom shut just before a run's last call.
        let are_few = self.unexplained().filter(|item| !item.is_plain_repeat()).count() <= 1
            && self.unexplained().count() < MOST_UNEXPLAINED;
        match are_few && self.waiting.values().all(|item| self.successes.contains_key(&item.queue)) {
            true => Finding::ItemsAtFault(self.waiting.keys().copied().collect()),
            false => Finding::AccountAtFault(*first),
        }
    }
}

impl LiveRun {
    /// Returns whether any item has failed, which leaves more to plan.
    pub(super) fn judge_forbidden(&mut self, context: &mut Context) -> bool {
        if !self.is_running() || !self.setbacks.is_empty() {
            return false;
        }
        match self.forbidden.finding(self.items.counts()) {
            Finding::Undecided => false,
            Finding::AccountAtFault(id) => {
                let failure = self.forbidden.waiting[&id].failure.clone().at(&self.node(id).place.path);
                self.pause(format!(
                    "{failure}; check the provider's key and account, or if it refuses only these items, take the \
                     others with `fanfold result --partial`"
                ));
                false
            }
            Finding::ItemsAtFault(ids) => {
                for id in ids {
                    // An earlier failure here may have stopped the step around this item.
                    let Some(Waiting { failure, .. }) = self.forbidden.waiting.get(&id) else { continue };
                    let message =
                        format!("{}; other items succeeded, so it is taken for this one's fault", failure.message);
                    self.complete_by_leader(id, Err(Failure::new(failure.code, message)), context);
                    self.act_on_effects(context);
                }
                true
            }
        }
    }
}
