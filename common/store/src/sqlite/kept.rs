//! Local runs as a source of earlier answers. Each run's pointers are in a plain file beside its database, since a
//! thousand such files are read in the time that it takes to open a few dozen databases.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use fanfold_common::ids::{Path, RunKey};
use fanfold_common::slot::Slot;
use fanfold_common::time::{Millis, millis};
use parking_lot::Mutex;
use quick_cache::unsync::Cache;
use rusqlite::{Connection, OpenFlags};
use rustc_hash::FxHashMap;

use super::tables::Tables;
use super::{BUSY_TIMEOUT, SqliteStore, on_blocking_thread};
use crate::{KeptRuns, Result, StoreError};

/// Follows the name of the database. The file starts with the run's key.
pub const POINTERS_SUFFIX: &str = "-pointers";
const KEY_BYTES: usize = size_of::<u64>();
const DATABASES_KEPT_OPEN: usize = 16;

/// The runs in one folder. One that cannot be read answers nothing.
#[derive(Clone)]
pub struct RunFolder(Arc<Mutex<Files>>);

struct Files {
    folder: PathBuf,
    databases: FxHashMap<RunKey, PathBuf>,
    open: Cache<RunKey, Arc<Mutex<Connection>>>,
}

fn pointers_of(database: &std::path::Path) -> PathBuf {
    let mut name = database.as_os_str().to_owned();
    name.push(POINTERS_SUFFIX);
    name.into()
}

impl RunFolder {
    pub fn new(folder: PathBuf) -> Self {
        Self(Arc::new(Mutex::new(Files {
            folder,
            databases: FxHashMap::default(),
            open: Cache::new(DATABASES_KEPT_OPEN),
        })))
    }

    async fn with_files<T: Send + 'static>(&self, work: impl FnOnce(&mut Files) -> T + Send + 'static) -> Result<T> {
        let files = self.0.clone();
        on_blocking_thread(move || Ok(work(&mut files.lock()))).await
    }
}

impl Files {
    fn list(&mut self, since_ms: Millis) -> Vec<RunKey> {
        let identify = |entry: io::Result<fs::DirEntry>| {
            let file = entry.ok()?.path();
            let database = file.with_file_name(file.file_name()?.to_str()?.strip_suffix(POINTERS_SUFFIX)?);
            let mut file = File::open(file).ok()?;
            let written = file.metadata().ok()?.modified().ok()?.duration_since(SystemTime::UNIX_EPOCH).ok()?;
            let mut key = [0; KEY_BYTES];
            file.read_exact(&mut key).ok()?;
            (millis(written) >= since_ms).then_some((written, RunKey::from(u64::from_be_bytes(key)), database))
        };
        let mut runs = Vec::from_iter(fs::read_dir(&self.folder).into_iter().flatten().filter_map(identify));
        runs.sort_unstable_by(|a, b| b.cmp(a));
        self.databases.extend(runs.iter().map(|(_, run, database)| (*run, database.clone())));
        runs.into_iter().map(|(_, run, _)| run).collect()
    }

    fn pointers(&self, run: RunKey, cursor: usize) -> Option<Vec<u8>> {
        let mut file = File::open(pointers_of(self.databases.get(&run)?)).ok()?;
        file.seek(SeekFrom::Start((KEY_BYTES + cursor) as u64)).ok()?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).ok().map(|_| bytes)
    }

    fn slots_at(&mut self, run: RunKey, paths: &[Path]) -> Option<Vec<Option<Slot>>> {
        // A connection that is still open could read a run that has been deleted.
        let file = self.databases.get(&run).filter(|file| file.exists())?;
        let open = || {
            let database = Connection::open_with_flags(file, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
            database.busy_timeout(BUSY_TIMEOUT).map(|()| Arc::new(Mutex::new(database)))
        };
        let mut database = self.open.get_or_insert_with(&run, open).ok()??.lock();
        let reading = database.transaction().ok()?;
        Tables(&reading).slots_at(run, paths).ok()
    }
}

#[async_trait]
impl KeptRuns for RunFolder {
    async fn with_pointers(&self, since_ms: Millis) -> Result<Vec<RunKey>> {
        self.with_files(move |files| files.list(since_ms)).await
    }

    async fn pointers(&self, run: RunKey, cursor: usize) -> Result<(Vec<u8>, usize)> {
        let bytes = self.with_files(move |files| files.pointers(run, cursor).unwrap_or_default()).await?;
        let cursor = cursor + bytes.len();
        Ok((bytes, cursor))
    }

    async fn slots_at(&self, run: RunKey, paths: &[Path]) -> Result<Vec<Option<Slot>>> {
        let paths = paths.to_vec();
        self.with_files(move |files| files.slots_at(run, &paths).unwrap_or_else(|| vec![None; paths.len()])).await
    }
}

/// Where a store keeps its runs' pointers.
pub(super) enum Pointers {
    Beside(PathBuf, RunFolder),
    /// Oldest first.
    InMemory(Mutex<Vec<(RunKey, Vec<u8>)>>),
}

impl Pointers {
    pub fn append(&self, run: RunKey, bytes: Vec<u8>) -> Result<()> {
        let append_to = |database| {
            let mut file = File::options().create(true).append(true).open(pointers_of(database))?;
            let key = if file.metadata()?.len() == 0 { &u64::from(run).to_be_bytes()[..] } else { &[] };
            file.write_all(&[key, &bytes].concat())
        };
        match self {
            Self::Beside(database, _) => append_to(database)
                .map_err(|error| StoreError::Refused(format!("cannot use the run's file under `state_dir`: {error}"))),
            Self::InMemory(chunks) => {
                chunks.lock().push((run, bytes));
                Ok(())
            }
        }
    }
}

#[async_trait]
impl KeptRuns for SqliteStore {
    async fn with_pointers(&self, since_ms: Millis) -> Result<Vec<RunKey>> {
        match &self.0.pointers {
            Pointers::Beside(_, folder) => folder.with_pointers(since_ms).await,
            Pointers::InMemory(chunks) => {
                Ok(indexmap::IndexSet::<RunKey>::from_iter(chunks.lock().iter().rev().map(|(run, _)| *run))
                    .into_iter()
                    .collect())
            }
        }
    }

    async fn pointers(&self, run: RunKey, cursor: usize) -> Result<(Vec<u8>, usize)> {
        match &self.0.pointers {
            Pointers::Beside(_, folder) => folder.pointers(run, cursor).await,
            Pointers::InMemory(chunks) => {
                let chunks = chunks.lock();
                let own = chunks.iter().skip(cursor).filter(|(other, _)| *other == run);
                Ok((own.flat_map(|(_, bytes)| bytes).copied().collect(), chunks.len()))
            }
        }
    }

    async fn slots_at(&self, run: RunKey, paths: &[Path]) -> Result<Vec<Option<Slot>>> {
        match &self.0.pointers {
            Pointers::Beside(_, folder) => folder.slots_at(run, paths).await,
            Pointers::InMemory(_) => Tables(&self.0.database.lock()).slots_at(run, paths),
        }
    }
}
