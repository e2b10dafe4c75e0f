//! The namespace's runs, as a source of earlier answers.

use async_trait::async_trait;
use fanfold_common::ids::{Path, RunKey};
use fanfold_common::run::Page;
use fanfold_common::slot::Slot;
use fanfold_common::time::Millis;
use futures::future::try_join_all;
use redis::cmd;

use super::script::CHUNK;
use super::{RedisStore, parse_all};
use crate::{KeptRuns, Result, RunReader, read_on};

#[async_trait]
impl KeptRuns for RedisStore {
    async fn with_pointers(&self, since_ms: Millis) -> Result<Vec<RunKey>> {
        let range = (&self.keys.with_pointers, "+inf", since_ms, "BYSCORE", "REV");
        parse_all(self.data.query(cmd("ZRANGE").arg(range)).await?)
    }

    async fn pointers(&self, run: RunKey, mut cursor: usize) -> Result<(Vec<u8>, usize)> {
        let mut bytes = Vec::new();
        loop {
            let range = (self.keys.pointers(run), cursor, cursor + CHUNK - 1);
            let chunks: Vec<Vec<u8>> = self.data.query(cmd("LRANGE").arg(range)).await?;
            cursor += chunks.len();
            chunks.iter().for_each(|chunk| bytes.extend_from_slice(chunk));
            if chunks.len() < CHUNK {
                return Ok((bytes, cursor));
            }
        }
    }

    async fn slots_at(&self, run: RunKey, paths: &[Path]) -> Result<Vec<Option<Slot>>> {
        let of_pages = paths.chunk_by(|a, b| Page::of_item(a) == Page::of_item(b));
        let reads = Vec::from_iter(of_pages.map(|paths| {
            read_on(paths.len(), move |read| self.some_slots(run, Page::of_item(&paths[0]), &paths[read..]))
        }));
        Ok(try_join_all(reads).await?.into_iter().flatten().collect())
    }
}
