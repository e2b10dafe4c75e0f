//! What earlier runs know that a dry run can use: their answers, and the limits that they found.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use fanfold_common::Json;
use fanfold_common::found_limit::FoundLimit;
use fanfold_common::ids::RunId;
use fanfold_common::reuse::{Found, Wanted};
use fanfold_common::run::Spec;
use fanfold_runtime::clock::Clock;
use fanfold_runtime::config::Config;
use fanfold_store::KeptRuns;
use fanfold_store::reuse::Finder;
use fanfold_store::sqlite::SqliteStore;
use tokio::runtime::Handle;

use crate::local::LocalRuns;
use crate::{Client, fleet};

const RUNS_CONSULTED: usize = 20;

pub struct Earlier {
    kept: Arc<dyn KeptRuns>,
    /// By queue, each with the latest run that found one.
    pub limits: BTreeMap<String, (FoundLimit, RunId)>,
}

impl Earlier {
    pub async fn of(config: &Config) -> Result<Self> {
        let (kept, runs): (Arc<dyn KeptRuns>, _) = match config.redis_url {
            Some(_) => {
                let store = fleet::store(config).await?;
                (store.clone(), Client::new(store).runs(None, RUNS_CONSULTED).await?.0)
            }
            None => {
                let runs = LocalRuns::new(config);
                (Arc::new(runs.kept()), runs.latest(RUNS_CONSULTED).await?)
            }
        };
        let mut limits = BTreeMap::new();
        for run in runs.into_iter().rev() {
            limits.extend(
                run.status.found_limits.into_iter().map(|(queue, found)| (queue, (found, run.spec.id.clone()))),
            );
        }
        Ok(Self { kept, limits })
    }
}

/// Finds answers as the leader would, for a run that is stored only in this process's memory.
pub struct Answers {
    store: SqliteStore,
    finder: Finder,
    runtime: Handle,
}

impl Answers {
    pub fn new(store: SqliteStore, earlier: Option<&Earlier>) -> Self {
        let own = Arc::new(store.clone());
        let kept = earlier.map_or_else(|| own.clone() as Arc<dyn KeptRuns>, |earlier| earlier.kept.clone());
        Self { store, finder: Finder::new(own, kept), runtime: Handle::current() }
    }

    /// It blocks, since planning a row cannot wait. An answer that cannot be read counts as a call.
    pub fn take(&mut self, spec: &Spec, wanted: Wanted) -> Option<Json> {
        self.runtime.block_on(async {
            let mut taken = self.finder.find(spec, &[wanted], Clock::system().now()).await.ok()?;
            if !taken.cache.is_empty() {
                self.store.replace_cached(spec.key, &taken.cache).ok()?;
            }
            if let Found::Answer(reused) = taken.found.pop()? { Some(reused.result) } else { None }
        })
    }
}
