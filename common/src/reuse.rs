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
    /// The longest answer that it could get, which is more if it may be retried with more room.
    pub most_tokens: u32,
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
    /// The room that its first attempt had or, for a reused answer, what that is known to fit in.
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

/// One model or handler version. Several of a step's providers may serve it.
pub struct Source {
    pub version: Option<Arc<str>>,
    /// Each provider's place in the step's list, with the fingerprints of the workers that offer it.
    providers: Vec<(u32, Arc<[Fingerprint]>)>,
}

impl Source {
    /// Adds a provider to the source of its version.
    pub fn add(sources: &mut Vec<Self>, choice: u32, version: Option<Arc<str>>, fingerprints: Arc<[Fingerprint]>) {
        match sources.iter_mut().find(|source| source.version == version) {
            Some(source) => source.providers.push((choice, fingerprints)),
            None => sources.push(Self { version, providers: vec![(choice, fingerprints)] }),
        }
    }

    /// The provider that could have given an answer with this fingerprint. Format 1 recorded none.
    pub fn choice_for(&self, fingerprint: Option<Fingerprint>) -> Option<u32> {
        let gave_it = |(_, known): &&(_, Arc<[_]>)| fingerprint.is_none_or(|fingerprint| known.contains(&fingerprint));
        self.providers.iter().find(gave_it).map(|(choice, _)| *choice)
    }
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
    pub fits_in_tokens: Option<u32>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SharedOutcome {
    pub generation: u32,
    /// Which of the step's providers gave it.
    pub choice: u32,
    pub result: Result<Json, Failure>,
}

pub struct Taken {
    /// For each item, in order.
    pub found: Vec<Found>,
    /// What is left of the entries that answers were moved from. It must be stored in one write with the items' slots.
    pub cache: Vec<(Digest, Option<Json>)>,
}
