//! All that is known of one queue: what workers offer, its limits whether set or found, and whether it is up.

use std::num::NonZeroU64;
use std::sync::Arc;

use fanfold_common::action::QueueName;
use fanfold_common::found_limit::FoundLimit;
use fanfold_common::ids::Fingerprint;
use fanfold_common::limits::DEFAULT_QUEUE_CONCURRENCY;
use fanfold_common::money::Usage;
use fanfold_common::records::{Limits, QueueRecord};
use fanfold_common::signals::Trouble;
use fanfold_common::slot::{Outcome, Slot};
use fanfold_common::time::Millis;
use fanfold_common::waiting::{Obstacle, OutageKind};

use super::health::{Blame, Evidence, Health, Patience};
use super::pacer::{CATCH_UP_MS, Pacer};
use super::slots::Slots;
use super::throttle::{SHORTEST_PAUSE_MS, Throttle};
use super::tuning::Tuner;
use super::{AddressedOffer, Cap};

/// After a 429 that names no wait. A provider's is shorter, because its limit is looked for and so is met often.
const FIRST_PAUSE_MS: Millis = 1000;
const MINUTE_MS: Millis = 60_000;
/// A provider that counts by the minute opens again without notice.
const LONGEST_PAUSE_IN_A_WINDOW_MS: Millis = 12_000;

/// An admitted item, as its queue knows it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Call {
    /// Counts the queue's admissions from 0.
    pub number: u64,
    pub admitted_ms: Millis,
    /// How many were in flight before it.
    pub others: usize,
    /// Whether it was admitted to wait in a line.
    pub waits: bool,
}

#[derive(Default)]
pub struct QueueState {
    /// The ready items that name it first, and those that name it as a spare.
    pub(super) waiting: usize,
    pub(super) waiting_as_spare: usize,
    pub(super) permits: usize,
    pub(super) slots: Slots,
    pub offered: Offered,
    pub health: Health,
    pub throttle: Throttle,
    requests: Pacer,
    tokens: Pacer,
    tuner: Tuner,
    /// The model and the server that the health and the tuning are of.
    source: Option<(Option<Arc<str>>, Option<Fingerprint>)>,
    next_call: u64,
    /// The one call that tries again after lasting 429s.
    trial_call: Option<u64>,
}

/// What the offers of the live workers come to.
#[derive(Default)]
pub struct Offered {
    /// Whether any of them takes items.
    has_workers: bool,
    is_provider: bool,
    keeps_to_default: bool,
    pub limits: Limits,
    /// The model, or the handler's version.
    pub version: Option<Arc<str>>,
    /// Nothing is reused while this holds, since nobody knows which version would have run the item.
    pub has_mixed_versions: bool,
    /// Each worker may have a server of its own.
    pub fingerprints: Arc<[Fingerprint]>,
    /// Why some worker has withdrawn it.
    pub withdrawn: Option<Arc<str>>,
    has_sound_worker: bool,
}

impl Offered {
    fn add(&mut self, (worker, offer): AddressedOffer) {
        let takes_items = worker.is_some() && offer.slots > 0;
        if takes_items || !self.has_workers {
            self.has_mixed_versions |= self.has_workers && self.version != offer.version;
            self.version = offer.version.clone();
        }
        if let Some(new) = offer.fingerprint.filter(|new| takes_items && !self.fingerprints.contains(new)) {
            self.fingerprints = self.fingerprints.iter().copied().chain([new]).collect();
        }
        self.has_workers |= takes_items;
        self.has_sound_worker |= takes_items && offer.withdrawn.is_none();
        self.withdrawn = self.withdrawn.take().or_else(|| offer.withdrawn.clone());
        self.is_provider = matches!(offer.queue, QueueName::Provider(_));
        self.limits = self.limits.strictest(offer.limits);
    }
}

impl QueueState {
    pub(super) fn set_offers(&mut self, offers: &[AddressedOffer], cap: Cap) {
        self.offered = Offered::default();
        offers.iter().for_each(|offer| self.offered.add(*offer));
        if let Some((_, offer)) = offers.iter().find(|(worker, _)| worker.is_some()) {
            let is_source =
                |(version, fingerprint): &(_, _)| offers.iter().any(|(_, it)| it.is_source_of(version, *fingerprint));
            if self.source.take_if(|source| !is_source(source)).is_some() {
                self.health = Health::default();
                self.tuner = Tuner::starting_from(FoundLimit::default());
            }
            self.source.get_or_insert_with(|| (offer.version.clone(), offer.fingerprint));
        }
        let has_no_number = cap == Cap::Default && self.offered.limits.concurrency.is_none();
        self.offered.keeps_to_default = has_no_number && !self.offered.is_provider;
        self.tuner.is_searching = has_no_number && self.offered.is_provider;
    }

    pub fn is_offered(&self) -> bool {
        self.offered.has_workers
    }

    pub(super) fn is_down(&self) -> bool {
        self.health.outage().is_some() || self.offered.withdrawn.is_some() && !self.offered.has_sound_worker
    }

    /// An item in a line starts when its worker sees fit, so nothing that is paced or probed may wait in one. Nor may a
    /// call to a model, which is too slow to gain by it and costs too much to repeat.
    pub(super) fn allows_lines(&self, now: Millis) -> bool {
        let is_troubled = self.health.outage().is_some() || self.throttle.is_lasting() || now < self.opens_at();
        !self.offered.is_provider && self.offered.limits.rpm.is_none() && !self.tuner.has_a_limit() && !is_troubled
    }

    pub fn found_limit(&self) -> FoundLimit {
        self.tuner.found()
    }

    /// Whose fault a failure at `since` was, if that is known yet.
    pub fn blame(&self, since: Millis, call: Option<Call>) -> Option<Blame> {
        self.health.blame(since, call).or((self.permits + self.waiting == 0).then_some(Blame::Item))
    }

    /// How many of its items may run at once, under its own limits.
    pub fn most_at_once(&self) -> usize {
        let default = self.offered.keeps_to_default.then_some(DEFAULT_QUEUE_CONCURRENCY);
        let set = self.offered.limits.concurrency.map(u32::from).or(default).map(|most| most as usize);
        set.into_iter().chain(self.tuner.most_at_once()).min().unwrap_or(usize::MAX)
    }

    /// How many more could start now, if there were workers enough.
    pub(super) fn startable(&self, now: Millis) -> usize {
        let is_held = now < self.throttle.until || self.health.outage().is_some();
        let unpaced = self.most_at_once().saturating_sub(self.permits);
        // A paced queue needs room for its next item, and no more.
        if is_held || now < self.opens_at() { unpaced.min(usize::from(!is_held || self.permits == 0)) } else { unpaced }
    }

    pub(super) fn is_wanted(&self) -> bool {
        self.waiting + self.waiting_as_spare > 0
    }

    /// Called a few times a second.
    pub(super) fn note_demand(&mut self, now: Millis) {
        if self.is_wanted() { self.tuner.note_waiting(now) } else { self.tuner.note_idle(now) }
    }

    pub(super) fn is_in_use(&self) -> bool {
        let has_history = self.next_call > 0 || self.opens_at() > 0 || self.health.outage().is_some();
        self.is_offered() || self.is_wanted() || has_history || self.offered.limits != Limits::default()
    }

    /// Why an item that has a spare provider should go there instead.
    pub(super) fn unavailability(&self, patience: Patience, now: Millis) -> Option<Obstacle> {
        if !self.is_offered() {
            Some(Obstacle::NoWorker)
        } else if self.health.next_probe(patience).is_some_and(|at| now < at) {
            Some(Obstacle::Outage(self.health.outage().map_or(OutageKind::AskedToWait, |outage| outage.kind)))
        } else {
            (now < self.throttle.until || self.trial_call.is_some()).then_some(Obstacle::Throttled)
        }
    }

    pub(super) fn obstacle(&self, patience: Patience, now: Millis) -> Option<Obstacle> {
        let Limits { concurrency, rpm, tpm, .. } = self.offered.limits;
        let is_at_default = self.offered.keeps_to_default && self.permits >= DEFAULT_QUEUE_CONCURRENCY as usize;
        (self.unavailability(patience, now))
            .or(concurrency.filter(|most| self.permits >= most.get() as usize).map(Obstacle::QueueConcurrency))
            .or(tpm.filter(|_| now < self.tokens.opens_at()).map(Obstacle::Tpm))
            .or(rpm.filter(|_| now < self.requests.opens_at()).map(Obstacle::Rpm))
            .or_else(|| self.tuner.obstacle(self.permits, now))
            .or(is_at_default.then_some(Obstacle::DefaultConcurrency))
            .or((!self.slots.any_is_free()).then_some(Obstacle::WorkersFull))
    }

    fn opens_at(&self) -> Millis {
        self.requests.opens_at().max(self.tokens.opens_at()).max(self.throttle.until).max(self.tuner.opens_at())
    }

    /// When time alone will next let one of its items go.
    pub(super) fn next_opening(&self, now: Millis) -> Option<Millis> {
        let probes = [Patience::Waits, Patience::WaitsAfterFailing].map(|patience| self.health.next_probe(patience));
        probes.into_iter().flatten().chain([self.opens_at()]).filter(|at| *at > now).min()
    }

    /// Its permit is counted afterwards.
    pub(super) fn begin_call(&mut self, tokens: u64, now: Millis) -> Call {
        let call = Call { number: self.next_call, admitted_ms: now, others: self.permits, waits: false };
        if self.throttle.is_lasting() && self.permits == 0 {
            self.trial_call = Some(call.number);
        }
        self.next_call += 1;
        if let Some(rpm) = self.offered.limits.rpm {
            self.requests.take(1, rpm.get().into(), CATCH_UP_MS, now);
        }
        if let Some(tpm) = self.offered.limits.tpm {
            self.tokens.take(tokens, tpm.get() as f64, CATCH_UP_MS, now);
        }
        self.tuner.admitted(call, tokens);
        self.health.admitted(call);
        call
    }

    /// Learns from a call's slot, once its permit is free. A call that never started has none.
    pub(super) fn end_call(
        &mut self,
        call: Call,
        slot: Option<&Slot>,
        reserved: Usage,
        evidence: Evidence,
        now: Millis,
    ) {
        self.trial_call.take_if(|trial| *trial == call.number);
        match slot {
            Some(slot) => {
                self.slots.measure(slot.took_ms());
                self.tuner.read(&slot.signals, call, reserved);
                self.learn(call, slot, evidence, now);
            }
            None => self.tuner.failed(call),
        }
        let counted = self.tuner.reconcile(reserved, Slot::used(slot, reserved, None), now);
        if let Some(tpm) = self.offered.limits.tpm {
            self.reconcile(tpm, reserved.tokens(), counted, now);
        }
        self.health.ended(call, self.permits, self.waiting, now);
    }

    fn learn(&mut self, call: Call, slot: &Slot, evidence: Evidence, now: Millis) {
        let evidence = if self.health.has_answered_after(call) { Evidence::Ignored } else { evidence };
        let counts = evidence == Evidence::Counts || self.health.outage().is_some();
        let (kind, retry_after_ms) = match (&slot.outcome, slot.signals.trouble) {
            (Outcome::Throttled { retry_after_ms: None, .. }, _)
                if self.offered.is_provider && self.tuner.allows_stray_refusal(call) =>
            {
                return self.tuner.failed(call);
            }
            (Outcome::Throttled { retry_after_ms, .. }, _) => {
                let pause_ms = self.note_429(now, *retry_after_ms);
                return self.tuner.refused(call, self.permits, self.next_call, pause_ms, now);
            }
            (Outcome::Blocked(_), _) => (OutageKind::Refusing, None),
            (Outcome::Forbidden(_), _) if counts => (OutageKind::Refusing, None),
            (Outcome::Forbidden(_) | Outcome::Lost | Outcome::Stopped, _) => return self.tuner.failed(call),
            (_, Some(Trouble::Unreachable)) => (OutageKind::Unreachable, None),
            (_, Some(Trouble::RateLimited { retry_after_ms })) => (OutageKind::AskedToWait, retry_after_ms),
            (_, Some(trouble @ (Trouble::Failing { retry_after_ms } | Trouble::Unavailable { retry_after_ms }))) => {
                if retry_after_ms.is_none() || !counts {
                    let is_unavailable = matches!(trouble, Trouble::Unavailable { .. });
                    let kind = if is_unavailable { OutageKind::Unavailable } else { OutageKind::Failing };
                    self.health.failed(call, evidence, kind, self.permits, now);
                    return self.tuner.failed(call);
                }
                (OutageKind::AskedToWait, retry_after_ms)
            }
            (_, None) => {
                self.throttle.reset();
                self.health.answered(call, now);
                return match slot.has_answer() {
                    true => self.tuner.answered(call, now),
                    false => self.tuner.failed(call),
                };
            }
        };
        self.health.go_down(call, kind, retry_after_ms, now);
        self.tuner.failed(call);
    }

    /// Returns the length of the pause.
    pub fn note_429(&mut self, at: Millis, retry_after_ms: Option<Millis>) -> Millis {
        let of_provider = self.tuner.useful_pause_ms().clamp(SHORTEST_PAUSE_MS, 4 * FIRST_PAUSE_MS);
        let may_end_with_the_minute = self.throttle.lasted(at) < 2 * MINUTE_MS;
        let guesses = match self.offered.is_provider {
            true if may_end_with_the_minute => of_provider..=LONGEST_PAUSE_IN_A_WINDOW_MS,
            _ => FIRST_PAUSE_MS..=MINUTE_MS,
        };
        self.throttle.refused(at, retry_after_ms, guesses)
    }

    /// Replaces the tokens that were reserved for a call with those that the provider counted.
    fn reconcile(&mut self, tpm: NonZeroU64, reserved: u64, counted: u64, now: Millis) {
        match counted.checked_sub(reserved) {
            Some(0) => {}
            Some(more) => self.tokens.take(more.min(tpm.get()), tpm.get() as f64, CATCH_UP_MS, now),
            None => self.tokens.give_back(reserved - counted, tpm.get() as f64, now),
        }
    }

    /// Absent if a new leader would have nothing to inherit. A wait that would be over before then is left out.
    pub(super) fn record(&self, queue: &QueueName, now: Millis) -> Option<QueueRecord> {
        let lasting = |until: Millis| if until > now + SHORTEST_PAUSE_MS { until } else { 0 };
        let waits = [self.throttle.until, self.requests.opens_at(), self.tokens.opens_at()].map(lasting);
        let [throttled_until, requests_until, tokens_until] = waits;
        let outage = self.health.outage();
        let found = self.found_limit();
        (waits != [0; 3] || outage.is_some() || !found.is_empty()).then(|| QueueRecord {
            queue: queue.clone(),
            throttled_until,
            requests_until,
            tokens_until,
            outage,
            has_answered: self.health.has_answered(),
            found,
            written_ms: 0,
        })
    }

    pub fn inherit(&mut self, record: &QueueRecord) {
        self.throttle = Throttle::until(record.throttled_until);
        self.requests = Pacer::opening_at(record.requests_until);
        self.tokens = Pacer::opening_at(record.tokens_until);
        self.health = Health::inherited(record);
        self.tuner = Tuner::starting_from(record.found);
    }

    /// After a `resume`, whose user may have mended the cause.
    pub fn clear_holds(&mut self, now: Millis) {
        self.throttle = Throttle::default();
        self.health.clear(now);
    }
}

/// For tests of one queue, with one worker and no scheduler around it.
#[cfg(test)]
impl QueueState {
    pub(super) fn offered_by_one(offer: &fanfold_common::records::Offer, cap: Cap) -> Self {
        let mut queue_state = Self::default();
        queue_state.set_offers(&[(Some(0.into()), offer)], cap);
        queue_state.slots.set([(0.into(), offer.slots)].into_iter());
        queue_state
    }

    pub(super) fn acquire(&mut self, tokens: u64, now: Millis) -> Call {
        let call = self.begin_call(tokens, now);
        self.permits += 1;
        self.slots.count(0.into(), 1);
        call
    }

    pub(super) fn release(
        &mut self,
        call: Call,
        slot: Option<&Slot>,
        reserved: Usage,
        evidence: Evidence,
        now: Millis,
    ) {
        self.permits -= 1;
        self.slots.count(0.into(), -1);
        self.end_call(call, slot, reserved, evidence, now);
    }
}
