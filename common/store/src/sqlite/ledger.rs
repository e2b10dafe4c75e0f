//! Leases, admissions and the inbox. In local mode the leader and the worker are threads of one process, so these end
//! with it and need no table.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::num::NonZeroU32;
use std::time::Duration;

use fanfold_common::ids::{CandidateId, Epoch, RunId, Token, WorkerId};
use fanfold_common::records::{
    Admission, AttemptReport, Commit, Cursor, Heartbeat, HeartbeatReply, Leader, Notice, QueueRecord, Registration,
    Reply, Workers,
};
use rustc_hash::FxHashMap;
use tokio::time::Instant;

use crate::{DEPARTURES_KEPT, Result, StoreError};

#[derive(Clone, Default)]
pub struct Ledger {
    leader: Option<(CandidateId, Epoch, Instant)>,
    workers: BTreeMap<WorkerId, (Instant, Registration)>,
    /// The workers that have left, and when to forget them.
    departed: BTreeMap<WorkerId, Instant>,
    pub admissions: FxHashMap<Token, Admission>,
    owners: FxHashMap<Token, Option<WorkerId>>,
    started: BTreeSet<Token>,
    to_stop: BTreeSet<Token>,
    pub queues: Vec<QueueRecord>,
    pub deaths: BTreeMap<RunId, u32>,
    pub cap: Option<NonZeroU32>,
    pub replies: BTreeSet<Reply>,
    inbox: VecDeque<Notice>,
    /// How many notices have left the inbox.
    applied: u64,
    pub quiet_period: Option<QuietPeriod>,
}

/// After a store has lost writes, nothing is admitted for one lease.
#[derive(Clone, Copy)]
pub enum QuietPeriod {
    #[cfg_attr(not(feature = "simulation"), expect(dead_code, reason = "a real ledger ends with its workers"))]
    Unnoticed,
    Until(Instant),
}

impl Ledger {
    pub fn leader(&self) -> Option<(CandidateId, Epoch)> {
        self.leader.filter(|(.., until)| *until > Instant::now()).map(|(candidate, epoch, _)| (candidate, epoch))
    }

    pub fn set_leader(&mut self, candidate: CandidateId, epoch: Epoch, lease: Duration) {
        self.leader = Some((candidate, epoch, Instant::now() + lease));
    }

    pub fn fence(&self, epoch: Epoch) -> Result<()> {
        self.leader().filter(|(_, current)| *current == epoch).map(drop).ok_or(StoreError::Deposed)
    }

    pub fn is_live(&self, worker: WorkerId) -> bool {
        self.workers.get(&worker).is_some_and(|(until, _)| *until > Instant::now())
    }

    pub fn heartbeat(&mut self, beat: &Heartbeat) -> HeartbeatReply {
        if !beat.joining && !self.is_live(beat.worker) {
            return HeartbeatReply::Lapsed;
        }
        let before = self.workers.insert(beat.worker, (Instant::now() + beat.lease, beat.registration.clone()));
        if before.is_none_or(|(_, registration)| registration != beat.registration) {
            self.post(Notice::WorkersChanged);
        }
        let owned = self.owners.iter().filter(|(_, owner)| **owner == Some(beat.worker)).map(|(token, _)| *token);
        let (to_stop, to_run) = owned.partition(|token| self.to_stop.contains(token));
        let leader = self.leader().map_or(Leader::Nobody, |(_, epoch)| Leader::Of(epoch.series()));
        HeartbeatReply::Renewed { leader, to_run, to_stop }
    }

    pub fn leave(&mut self, worker: WorkerId) {
        self.workers.remove(&worker);
        self.departed.insert(worker, Instant::now() + DEPARTURES_KEPT);
        self.post(Notice::WorkersChanged);
    }

    pub fn start(&mut self, worker: WorkerId, token: Token) {
        if self.owners.get(&token) == Some(&Some(worker)) {
            self.started.insert(token);
            self.post(Notice::Started(worker, token));
        }
    }

    /// Frees the tokens that `owner` owns, and returns their reports.
    pub fn free_owned(&mut self, owner: Option<WorkerId>, reports: &[AttemptReport]) -> Vec<AttemptReport> {
        let mut frees = |token| self.owners.get(&token) == Some(&owner) && self.owners.remove(&token).is_some();
        let freed = Vec::from_iter(reports.iter().filter(|report| frees(report.token)).cloned());
        freed.iter().for_each(|report| _ = self.started.remove(&report.token));
        freed
    }

    /// How long the quiet period lasts from now. A leader's first look after a restart begins it.
    pub fn quiet_for(&mut self, lease: Duration) -> Duration {
        let until = match self.quiet_period {
            None => return Duration::ZERO,
            Some(QuietPeriod::Unnoticed) => Instant::now() + lease,
            Some(QuietPeriod::Until(until)) => until,
        };
        self.quiet_period = Some(QuietPeriod::Until(until));
        until - Instant::now()
    }

    pub fn workers(&mut self) -> Workers {
        self.workers.retain(|_, (until, _)| *until > Instant::now());
        self.departed.retain(|_, until| *until > Instant::now());
        Workers {
            cap: self.cap,
            paused_runs: 0,
            started: self.started.clone(),
            live: self.workers.iter().map(|(worker, (_, registration))| (*worker, registration.clone())).collect(),
            departed: self.departed.keys().copied().collect(),
            owners: self.owners.iter().map(|(token, owner)| (*token, *owner)).collect(),
        }
    }

    pub fn post(&mut self, notice: Notice) {
        self.inbox.push_back(notice);
    }

    pub fn notices(&self, after: Cursor) -> (Cursor, Vec<Notice>) {
        let read = (after.0.saturating_sub(self.applied) as usize).min(self.inbox.len());
        (Cursor(self.applied + self.inbox.len() as u64, 0), self.inbox.range(read..).cloned().collect())
    }

    pub fn commit(&mut self, commit: &Commit) {
        if let Some(Cursor(applied, _)) = commit.applied {
            let count = (applied.saturating_sub(self.applied) as usize).min(self.inbox.len());
            self.inbox.drain(..count);
            self.applied += count as u64;
        }
        commit.closed.iter().for_each(|token| drop(self.admissions.remove(token)));
        commit.stopped.iter().for_each(|token| _ = self.to_stop.remove(token));
        self.admissions.extend(commit.admitted.iter().cloned());
        self.owners.extend(commit.admitted.iter().map(|(token, admission)| (*token, admission.worker)));
        self.to_stop.extend(&commit.to_stop);
        self.deaths.extend(commit.deaths.iter().cloned());
        self.deaths.retain(|_, deaths| *deaths > 0);
        commit.queues.iter().for_each(|queues| self.queues.clone_from(queues));
    }
}
