//! Where local runs are kept: a SQLite file for each, so that runs in different terminals never wait for each other.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use fanfold_common::ids::RunId;
use fanfold_common::run::{Run, Upload};
use fanfold_common::time::millis;
use fanfold_runtime::clock::Clock;
use fanfold_runtime::config::Config;
use fanfold_store::sqlite::RunFolder;

use super::file::{Location, RunFile};
use crate::client::ClientError;

const EXTENSION: &str = ".sqlite";
const LONGEST_SWEEP_INTERVAL: Duration = Duration::from_secs(3600);
const UPLOAD_EXPIRY: Duration = Duration::from_secs(3600);

pub struct LocalRuns {
    folder: PathBuf,
    retention: Option<Duration>,
}

/// While this is held, no other command removes the run's file for being empty.
pub struct UploadLock(#[expect(dead_code, reason = "it holds the lock")] File);

impl LocalRuns {
    pub fn new(config: &Config) -> Self {
        Self { folder: config.state_dir.join(&config.namespace), retention: config.retention() }
    }

    pub fn kept(&self) -> RunFolder {
        RunFolder::new(self.folder.clone())
    }

    /// The runs that were written last, newest first.
    pub async fn latest(&self, count: usize) -> Result<Vec<Run>> {
        let mut ids = self.ids()?;
        ids.sort_by_cached_key(|id| std::cmp::Reverse(modified(&self.locate(id).0)));
        let mut runs = Vec::new();
        for file in ids.iter().take(count).filter_map(|id| self.open(id).ok()) {
            runs.extend(file.run().await.ok());
        }
        Ok(runs)
    }

    fn locate(&self, id: &RunId) -> Location {
        Location(self.folder.join(format!("{id}{EXTENSION}")))
    }

    /// Files are created and removed under this lock, so that nobody opens one that is being removed.
    fn lock(&self) -> Result<File> {
        let folder = File::open(&self.folder).and_then(|folder| folder.lock().map(|()| folder));
        folder.with_context(|| format!("cannot lock {}", self.folder.display()))
    }

    /// Opens the file for a run that is about to be submitted. [`tidy`](Self::tidy) must follow.
    pub async fn create(&self, id: &RunId) -> Result<(RunFile, UploadLock)> {
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&self.folder);
        created.with_context(|| {
            format!("set `state_dir` to a writable folder; cannot create {}", self.folder.display())
        })?;
        self.tidy(id).await?;
        let _folder = self.lock()?;
        let location = self.locate(id);
        let lock = location.begin_upload().with_context(|| format!("cannot write in {}", self.folder.display()))?;
        Ok((RunFile::open(id, location)?, UploadLock(lock)))
    }

    /// Once no command is submitting the run, removes its file if that holds no run.
    pub async fn tidy(&self, id: &RunId) -> Result<()> {
        let _folder = self.lock()?;
        let location = self.locate(id);
        if !location.has_ended_upload() {
            return Ok(());
        }
        match RunFile::open(id, location.clone())?.run().await {
            Err(ClientError::Unknown(_)) => location.remove(),
            _ => location.forget_upload(),
        }
    }

    pub fn open(&self, id: &RunId) -> Result<RunFile> {
        RunFile::open(id, self.existing(id)?)
    }

    fn existing(&self, id: &RunId) -> Result<Location> {
        let unknown =
            || anyhow::Error::from(ClientError::Unknown(id.clone())).context("in local mode, as no `redis_url` is set");
        Some(self.locate(id)).filter(|location| location.0.exists()).ok_or_else(unknown)
    }

    /// Writes nothing unless another command is using the run, so it works on a full disk.
    pub async fn delete(&self, id: &RunId) -> Result<()> {
        let location = self.existing(id)?;
        let _folder = self.lock()?;
        if location.is_attended() || location.is_uploading() {
            match self.open(id)?.client().delete(id).await {
                Err(ClientError::Unknown(_)) if location.is_uploading() => {
                    anyhow::bail!("another command is still reading the input of run `{id}`; stop that one first")
                }
                deleted => deleted?,
            }
        }
        if location.is_uploading() { Ok(()) } else { location.remove() }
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

    /// The runs, and the files whose input was never submitted.
    pub async fn list(&self) -> Result<(Vec<Run>, Vec<Upload>)> {
        let mut runs = Vec::new();
        let mut uploads = Vec::new();
        for id in self.ids()? {
            match async { anyhow::Ok(self.open(&id)?.run().await) }.await {
                Ok(Ok(run)) => runs.push(run),
                Ok(Err(ClientError::Unknown(_))) => {
                    let written =
                        modified(&self.locate(&id).0).and_then(|at| at.duration_since(SystemTime::UNIX_EPOCH).ok());
                    uploads.push(Upload { id, name: String::new(), started_ms: written.map_or(0, millis) });
                }
                Ok(Err(error)) => tracing::warn!("run `{id}`: {error}"),
                Err(error) => tracing::warn!("run `{id}`: {error}"),
            }
        }
        Ok((runs, uploads))
    }

    /// Removes the runs that have outlived `retention`, and input that was never submitted.
    pub async fn sweep(&self) -> Result<()> {
        let is_older = |path: &Path, age| modified(path).is_none_or(|at| at.elapsed().is_ok_and(|since| since >= age));
        let marker = self.folder.join("swept");
        let interval = self.retention.unwrap_or(Duration::MAX);
        if !is_older(&marker, interval.min(LONGEST_SWEEP_INTERVAL)) || fs::write(&marker, " ").is_err() {
            return Ok(());
        }
        for id in self.ids()? {
            let location = self.locate(&id);
            if is_older(&location.0, UPLOAD_EXPIRY) {
                self.tidy(&id).await?;
            }
            if let Some(retention) = self.retention.filter(|age| location.0.exists() && is_older(&location.0, *age)) {
                self.remove_if_expired(&id, retention).await?;
            }
        }
        Ok(())
    }

    async fn remove_if_expired(&self, id: &RunId, retention: Duration) -> Result<()> {
        let _folder = self.lock()?;
        let file = self.open(id)?;
        let cutoff = Clock::system().now().saturating_sub(millis(retention));
        let has_expired = file.client().run(id).await.is_ok_and(|run| run.has_expired(cutoff));
        if has_expired && !file.location.is_uploading() && file.try_lock().is_some() {
            let retention = humantime::format_duration(retention);
            tracing::info!("erasing run `{id}`, which ended more than the `retention` of {retention} ago");
            file.location.remove()?;
        }
        Ok(())
    }
}

fn modified(path: &Path) -> Option<SystemTime> {
    fs::metadata(path).and_then(|file| file.modified()).ok()
}
