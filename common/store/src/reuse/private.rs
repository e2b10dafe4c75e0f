//! A cache in this process's memory, from which `--dry-run` takes answers as the leader would.

use fanfold_common::ids::RunKey;
use fanfold_common::records::Wanted;
use fanfold_common::run::Run;
use fanfold_common::{FORMAT, Json, to_json};
use futures::FutureExt;

use super::{NewRows, Part, Pool, copy_answers, take_answers};
use crate::sqlite::SqliteStore;
use crate::{RunWriter, Store};

pub struct PrivateCache {
    store: SqliteStore,
    run: RunKey,
}

impl PrivateCache {
    pub async fn copy(from: &dyn Store, earlier: &Run, rows: NewRows) -> crate::Result<Self> {
        let store = SqliteStore::in_memory()?;
        let run = RunKey::random();
        copy_answers(from, earlier, rows, &store, run).await?;
        Ok(Self { store, run })
    }

    pub fn take(&self, wanted: Wanted) -> Option<Json> {
        let empty = to_json(&Part { pool: Pool { key: wanted.key, row: None }, answers: Vec::new(), later: 0..0 });
        let taking = async {
            let mut taken = take_answers(&self.store, self.run, FORMAT, &[wanted]).await.ok()?;
            let rest = taken.cache.into_iter().map(|(address, rest)| (address, rest.unwrap_or_else(|| empty.clone())));
            self.store.cache(self.run, &Vec::from_iter(rest)).await.ok()?;
            taken.results.pop()?
        };
        taking.now_or_never().expect("a store in memory never waits")
    }
}
