//! What the leader asks of earlier answers, and what it records so that later runs can find its own.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Json;
use crate::failure::Failure;
use crate::ids::{AnswerId, Digest, Fingerprint, Path, RowContent};
use crate::slot::Attempt;

/// An action, less what does not decide its answer: the provider's name, and the room that it was given.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub digest: Digest,
    /// Zero unless it is a call to a model.
    pub max_tokens: u32,
}

impl Request {
    /// What kept runs are searched for. `version` is the model, or the handler's version.
    pub fn key(&self, copy: u32, version: Option<&str>) -> Digest {
        let mut hasher = blake3::Hasher::new();
        hasher.update(self.digest.hex().as_str().as_bytes()).update(&copy.to_le_bytes());
        hasher.update(version.unwrap_or_default().as_bytes()).finalize().into()
    }
}

/// Says which result slot of a run has the answer to a request, or will have it. It holds no part of either.
#[derive(Clone, Debug)]
pub struct Pointer {
    pub key: Digest,
    pub max_tokens: u32,
    pub path: Path,
    pub row: RowContent,
    /// The slot must still hold this action.
    pub action: Digest,
    pub answer: AnswerId,
}

/// An item that looks for an earlier answer.
pub struct Wanted {
    pub path: Path,
    pub row: RowContent,
    pub attempt: Attempt,
    /// Present if kept runs may answer it.
    pub request: Option<Request>,
    pub dedupes: bool,
    /// What could run it now, in order of preference.
    pub sources: Vec<Source>,
}

pub struct Source {
    /// Its place among the step's providers.
    pub choice: u32,
    pub version: Option<Arc<str>>,
    /// Those of the workers that offer it.
    pub fingerprints: Arc<[Fingerprint]>,
}

#[derive(Clone)]
pub enum Found {
    Nothing,
    /// A kept run asked the same, and it failed.
    EarlierFailure,
    Answer(Reused),
    /// The outcome of an equal item of this run.
    Shared(SharedOutcome),
}

#[derive(Clone)]
pub struct Reused {
    pub result: Json,
    pub choice: u32,
    pub fingerprint: Option<Fingerprint>,
    /// Format 1 did not record it.
    pub id: Option<AnswerId>,
}

/// The generation that it is from, which of the step's providers gave it, and the result or the failure.
#[derive(Clone, Serialize, Deserialize)]
pub struct SharedOutcome(pub u32, pub u32, pub Result<Json, Failure>);

pub struct Taken {
    /// For each item, in order.
    pub found: Vec<Found>,
    /// What is left of the entries that answers were moved from. It must be stored in one write with the items' slots.
    pub cache: Vec<(Digest, Option<Json>)>,
}
