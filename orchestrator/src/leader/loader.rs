//! Reads runs and their pages from the store, for the engine.
//!
//! The leader waits for each read before it applies another notice. So a landing is either in the page that was read
//! or in a notice that comes after it, and none is missed.

use std::sync::Arc;

use fanfold_common::ids::{Digest, RunId};
use fanfold_common::run::{Page, Run, Spec};
use fanfold_common::store::{Result, StoreError};
use fanfold_common::{FORMAT, Store};
use futures::future::{join_all, try_join_all};
use indexmap::IndexMap;

use crate::engine::{Engine, StoredPage};
use crate::language::Program;

const PROGRAMS_KEPT: usize = 64;

pub struct Loader {
    store: Arc<dyn Store>,
    /// By the hash of their bundle, oldest first.
    programs: IndexMap<Digest, Arc<Program>>,
}

pub struct PageRead {
    spec: Spec,
    page: Page,
    /// Absent if the run is gone.
    stored: Result<Option<StoredPage>>,
}

impl Loader {
    pub fn new(store: Arc<dyn Store>) -> Self {
        Self { store, programs: IndexMap::new() }
    }

    pub async fn load_runs(&mut self, ids: &[RunId], engine: &mut Engine) -> Result<()> {
        for (id, stored) in ids.iter().zip(join_all(ids.iter().map(|id| self.store.run(id))).await) {
            let stored = match stored {
                Err(error @ StoreError::Unreadable(_)) => {
                    tracing::error!(run = %id, "{error}");
                    None
                }
                stored => stored?,
            };
            let Some(run) = engine.run_changed(id, stored) else { continue };
            match self.program(&run).await {
                Ok(Some(program)) => engine.start(run, program),
                Ok(None) => {}
                Err(error @ StoreError::Unreadable(_)) => engine.refuse(run, error.to_string()),
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Absent if the run has been erased since it was read.
    async fn program(&mut self, Run { spec, .. }: &Run) -> Result<Option<Arc<Program>>> {
        if spec.format != FORMAT {
            return Err(StoreError::Unreadable(format!("the run is in format {}, and this is {FORMAT}", spec.format)));
        }
        if let Some(program) = self.programs.get(&spec.bundle) {
            return Ok(Some(program.clone()));
        }
        let Some(bundle) = self.store.bundle(spec.key).await? else { return Ok(None) };
        let program = Program::from_bundle(&bundle).map_err(|problems| StoreError::Unreadable(problems.summary()))?;
        if self.programs.len() == PROGRAMS_KEPT {
            self.programs.shift_remove_index(0);
        }
        Ok(Some(self.programs.entry(spec.bundle).or_insert(program.into()).clone()))
    }

    /// Returns whether anything was looked up.
    pub async fn look_up(&self, engine: &mut Engine) -> Result<bool> {
        let lookups = engine.lookups();
        for (run, seekers) in &lookups {
            let results = self.store.stocked(*run, &Vec::from_iter(seekers.iter().map(|(_, key)| *key))).await?;
            engine.found(*run, seekers.iter().map(|(item, _)| *item).zip(results));
        }
        Ok(!lookups.is_empty())
    }

    pub fn read_pages(&self, wanted: Vec<(&Spec, Page)>) -> impl Future<Output = Result<Vec<PageRead>>> + use<> {
        try_join_all(Vec::from_iter(
            wanted.into_iter().map(|(spec, page)| read_page(self.store.clone(), spec.clone(), page)),
        ))
    }

    /// Returns whether there were any.
    pub async fn load_pages(&mut self, reads: Vec<PageRead>, engine: &mut Engine) -> Result<bool> {
        let any = !reads.is_empty();
        for PageRead { spec, page, stored } in reads {
            let reason = match stored {
                Ok(Some(stored)) => {
                    engine.load(spec.key, page, stored);
                    continue;
                }
                Ok(None) => "part of its input is missing from the store; delete it and submit it again".into(),
                Err(error) => error.to_string(),
            };
            match self.store.run(&spec.id).await? {
                Some(run) if run.spec.key == spec.key => engine.refuse(run, reason),
                _ => drop(engine.run_changed(&spec.id, None)),
            }
        }
        Ok(any)
    }
}

async fn read_page(store: Arc<dyn Store>, spec: Spec, page: Page) -> Result<PageRead> {
    let rows = page.rows(spec.rows);
    let results =
        async { if spec.batch.is_some() { store.results(spec.key, rows.clone()).await } else { Ok(Vec::new()) } };
    let stored = match futures::try_join!(store.inputs(spec.key, rows.clone()), store.slots(spec.key, page), results) {
        Ok((inputs, slots, results)) => {
            Ok((inputs.len() == rows.len()).then_some(StoredPage { inputs, slots, results }))
        }
        Err(error @ StoreError::Unreadable(_)) => Err(error),
        Err(error) => return Err(error),
    };
    Ok(PageRead { spec, page, stored })
}
