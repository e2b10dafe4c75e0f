//! Answers lookups, for the leader and for `--dry-run`.

use std::sync::Arc;

use fanfold_common::ids::RunKey;
use fanfold_common::reuse::{Found, Reused, Taken, Wanted};
use fanfold_common::run::Spec;
use fanfold_common::time::Millis;
use rustc_hash::FxHashMap;

use super::index::Index;
use super::kept::{Allotment, Stores};
use super::take::take_answers;
use crate::{KeptRuns, Result, RunReader, decode};

pub struct Finder {
    own: Arc<dyn RunReader>,
    kept: Arc<dyn KeptRuns>,
    index: Index,
    allotments: FxHashMap<RunKey, Allotment>,
}

impl Finder {
    /// `own` has the runs that look, with their rows and their caches.
    pub fn new(own: Arc<dyn RunReader>, kept: Arc<dyn KeptRuns>) -> Self {
        Self { own, kept, index: Index::default(), allotments: FxHashMap::default() }
    }

    /// A run that is dropped here sees the kept runs afresh at its next lookup.
    pub fn retain_runs(&mut self, is_wanted: impl Fn(RunKey) -> bool) {
        self.allotments.retain(|run, _| is_wanted(*run));
    }

    /// An equal item's outcome comes first, then the run that `--reuse` named, and then any kept run.
    pub async fn find(&mut self, spec: &Spec, wanted: &[Wanted], now: Millis) -> Result<Taken> {
        let mut taken = Taken { found: vec![Found::Nothing; wanted.len()], cache: Vec::new() };
        self.find_shared(spec.key, wanted, &mut taken.found).await?;
        let ranks = 0..wanted.iter().map(|item| item.sources.len()).max().unwrap_or(0);
        for rank in ranks.clone().filter(|_| spec.reuses) {
            take_answers(&*self.own, spec, wanted, rank, &mut taken).await?;
        }
        if wanted.iter().all(|item| item.request.is_none()) {
            return Ok(taken);
        }
        if !self.allotments.contains_key(&spec.key) {
            self.index.refresh(&*self.kept, now).await?;
        }
        let allotment = self.allotments.entry(spec.key).or_insert_with(|| Allotment::new(spec.key, &self.index));
        for (item, found) in wanted.iter().zip(&taken.found) {
            if let Found::Answer(Reused { id: Some(answer), .. }) = found {
                allotment.note_taken(*answer, &item.path);
            }
        }
        let stores = Stores { spec, own: &*self.own, kept: &*self.kept, index: &self.index };
        for rank in ranks.filter(|_| !self.index.is_empty()) {
            allotment.find(stores, wanted, rank, &mut taken.found).await?;
        }
        Ok(taken)
    }

    async fn find_shared(&self, run: RunKey, wanted: &[Wanted], found: &mut [Found]) -> Result<()> {
        let deduped = wanted.iter().enumerate().filter(|(_, item)| item.dedupes);
        let (places, keys): (Vec<_>, Vec<_>) = deduped.map(|(at, item)| (at, item.attempt.dedupe_key())).unzip();
        if keys.is_empty() {
            return Ok(());
        }
        for (at, entry) in places.into_iter().zip(self.own.cached(run, &keys).await?) {
            if let Some(entry) = entry {
                found[at] = Found::Shared(decode(entry.get().as_bytes())?);
            }
        }
        Ok(())
    }
}
