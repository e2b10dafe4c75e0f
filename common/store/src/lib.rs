//! The record of everything: runs, slots, admissions and leases. A store guards each write but decides nothing.
//!
//! Every operation can be repeated safely, because an answer can be lost after the write was made.

mod notifier;
pub mod redis;
pub mod reuse;
pub mod sqlite;

use std::num::NonZeroU32;
use std::ops::Range;
use std::time::Duration;

use async_trait::async_trait;
use fanfold_common::ids::{CandidateId, Digest, Path, RunId, RunKey, Series, Token, WorkerId};
use fanfold_common::records::{
    AttemptReport, Commit, Cursor, FleetSnapshot, Grounds, Heartbeat, HeartbeatReply, Notice, Recovered, Reply,
    StoreMemory, Submitted, Workers,
};
use fanfold_common::run::{Bundle, Controls, Page, RowResult, Run, Spec};
use fanfold_common::slot::Slot;
use fanfold_common::time::Millis;
use fanfold_common::{FORMAT, Json};
use fanfold_runtime::backoff::retry;
use serde::de::DeserializeOwned;

pub use self::notifier::{Listener, Topic};

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    /// The operation may or may not have happened.
    #[error("{0}")]
    Unavailable(String),
    /// Nothing happened, and repeating it will not help until someone acts on the message.
    #[error("{0}")]
    Refused(String),
    /// A script met data that it cannot work with. Part of it may have run, and repeating it will not help.
    #[error(
        "Redis could not run one of Fanfold's scripts ({0}); check its ACL, and that nothing else writes to its keys"
    )]
    Script(String),
    #[error("another orchestrator leads now")]
    Deposed,
    #[error("a stored record cannot be read by this version of fanfold ({0}); upgrade it")]
    Unreadable(String),
}

/// How long a worker that has left is told apart from one that was lost.
const DEPARTURES_KEPT: Duration = Duration::from_secs(600);

pub type Result<T> = std::result::Result<T, StoreError>;

/// A whole store, in all of its roles.
pub trait Store: RunWriter + RunReader + KeptRuns + WorkerStore + FleetStore + ReplyStore {}

impl<S: RunWriter + RunReader + KeptRuns + WorkerStore + FleetStore + ReplyStore> Store for S {}

/// Submits, controls and erases runs.
#[async_trait]
pub trait RunWriter: Send + Sync {
    /// Stores input rows from position `first` on, ahead of [`submit`](Self::submit). Unsubmitted rows are swept.
    async fn upload(&self, run: RunKey, first: usize, rows: &[Json]) -> Result<()>;
    /// Stores results for the run to reuse, likewise ahead of it.
    async fn cache(&self, run: RunKey, results: &[(Digest, Json)]) -> Result<()>;
    /// Drops the uploaded rows of a run that will not be submitted.
    async fn discard(&self, run: RunKey) -> Result<()>;
    /// Creates the run from its uploaded rows and `last_rows`, unless its id is taken.
    async fn submit(&self, spec: &Spec, controls: &Controls, bundle: &Json, last_rows: &[Json]) -> Result<Submitted>;
    /// Replaces the run's controls. False if they, or the run, have changed since `run` was read.
    async fn update_controls(&self, run: &Run, controls: &Controls) -> Result<bool>;
    /// Erases the run and all of its data, under the same guard as [`update_controls`](Self::update_controls).
    async fn erase(&self, run: &Run) -> Result<bool>;
}

#[async_trait]
pub trait RunReader: Send + Sync {
    async fn run(&self, id: &RunId) -> Result<Option<Run>>;
    /// The greatest [listings](Spec::listing) below `before`, in falling order.
    async fn listings(&self, before: Option<&str>, limit: usize) -> Result<Vec<String>>;
    async fn bundle(&self, run: RunKey) -> Result<Option<Bundle>>;
    /// The first of the rows that fit in one read. There is at least one, unless the run is gone.
    async fn some_inputs(&self, run: RunKey, rows: Range<usize>) -> Result<Vec<Json>>;
    /// The first of the rows that fit in one read, and at least one.
    async fn some_results(&self, run: RunKey, rows: Range<usize>) -> Result<Vec<Option<RowResult>>>;
    /// The paths of a page's filled slots.
    async fn slot_paths(&self, run: RunKey, page: Page) -> Result<Vec<Path>>;
    /// The first of the slots that fit in one read, and at least one.
    async fn some_slots(&self, run: RunKey, page: Page, paths: &[Path]) -> Result<Vec<Option<Slot>>>;
    async fn cached(&self, run: RunKey, keys: &[Digest]) -> Result<Vec<Option<Json>>>;
    /// Some of the cache, and the cursor of the rest. Zero is both the first cursor and the last.
    async fn scan_cache(&self, run: RunKey, cursor: u64) -> Result<(u64, Vec<(Digest, Json)>)>;
    /// The chunks of JSON lines that fit in one read, from the chunk at `first` on.
    async fn events(&self, run: RunKey, first: usize) -> Result<Vec<Vec<u8>>>;

    /// Fewer rows than asked for mean that the run is gone.
    async fn inputs(&self, run: RunKey, rows: Range<usize>) -> Result<Vec<Json>> {
        read_on(rows.len(), |read| self.some_inputs(run, rows.start + read..rows.end)).await
    }

    async fn results(&self, run: RunKey, rows: Range<usize>) -> Result<Vec<Option<RowResult>>> {
        read_on(rows.len(), |read| self.some_results(run, rows.start + read..rows.end)).await
    }

    async fn slots(&self, run: RunKey, page: Page) -> Result<Vec<(Path, Slot)>> {
        self.slots_within(run, page, self.slot_paths(run, page).await?, usize::MAX).await.map(|(slots, _)| slots)
    }

    /// Stops once the slots take `memory` bytes, and then also returns the paths that are left.
    async fn slots_within(
        &self,
        run: RunKey,
        page: Page,
        paths: Vec<Path>,
        memory: usize,
    ) -> Result<(Vec<(Path, Slot)>, Vec<Path>)> {
        let mut paths = paths.into_iter();
        let mut slots = Vec::new();
        let mut taken = 0;
        while paths.len() > 0 && taken < memory {
            let some = self.some_slots(run, page, paths.as_slice()).await?;
            taken += some.iter().flatten().map(Slot::memory).sum::<usize>();
            slots.extend(some.into_iter().zip(&mut paths).filter_map(|(slot, path)| Some((path, slot?))));
        }
        Ok((slots, paths.collect()))
    }
}

/// The runs whose answers a new one may reuse.
#[async_trait]
pub trait KeptRuns: Send + Sync {
    /// The runs that have recorded pointers at or after this time, the most recent first.
    async fn with_pointers(&self, since_ms: Millis) -> Result<Vec<RunKey>>;
    /// A run's encoded pointers from `cursor` on, and the cursor after them. The first cursor is zero.
    async fn pointers(&self, run: RunKey, cursor: usize) -> Result<(Vec<u8>, usize)>;
    /// Nothing for a slot that is empty, or whose run is gone.
    async fn slots_at(&self, run: RunKey, paths: &[Path]) -> Result<Vec<Option<Slot>>>;
}

#[async_trait]
pub trait Notifications: Send + Sync {
    /// Hears of every change to `topic` from now on.
    async fn listen(&self, topic: Topic) -> Result<Listener>;
}

/// All that a worker may do.
#[async_trait]
pub trait WorkerStore: Notifications {
    /// Starts or renews a worker's lease. A lease that has lapsed is never renewed.
    async fn heartbeat(&self, beat: &Heartbeat) -> Result<HeartbeatReply>;
    /// Ends a worker's lease now. It has reported every item that it started.
    async fn leave(&self, worker: WorkerId) -> Result<()>;
    /// Records which items have `started`, and tells the leader. Then, for each report whose token this worker still
    /// owns: fills its slot, frees the token and tells the leader, all at once.
    async fn report(&self, worker: WorkerId, started: &[Token], reports: &[AttemptReport]) -> Result<()>;
}

/// Who leads, which workers are live, and the live cap.
#[async_trait]
pub trait FleetStore: Send + Sync {
    /// Starts a session, unless another candidate's lease is live.
    async fn lead(&self, candidate: CandidateId, lease: Duration) -> Result<Option<Box<dyn LeaderSession>>>;
    async fn has_leader(&self) -> Result<bool>;
    async fn snapshot(&self) -> Result<FleetSnapshot>;
    /// Absent if the store has no limit.
    async fn memory(&self) -> Result<Option<StoreMemory>>;
    async fn set_cap(&self, cap: Option<NonZeroU32>) -> Result<()>;
}

/// The replies that the intake owes.
#[async_trait]
pub trait ReplyStore: Send + Sync {
    /// Records that a request which has left the broker is owed a reply.
    async fn add_reply(&self, reply: &Reply) -> Result<()>;
    async fn remove_reply(&self, reply: &Reply) -> Result<()>;
    async fn owed_replies(&self) -> Result<Vec<Reply>>;
}

/// A leader's fenced access to the store. After any error the session is over: its owner must forget what it knows and
/// start another.
#[async_trait]
pub trait LeaderSession: Send + Sync {
    /// What its tokens begin with. Workers learn it from their heartbeats.
    fn series(&self) -> Series;
    async fn renew(&self) -> Result<()>;
    async fn resign(&self) -> Result<()>;
    /// What earlier leaders left unfinished.
    async fn recover(&self) -> Result<Recovered>;
    async fn workers(&self) -> Result<Workers>;
    /// Waits for notices after `cursor`. They stay in the inbox until a commit says that they were applied.
    async fn notices(&self, cursor: Cursor) -> Result<(Cursor, Vec<Notice>)>;
    /// Reports in the place of `owner`, if the grounds hold.
    async fn revoke(&self, owner: Option<WorkerId>, grounds: Grounds, reports: &[AttemptReport]) -> Result<()>;
    async fn commit(&self, commit: &Commit) -> Result<()>;
    /// Some of the runs that ended before `before_ms`.
    async fn ended_before(&self, before_ms: Millis) -> Result<Vec<RunId>>;
}

/// Joins reads until they give `count` values, or one gives none. Each is told how many have been read.
async fn read_on<T, F: Future<Output = Result<Vec<T>>>>(count: usize, read: impl Fn(usize) -> F) -> Result<Vec<T>> {
    let mut all = Vec::new();
    while all.len() < count {
        let some = read(all.len()).await?;
        if some.is_empty() {
            break;
        }
        all.extend(some);
    }
    Ok(all)
}

/// Repeats a request whose answer was lost, for half a minute.
pub async fn patiently<T, F: Future<Output = Result<T>>>(request: impl FnMut() -> F) -> Result<T> {
    let give_up = tokio::time::Instant::now() + Duration::from_secs(30);
    retry(request, |error| matches!(error, StoreError::Unavailable(_)) && tokio::time::Instant::now() < give_up).await
}

/// Repeats a request for as long as the store is unavailable.
pub async fn through_outages<T, F: Future<Output = Result<T>>>(request: impl FnMut() -> F) -> Result<T> {
    retry(request, |error| matches!(error, StoreError::Unavailable(_))).await
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|error| {
        // The parser's own message may quote the record, and logs hold no inputs or results.
        StoreError::Unreadable(format!("{:?} error at byte {}", error.classify(), error.column()))
    })
}

fn decode_run(spec: &[u8], controls: &[u8], status: Option<&[u8]>) -> Result<Run> {
    let spec: Spec = decode(spec)?;
    let status = match status.map(decode) {
        Some(Err(_)) if spec.format > FORMAT => None,
        status => status.transpose()?,
    };
    Ok(Run::new(spec, decode(controls)?, status))
}
