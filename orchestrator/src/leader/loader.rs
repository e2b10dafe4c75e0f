//! Reads runs and their pages from the store, for the engine.
//!
//! The leader waits for each read before it applies another notice. So a report is either in the page that was read
//! or in a notice that comes after it, and none is missed.

use std::ops::Range;
use std::sync::Arc;

use fanfold_common::FORMAT;
use fanfold_common::ids::{Digest, RunId, RunKey};
use fanfold_common::run::{Page, Run, Spec};
use fanfold_common::time::Millis;
use fanfold_engine::{Engine, StoredPage};
use fanfold_language::Program;
use fanfold_store::reuse::Finder;
use fanfold_store::{Result, RunReader, Store, StoreError};
use futures::future::{Either, join, join_all, ready};
use quick_cache::unsync::Cache;
use rustc_hash::FxHashMap;

const PROGRAMS_KEPT: usize = 64;

pub struct Loader {
    store: Arc<dyn RunReader>,
    finder: Finder,
    /// By the hash of their bundle and their format.
    programs: Cache<(Digest, u32), Arc<Program>>,
    /// The first row of each run submitted in this turn, which is all of it unless it is a batch.
    read_ahead: FxHashMap<RunKey, StoredPage>,
    pub has_met_unreadable_run: bool,
}

impl Loader {
    pub fn new(store: Arc<dyn Store>) -> Self {
        Self {
            finder: Finder::new(store.clone(), store.clone()),
            store,
            programs: Cache::new(PROGRAMS_KEPT),
            read_ahead: FxHashMap::default(),
            has_met_unreadable_run: false,
        }
    }

    /// Begins a turn.
    pub async fn load_runs(&mut self, ids: &[RunId], submitted: &[RunKey], engine: &mut Engine) -> Result<()> {
        let store = &*self.store;
        let read_ahead = async |key: &RunKey| Some((*key, read_page(store, *key, 0..1, false).await.ok()??));
        let (runs, pages) =
            join(join_all(ids.iter().map(|id| store.run(id))), join_all(submitted.iter().map(read_ahead))).await;
        self.read_ahead = pages.into_iter().flatten().collect();
        for (id, stored) in ids.iter().zip(runs) {
            let stored = match stored {
                Err(error @ StoreError::Unreadable(_)) => {
                    tracing::error!(run = %id, "{error}");
                    self.has_met_unreadable_run = true;
                    if let Some(key) = engine.key_of(id) {
                        engine.pause(key, error.to_string());
                    }
                    continue;
                }
                stored => stored?,
            };
            let Some(run) = engine.run_changed(id, stored) else { continue };
            match self.program(&run).await {
                Ok(Some(program)) => {
                    self.finder.retain_runs(|key| engine.is_loaded(key));
                    engine.start(run, program);
                }
                Ok(None) => {}
                Err(error @ StoreError::Unreadable(_)) => engine.refuse(run, error.to_string()),
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Absent if the run has been erased since it was read.
    async fn program(&mut self, Run { spec, .. }: &Run) -> Result<Option<Arc<Program>>> {
        if spec.format > FORMAT {
            return Err(StoreError::Unreadable(format!("the run is in format {}, and this is {FORMAT}", spec.format)));
        }
        if let Some(program) = self.programs.get(&(spec.bundle, spec.format)) {
            return Ok(Some(program.clone()));
        }
        let Some(bundle) = self.store.bundle(spec.key).await? else { return Ok(None) };
        let program = Program::from_bundle(&bundle, spec.format)
            .map_err(|problems| StoreError::Unreadable(problems.summary()))?;
        let program = Arc::new(program);
        self.programs.insert((spec.bundle, spec.format), program.clone());
        Ok(Some(program))
    }

    /// Returns whether anything was looked up.
    pub async fn look_up(&mut self, engine: &mut Engine, now: Millis) -> Result<bool> {
        let lookups = engine.lookups();
        let has_any = !lookups.is_empty();
        for lookup in lookups {
            match self.finder.find(&lookup.run, &lookup.wanted, now).await {
                Err(error @ StoreError::Unreadable(_)) => engine.pause(lookup.run.key, error.to_string()),
                taken => engine.found(lookup, taken?),
            }
        }
        Ok(has_any)
    }

    /// Returns whether any were wanted.
    pub async fn load_pages(&mut self, wanted: Vec<(Arc<Spec>, Page)>, engine: &mut Engine) -> Result<bool> {
        let store = &*self.store;
        let reads = wanted.iter().map(|(spec, page)| {
            let is_batch = spec.batch.is_some();
            match self.read_ahead.remove(&spec.key).filter(|_| spec.rows == 1 && !is_batch) {
                Some(stored) => Either::Left(ready(Ok(Some(stored)))),
                None => Either::Right(read_page(store, spec.key, page.rows(spec.rows), is_batch)),
            }
        });
        for ((spec, page), stored) in wanted.iter().zip(join_all(Vec::from_iter(reads)).await) {
            let reason = match stored {
                Ok(Some(stored)) => {
                    engine.load(spec.key, *page, stored);
                    continue;
                }
                Ok(None) => "part of its input is missing from the store; delete it and submit it again".into(),
                Err(error @ StoreError::Unreadable(_)) => error.to_string(),
                Err(error) => return Err(error),
            };
            match store.run(&spec.id).await {
                Ok(Some(run)) if run.spec.key == spec.key => engine.refuse(run, reason),
                Ok(_) => drop(engine.run_changed(&spec.id, None)),
                Err(StoreError::Unreadable(_)) => engine.pause(spec.key, reason),
                Err(error) => return Err(error),
            }
        }
        Ok(!wanted.is_empty())
    }
}

/// Absent if the run is gone.
async fn read_page(
    store: &dyn RunReader,
    run: RunKey,
    rows: Range<usize>,
    is_batch: bool,
) -> Result<Option<StoredPage>> {
    let results = async { if is_batch { store.results(run, rows.clone()).await } else { Ok(Vec::new()) } };
    let (inputs, slots, results) =
        futures::try_join!(store.inputs(run, rows.clone()), store.slots(run, Page::of(rows.start)), results)?;
    Ok((inputs.len() == rows.len()).then_some(StoredPage { inputs, slots, results }))
}
