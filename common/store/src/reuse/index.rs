//! The pointers of all kept runs, in memory. Each run stores its own, so they go when it does, and recording one is an
//! append. A pointer is only a hint: the answer is read from its slot, which is gone if its run is.

use fanfold_common::ids::{AnswerId, Digest, Path, RowContent, RunKey};
use fanfold_common::limits::MIB;
use fanfold_common::reuse::Pointer;
use fanfold_common::time::Millis;
use futures::future::try_join_all;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::{KeptRuns, Result};

/// Enough for about fifteen million answers. Older runs are left out.
const MOST_BYTES: usize = 1024 * MIB;
const ENTRIES_PER_BUCKET: usize = 4;
const RUNS_READ_AT_ONCE: usize = 64;
/// A run's time of change may be a little behind the clock that is compared with it.
const CLOCK_SLACK_MS: Millis = 10_000;

/// A pointer as it is stored, in a binary form that a million of can be read in some tens of milliseconds.
#[derive(Serialize, Deserialize)]
struct Stored<'p> {
    key: [u8; 16],
    row: [u8; 8],
    action: [u8; 8],
    answer: [u8; 8],
    max_tokens: u32,
    path: &'p str,
}

pub fn encode_pointers(pointers: &[Pointer]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for pointer in pointers {
        let stored = Stored {
            key: u128::from(pointer.key).to_be_bytes(),
            row: u64::from(pointer.row).to_be_bytes(),
            action: pointer.action.prefix().to_be_bytes(),
            answer: u64::from(pointer.answer).to_be_bytes(),
            max_tokens: pointer.max_tokens,
            path: pointer.path.as_str(),
        };
        postcard::to_extend(&stored, &mut bytes).expect("a vector takes any length");
    }
    bytes
}

/// A pointer, and the run that recorded it.
pub struct Location {
    pub run: RunKey,
    /// Rises with how recently its run was written.
    pub recency: u32,
    pub path: Path,
    pub row: RowContent,
    pub action_prefix: u64,
    pub answer: AnswerId,
    pub max_tokens: u32,
}

#[derive(Default)]
pub struct Index {
    /// Oldest first.
    chunks: Vec<(RunKey, Vec<u8>)>,
    /// The start of each key, with its chunk and its offset there, in order.
    entries: Vec<(u64, u32, u32)>,
    /// Where the entries with each value of the leading bits begin. A binary search would miss the cache at every step.
    buckets: Vec<u32>,
    /// For each run, its recency and how far it has been read.
    runs: FxHashMap<RunKey, (u32, usize)>,
    bytes: usize,
    bytes_when_built: usize,
    refreshed_ms: Millis,
}

impl Index {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Reads what has been recorded since the last time.
    pub async fn refresh(&mut self, kept: &dyn KeptRuns, now: Millis) -> Result<()> {
        // Only building it afresh drops the pointers of deleted runs.
        if self.bytes > (2 * self.bytes_when_built + 64 * MIB).min(MOST_BYTES + MOST_BYTES / 4) {
            *self = Self::default();
        }
        let changed = kept.with_pointers(self.refreshed_ms.saturating_sub(CLOCK_SLACK_MS)).await?;
        let mut read = Vec::new();
        let mut bytes = 0;
        for runs in changed.chunks(RUNS_READ_AT_ONCE) {
            let cursor = |run| self.runs.get(run).map_or(0, |(_, cursor)| *cursor);
            let chunks = try_join_all(Vec::from_iter(runs.iter().map(|run| kept.pointers(*run, cursor(run))))).await?;
            bytes += chunks.iter().map(|(chunk, _)| chunk.len()).sum::<usize>();
            read.extend(runs.iter().zip(chunks).filter(|(_, (chunk, _))| !chunk.is_empty()));
            if bytes > MOST_BYTES {
                break;
            }
        }
        self.entries.reserve(bytes / size_of::<Stored>());
        for (run, (chunk, cursor)) in read.into_iter().rev() {
            self.add(*run, chunk, cursor);
        }
        if bytes > 0 {
            self.sort();
        }
        self.bytes += bytes;
        if std::mem::replace(&mut self.refreshed_ms, now) == 0 {
            self.bytes_when_built = bytes;
        }
        Ok(())
    }

    fn sort(&mut self) {
        self.entries.sort_by_key(|(start, ..)| *start);
        let count = self.entries.len().div_ceil(ENTRIES_PER_BUCKET);
        self.buckets = vec![0; count + 1];
        for (start, ..) in &self.entries {
            self.buckets[bucket_of(*start, count) + 1] += 1;
        }
        for bucket in 0..count {
            self.buckets[bucket + 1] += self.buckets[bucket];
        }
    }

    fn add(&mut self, run: RunKey, chunk: Vec<u8>, cursor: usize) {
        let number = self.chunks.len() as u32;
        let start = |key: [u8; 16]| Digest::from(u128::from_be_bytes(key)).prefix();
        self.entries.extend(pointers_in(&chunk).map(|(offset, stored)| (start(stored.key), number, offset as u32)));
        self.runs.insert(run, (number, cursor));
        self.chunks.push((run, chunk));
    }

    /// In the order in which each run recorded them.
    pub fn find(&self, key: Digest) -> impl Iterator<Item = Location> {
        let bucket = bucket_of(key.prefix(), self.buckets.len().saturating_sub(1));
        let bounds = self.buckets.get(bucket..=bucket + 1).unwrap_or(&[0, 0]);
        let entries = &self.entries[bounds[0] as usize..bounds[1] as usize];
        let first = entries.partition_point(|(start, ..)| *start < key.prefix());
        let matching = entries[first..].iter().take_while(move |(start, ..)| *start == key.prefix());
        matching.filter_map(move |(_, chunk, offset)| {
            let (run, chunk) = &self.chunks[*chunk as usize];
            let (_, stored) = pointers_in(&chunk[*offset as usize..]).next()?;
            (u128::from_be_bytes(stored.key) == u128::from(key)).then(|| self.locate(*run, &stored))
        })
    }

    pub fn of_run(&self, run: RunKey) -> impl Iterator<Item = Location> {
        let chunks = self.chunks.iter().filter(move |(other, _)| *other == run);
        chunks.flat_map(|(_, chunk)| pointers_in(chunk)).map(move |(_, stored)| self.locate(run, &stored))
    }

    fn locate(&self, run: RunKey, stored: &Stored) -> Location {
        Location {
            run,
            recency: self.runs[&run].0,
            path: stored.path.into(),
            row: u64::from_be_bytes(stored.row).into(),
            action_prefix: u64::from_be_bytes(stored.action),
            answer: u64::from_be_bytes(stored.answer).into(),
            max_tokens: stored.max_tokens,
        }
    }
}

fn bucket_of(start: u64, buckets: usize) -> usize {
    ((u128::from(start) * buckets as u128) >> 64) as usize
}

/// Each with its offset. It ends early at one that is cut short, as by a full disk.
fn pointers_in(chunk: &[u8]) -> impl Iterator<Item = (usize, Stored<'_>)> {
    let mut rest = chunk;
    std::iter::from_fn(move || {
        let offset = chunk.len() - rest.len();
        let stored;
        (stored, rest) = postcard::take_from_bytes(rest).ok()?;
        Some((offset, stored))
    })
}
