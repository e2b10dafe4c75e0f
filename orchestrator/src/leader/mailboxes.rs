//! Where each worker's messages go. A killed worker's lease runs on for a while, but its mailbox goes at once, and the
//! broker then returns what is sent there.

use std::collections::BTreeMap;

use fanfold_broker::Envelope;
use fanfold_common::ids::{MailboxId, WorkerId};
use fanfold_common::message::Message;
use fanfold_common::records::{AttemptReport, Workers};
use fanfold_common::time::Millis;
use fanfold_engine::{AddressedOffer, Engine};
use rustc_hash::FxHashMap;

pub struct Mailboxes {
    by_worker: FxHashMap<WorkerId, MailboxId>,
    /// The mailboxes that have had a message returned, and when to try them again. In a cluster, one that has only just
    /// been declared may be unknown to the leader's node.
    avoided: FxHashMap<MailboxId, Millis>,
    avoidance_ms: Millis,
}

impl Mailboxes {
    pub fn new(lease_ms: Millis) -> Self {
        Self { by_worker: Default::default(), avoided: Default::default(), avoidance_ms: lease_ms / 3 }
    }

    /// Avoids the mailboxes of returned messages for a while. Returns the reports that take back their tokens.
    pub fn take_back(
        &mut self,
        returned: Vec<Envelope>,
        engine: &Engine,
        now: Millis,
    ) -> BTreeMap<Option<WorkerId>, Vec<AttemptReport>> {
        let mut reports = BTreeMap::<_, Vec<_>>::new();
        for Envelope { to, body, .. } in returned {
            self.avoided.insert(to, now + self.avoidance_ms);
            if let Ok(Message { token, .. }) = serde_json::from_slice(&body)
                && let Some(open) = engine.admission(token)
            {
                reports.entry(open.admission.worker).or_default().push(AttemptReport::empty(token));
            }
        }
        reports
    }

    pub fn update(&mut self, workers: &Workers, now: Millis) {
        self.avoided.retain(|_, until| *until > now);
        let all = workers.live.iter().filter_map(|(worker, registration)| Some((*worker, registration.mailbox?)));
        self.by_worker = all.filter(|(_, mailbox)| !self.avoided.contains_key(mailbox)).collect();
    }

    /// The limits of a worker that cannot be reached still hold, since its items may be running.
    pub fn offers<'w>(&self, workers: &'w Workers) -> impl Iterator<Item = AddressedOffer<'w>> {
        workers.live.iter().flat_map(|(worker, registration)| {
            let reachable = self.by_worker.contains_key(worker).then_some(*worker);
            registration.offers.iter().map(move |offer| (reachable, offer))
        })
    }

    pub fn of(&self, worker: WorkerId) -> Option<MailboxId> {
        self.by_worker.get(&worker).copied()
    }
}
