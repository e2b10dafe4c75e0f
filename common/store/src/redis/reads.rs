//! Reads runs. A read is sized in bytes, so that neither a slow link nor a slow reader makes it too large.

use std::ops::Range;

use async_trait::async_trait;
use fanfold_common::Json;
use fanfold_common::ids::{Digest, Path, RunId, RunKey};
use fanfold_common::limits::{BUNDLE_BYTES, ITEM_BYTES, READ_BYTES};
use fanfold_common::run::{Bundle, Page, RowResult, Run};
use fanfold_common::slot::Slot;
use redis::{Cmd, ToRedisArgs, Value, cmd};
use serde::de::DeserializeOwned;

use super::script::CHUNK;
use super::{RedisStore, parse, script};
use crate::{Result, RunReader, StoreError, decode, decode_run, read_on};

/// Within what Lua's `unpack` can take.
const FIELDS_PER_READ: usize = 4 * CHUNK;
const CACHE_ENTRIES_PER_SCAN: usize = 64;

impl RedisStore {
    /// `first_alone` reads a value that is too large for the script.
    async fn read_some(
        &self,
        key: &String,
        wanted: impl ToRedisArgs,
        first_alone: &Cmd,
    ) -> Result<Vec<Option<Vec<u8>>>> {
        let mut call = script::READ.on(&[key]);
        match self.data.call(call.arg(READ_BYTES).arg(wanted)).await? {
            Value::Int(bytes) => self.data.query_large(first_alone, bytes as usize).await,
            values => redis::from_redis_value(values).map_err(|error| StoreError::Unreadable(error.to_string())),
        }
    }

    async fn some_elements(&self, key: String, places: Range<usize>) -> Result<impl Iterator<Item = Vec<u8>>> {
        let wanted = ("list", places.start, places.len());
        let values = self.read_some(&key, wanted, cmd("LRANGE").arg((&key, places.start, places.start))).await?;
        Ok(values.into_iter().flatten())
    }

    async fn some_fields<T: DeserializeOwned, F: ToRedisArgs>(
        &self,
        key: &String,
        fields: impl Iterator<Item = F>,
    ) -> Result<Vec<Option<T>>> {
        let fields = Vec::from_iter(fields.take(FIELDS_PER_READ));
        let Some(first) = fields.first() else { return Ok(Vec::new()) };
        let first_alone = cmd("HMGET").arg(key).arg(first).clone();
        let values = self.read_some(key, ("hash", fields), &first_alone).await?;
        values.iter().map(|value| value.as_deref().map(decode).transpose()).collect()
    }
}

#[async_trait]
impl RunReader for RedisStore {
    async fn run(&self, id: &RunId) -> Result<Option<Run>> {
        let fields = ("spec", "controls", "status");
        let [spec, controls, status]: [Option<Vec<u8>>; 3] =
            self.data.query(cmd("HMGET").arg(self.keys.run(id)).arg(fields)).await?;
        spec.zip(controls).map(|(spec, controls)| decode_run(&spec, &controls, status.as_deref())).transpose()
    }

    async fn listings(&self, before: Option<&str>, limit: usize) -> Result<Vec<String>> {
        let highest = before.map_or("+".into(), |listing| format!("({listing}"));
        self.data.query(cmd("ZRANGE").arg((&self.keys.runs, highest, "-", "BYLEX", "REV", "LIMIT", 0, limit))).await
    }

    async fn bundle(&self, run: RunKey) -> Result<Option<Bundle>> {
        let bundle: Option<Vec<u8>> =
            self.data.query_large(cmd("GET").arg(self.keys.bundle(run)), BUNDLE_BYTES).await?;
        bundle.as_deref().map(decode).transpose()
    }

    async fn some_inputs(&self, run: RunKey, rows: Range<usize>) -> Result<Vec<Json>> {
        self.some_elements(self.keys.inputs(run), rows).await?.map(|input| decode(&input)).collect()
    }

    async fn some_results(&self, run: RunKey, rows: Range<usize>) -> Result<Vec<Option<RowResult>>> {
        self.some_fields(&self.keys.results(run), rows).await
    }

    async fn slot_paths(&self, run: RunKey, page: Page) -> Result<Vec<Path>> {
        let paths: Vec<String> =
            self.data.query_large(cmd("HKEYS").arg(self.keys.slots(run, page)), ITEM_BYTES).await?;
        Ok(paths.iter().map(|path| path.as_str().into()).collect())
    }

    async fn some_slots(&self, run: RunKey, page: Page, paths: &[Path]) -> Result<Vec<Option<Slot>>> {
        self.some_fields(&self.keys.slots(run, page), paths.iter().map(Path::as_str)).await
    }

    async fn cached(&self, run: RunKey, keys: &[Digest]) -> Result<Vec<Option<Json>>> {
        let cache = self.keys.cache(run);
        read_on(keys.len(), |read| self.some_fields(&cache, keys[read..].iter().map(Digest::to_string))).await
    }

    async fn scan_cache(&self, run: RunKey, cursor: u64) -> Result<(u64, Vec<(Digest, Json)>)> {
        let scan = (self.keys.cache(run), cursor, "COUNT", CACHE_ENTRIES_PER_SCAN);
        let (cursor, entries): (_, Vec<(String, Vec<u8>)>) =
            self.data.query_large(cmd("HSCAN").arg(scan), CACHE_ENTRIES_PER_SCAN * READ_BYTES).await?;
        Ok((cursor, entries.iter().map(|(key, entry)| Ok((parse(key)?, decode(entry)?))).collect::<Result<_>>()?))
    }

    async fn events(&self, run: RunKey, first: usize) -> Result<Vec<Vec<u8>>> {
        Ok(self.some_elements(self.keys.events(run), first..first + CHUNK).await?.collect())
    }
}
