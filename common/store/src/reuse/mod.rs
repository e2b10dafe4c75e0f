//! Earlier answers: those of kept runs (`index`, `kept`), and those that `--reuse` names (`copy`, `take`). Each goes to
//! at most one item of a run.
//!
//! `--reuse` copies an earlier run's answers into the new run's *cache* when it is submitted, and the leader moves each
//! from there into an item's slot. The answers to one action form a *pool*. A row that the new input has too gets a pool
//! of its own, so that it keeps its own answers even where other rows ask the same. All other answers are pooled for
//! whichever item asks first.

mod copy;
mod finder;
mod index;
mod kept;
mod take;

use std::ops::Range;

use fanfold_common::Json;
use fanfold_common::ids::{AnswerId, Digest, Fingerprint, Path};
use fanfold_common::reuse::SharedOutcome;
use serde::{Deserialize, Serialize};

pub use self::copy::{NewRows, copy_answers};
pub use self::finder::Finder;
pub(crate) use self::index::encode_pointers;
use crate::decode;

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Pool {
    /// The [reuse key](fanfold_common::slot::Attempt::reuse_key) of the action.
    key: Digest,
    row: Option<usize>,
}

impl Pool {
    /// Where one of its parts is in the cache.
    fn address(self, part: u32) -> Digest {
        match (self.row, part) {
            (None, 0) => self.key,
            (row, _) => Digest::of(&fanfold_common::encode(&(self.key, row, part))),
        }
    }
}

/// One entry of the cache. A large pool is split, so that taking an answer rewrites little.
#[derive(Serialize, Deserialize)]
struct Part {
    pool: Pool,
    answers: Vec<Answer>,
    /// Only in the first part: those that follow. Each replaces the first in turn.
    later: Range<u32>,
}

#[derive(Serialize, Deserialize)]
struct Answer {
    /// The path of its item within the row.
    place: Path,
    fingerprint: Option<Fingerprint>,
    result: Json,
    #[serde(default)]
    id: Option<AnswerId>,
}

impl Part {
    /// The cache also holds the outcomes that equal items share.
    fn is_in(format: u32, entry: &Json) -> bool {
        format == 1 || decode::<SharedOutcome>(entry.get().as_bytes()).is_err()
    }

    fn read(format: u32, address: Digest, entry: Json) -> crate::Result<Self> {
        if format > 1 {
            return decode(entry.get().as_bytes());
        }
        // Format 1 cached one bare result under each reuse key.
        let answers = vec![Answer { place: Path::default(), fingerprint: None, result: entry, id: None }];
        Ok(Self { pool: Pool { key: address, row: None }, answers, later: 0..0 })
    }
}
