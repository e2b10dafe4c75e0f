//! What goes into and comes out of a store's operations.

use std::collections::{BTreeMap, BTreeSet};
use std::num::{NonZeroU32, NonZeroU64};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::action::QueueName;
use crate::found_limit::FoundLimit;
use crate::ids::{Digest, Fingerprint, MailboxId, RunId, RunKey, Series, Token, WorkerId};
use crate::message::Line;
use crate::money::{Price, Usage};
use crate::reuse::Pointer;
use crate::run::{RowResult, Spec, Status};
use crate::slot::{Attempt, Slot, SlotAddress};
use crate::time::Millis;
use crate::waiting::OutageKind;
use crate::{Json, PROTOCOL};

#[derive(Debug, PartialEq)]
pub enum Submitted {
    Created,
    IdTaken,
    /// Too many runs are under way.
    Busy,
}

/// One attempt of an item, from before its message is published until the leader has seen its report.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Admission {
    pub slot: SlotAddress,
    pub attempt: Attempt,
    pub at_ms: Millis,
    /// The worker that it is addressed to, which owns its token. Format 1 did not record it.
    #[serde(default)]
    pub worker: Option<WorkerId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<Line>,
    #[serde(flatten)]
    pub permit: Permit,
    /// The budget reservation: the worst that a call to a model could use.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reserved: Option<Usage>,
}

/// One unit of the cap, and of each other limit that an item counts against.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Permit {
    pub queue: QueueName,
    /// The steps around the item that have a `concurrency`.
    pub gates: Arc<[u32]>,
}

/// The end of an admission.
#[derive(Clone, Debug)]
pub struct AttemptReport {
    pub token: Token,
    /// Absent when the item never ran, which leaves its slot as it was.
    pub fill: Option<(SlotAddress, Slot)>,
}

impl AttemptReport {
    pub fn empty(token: Token) -> Self {
        Self { token, fill: None }
    }
}

/// What a worker can take from one queue, and the fleet-wide limits that its configuration gives for it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    pub queue: QueueName,
    pub slots: u32,
    pub limits: Limits,
    /// The model, or the handler's version.
    pub version: Option<Arc<str>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fingerprint: Option<Fingerprint>,
    /// Why it has no slots for now.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub withdrawn: Option<Arc<str>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub concurrency: Option<NonZeroU32>,
    pub rpm: Option<NonZeroU32>,
    pub tpm: Option<NonZeroU64>,
    pub price: Option<Price>,
}

impl Limits {
    /// Where workers' configurations differ, the strictest holds.
    pub fn strictest(self, other: Self) -> Self {
        let dearer = |a: Price, b: Price| Price { input: a.input.max(b.input), output: a.output.max(b.output) };
        Self {
            concurrency: self.concurrency.into_iter().chain(other.concurrency).min(),
            rpm: self.rpm.into_iter().chain(other.rpm).min(),
            tpm: self.tpm.into_iter().chain(other.tpm).min(),
            price: self.price.into_iter().chain(other.price).reduce(dearer),
        }
    }
}

impl Offer {
    pub fn new(queue: QueueName, slots: u32) -> Self {
        Self { queue, slots, limits: Limits::default(), version: None, fingerprint: None, withdrawn: None }
    }

    /// Whether it is what gave an answer that has this version and fingerprint. Format 1 recorded no fingerprints.
    pub fn is_source_of(&self, version: &Option<Arc<str>>, fingerprint: Option<Fingerprint>) -> bool {
        self.version == *version && fingerprint.is_none_or(|known| self.fingerprint == Some(known))
    }
}

#[derive(Clone, Debug)]
pub struct Heartbeat {
    pub worker: WorkerId,
    pub lease: Duration,
    /// True until the worker's first heartbeat has been answered.
    pub joining: bool,
    pub registration: Registration,
}

/// What a worker says of itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Registration<O = Offer> {
    pub protocol: u32,
    /// Where to send its items. It is absent while the worker drains, or cannot reach the broker.
    pub mailbox: Option<MailboxId>,
    pub offers: Vec<O>,
}

impl Registration {
    pub fn is_compatible(&self) -> bool {
        self.protocol == PROTOCOL
    }
}

/// Who leads, as a worker needs to know it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Leader {
    Nobody,
    Of(Series),
    /// It speaks another protocol.
    Incompatible,
}

#[derive(Clone, Debug, PartialEq)]
pub enum HeartbeatReply {
    /// With the tokens that the store knows this worker to own, whether or not their messages have arrived.
    Renewed {
        leader: Leader,
        to_run: Vec<Token>,
        to_stop: Vec<Token>,
    },
    Lapsed,
}

#[derive(Debug, Default)]
pub struct Workers {
    /// The workers whose leases are live.
    pub live: Vec<(WorkerId, Registration)>,
    /// The workers that have lately left, after reporting every item that they had started.
    pub departed: Vec<WorkerId>,
    /// Every token that has not been reported, with its owner. In format 1 a token may have none yet.
    pub owners: Vec<(Token, Option<WorkerId>)>,
    /// Those of them whose owners have said that they have started.
    pub started: BTreeSet<Token>,
    /// The live cap, which overrides the configured one.
    pub cap: Option<NonZeroU32>,
    /// How many runs of the namespace are paused. Local mode does not count them.
    pub paused_runs: usize,
}

impl Workers {
    pub fn offers(&self) -> impl Iterator<Item = &Offer> {
        self.live.iter().flat_map(|(_, registration)| &registration.offers)
    }
}

/// The bytes that a store with a limit uses, and may use.
#[derive(Clone, Copy, Debug)]
pub struct StoreMemory {
    pub used: usize,
    pub most: usize,
}

impl StoreMemory {
    /// The last fifth is kept for the runs that are under way.
    pub fn takes_new_runs(self) -> bool {
        self.used < self.most / 5 * 4
    }
}

/// Why a leader takes tokens away from their owner.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Grounds {
    /// The store checks this by its own clock.
    LeaseEnded,
    /// The broker returned their messages, so they can never start.
    Undelivered,
}

/// The fleet as anyone may see it.
#[derive(Debug)]
pub struct FleetSnapshot {
    pub workers: Workers,
    pub admissions: BTreeMap<Token, Admission>,
}

impl FleetSnapshot {
    /// The admissions that have a permit, leaving out those that wait in a line.
    pub fn running(&self) -> Vec<&Admission> {
        let mut ahead = BTreeMap::<Token, u32>::new();
        let mut has_permit = |line: Line| {
            let ahead = ahead.entry(line.id).or_default();
            *ahead += 1;
            *ahead <= line.width
        };
        self.admissions.values().filter(|admission| admission.line.is_none_or(&mut has_permit)).collect()
    }
}

/// Where the outcome of a request to an intake queue goes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Reply {
    pub run: RunId,
    /// The queue that the request came on.
    pub queue: Arc<str>,
    pub to: Option<String>,
    pub correlation_id: Option<String>,
    /// Tells the reply after a `resume` from the one before.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub generation: Option<u32>,
}

/// What a new leader inherits of a queue: until when a 429, its `rpm` and its `tpm` keep it waiting, whether it is
/// down, and the limit that was found.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QueueRecord {
    pub queue: QueueName,
    pub throttled_until: Millis,
    pub requests_until: Millis,
    pub tokens_until: Millis,
    #[serde(default)]
    pub outage: Option<Outage>,
    #[serde(default)]
    pub has_answered: bool,
    #[serde(default)]
    pub found: FoundLimit,
    /// What its writer's clock said.
    #[serde(default)]
    pub written_ms: Millis,
}

impl QueueRecord {
    /// A writer whose clock was ahead of `now` must not hold the queue for longer than it meant to.
    pub fn as_of(self, now: Millis) -> Self {
        let earlier = |at: Millis| at.saturating_sub(self.written_ms.saturating_sub(now));
        Self {
            throttled_until: earlier(self.throttled_until),
            requests_until: earlier(self.requests_until),
            tokens_until: earlier(self.tokens_until),
            outage: self.outage.map(|outage| Outage { next_probe_ms: earlier(outage.next_probe_ms), ..outage }),
            ..self
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outage {
    pub kind: OutageKind,
    pub next_probe_ms: Millis,
    pub failed_probes: u32,
}

#[derive(Debug, Default)]
pub struct Recovered {
    pub queues: Vec<QueueRecord>,
    pub admissions: Vec<(Token, Admission)>,
    pub runs: Vec<RunId>,
    /// The runs that have an open admission which a later version wrote.
    pub unreadable: Vec<RunKey>,
    /// How much longer workers may be running items that the store has forgotten in a restart or failover.
    pub quiet_for: Duration,
    /// For each run, how many leaders in a row have died before they had caught up with it.
    pub deaths: BTreeMap<RunId, u32>,
}

/// A position in the leader's inbox.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cursor(pub u64, pub u64);

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "nearly every notice is a report")]
pub enum Notice {
    /// With the key, its input can be read in the same round trip as the run.
    Submitted(RunId, RunKey),
    /// It was controlled or erased.
    RunChanged(RunId),
    /// A worker came, went or changed its offers, or the live cap changed.
    WorkersChanged,
    Started(WorkerId, Token),
    Reported(Token, Option<Slot>),
    /// A report whose result slot a later version wrote.
    Unreadable(Token),
}

/// Everything that one turn of the leader writes. It is applied whole or not at all.
#[derive(Clone, Debug, Default)]
pub struct Commit {
    /// The notices up to here have been applied, and can go.
    pub applied: Option<Cursor>,
    /// Admissions whose reports have been applied.
    pub closed: Vec<Token>,
    /// Those of them that may have been in `to_stop`.
    pub stopped: Vec<Token>,
    pub admitted: Vec<(Token, Admission)>,
    /// Admissions whose owners should stop them.
    pub to_stop: Vec<Token>,
    /// All of them, if they have changed.
    pub queues: Option<Vec<QueueRecord>>,
    pub runs: Vec<RunUpdate>,
    /// Changes to [`Recovered::deaths`]. Zero removes a run.
    pub deaths: Vec<(RunId, u32)>,
}

impl Commit {
    /// Whether it does nothing that anyone waits for. Until it is stored, a successor would apply the same notices.
    pub fn can_wait(&self) -> bool {
        let stores_nothing = self.queues.is_none() && self.runs.is_empty() && self.deaths.is_empty();
        self.admitted.is_empty() && self.to_stop.is_empty() && stores_nothing
    }
}

/// Dropped if the run has been erased.
#[derive(Clone, Debug)]
pub struct RunUpdate {
    pub id: RunId,
    pub key: RunKey,
    pub status: Option<Status>,
    /// Whether to wake those who wait. Mere counts can wait until they next look.
    pub notifies: bool,
    /// Verdicts that the leader gave itself.
    pub slots: Vec<(SlotAddress, Slot)>,
    pub results: Vec<(usize, RowResult)>,
    /// Entries of its cache to replace, or with nothing to remove.
    pub cache: Vec<(Digest, Option<Json>)>,
    pub pointers: Vec<Pointer>,
    /// Whether to drop the events of earlier generations first.
    pub clear_events: bool,
    /// JSON lines.
    pub events: Vec<u8>,
}

impl RunUpdate {
    pub fn of(Spec { id, key, .. }: &Spec) -> Self {
        Self {
            id: id.clone(),
            key: *key,
            status: None,
            notifies: false,
            slots: Default::default(),
            results: Default::default(),
            cache: Default::default(),
            pointers: Vec::new(),
            clear_events: false,
            events: Default::default(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.status.is_none()
            && self.slots.is_empty()
            && self.cache.is_empty()
            && self.pointers.is_empty()
            && self.results.is_empty()
            && self.events.is_empty()
    }
}
