//! Reads runs and their rows from the store, for the engine.
//!
//! The leader waits for each read before it applies another notice. So a report is either in the rows that were read
//! or in a notice that comes after it, and none is missed.

use std::ops::Range;
use std::sync::Arc;

use fanfold_common::FORMAT;
use fanfold_common::ids::{Digest, Path, RunId, RunKey};
use fanfold_common::limits::READ_BYTES;
use fanfold_common::run::{Page, Run, Spec};
use fanfold_common::time::Millis;
use fanfold_engine::{Engine, StoredRows};
use fanfold_language::Program;
use fanfold_store::reuse::Finder;
use fanfold_store::{Result, RunReader, Store, StoreError};
use futures::future::{Either, join, join_all, ready};
use quick_cache::unsync::Cache;
use rustc_hash::FxHashMap;
use tokio::sync::mpsc::UnboundedSender;

use super::templates::Templates;

const PROGRAMS_KEPT: usize = 64;
/// The sizes of these runs are not known yet, so only a few are read ahead.
const MOST_READ_AHEAD: usize = 8;
/// A batch loads no more rows at once than have this much in their slots.
const SLOT_BYTES_PER_LOAD: usize = 4 * READ_BYTES;
const LOADS_AT_ONCE: usize = 64;

pub struct Loader {
    store: Arc<dyn RunReader>,
    finder: Finder,
    /// By the hash of their bundle and their format.
    programs: Cache<(Digest, u32), Arc<Program>>,
    /// The first row of each run submitted in this turn, which is all of it unless it is a batch.
    read_ahead: FxHashMap<RunKey, StoredRows>,
    rendered: UnboundedSender<RunKey>,
    pub has_met_unreadable_run: bool,
}

impl Loader {
    /// `rendered` is told of each run whose slow template has been rendered.
    pub fn new(store: Arc<dyn Store>, rendered: UnboundedSender<RunKey>) -> Self {
        Self {
            finder: Finder::new(store.clone(), store.clone()),
            store,
            programs: Cache::new(PROGRAMS_KEPT),
            read_ahead: FxHashMap::default(),
            rendered,
            has_met_unreadable_run: false,
        }
    }

    /// Begins a turn.
    pub async fn load_runs(&mut self, ids: &[RunId], submitted: &[RunKey], engine: &mut Engine) -> Result<()> {
        let store = &*self.store;
        let read_ahead = async |key: &RunKey| match read_rows(store, *key, 0..1, false, 0).await {
            Ok(Read::Rows(stored)) => Some((*key, stored)),
            _ => None,
        };
        let (runs, pages) = join(
            join_all(ids.iter().map(|id| store.run(id))),
            join_all(submitted.iter().take(MOST_READ_AHEAD).map(read_ahead)),
        )
        .await;
        self.read_ahead = pages.into_iter().flatten().collect();
        let mut runs = Vec::from_iter(ids.iter().zip(runs));
        // The scheduler takes a run's age from when it comes to the engine.
        runs.sort_by_key(|(_, run)| run.as_ref().ok().and_then(|run| Some(run.as_ref()?.spec.created_ms)));
        for (id, stored) in runs {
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
                    let templates = Templates::new(run.spec.key, self.rendered.clone());
                    engine.start(run, program, Box::new(templates));
                }
                Ok(None) => {}
                Err(error @ StoreError::Unreadable(_)) => engine.refuse(run, error.to_string()),
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Pauses a run without planning it.
    pub async fn refuse(&self, id: &RunId, reason: &str, engine: &mut Engine) -> Result<()> {
        tracing::error!(run = %id, "pausing a run: {reason}");
        self.store.run(id).await?.into_iter().for_each(|run| engine.refuse(run, reason.into()));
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
    pub async fn load_rows(&mut self, wanted: Vec<(Arc<Spec>, Range<usize>)>, engine: &mut Engine) -> Result<bool> {
        for some in wanted.chunks(LOADS_AT_ONCE) {
            let store = &*self.store;
            // The slots of several large rows could not all be in memory, so those are read again one at a time.
            let reads = some.iter().map(|(spec, rows)| {
                let is_batch = spec.batch.is_some();
                match self.read_ahead.remove(&spec.key).filter(|_| spec.rows == 1 && !is_batch) {
                    Some(stored) => Either::Left(ready(Ok(Read::Rows(stored)))),
                    None => Either::Right(read_rows(store, spec.key, rows.clone(), is_batch, READ_BYTES)),
                }
            });
            for ((spec, rows), read) in some.iter().zip(join_all(Vec::from_iter(reads)).await) {
                self.load(spec, rows.clone(), read, engine).await?;
            }
        }
        Ok(!wanted.is_empty())
    }

    async fn load(&self, spec: &Spec, rows: Range<usize>, mut read: Result<Read>, engine: &mut Engine) -> Result<()> {
        if let Ok(Read::TooLarge) = read {
            read = read_rows(&*self.store, spec.key, rows, spec.batch.is_some(), engine.room_to_load().0).await;
        }
        let reason = match read {
            Ok(Read::Rows(stored)) => {
                engine.load(spec.key, stored);
                return Ok(());
            }
            Ok(Read::TooLarge) => engine.room_to_load().1,
            Ok(Read::Gone) => "part of its input is missing from the store; delete it and submit it again".into(),
            Err(error @ StoreError::Unreadable(_)) => error.to_string(),
            Err(error) => return Err(error),
        };
        match self.store.run(&spec.id).await {
            Ok(Some(run)) if run.spec.key == spec.key => engine.refuse(run, reason),
            Ok(_) => drop(engine.run_changed(&spec.id, None)),
            Err(StoreError::Unreadable(_)) => engine.pause(spec.key, reason),
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

enum Read {
    Rows(StoredRows),
    /// The slots of one row take more than there is room for.
    TooLarge,
    Gone,
}

/// Reads the first of `rows` that fit in one load, each with all of its slots.
async fn read_rows(
    store: &dyn RunReader,
    run: RunKey,
    rows: Range<usize>,
    is_batch: bool,
    room: usize,
) -> Result<Read> {
    let page = Page::of(rows.start);
    let results = async { if is_batch { store.some_results(run, rows.clone()).await } else { Ok(vec![None]) } };
    let (mut inputs, mut results, mut paths) =
        futures::try_join!(store.some_inputs(run, rows.clone()), results, store.slot_paths(run, page))?;
    if inputs.is_empty() {
        return Ok(Read::Gone);
    }
    let row_of = |path: &Path| path.row().unwrap_or(0);
    let mut end = rows.start + inputs.len().min(results.len());
    // Earlier attempts are stored only to be shown.
    paths.retain(|path| (rows.start..end).contains(&row_of(path)) && path.clone().of_item() == *path);
    paths.sort_by_cached_key(row_of);
    let (mut slots, mut unread) = store.slots_within(run, page, paths, SLOT_BYTES_PER_LOAD).await?;
    if !unread.is_empty() {
        end = slots.last().map_or(rows.start, |(path, _)| row_of(path)) + 1;
        unread.retain(|path| row_of(path) < end);
        let (rest_of_row, unread) = store.slots_within(run, page, unread, room).await?;
        if !unread.is_empty() {
            return Ok(Read::TooLarge);
        }
        slots.extend(rest_of_row);
    }
    inputs.truncate(end - rows.start);
    results.truncate(end - rows.start);
    Ok(Read::Rows(StoredRows { inputs, slots, results }))
}
