//! Where local runs are kept: a SQLite file for each, so that runs in different terminals never wait for each other.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use fanfold_common::Client;
use fanfold_common::client::ClientError;
use fanfold_common::clock::{Clock, millis};
use fanfold_common::config::Config;
use fanfold_common::ids::RunId;
use fanfold_common::run::{Run, State};
use fanfold_common::store::sqlite::SqliteStore;

const EXTENSION: &str = ".sqlite";
const LONGEST_SWEEP_INTERVAL: Duration = Duration::from_secs(3600);

pub struct Shelf {
    folder: PathBuf,
    retention: Duration,
}

#[derive(Clone)]
pub struct RunFile {
    pub store: SqliteStore,
    id: RunId,
    path: PathBuf,
}

impl Shelf {
    pub fn new(config: &Config) -> Self {
        Self { folder: config.state_dir.join(&config.namespace), retention: config.retention }
    }

    fn path(&self, id: &RunId) -> PathBuf {
        self.folder.join(format!("{id}{EXTENSION}"))
    }

    /// Opens the file for a run, which may not exist yet.
    pub fn create(&self, id: &RunId) -> Result<RunFile> {
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&self.folder);
        created.with_context(|| {
            format!("set `state_dir` to a writable folder; cannot create {}", self.folder.display())
        })?;
        let path = self.path(id);
        Ok(RunFile { store: SqliteStore::open(&path)?, id: id.clone(), path })
    }

    pub fn open(&self, id: &RunId) -> Result<RunFile> {
        let unknown =
            || anyhow::Error::from(ClientError::Unknown(id.clone())).context("in local mode, as no `redis_url` is set");
        if self.path(id).exists() { self.create(id) } else { Err(unknown()) }
    }

    fn ids(&self) -> Result<Vec<RunId>> {
        let entries = match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.with_context(|| format!("cannot list {}", self.folder.display()))?,
        };
        Ok(entries
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.strip_suffix(EXTENSION)?.parse().ok())
            .collect())
    }

    pub async fn runs(&self) -> Result<Vec<Run>> {
        let mut runs = Vec::new();
        for id in self.ids()? {
            match async { self.open(&id)?.run().await }.await {
                Ok(run) => runs.push(run),
                Err(error) if matches!(error.downcast_ref(), Some(ClientError::Unknown(_))) => {}
                Err(error) => tracing::warn!("run `{id}`: {error}"),
            }
        }
        Ok(runs)
    }

    /// Removes the runs that have outlived `retention`, and input that was never submitted.
    pub async fn sweep(&self) -> Result<()> {
        let is_older = |path: &Path, age| {
            fs::metadata(path)
                .and_then(|file| file.modified())
                .map_or(true, |at| at.elapsed().is_ok_and(|elapsed| elapsed >= age))
        };
        let marker = self.folder.join("swept");
        if !is_older(&marker, self.retention.min(LONGEST_SWEEP_INTERVAL)) || fs::write(&marker, " ").is_err() {
            return Ok(());
        }
        let cutoff = Clock::system().now().saturating_sub(millis(self.retention));
        for id in self.ids()?.into_iter().filter(|id| is_older(&self.path(id), self.retention)) {
            let file = self.open(&id)?;
            let has_expired = match file.client().run(&id).await {
                Ok(run) => run.has_expired(cutoff),
                Err(error) => matches!(error, ClientError::Unknown(_)) && is_older(&file.path, LONGEST_SWEEP_INTERVAL),
            };
            if has_expired && file.try_lock().is_some() {
                file.remove()?;
            }
        }
        Ok(())
    }
}

impl RunFile {
    pub fn client(&self) -> Client {
        Client::new(Arc::new(self.store.clone()))
    }

    fn beside(&self, suffix: &str) -> PathBuf {
        let mut name = self.path.clone().into_os_string();
        name.push(suffix);
        name.into()
    }

    fn lock_file(&self) -> io::Result<File> {
        File::options().create(true).append(true).open(self.beside("-lock"))
    }

    /// Whoever holds this runs the run. The system frees it when that process dies.
    pub(super) fn try_lock(&self) -> Option<File> {
        self.lock_file().ok().filter(|file| file.try_lock().is_ok())
    }

    /// The run, as `interrupted` if it is unfinished and no process is running it.
    pub async fn run(&self) -> Result<Run> {
        let is_attended = self.lock_file().is_ok_and(|file| file.try_lock_shared().is_err());
        let mut run = self.client().run(&self.id).await?;
        let status = &mut run.status;
        if !is_attended {
            let unfinished = std::mem::take(&mut status.items_running);
            status.items_waiting += if status.state.has_ended() { 0 } else { unfinished };
            if status.state == State::Running {
                (status.state, status.reason) = (State::Interrupted, Some("no process is running it".into()));
            }
        }
        Ok(run)
    }

    pub fn remove(self) -> Result<()> {
        let paths = ["", "-wal", "-shm", "-lock"].map(|suffix| self.beside(suffix));
        drop(self);
        for path in paths.iter().filter(|path| path.exists()) {
            fs::remove_file(path).with_context(|| format!("cannot remove {}", path.display()))?;
        }
        Ok(())
    }
}
