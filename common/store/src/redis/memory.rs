//! How much of its `maxmemory` Redis uses. Scripts are told, since some hosted services forbid `INFO` in them.

use std::time::Duration;

use fanfold_common::records::StoreMemory;
use redis::{InfoDict, cmd};
use tokio::time::Instant;

use super::RedisStore;
use crate::{Result, StoreError};

/// A server with no limit is not asked again for this long, which spares most submissions a round trip.
const UNLIMITED_FOR: Duration = Duration::from_millis(200);

pub fn full() -> StoreError {
    StoreError::Refused(
        "Redis is near its `maxmemory`, so it takes no new run; delete old runs or raise the limit".into(),
    )
}

impl RedisStore {
    pub(super) async fn read_memory(&self) -> Result<Option<StoreMemory>> {
        if self.unlimited_until.lock().is_some_and(|until| Instant::now() < until) {
            return Ok(None);
        }
        Ok(self.note_memory(&self.data.query(cmd("INFO").arg("memory")).await?))
    }

    pub(super) fn note_memory(&self, info: &InfoDict) -> Option<StoreMemory> {
        let bytes = |name| info.get::<usize>(name).unwrap_or(0);
        let used = bytes("used_memory").saturating_sub(bytes("mem_not_counted_for_evict"));
        let memory = Some(StoreMemory { used, most: bytes("maxmemory") }).filter(|memory| memory.most > 0);
        *self.unlimited_until.lock() = memory.is_none().then(|| Instant::now() + UNLIMITED_FOR);
        memory
    }

    pub(super) async fn has_room(&self) -> Result<bool> {
        Ok(self.read_memory().await?.is_none_or(StoreMemory::takes_new_runs))
    }

    pub(super) async fn expect_room(&self) -> Result<()> {
        self.has_room().await?.then_some(()).ok_or_else(full)
    }

    /// How the server stands: in a few words, or what an operator should mend.
    pub async fn condition(&self) -> Result<std::result::Result<String, String>> {
        let info: InfoDict = self.data.query(&cmd("INFO")).await?;
        let used = info.get::<usize>("used_memory").unwrap_or(0) >> 20;
        Ok(match self.note_memory(&info) {
            Some(memory) if !memory.takes_new_runs() => Err(format!(
                "it uses {used} of its {} MiB, so it takes no new run; delete runs or raise `maxmemory`",
                memory.most >> 20
            )),
            _ if info.get("aof_enabled") == Some(0) => Err("a restart would lose results; set `appendonly yes`".into()),
            _ => Ok(format!("append-only, no eviction, {used} MiB in use")),
        })
    }
}
